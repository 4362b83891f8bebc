"""Steps that follow a smooth random field: a few random points, interpolated to the size of the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuload.backend import check_device
from gpuload.core.dtypes import as_dtype
from gpuload.primitives import geometry, pointwise
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.reduce import statistics
from gpuload.primitives.resample import Resizing, Sampler, deform, resize
from gpuload.primitives.structs import Struct
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, as_tuple, interval, option, pair, per_axis, require, whole_numbers
from gpuload.transforms.base import DictForm, DType, RandomTransform
from gpuload.transforms.spatial.elastic import random_field
from gpuload.transforms.spatial.resize import MODES
from gpuload.transforms.spatial.sampling import check_modes, require_plane_or_volume, sampler
from gpuload.transforms.utility.types import Place, sent_to


class _FollowsField(RandomTransform):
    """The field is `rand_size` random points, with `pad` neutral ones around them, resized to `spatial_size`."""

    spatial_size: Sequence[int]
    rand_size: Sequence[int]
    pad: int = 0

    @property
    def interpolation(self) -> str:
        name = "field_mode" if "field_mode" in self.arguments else "mode"
        return MODES[option(name, self.arguments[name], MODES)]

    def check(self) -> None:
        whole_numbers("spatial_size", self.spatial_size, least=1)
        whole_numbers("rand_size", self.rand_size, least=1)
        whole_numbers("pad", [self.pad], least=0)
        axes = len(as_tuple(self.spatial_size))
        require(axes == len(as_tuple(self.rand_size)), "spatial_size and rand_size differ in length")
        blends = self.interpolation in ("Linear", "Cubic")
        require(blends or not self.arguments["align_corners"], "align_corners=True needs a linear or cubic mode")
        check_device(self.arguments["device"])

    def points(self, like: Volume, channels: int, low: float, high: float, neutral: float) -> Volume:
        size = np.broadcast_to(per_axis(like, "rand_size", self.rand_size).astype(np.int64), like.shape.shape)
        require_size_fits(like, size, "Is rand_size right?")
        drawn = random_field(like, size, np.array([(high - low) / 2]), normal=False).but(channels=channels)
        drawn = pointwise.apply(drawn, pointwise.scale(1, (high + low) / 2))
        return geometry.pad(drawn, np.full((like.ndim, 1), self.pad), size + 2 * self.pad, value=neutral)

    def field(self, like: Volume, channels: int, low: float, high: float, neutral: float) -> Volume:
        """As in MONAI, it is stretched until it spans the same range as its points."""
        points, before = statistics(self.points(like, channels, low, high, neutral))
        shape = per_axis(like, "spatial_size", self.spatial_size).astype(np.int64)
        require_size_fits(points, shape, "Is spatial_size right?")
        how = Resizing.whole(points, shape, bool(self.arguments["align_corners"]))
        field, now = statistics(resize(points, how, Sampler(self.interpolation, "Border")))
        field = pointwise.apply(field, Struct("RestoreRange", now=now.found, before=before.found))
        return replace(field, node=field.active)


class _Adjusting(_FollowsField):
    mode: str = "area"
    align_corners: bool | None = None
    prob: float = 0.1

    def _range(self) -> tuple[float, float]:
        gamma = self.arguments["gamma"]
        low, high = pair("gamma", gamma) if len(as_tuple(gamma)) > 1 else (0.5, gamma)
        require(low < high, f"gamma must be a pair of different numbers, or a number above 0.5, got {gamma!r}")
        return low, high

    def check(self) -> None:
        super().check()
        self._range()

    def gammas(self, volume: Volume) -> Volume:
        """As in MONAI, the field is taken in the image's type, so an integer image sees whole numbers."""
        volume.require(
            (volume.shape == per_axis(volume, "spatial_size", self.spatial_size)).all(axis=0),
            lambda row: f"its size {volume.shape[:, row].tolist()} is not the spatial_size {list(self.spatial_size)}",
        )
        return pointwise.cast(self.field(volume, 1, *self._range(), neutral=1), volume.dtype)


class RandSmoothFieldAdjustIntensity(_Adjusting):
    """Multiplies by a smooth field of factors from `gamma`. The image must have the size `spatial_size`."""

    gamma: Interval = (0.1, 1.0)
    device: Place = None

    def apply(self, volume: Volume) -> Volume:
        return sent_to(pointwise.combine(volume, self.gammas(volume), Struct("Weighted"), volume.dtype), self.device)


class RandSmoothFieldAdjustIntensityd(DictForm, form=RandSmoothFieldAdjustIntensity, per_key="mode"): ...


class RandSmoothFieldAdjustContrast(_Adjusting):
    """Adjusts the contrast by a smooth field of powers from `gamma`. The image must have the size `spatial_size`."""

    gamma: Interval = (0.5, 4.5)
    device: Place = None

    def check(self) -> None:
        super().check()
        require(self._range()[0] >= 0, f"gamma must not be negative, got {self.gamma!r}")

    def apply(self, volume: Volume) -> Volume:
        volume, found = statistics(volume)
        dtype = volume.dtype if volume.dtype.is_floating_point else torch.float32
        result = pointwise.combine(volume, self.gammas(volume), Struct("GammaField", statistics=found.found), dtype)
        return sent_to(result, self.device)


class RandSmoothFieldAdjustContrastd(DictForm, form=RandSmoothFieldAdjustContrast, per_key="mode"): ...


class RandSmoothDeform(_FollowsField):
    """Resamples to `spatial_size`, with each voxel moved by a smooth field from `def_range`, where 2 spans the image.

    The image keeps its type and its affine.
    """

    field_mode: str = "area"
    align_corners: bool | None = None
    prob: float = 0.1
    def_range: Interval = 1.0
    grid_dtype: DType = torch.float32
    grid_mode: str = "nearest"
    grid_padding_mode: str = "border"
    grid_align_corners: bool | None = False
    device: Place = None

    def check(self) -> None:
        super().check()
        check_modes(self.grid_mode, self.grid_padding_mode)
        low, high = interval("def_range", self.def_range)
        require(low < high, f"def_range must not be empty, got {self.def_range!r}")
        require(as_dtype(self.grid_dtype) == torch.float32, f"grid_dtype must be float32, got {self.grid_dtype!r}")

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        field = self.field(volume, volume.ndim, *interval("def_range", self.def_range), neutral=0)
        corners = bool(self.grid_align_corners)
        steps = np.maximum(per_axis(volume, "spatial_size", self.spatial_size) - 1, 1)
        matrix: Any = np.zeros((volume.ndim, volume.ndim + 1, volume.scope.count))
        matrix[range(volume.ndim), range(volume.ndim)] = (volume.shape - corners) / steps
        matrix[:, -1] = 0 if corners else -0.5
        in_voxels = pointwise.apply(field, pointwise.scale(steps / 2))
        result = deform(volume, matrix, in_voxels, sampler(volume, self.grid_mode, self.grid_padding_mode, corners))
        if volume.dtype != result.dtype:
            result = pointwise.typed(result, volume, volume.dtype, exact=False)
        return sent_to(result, self.device)


class RandSmoothDeformd(DictForm, form=RandSmoothDeform, per_key="field_mode grid_mode"): ...
