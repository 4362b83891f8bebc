"""Bringing intensities onto a common scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuload.primitives import pointwise
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import numbers, require
from gpuload.transforms.base import ArrayTransform, DictForm, DType


class ScaleIntensity(ArrayTransform):
    """Maps the image's range to `minv`..`maxv`. With both None, multiplies by 1 + `factor`."""

    minv: float | None = 0.0
    maxv: float | None = 1.0
    factor: float | None = None
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        numbers(optional=True, minv=self.minv, maxv=self.maxv, factor=self.factor)
        require(self.factor is None or (self.minv, self.maxv) == (None, None), "factor needs minv=None and maxv=None")

    def apply(self, volume: Volume) -> Volume:
        if self.minv is None and self.maxv is None:
            return pointwise.apply(volume, pointwise.scale(1 + (self.factor or 0)), self.output_dtype(volume))
        low, high = (0, 1) if self.minv is None or self.maxv is None else (self.minv, self.maxv)
        volume, found = statistics(volume, self.channel_wise)
        flat_gain = f32(1 if self.minv is None else self.minv)
        function = Struct(
            "StretchRange", to=f32(low), to_span=f32(high - low), flat_gain=flat_gain, statistics=found.found
        )
        return pointwise.apply(volume, function, self.output_dtype(volume))


class ScaleIntensityd(DictForm, form=ScaleIntensity): ...


class ScaleIntensityRange(ArrayTransform):
    """Maps `a_min`..`a_max` to `b_min`..`b_max`, and clips to that if asked."""

    a_min: float
    a_max: float
    b_min: float | None = None
    b_max: float | None = None
    clip: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        numbers(a_min=self.a_min, a_max=self.a_max)
        numbers(optional=True, b_min=self.b_min, b_max=self.b_max)
        require(not self.clip or (self.b_min, self.b_max) != (None, None), "clip=True needs b_min or b_max")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        dtype = self.output_dtype(volume)
        if self.a_min == self.a_max:
            return pointwise.apply(volume, pointwise.scale(1, (self.b_min or 0) - self.a_min), dtype)
        low, high = (0, 1) if self.b_min is None or self.b_max is None else (self.b_min, self.b_max)
        ends = {"from": self.a_min, "span": self.a_max - self.a_min, "to": low, "to_span": high - low}
        stretch = Struct("Stretch", **{name: f32(value) for name, value in ends.items()})
        if not self.clip:
            return pointwise.apply(volume, stretch, dtype)
        return pointwise.apply(pointwise.apply(volume, stretch), pointwise.clip(self.b_min, self.b_max), dtype)


class ScaleIntensityRanged(DictForm, form=ScaleIntensityRange): ...


class NormalizeIntensity(ArrayTransform):
    """Subtracts the mean and divides by the deviation, or by the numbers given (one, or one for each channel)."""

    subtrahend: Any = None
    divisor: Any = None
    nonzero: bool = False
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        for name in ("subtrahend", "divisor"):
            if (given := getattr(self, name)) is not None:
                values = np.asarray(given, float)
                per_channel = values.size == values.shape[0] if values.ndim else True
                require(per_channel and np.isfinite(values).all(), f"{name} must be a number, or one for each channel")
                is_list = values.ndim == 1 and values.size > 1
                require(self.channel_wise or not is_list, f"a {name} for each channel needs channel_wise=True")

    @property
    def needs_channel_axis(self) -> bool:
        return self.channel_wise or any(np.asarray(given).size > 1 for given in (self.subtrahend, self.divisor))

    def _given(self, volume: Volume, name: str) -> Any:
        if getattr(self, name) is None:
            return None
        values = np.asarray(getattr(self, name), float).reshape(-1, 1)
        fits = len(values) in (1, volume.channels)
        volume.require(fits, lambda _: f"it has {volume.channels} channels, but {name} has {len(values)}")
        return values

    def apply(self, volume: Volume) -> Volume:
        less, by = self._given(volume, "subtrahend"), self._given(volume, "divisor")
        fields = {name: pointwise.per_channel(v) for name, v in (("less", less), ("by", by)) if v is not None}
        if len(fields) < 2:
            volume, found = statistics(volume, self.channel_wise, self.nonzero)
            fields = {"less": found.mean, "by": found.deviation} | fields
            if volume.scope.setting.keeps_details:
                mean, deviation, *_ = found.read(volume)
                less, by = mean if less is None else less, deviation if by is None else by
        if less is not None and by is not None:
            volume = volume.noted(subtrahend=less, divisor=np.where(by == 0, 1, by))
        function = Struct("Normalize", nonzero=i32(self.nonzero), subtrahend=fields["less"], divisor=fields["by"])
        return pointwise.apply(volume, function, self.output_dtype(volume))


class NormalizeIntensityd(DictForm, form=NormalizeIntensity): ...
