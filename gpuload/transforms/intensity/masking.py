"""Replacing some values and keeping the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import torch

from gpuload.primitives import pointwise
from gpuload.primitives.importing import imported
from gpuload.primitives.items import Key, column, is_image
from gpuload.primitives.output import tensors_of
from gpuload.primitives.structs import Struct, f64
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import numbers, require
from gpuload.transforms.base import ArrayTransform, DictForm
from gpuload.transforms.own import marks_of, name_of
from gpuload.transforms.spatial.foreground import is_positive


class SignalFillEmpty(ArrayTransform):
    """Replaces NaN by `replacement`, and infinities by the ends of the type's range."""

    replacement: float = 0.0

    def check(self) -> None:
        numbers(replacement=self.replacement)

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def may_remove_nan(self) -> bool:
        return True

    def apply(self, volume: Volume) -> Volume:
        dtype = volume.dtype
        if not dtype.is_floating_point:
            return volume.changed()
        function = Struct("FillNotFinite", replacement=f64(self.replacement), largest=f64(torch.finfo(dtype).max))
        filled = pointwise.apply(volume, function, dtype)
        return filled if volume.scope.mask is not None else filled.but(may_have_nan=False)


class SignalFillEmptyd(DictForm, form=SignalFillEmpty, order="allow_missing_keys replacement"): ...


class ThresholdIntensity(ArrayTransform):
    """Keeps the values above `threshold` (or below, with `above=False`), and sets the rest to `cval`."""

    threshold: float
    above: bool = True
    cval: float = 0.0

    def check(self) -> None:
        numbers(threshold=self.threshold, cval=self.cval)

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def may_remove_nan(self) -> bool:
        return True

    def apply(self, volume: Volume) -> Volume:
        sign = f64(1 if self.above else -1)
        function = Struct("KeepBeyond", limit=f64(self.threshold), sign=sign, fill=f64(self.cval))
        return pointwise.apply(volume, function, volume.dtype)


class ThresholdIntensityd(DictForm, form=ThresholdIntensity): ...


class MaskIntensity(ArrayTransform):
    """Sets to 0 what `select_fn` does not pick in `mask_data`, which has one channel or as many as the image."""

    call_order = ("mask_data",)

    mask_data: Any = None
    select_fn: Callable[[Any], Any] = is_positive

    def check(self) -> None:
        require(self.mask_data is None or is_image(self.mask_data), "mask_data must be an array with a channel axis")
        require(callable(self.select_fn), f"select_fn must be callable, got {self.select_fn!r}")

    @property
    def is_cacheable(self) -> bool:
        return self.select_fn is is_positive or "deterministic" in marks_of(self.select_fn)

    @property
    def fallback(self) -> str | None:
        return None if self.select_fn is is_positive else f"its select_fn, {name_of(self.select_fn)}, is your own"

    def may_remove_nan(self) -> bool:
        return True

    def mask_in(self, trace: Trace) -> Volume:
        if self.mask_data is None:
            raise ValueError("mask_data must be given, when the transform is built or when it is called")
        return trace.constant(self.mask_data)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key in steps:
            trace[key] = self._masked(trace[key], self.mask_in(trace))

    def _masked(self, volume: Volume, mask: Volume) -> Volume:
        if self.select_fn is is_positive:
            kept = pointwise.compare(mask, ">", 0).but(may_have_nan=False)
            return pointwise.combine(volume, kept, Struct("KeepWhere", fill=f64(0)), volume.dtype)
        with mask.scope.setting.own_code.held("threads" in marks_of(self.select_fn)):
            picked = column(map(self.select_fn, tensors_of(mask)))
        weights = imported(mask.scope, mask.key, picked, [None] * len(picked), ["select_fn's result"] * len(picked))
        return pointwise.combine(volume, weights, Struct("Weighted"), volume.dtype)


class _MaskByKey(MaskIntensity):
    _: KW_ONLY
    mask_key: Key = None

    def check(self) -> None:
        super().check()
        require((self.mask_data is None) != (self.mask_key is None), "give either mask_data or mask_key")

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return () if self.mask_key is None else (self.mask_key,)

    def mask_in(self, trace: Trace) -> Volume:
        return super().mask_in(trace) if self.mask_key is None else trace[self.mask_key]


class MaskIntensityd(DictForm, form=_MaskByKey, order="mask_data mask_key select_fn"): ...
