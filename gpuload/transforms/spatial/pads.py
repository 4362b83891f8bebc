"""Padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, Self

import numpy as np

from gpuload.primitives import geometry, margins
from gpuload.primitives.items import Key
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Sizes, as_tuple, numbers, option, per_axis, require, size_or_own, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm


class Padding(ArrayTransform):
    """For transforms with a padding `mode`. A constant is given as torch's `value` or NumPy's `constant_values`."""

    _: KW_ONLY
    value: float | None = None
    constant_values: float | None = None

    mode_argument: ClassVar[str] = "mode"
    padding_modes: ClassVar[tuple[str, ...]] = (*geometry.PADDINGS, *margins.MODES)

    def check(self) -> None:
        numbers(optional=True, value=self.value, constant_values=self.constant_values)
        given = [fill for fill in (self.value, self.constant_values) if fill is not None]
        require(
            len(given) <= (self.padding[0] == "constant"),
            f"one value to pad with goes with {self.mode_argument}='constant' only",
        )

    @property
    def padding(self) -> tuple[str, float]:
        mode = option(self.mode_argument, getattr(self, self.mode_argument), self.padding_modes)
        return mode, self.value or self.constant_values or 0

    def grown(self, volume: Volume, before: Array, size: Array) -> Volume:
        """To `size`, with `before` new voxels in front on each axis."""
        require_size_fits(volume, size, f"Are the arguments of {self.name} right?", volume.dtype.itemsize)
        mode, value = self.padding
        if mode in margins.MODES:
            return margins.pad(volume, before, size, mode)
        return geometry.pad(volume, before, size, mode, value)

    def padded(self, volume: Volume, size: Array, method: str) -> Volume:
        """To at least `size`. The odd voxel goes at the end."""
        size = np.maximum(size, volume.shape)
        share = (size - volume.shape) // 2 if padding_method(method) == "symmetric" else np.zeros_like(size)
        return self.grown(volume, share, size)


def padding_method(method: str) -> str:
    return option("method", method, ("symmetric", "end"))


class SpatialPad(Padding):
    """Pads each axis that is shorter than `spatial_size`. Never crops."""

    spatial_size: Sizes
    method: str = "symmetric"
    mode: str = "constant"
    lazy: bool = False

    def check(self) -> None:
        super().check()
        padding_method(self.method)
        whole_numbers("spatial_size", self.spatial_size, optional=True)

    def apply(self, volume: Volume) -> Volume:
        return self.padded(volume, size_or_own(volume, "spatial_size", self.spatial_size), self.method)


class SpatialPadd(DictForm, form=SpatialPad, per_key="mode"): ...


class BorderPad(Padding):
    """Adds `spatial_border` voxels at the ends: one number for all, one for each axis, or two for each axis."""

    spatial_border: Sequence[int] | int
    mode: str = "constant"
    lazy: bool = False

    def check(self) -> None:
        super().check()
        whole_numbers("spatial_border", self.spatial_border)

    def apply(self, volume: Volume) -> Volume:
        widths = np.maximum(np.array(as_tuple(self.spatial_border), np.int64), 0)
        if len(widths) == 2 * volume.ndim:
            before, after = widths[::2, None], widths[1::2, None]
        else:
            before = after = per_axis(volume, "spatial_border", widths.tolist())
        return self.grown(volume, before, before + volume.shape + after)


class BorderPadd(DictForm, form=BorderPad, per_key="mode"): ...


class DivisiblePad(Padding):
    """Pads each axis to the next multiple of `k`. An axis whose `k` is not above 0 is left alone."""

    k: Sequence[int] | int
    mode: str = "constant"
    method: str = "symmetric"
    lazy: bool = False

    def check(self) -> None:
        super().check()
        padding_method(self.method)
        whole_numbers("k", self.k, optional=True)

    def apply(self, volume: Volume) -> Volume:
        k = np.maximum(per_axis(volume, "k", self.k).astype(np.int64), 1)
        return self.padded(volume, volume.shape + -volume.shape % k, self.method)


class DivisiblePadd(DictForm, form=DivisiblePad, per_key="mode"): ...


def centre_start(lengths: Array, size: Array) -> Array:
    """Where a crop of `size` begins that shares its middle voxel with `lengths`."""
    return np.asarray(np.maximum(lengths // 2 - size // 2, 0))


def centre_crop(volume: Volume, size: Array) -> Volume:
    return geometry.crop(volume, centre_start(volume.shape, size), np.minimum(size, volume.shape))


class ResizeWithPadOrCrop(Padding):
    """Gives `spatial_size` by cutting the longer axes about their centre and padding the shorter ones."""

    spatial_size: Sizes
    method: str = "symmetric"
    mode: str = "constant"
    lazy: bool = False

    call_order = ("mode",)

    def check(self) -> None:
        super().check()
        padding_method(self.method)
        whole_numbers("spatial_size", self.spatial_size, optional=True)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        geometry.require_label_fits([trace[key] for key in steps])
        super().lower_keys(trace, steps)

    def apply(self, volume: Volume) -> Volume:
        size = size_or_own(volume, "spatial_size", self.spatial_size)
        return self.padded(centre_crop(volume, size), size, self.method)


class ResizeWithPadOrCropd(
    DictForm, form=ResizeWithPadOrCrop, per_key="mode", order="spatial_size mode allow_missing_keys method"
): ...
