"""Random changes of brightness, and noise."""

from __future__ import annotations

from dataclasses import KW_ONLY

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, interval, numbers, require, unsupported
from gpuload.transforms.base import DictForm, DType, RandomTransform


def shifted(volume: Volume, offset: Array | Struct, safe: bool) -> Volume:
    """Keeps the type. With `safe`, values stop at its ends and do not wrap around."""
    dtype = volume.dtype
    if dtype.is_floating_point or dtype == torch.bool or not safe:
        return pointwise.apply(volume, pointwise.scale(1, offset), dtype)
    moved = pointwise.apply(volume, pointwise.scale(1, offset), dtype, exact=True)
    return pointwise.apply(moved, pointwise.clip(torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype)


class RandScaleIntensity(RandomTransform):
    """Multiplies by 1 + a factor drawn from `factors`."""

    factors: Interval
    prob: float = 0.1
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        interval("factors", self.factors)

    @property
    def needs_channel_axis(self) -> bool:
        return self.channel_wise

    def apply(self, volume: Volume) -> Volume:
        count = volume.channels if self.channel_wise else 1
        factor = volume.scope.draws.uniform("factor", *interval("factors", self.factors), count)
        return pointwise.apply(volume.noted(factor=factor), pointwise.scale(1 + factor), self.output_dtype(volume))

    def drawn_or_not(self, volume: Volume) -> Volume:
        return pointwise.cast(volume, self.output_dtype(volume))


class RandScaleIntensityd(DictForm, form=RandScaleIntensity): ...


class RandShiftIntensity(RandomTransform):
    """Adds an offset drawn from `offsets`."""

    offsets: Interval
    safe: bool = False
    prob: float = 0.1
    channel_wise: bool = False

    def check(self) -> None:
        interval("offsets", self.offsets)

    @property
    def needs_channel_axis(self) -> bool:
        return self.channel_wise

    def apply(self, volume: Volume) -> Volume:
        count = volume.channels if self.channel_wise else 1
        offset = volume.scope.draws.uniform("offset", *interval("offsets", self.offsets), count)
        return shifted(volume.noted(offset=offset), offset, self.safe)


class _ShiftKey(RandShiftIntensity):
    _: KW_ONLY
    factor_key: None = None
    meta_keys: None = None
    meta_key_postfix: str = "meta_dict"

    def check(self) -> None:
        super().check()
        unsupported(self, factor_key=None, meta_keys=None, meta_key_postfix="meta_dict")


class RandShiftIntensityd(
    DictForm, form=_ShiftKey, order="offsets safe factor_key meta_keys meta_key_postfix prob channel_wise"
): ...


class RandGaussianNoise(RandomTransform):
    """Adds noise, the same to all keys. Its deviation is drawn from 0..`std`, or is `std` with `sample_std=False`."""

    prob: float = 0.1
    mean: float = 0.0
    std: float = 0.1
    dtype: DType = np.float32
    sample_std: bool = True

    def check(self) -> None:
        numbers(mean=self.mean, std=self.std)
        require(self.std >= 0, f"std must not be negative, got {self.std!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        std = volume.scope.draws.uniform("std", 0, self.std)[0] if self.sample_std else f32(self.std)
        noise = Struct(
            "GaussianNoise", costly=True, mean=f32(self.mean), std=f32(std), bits=pointwise.voxel_bits(volume, "noise")
        )
        return pointwise.paint(volume.noted(std=std), noise, self.output_dtype(volume))


class RandGaussianNoised(
    DictForm, form=RandGaussianNoise, order="prob mean std dtype allow_missing_keys sample_std"
): ...
