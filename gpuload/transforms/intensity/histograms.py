"""Changes that follow the distribution of an image's values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Any, Self

import numpy as np
import torch

from gpuload.core.dtypes import as_dtype
from gpuload.primitives import histogram, pointwise
from gpuload.primitives.items import Key, is_image
from gpuload.primitives.reduce import assert_finite, statistics
from gpuload.primitives.structs import Struct, f32, f64, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, numbers, require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, DType, RandomTransform


def _check_percentages(**values: float | None) -> None:
    for name, value in values.items():
        require(value is None or 0 <= value <= 100, f"{name} must be between 0 and 100, got {value!r}")


class ScaleIntensityRangePercentiles(ArrayTransform):
    """Maps the percentiles `lower` and `upper` to `b_min` and `b_max`, or with `relative` to those shares of them."""

    lower: float = field()  # type: ignore[assignment]  # hides the method on instances only
    upper: float
    b_min: float | None
    b_max: float | None
    clip: bool = False
    relative: bool = False
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        numbers(lower=self.lower, upper=self.upper)
        numbers(optional=True, b_min=self.b_min, b_max=self.b_max)
        _check_percentages(lower=self.lower, upper=self.upper)
        require(not self.relative or None not in (self.b_min, self.b_max), "relative=True needs b_min and b_max")
        require(not self.clip or (self.b_min, self.b_max) != (None, None), "clip=True needs b_min or b_max")

    def apply(self, volume: Volume) -> Volume:
        b_min, b_max = self.b_min, self.b_max
        if self.relative and b_min is not None and b_max is not None:
            b_min, b_max = [b_min + (b_max - b_min) * share / 100 for share in (self.lower, self.upper)]
        to, end = (0, 1) if b_min is None or b_max is None else (b_min, b_max)
        floor = b_min if self.clip and b_min is not None else -np.inf
        ceiling = b_max if self.clip and b_max is not None else np.inf
        volume, found = histogram.percentiles(volume, self.lower, self.upper, self.channel_wise)
        targets = {"to": to, "to_span": end - to, "flat": b_min or 0, "floor": floor, "ceiling": ceiling}
        fields = {name: f32(value) for name, value in targets.items()}
        function = Struct("StretchBetween", **fields, low=found.low, high=found.high)
        return pointwise.apply(volume, function, self.output_dtype(volume))


class ScaleIntensityRangePercentilesd(DictForm, form=ScaleIntensityRangePercentiles): ...


class ClipIntensityPercentiles(ArrayTransform):
    """Clips to the percentiles `lower` and `upper`, smoothly if given a `sharpness_factor`. Keeps the image's type.

    With `return_clipping_values`, the two limits are read back into the step's record in `gpuload.metadata`.
    """

    lower: float | None = field()  # type: ignore[assignment]
    upper: float | None
    sharpness_factor: float | None = None
    channel_wise: bool = False
    return_clipping_values: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        lower, upper, sharpness = self.lower, self.upper, self.sharpness_factor
        numbers(optional=True, lower=lower, upper=upper, sharpness_factor=sharpness)
        _check_percentages(lower=lower, upper=upper)
        require((lower, upper) != (None, None), "lower and upper cannot both be None")
        require(lower is None or upper is None or lower <= upper, f"lower={lower!r} lies above upper={upper!r}")
        require(sharpness is None or sharpness > 0, f"sharpness_factor must be above 0, got {sharpness!r}")
        in_float32 = self.dtype is not None and as_dtype(self.dtype) == torch.float32
        require(in_float32, f"the limits are worked out in float32, the only dtype supported, got {self.dtype!r}")

    def apply(self, volume: Volume) -> Volume:
        upper = 100 if self.upper is None else self.upper
        volume, found = histogram.percentiles(volume, self.lower or 0, upper, self.channel_wise)
        if self.return_clipping_values:
            volume = volume.noted(clipping_values=found.read(volume))
        low = pointwise.per_channel(-np.inf) if self.lower is None else found.low
        high = pointwise.per_channel(np.inf) if self.upper is None else found.high
        if self.sharpness_factor is None:
            return pointwise.apply(volume, Struct("ClipBetween", low=low, high=high), volume.dtype)
        soft = Struct("SoftClipBetween", costly=True, sharpness=f32(self.sharpness_factor), low=low, high=high)
        return pointwise.apply(volume, soft, volume.dtype)


class ClipIntensityPercentilesd(
    DictForm, form=ClipIntensityPercentiles, order="lower upper sharpness_factor channel_wise dtype"
): ...


class HistogramNormalize(ArrayTransform):
    """Equalises the histogram of the image, or of its voxels in `mask`, over `min` to `max`."""

    call_order = ("mask",)

    num_bins: int = 256
    min: float = 0
    max: float = 255
    mask: Any = None
    dtype: DType = np.float32

    def check(self) -> None:
        whole_numbers("num_bins", self.num_bins, least=2)
        most = histogram.MOST_BINS
        require(self.num_bins <= most, f"num_bins up to {most} are supported, got {self.num_bins!r}")
        numbers(min=self.min, max=self.max)
        require(self.mask is None or is_image(self.mask), "mask must be an array of the image's shape")

    def mask_in(self, trace: Trace) -> Volume | None:
        return None if self.mask is None else trace.constant(self.mask)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key in steps:
            mask = self.mask_in(trace)
            counted = volume = assert_finite(trace.raw(key) if mask is None else trace[key]).cheap()
            if mask is not None:
                blanked = pointwise.combine(volume, mask, Struct("KeepWhere", fill=f64(np.nan)))
                counted = blanked.but(dtype=volume.dtype if volume.dtype.is_floating_point else torch.float64)
            function = histogram.equalizer(counted.but(may_have_nan=False), int(self.num_bins), self.min, self.max)
            trace[key] = pointwise.apply(volume, function, self.output_dtype(volume))


class _NormalizeByKey(HistogramNormalize):
    _: KW_ONLY
    mask_key: Key = None

    def check(self) -> None:
        super().check()
        require(self.mask is None or self.mask_key is None, "give either mask or mask_key, not both")

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return () if self.mask_key is None else (self.mask_key,)

    def mask_in(self, trace: Trace) -> Volume | None:
        return super().mask_in(trace) if self.mask_key is None else trace[self.mask_key]


class HistogramNormalized(DictForm, form=_NormalizeByKey, order="num_bins min max mask mask_key dtype"): ...


class RandHistogramShift(RandomTransform):
    """Bends the range along a rising curve through `num_control_points` (a number or a range) drawn points."""

    num_control_points: Sequence[int] | int = 10
    prob: float = 0.1

    def check(self) -> None:
        counts = self.num_control_points
        whole_numbers("num_control_points", counts, least=3)
        require(len(as_tuple(counts)) in (1, 2), f"num_control_points must be a number or a pair, got {counts!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        draws, counts = volume.scope.draws, [int(count) for count in as_tuple(self.num_control_points)]
        count = draws.integers("count", min(counts), max(counts))[0]
        shares, levels = draws.uniform("levels", count=max(counts)), np.zeros((max(counts), len(count)))
        for point in range(1, max(counts)):  # each lies between the one before and the next one's even place
            drawn = levels[point - 1] + shares[point] * ((point + 1) / (count - 1) - levels[point - 1])
            levels[point] = np.where(point < count - 1, drawn, 1)
        volume, found = statistics(volume.noted(count=count, levels=levels))
        fields = {"count": i32(count), "levels": f32(levels)}
        function = Struct("BendRange", len(levels), costly=True, **fields, statistics=found.found)
        return pointwise.apply(volume, function, volume.dtype)


class RandHistogramShiftd(DictForm, form=RandHistogramShift): ...
