"""Affine warps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch

from gpuload.backend import check_device
from gpuload.primitives import pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.resample import warp
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, Sizes, as_tuple, interval, size_or_own, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.spatial.matrices import affine_matrix, between_centres
from gpuload.transforms.spatial.sampling import check_modes, sampler
from gpuload.transforms.utility.types import Place, sent_to

Ranges = Sequence[Interval | None] | float | None

_PARTS = ("rotate", "shear", "translate", "scale")


def affine_ranges(step: object) -> dict[str, list[tuple[float, float]]]:
    """From its `rotate_range` and so on. As in MONAI, a lone number is for the first axis, and None is skipped over."""
    given = {part: as_tuple(getattr(step, f"{part}_range")) for part in _PARTS}
    return {part: [interval(f"{part}_range", e) for e in entries if e is not None] for part, entries in given.items()}


def draw_affine(step: object, volume: Volume) -> Array:
    volume.require(volume.ndim > 1, lambda _: "a warp needs a channel axis and 2 or 3 spatial axes")
    drawn = {}
    for part, ranges in affine_ranges(step).items():
        if ranges:
            low, high = np.array(ranges).T[..., None] + (part == "scale")
            drawn[part] = list(volume.scope.draws.uniform(part, low, high, len(ranges)))
    return affine_matrix(volume.ndim, volume.scope.count, **drawn)


def centred(matrix: Array, volume: Volume, shape: Array) -> Array:
    """MONAI's grids move half as far along an axis of one voxel."""
    return between_centres(matrix * np.where(volume.shape == 1, 0.5, 1)[:, None], volume.shape, shape)


class RandAffine(RandomTransform):
    """Rotates, shears, translates and scales about the centre, in voxels. A scale above 0 shrinks the object.

    No grid is ever built, so there is none for `cache_grid` to keep. `device` is where the result is sent.
    """

    prob: float = 0.1
    rotate_range: Ranges = None
    shear_range: Ranges = None
    translate_range: Ranges = None
    scale_range: Ranges = None
    spatial_size: Sizes | None = None
    mode: str | None = None
    padding_mode: str = "reflection"
    cache_grid: bool = False
    device: Place = None
    lazy: bool = False

    call_order = ("spatial_size", "mode", "padding_mode")

    def check(self) -> None:
        affine_ranges(self)
        check_modes(self.mode, self.padding_mode)
        check_device(self.device)
        whole_numbers("spatial_size", self.spatial_size, optional=True)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        drawn = trace.draws.coin(self.prob)
        for key, step in steps.items():
            volume = pointwise.cast(trace[key], torch.float32)
            shape, matrix = size_or_own(volume, "spatial_size", self.spatial_size), draw_affine(self, volume)
            if drawn is not None:  # a row that is skipped still has to get its new size
                matrix = np.where(drawn, matrix, affine_matrix(volume.ndim, 1))
            with trace.scope.only(None if drawn is None else drawn | (shape != volume.shape).any(axis=0)):
                volume = warp(
                    volume, centred(matrix, volume, shape), shape, sampler(volume, step.mode, step.padding_mode)
                )
                trace[key] = sent_to(volume.noted(matrix=matrix), self.device)


class RandAffined(
    DictForm,
    form=RandAffine,
    per_key="mode padding_mode",
    order="spatial_size prob rotate_range shear_range translate_range scale_range mode padding_mode cache_grid device",
): ...
