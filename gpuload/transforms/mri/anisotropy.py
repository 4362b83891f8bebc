"""Thick slices along one axis, as clinical MRI scans have."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, pair, require, spatial_axes, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.mri import warps


class RandAnisotropy(RandomTransform):
    """Imitates thick slices: keeps few planes along one of `axes` (by default any), and interpolates between them.

    The distance between the planes that are kept is drawn from `downsampling`, in voxels. All keys share the draws.
    """

    prob: float = 0.1
    axes: Sequence[int] | int | None = None
    downsampling: tuple[float, float] = (1.5, 5.0)
    mode: str | None = None

    def check(self) -> None:
        require(as_tuple(self.axes), "axes must not be empty")
        whole_numbers("axes", self.axes, optional=self.axes is None)
        least = pair("downsampling", self.downsampling)[0]
        require(least >= 1, f"downsampling must be at least 1, got {self.downsampling!r}")
        warps.check_mode(self.mode)

    def apply(self, volume: Volume) -> Volume:
        draws, axes = volume.scope.draws, np.array(spatial_axes(volume, "axes", self.axes))
        axis = axes[draws.integers("axis", 0, len(axes) - 1)[0]]
        factor = draws.uniform("factor", *pair("downsampling", self.downsampling))[0]
        ratio = np.where(np.arange(volume.ndim)[:, None] == axis, factor, 1)
        shape, few = volume.shape, np.maximum(volume.shape / ratio, 1).astype(np.int64)
        thin = warps.affine_warp(volume, warps.coarser_grid(shape, few, ratio), False, None, precise=True)
        thin = thin.moved(volume.on_all_axes(few, 1), None)
        result = warps.affine_warp(
            thin, warps.coarser_grid(few, shape, 1 / ratio), warps.blends(volume, self.mode), None
        )
        return replace(result, extent=volume.extent, history=volume.history).noted(axis=axis, downsampling=factor)


class RandAnisotropyd(DictForm, form=RandAnisotropy, per_key="mode"): ...
