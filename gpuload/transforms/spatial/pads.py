"""Padding."""

from __future__ import annotations

from dataclasses import KW_ONLY

import numpy as np

from gpuload.primitives import geometry
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Sizes, numbers, option, require, size_or_own, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm


class Padding(ArrayTransform):
    """For transforms with a padding `mode`. A constant is given as torch's `value` or NumPy's `constant_values`."""

    _: KW_ONLY
    value: float | None = None
    constant_values: float | None = None

    def check(self) -> None:
        numbers(optional=True, value=self.value, constant_values=self.constant_values)
        given = [fill for fill in (self.value, self.constant_values) if fill is not None]
        require(len(given) <= (self.padding[0] == "constant"), "one value to pad with goes with mode='constant' only")

    @property
    def padding(self) -> tuple[str, float]:
        return option("mode", self.arguments["mode"], geometry.PADDINGS), self.value or self.constant_values or 0

    def padded(self, volume: Volume, size: Array, method: str) -> Volume:
        """To at least `size`. The odd voxel goes at the end."""
        size = np.maximum(size, volume.shape)
        share = (size - volume.shape) // 2 if padding_method(method) == "symmetric" else np.zeros_like(size)
        return geometry.pad(volume, share, size, *self.padding)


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
