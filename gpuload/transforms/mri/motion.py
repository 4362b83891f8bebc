"""The artefact of a patient who moves while k-space is filled."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gpuload.core.draws import Draws
from gpuload.primitives import fourier, pointwise
from gpuload.primitives.structs import Array, Struct, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, interval, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.mri import warps
from gpuload.transforms.spatial.matrices import affine_matrix, between_centres
from gpuload.transforms.spatial.sampling import require_plane_or_volume

_JITTER = 0.3  # how far a movement may be from its even place in time, as a share of the gap to the next


def movement_times(draws: Draws, name: str, count: int) -> Array:
    """When each of `count` movements happens, as a rising share of the scan, (count, rows)."""
    return (np.arange(1, count + 1)[:, None] + draws.uniform(name, -_JITTER, _JITTER, count)) / (count + 1)


def add_motion(volume: Volume, poses: Sequence[Array], times: Array, blend: bool = True) -> Volume:
    """Joins the spectra of the image and of its `poses`, in bands of the last axis that end at `times`. Gives float32.

    A pose is a map of voxel positions. The image as it is gets the band with the lowest frequencies, so it stays put.
    """
    length, rows = volume.extent[2], np.arange(volume.scope.count)
    edges = np.concatenate([[0 * length], (length * times).astype(np.int64), [length]])
    middle = (times <= 0.5).sum(axis=0)
    volume, lowest = warps.with_lowest(volume)

    def band(number: Array) -> Struct:
        return Struct("Band", first=i32(edges[number, rows]), end=i32(edges[number + 1, rows]))

    def parts() -> Iterator[tuple[Volume, Struct]]:
        yield volume, band(middle)
        for number, pose in enumerate(poses, 1):
            yield warps.affine_warp(volume, pose, blend, lowest), band(np.where(middle == number, 0, number))

    # The bands span the other axes, whose transforms therefore cancel.
    return pointwise.typed(fourier.filtered(parts(), axes=1), volume, torch.float32, exact=True)


class RandMotion(RandomTransform):
    """Gives the streaks and double edges of a patient who moves during an MRI scan, anew for each key.

    Each of `num_movements` turns the image about its centre by `degrees`, and shifts it by `translation` millimetres,
    drawn for each axis. Either is a range, or a number f for -f to f. k-space is filled along the last axis.
    """

    prob: float = 0.1
    degrees: Interval = 10.0
    translation: Interval = 10.0
    num_movements: int = 2

    def check(self) -> None:
        interval("degrees", self.degrees)
        interval("translation", self.translation)
        whole_numbers("num_movements", [self.num_movements], least=1)

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        draws, ndim, count, rows = volume.scope.draws, volume.ndim, int(self.num_movements), volume.scope.count
        turns = 3 if ndim == 3 else 1
        degrees = draws.uniform(f"degrees {volume.key}", *interval("degrees", self.degrees), count * turns)
        shifts = draws.uniform(f"shift {volume.key}", *interval("translation", self.translation), count * ndim)
        degrees, shifts = degrees.reshape(count, turns, rows), shifts.reshape(count, ndim, rows)
        times, spacing = movement_times(draws, f"times {volume.key}", count), warps.spacing_of(volume)
        poses = []
        for angles, shift in zip(np.radians(degrees), shifts, strict=True):
            in_millimetres = affine_matrix(ndim, rows, rotate=list(angles), scale=list(spacing))
            in_millimetres[:, ndim] = shift
            poses.append(between_centres(in_millimetres / spacing[:, None], volume.shape, volume.shape))
        return add_motion(volume.noted(degrees=degrees, translation=shifts, times=times), poses, times)


class RandMotiond(DictForm, form=RandMotion): ...
