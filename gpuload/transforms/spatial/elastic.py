"""Elastic deformations: an affine warp of a grid that a smooth random field has displaced."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np
import torch

from gpuload.primitives import filters, pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.resample import Resizing, Sampler, deform, resize, warp
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Traits, Volume
from gpuload.transforms.arguments import Sizes, as_tuple, interval, is_number, per_axis, require
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.spatial.affine import GridWarp, Ranges, affine_ranges, centred, draw_affine
from gpuload.transforms.spatial.matrices import affine_matrix
from gpuload.transforms.spatial.pads import centre_start
from gpuload.transforms.spatial.sampling import Mode, prepare_to_resample
from gpuload.transforms.utility.types import Place, sent_to

_SIGMAS_OF_BLUR = 3.0


def random_field(like: Volume, shape: Array, gain: Array, normal: bool) -> Volume:
    """A channel of independent numbers for each axis: standard normal or else uniform in -1..1, times `gain`."""
    traits = Traits(torch.float32, like.ndim, like.ndim)
    field = Volume(like.scope, like.node, traits, like.on_all_axes(shape, 1), like.history)
    bits = pointwise.voxel_bits(field, "field")
    return replace(field, node=Struct("RandomField", str(normal).lower(), costly=True, gain=f32(gain), bits=bits))


def _pair(name: str, value: Sequence[float]) -> tuple[float, float]:
    require(len(as_tuple(value)) == 2, f"{name} must be a pair of numbers, got {value!r}")
    return interval(name, value)


class _Elastic(GridWarp, RandomTransform):
    ndim: ClassVar[int]

    call_order = ("spatial_size", "mode", "padding_mode")

    def check(self) -> None:
        super().check()
        affine_ranges(self)
        _pair("magnitude_range", self.arguments["magnitude_range"])

    def field(self, like: Volume, shape: Array, magnitude: Array) -> tuple[Volume, dict[str, Array]]:
        """Each output voxel's displacement, and what else was drawn for it."""
        raise NotImplementedError

    def _require_fit(self, volume: Volume, first: Volume) -> None:
        volume.require(
            volume.ndim == self.ndim,
            lambda _: f"{self.name} needs a channel axis and {self.ndim} spatial axes, and it has {volume.ndim}",
        )
        volume.require(
            (self.output_shape(volume) == self.output_shape(first)).all(axis=0),
            lambda row: (
                f"it shares one deformation with {first.key!r}, but its size {volume.shape[:, row].tolist()} is not "
                f"{first.shape[:, row].tolist()}. Bring them onto one grid first, for example with ResampleToMatchd."
            ),
        )

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        self.require_label_fits(trace, steps)
        prepare_to_resample(trace, steps)
        scope, given, first = trace.scope, self.arguments, trace[next(iter(steps))]
        for key in steps:
            self._require_fit(trace[key], first)
        drawn, shape = scope.draws.bernoulli(given["prob"]), self.output_shape(first)
        with scope.only(drawn):
            [magnitude] = scope.draws.uniform("magnitude", *_pair("magnitude_range", given["magnitude_range"]))
            field, details = self.field(first, shape, magnitude)
            # Else every key and every channel would work it out again.
            field = field.cheap() if sum(trace[key].channels for key in steps) > 1 else field
            matrix = draw_affine(self, first)
            for key, step in steps.items():
                volume = deform(
                    trace[key],
                    centred(matrix, trace[key], shape, step.arguments["mode"]),
                    field,
                    step.sampler(trace[key]),
                )
                trace[key] = sent_to(volume.noted(matrix=matrix, magnitude=magnitude, **details), given["device"])
        if drawn is not None and given["spatial_size"] is not None:  # a row that is skipped still gets its new size
            unmoved = affine_matrix(self.ndim, 1)
            for key, step in steps.items():
                volume = trace[key]
                with scope.only((volume.shape != shape).any(axis=0)):
                    read = centred(unmoved, volume, shape, step.arguments["mode"])
                    trace[key] = warp(volume, read, shape, step.sampler(volume), unmoved)


class Rand2DElastic(_Elastic):
    """Moves control points `spacing` apart by normal noise times a magnitude, and interpolates between them.

    An affine warp follows, drawn as in RandAffine. The image's affine stays as it is.
    """

    spacing: Sequence[float] | float
    magnitude_range: Sequence[float]
    prob: float = 0.1
    rotate_range: Ranges = None
    shear_range: Ranges = None
    translate_range: Ranges = None
    scale_range: Ranges = None
    spatial_size: Sizes | None = None
    mode: Mode = None
    padding_mode: str = "reflection"
    device: Place = None

    ndim = 2

    def check(self) -> None:
        super().check()
        entries = as_tuple(self.spacing)
        fits = len(entries) in (1, 2) and all(is_number(entry) and entry >= 1 for entry in entries)
        require(fits, f"spacing takes one or two numbers of at least 1, got {self.spacing!r}")

    def field(self, like: Volume, shape: Array, magnitude: Array) -> tuple[Volume, dict[str, Array]]:
        spacing, odd = per_axis(like, "spacing", self.spacing), shape % 2
        # Enough points to cover the image with one to spare at each end, and one in the middle of an odd axis.
        points = 2 * np.ceil((shape - 1) / (2 * spacing) + (1 - odd) / 2).astype(np.int64) + 2 + odd
        # A cubic does not keep a straight grid straight, so the points' positions go through it as in MONAI.
        placed = Struct("AddPosition", 2, gain=f32(spacing), offset=f32(spacing * (1 - points) / 2))
        control = pointwise.paint(random_field(like, points, magnitude, normal=True), placed)
        fine = (points * spacing).astype(np.int64)
        grid = resize(control, Resizing(points, fine, centre_start(fine, shape), shape), Sampler("Cubic", "Border"))
        undisplaced = Struct("AddPosition", 2, gain=f32([[-1], [-1]]), offset=f32((shape - 1) / 2))
        return pointwise.paint(grid, undisplaced), {}


_LAST_ARGUMENTS = (
    "magnitude_range spatial_size prob rotate_range shear_range translate_range scale_range mode padding_mode device"
)


class Rand2DElasticd(DictForm, form=Rand2DElastic, per_key="mode padding_mode", order=f"spacing {_LAST_ARGUMENTS}"): ...


class Rand3DElastic(_Elastic):
    """Moves each voxel by uniform noise that is blurred by a sigma and multiplied by a magnitude.

    An affine warp follows, drawn as in RandAffine. The image's affine stays as it is.
    """

    sigma_range: Sequence[float]
    magnitude_range: Sequence[float]
    prob: float = 0.1
    rotate_range: Ranges = None
    shear_range: Ranges = None
    translate_range: Ranges = None
    scale_range: Ranges = None
    spatial_size: Sizes | None = None
    mode: Mode = None
    padding_mode: str = "reflection"
    device: Place = None

    ndim = 3

    def check(self) -> None:
        super().check()
        require(_pair("sigma_range", self.sigma_range)[0] >= 0, f"sigma_range is below 0: {self.sigma_range!r}")

    def field(self, like: Volume, shape: Array, magnitude: Array) -> tuple[Volume, dict[str, Array]]:
        low, high = _pair("sigma_range", self.sigma_range)
        sigma = like.scope.draws.uniform("sigma", low, high)
        noise = random_field(like, shape, magnitude, normal=False)
        return filters.gaussian(noise, np.repeat(sigma, 3, axis=0), high, _SIGMAS_OF_BLUR), {"sigma": sigma[0]}


class Rand3DElasticd(
    DictForm, form=Rand3DElastic, per_key="mode padding_mode", order=f"sigma_range {_LAST_ARGUMENTS}"
): ...
