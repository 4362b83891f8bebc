"""TorchIO's random intensity steps. Each draws anew for every image of a subject."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch

from gpuload.interop.torchio.base import SubjectStep, float_type, like_input, require_known_interpolation
from gpuload.interop.torchio.deformations import TO_LPS, in_voxels, is_flat, one_of_axes, rigid, three_ranges
from gpuload.primitives import filters, fourier, geometry, pointwise
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require
from gpuload.transforms.intensity.bias import shaded
from gpuload.transforms.mri.ghosting import add_ghosts
from gpuload.transforms.mri.motion import add_motion, movement_times
from gpuload.transforms.mri.warps import spacing_of

Range = tuple[float, float]

_TAPS_AT_A_TIME = 16  # so that scans of a like spacing share a kernel
_TRUNCATED = 4  # deviations, as in SciPy


class _Artefact(SubjectStep):
    acts_on = "scalars"
    is_random = True


class RandomNoise(_Artefact):
    mean_range: Range
    std_range: Range

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        mean = trace.draws.uniform(f"mean {volume.key}", *self.mean_range)[0]
        std = trace.draws.uniform(f"std {volume.key}", *self.std_range)[0]
        bits = pointwise.voxel_bits(volume, f"noise {volume.key}")
        noise = Struct("GaussianNoise", costly=True, mean=f32(mean), deviation=f32(std), bits=bits)
        return pointwise.paint(volume.noted(mean=mean, std=std), noise, float_type(volume))


class RandomGamma(_Artefact):
    log_gamma_range: Range

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        gamma = np.exp(trace.draws.uniform(f"gamma {volume.key}", *self.log_gamma_range, volume.channels))
        power = Struct("SignedPower", costly=True, exponent=pointwise.per_channel(gamma))
        return pointwise.apply(volume.noted(gamma=gamma), power)


@cache
def _to_legendre(order: int) -> tuple[Array, Array]:
    """The powers of x, y and z in each term of a polynomial, and the matrix that makes it a Legendre series."""
    terms = np.array([powers for powers in product(range(order + 1), repeat=3) if sum(powers) <= order])
    of_power = np.zeros((order + 1, order + 1))
    for power in range(order + 1):
        of_power[: power + 1, power] = np.polynomial.legendre.poly2leg([0] * power + [1])
    return terms, of_power[terms[:, None], terms].prod(axis=-1)


class RandomBiasField(_Artefact):
    coefficients_range: Range
    order: int

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        terms, matrix = _to_legendre(self.order)
        drawn = trace.draws.uniform(f"coefficients {volume.key}", *self.coefficients_range, len(terms))
        vanishes = (terms > 0) @ (volume.shape == 1)  # an axis of one voxel lies at 0
        # Not by BLAS, whose sums for one row depend on how many rows there are.
        series = (matrix[..., None] * (drawn * ~vanishes)).sum(axis=1)
        return shaded(volume.noted(coefficients=drawn), self.order, series, float_type(volume))


class RandomBlur(_Artefact):
    keeps_type = True

    std_ranges: Sequence[float]

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        low, high = three_ranges(self.std_ranges)
        std, spacing = trace.draws.uniform(f"std {volume.key}", low, high, 3), spacing_of(volume)
        sigma = np.maximum(std / spacing, 1e-15)
        radius = (_TRUNCATED * sigma + 0.5).astype(np.int64)
        count = (int(_TRUNCATED * (high / spacing).max() + 0.5) // _TAPS_AT_A_TIME + 1) * _TAPS_AT_A_TIME
        distance = np.arange(count)[:, None, None]
        taps = np.exp(-0.5 * (distance / sigma) ** 2) * (distance <= radius)
        taps /= 2 * taps.cumsum(axis=0)[-1] - 1
        result = assert_finite(volume)
        for axis in range(3):  # SciPy mirrors the edges, and stores each axis's result in the image's own type
            margin = radius * (np.arange(3)[:, None] == axis)
            mirrored = geometry.pad(result.cheap(), margin, volume.shape + 2 * margin, "symmetric")
            blurred = geometry.crop(filters.along(mirrored, axis, taps[:, axis], radius[axis]), margin, volume.shape)
            result = like_input(blurred, volume, trace)
        return replace(result, history=volume.history).noted(std=std)


class RandomMotion(_Artefact):
    degrees_range: Range
    translation_range: Range
    num_transforms: int
    image_interpolation: str

    def check(self) -> None:
        require_known_interpolation(self.image_interpolation)

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        draws, count = trace.draws, self.num_transforms
        degrees = draws.uniform(f"degrees {volume.key}", *self.degrees_range, 3 * count).reshape(count, 3, -1)
        shifts = draws.uniform(f"shift {volume.key}", *self.translation_range, 3 * count).reshape(count, 3, -1)
        degrees[:, :2] *= ~is_flat(volume)
        shifts[:, 2] *= ~is_flat(volume)
        times, affines = movement_times(draws, f"times {volume.key}", count), TO_LPS @ volume.history.affines
        # TorchIO turns the image about the world's origin, and not about its own centre.
        poses = [in_voxels(rigid(*movement), affines) for movement in zip(degrees, shifts, strict=True)]
        noted = volume.noted(degrees=degrees, translation=shifts, times=times)
        return add_motion(noted, poses, times, self.image_interpolation == "linear")


class RandomGhosting(_Artefact):
    num_ghosts_range: Range
    axes: Sequence[Any]
    intensity_range: Range
    restore: Range | None

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        draws, name = trace.draws, volume.key
        axis = one_of_axes(volume, f"axis {name}", self._numbered_axes)
        ghosts = draws.integers(f"ghosts {name}", *map(int, self.num_ghosts_range))[0]
        intensity = draws.uniform(f"intensity {name}", *self.intensity_range)[0]
        length = volume.shape[axis, np.arange(len(axis))]
        restore, spared = None, (length // 2, length // 2 + 1)
        if self.restore is not None:
            restore = draws.uniform(f"restore {name}", *self.restore)[0]
            reach = np.rint(restore * length).astype(np.int64) // 2
            spared = length // 2 - reach, length // 2 + reach
        noted = volume.noted(num_ghosts=ghosts, axis=axis, intensity=intensity, restore=restore)
        return add_ghosts(noted, axis, ghosts, intensity, spared)

    @property
    def _numbered_axes(self) -> list[int]:
        """TorchIO never draws an axis that is given by name."""
        return [axis for axis in self.axes if not isinstance(axis, str)]

    def check(self) -> None:
        require(self._numbered_axes, "all its axes are given by name")


class RandomSpike(_Artefact):
    num_spikes_range: Range
    intensity_range: Range

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        draws, name, (fewest, most) = trace.draws, volume.key, map(int, self.num_spikes_range)
        if not most:
            return volume
        count = draws.integers(f"spikes {name}", fewest, most)
        intensity = draws.uniform(f"intensity {name}", *self.intensity_range)[0]
        positions = draws.uniform(f"positions {name}", count=3 * most).reshape(most, 3, -1)
        spectrum = fourier.transform(volume.noted(count=count[0], positions=positions, intensity=intensity), 3)
        peak = fourier.magnitude_statistics(spectrum, logarithm=False).high
        spikes = fourier.frequencies(volume, (positions * volume.shape).astype(np.int64)[None], count)

        def sink(shape: Array, **memory: Any) -> Struct:
            return Struct("AddSpikes", shape=shape, factor=f32(intensity), spikes=spikes, peak=peak, **memory)

        return fourier.with_spikes(spectrum, sink, spikes, torch.float32)
