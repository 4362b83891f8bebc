"""Cutting a patch out of a larger box: after a rotation and a scaling, or straight."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
import torch

from gpuload.primitives import geometry, resample
from gpuload.primitives.items import Key
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.structs import Array, Mask, Struct, f32, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import per_axis, require, spatial_axes, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.nnunet.ranges import Range
from gpuload.transforms.spatial.matrices import affine_matrix, between_centres
from gpuload.transforms.spatial.sampling import prepare_to_resample, require_plane_or_volume
from gpuload.transforms.spatial.turns import flipped

# The kernels round positions to float32, so a warp may read this far past what float64 predicts.
_ROUNDING = 0.01


def is_thin(patch_size: Sequence[int]) -> bool:
    """Whether nnU-Net treats a 3D patch of this size as a stack of slices, which it calls dummy-2D."""
    return len(patch_size) == 3 and max(patch_size) > 3 * patch_size[0]


def _usual_rotation(patch_size: Sequence[int]) -> Range:
    if len(patch_size) == 3:
        degrees = 180 if is_thin(patch_size) else 30
    else:
        degrees = 15 if max(patch_size) > 1.5 * min(patch_size) else 180
    return Range(-math.radians(degrees), math.radians(degrees))


def _warped_labels(volume: Volume, matrix: Array, shape: Array, votes: bool, fill: float) -> Volume:
    volume, index = resample.gatherable(assert_finite(volume))
    full = resample.on_all_axes(matrix)
    fields = {"size": i32(volume.extent), "votes": i32(votes), "fill": f32(fill)}
    locator = Struct("AffineMap", "float", matrix=f32(full))
    node = Struct("Vote", volume.ndim, index, costly=True, **fields, locator=locator, inner=volume.active)
    return volume.becomes(node).moved(volume.on_all_axes(shape, 1), lambda: full)


class RotateScaleCrop(RandomTransform):
    """Cuts a patch about the centre, after a rotation and a scaling that each have their own coin.

    `rotation=None` is nnU-Net's range for the patch. A rotation takes in each axis with `axis_prob`, and a scaling
    has one factor for all axes with `isotropic_prob`. With `by_slice`, the first axis is neither turned nor scaled.
    An image is interpolated and padded with zeros. A label goes by weighted vote and is padded with `fill`.
    Without `blends`, either takes the nearest voxel.
    """

    patch_size: Sequence[int] | int
    _: KW_ONLY
    rotation: Range | None
    rotation_prob: float
    scaling: Range
    scaling_prob: float
    axis_prob: float = 1.0
    isotropic_prob: float = 1.0
    by_slice: bool = False
    is_label: bool = False
    blends: bool = True
    fill: int = 0

    def check(self) -> None:
        whole_numbers("patch_size", self.patch_size, least=1)
        require(self.is_label or not self.fill, "only a label can be padded with a fill other than 0")

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        prepare_to_resample(trace, steps)
        super().lower_keys(trace, steps)

    def apply(self, volume: Volume) -> Volume:
        return self.cut(volume, np.zeros((volume.ndim, 1), np.int64), volume.shape)

    def _draw(self, volume: Volume, patch: Array) -> tuple[Mask, Array, Array]:
        """Which rows are warped, their angles, and their factors for the axes that move."""
        draws, axes = volume.scope.draws, volume.ndim - self.by_slice
        rotates, scales = draws.uniform("coins", count=2) < [[self.rotation_prob], [self.scaling_prob]]
        turns = 3 if axes == 3 else 1
        angle = (self.rotation or _usual_rotation(patch[:, 0].tolist())).at(draws.uniform("angle", count=turns))
        angle = angle * rotates * (draws.uniform("axis coins", count=turns) < self.axis_prob)
        factors = self.scaling.at(draws.uniform("scale", count=axes))
        factors = np.where(draws.uniform("isotropic coin") < self.isotropic_prob, factors[:1], factors)
        return rotates | scales, angle, np.where(scales, factors, 1)

    def cut(self, volume: Volume, start: Array, size: Array) -> Volume:
        """The patch from the box of `size` at `start`, which may overhang the volume. Beyond either is padding.

        The box is never copied. Each row is cropped to the voxels that its patch reads, and only those are staged.
        """
        require_plane_or_volume(volume)
        scope = volume.scope
        patch = per_axis(volume, "patch_size", self.patch_size).astype(np.int64)
        warps, angle, scale = self._draw(volume, patch)
        corner = start + size // 2 - patch // 2  # of the patch, where it is cut straight

        linear = affine_matrix(len(scale), scope.count, list(angle), scale=list(scale), order="xyz")
        matrix = between_centres(resample.on_all_axes(linear) if self.by_slice else linear, size, patch)
        matrix[:, -1] += start
        if self.by_slice:
            matrix[0, -1] = corner[0]

        reach = matrix[:, :-1] * (patch - 1)
        low = np.floor(matrix[:, -1] + np.minimum(reach, 0).sum(axis=1) - _ROUNDING).astype(np.int64)
        high = np.floor(matrix[:, -1] + np.maximum(reach, 0).sum(axis=1) + _ROUNDING).astype(np.int64) + 1
        first, last = np.maximum(start, 0), np.minimum(start + size, volume.shape) - 1
        low = np.where(warps, low, corner).clip(first, last)
        high = np.where(warps, high, corner + patch - 1).clip(first, last)
        matrix[:, -1] -= low

        volume = geometry.crop(volume, low, high - low + 1)
        with scope.only(warps):
            if self.is_label:
                volume = _warped_labels(volume, matrix, patch, self.blends, self.fill)
            else:
                sampler = resample.Sampler("Linear" if self.blends else "Nearest", "Zeros")
                volume = resample.warp(volume, matrix, patch, sampler).but(dtype=torch.float32)
            volume = volume.stored()  # or every later kernel would hold the warp's code
        # The warped rows have their size already, so this moves only the others.
        return geometry.pad(volume, (low - corner) * ~warps, patch, value=self.fill).noted(angle=angle, scale=scale)


class RotateScaleCropd(DictForm, form=RotateScaleCrop, per_key="is_label blends"): ...


class Mirror(RandomTransform):
    """Flips `axis` half of the time. With `if_present`, a patch that has fewer axes is left as it is."""

    axis: int
    if_present: bool = False
    prob: float = 0.5

    def apply(self, volume: Volume) -> Volume:
        if self.if_present and self.axis >= volume.ndim:
            return volume
        with volume.scope.everywhere():  # so that a wrong axis fails at once, and not only when its coin falls
            spatial_axes(volume, "mirror_axes", self.axis)
        return flipped(volume, self.axis)


class Mirrord(DictForm, form=Mirror): ...
