"""Changes of brightness."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Self

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array, Struct, f64
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, interval, numbers
from gpuload.transforms.base import ArrayTransform, DictForm, DType, RandomTransform

_PER_KEY = "factor_key meta_keys meta_key_postfix"


def shifted(volume: Volume, offset: Array | Struct, safe: bool) -> Volume:
    """Keeps the type. With `safe`, values stop at its ends and do not wrap around."""
    dtype = volume.dtype
    if dtype.is_floating_point or dtype == torch.bool or not safe:
        return pointwise.apply(volume, pointwise.scale(1, offset), dtype)
    moved = pointwise.apply(volume, pointwise.scale(1, offset), dtype, exact=True)
    return pointwise.apply(moved, pointwise.clip(torch.iinfo(dtype).min, torch.iinfo(dtype).max), dtype)


def _meta_keys(step: _ShiftKey | _RandShiftKey, key: Key) -> Sequence[Key]:
    return () if step.factor_key is None else (step.meta_keys or f"{key}_{step.meta_key_postfix}",)


def _factors(step: _ShiftKey | _RandShiftKey, trace: Trace, key: Key) -> Array:
    """Each row's `factor_key` in the dict beside the image, and 1 where there is none."""
    for name in _meta_keys(step, key):
        if name in trace and not isinstance(dicts := trace.values[name], Volume):
            return f64([1 if (factor := meta.get(step.factor_key)) is None else float(factor) for meta in dicts])
    return f64(1)


class ShiftIntensity(ArrayTransform):
    """Adds `offset`, and keeps the type. With `safe`, whole numbers stop at its ends and do not wrap around."""

    call_order = ("offset",)

    offset: float
    safe: bool = False

    def check(self) -> None:
        numbers(offset=self.offset)

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume, factor: Array | float = 1) -> Volume:
        return shifted(volume, f64(self.offset) * factor, self.safe)


class _ShiftKey(ShiftIntensity):
    _: KW_ONLY
    factor_key: str | None = None
    meta_keys: Key = None
    meta_key_postfix: str = "meta_dict"

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return _meta_keys(self, key)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key, step in steps.items():
            trace[key] = step.apply(trace.raw(key), _factors(step, trace, key))


class ShiftIntensityd(DictForm, form=_ShiftKey, per_key=_PER_KEY, order=f"offset safe {_PER_KEY}"): ...


class RandScaleIntensity(RandomTransform):
    """Multiplies by 1 + a factor drawn from `factors`."""

    factors: Interval
    prob: float = 0.1
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        interval("factors", self.factors)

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

    def apply(self, volume: Volume, factor: Array | float = 1) -> Volume:
        count = volume.channels if self.channel_wise else 1
        offset = volume.scope.draws.uniform("offset", *interval("offsets", self.offsets), count) * factor
        return shifted(volume.noted(offset=offset), offset, self.safe)


class _RandShiftKey(RandShiftIntensity):
    _: KW_ONLY
    factor_key: str | None = None
    meta_keys: Key = None
    meta_key_postfix: str = "meta_dict"

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return _meta_keys(self, key)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        with trace.scope.only(trace.draws.bernoulli(self.prob)):
            for key, step in steps.items():
                volume = trace[key] if self.channel_wise else trace.raw(key)
                trace[key] = step.apply(volume, _factors(step, trace, key))


class RandShiftIntensityd(
    DictForm,
    form=_RandShiftKey,
    per_key=_PER_KEY,
    order="offsets safe factor_key meta_keys meta_key_postfix prob channel_wise",
): ...
