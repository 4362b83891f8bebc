"""Changes of contrast, measured by the image's own range, mean or deviation."""

from __future__ import annotations

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, interval, is_number, numbers, pair, require
from gpuload.transforms.base import ArrayTransform, DictForm, DType, RandomTransform


def gamma_corrected(volume: Volume, gamma: Array | float, invert: bool, retain_stats: bool) -> Volume:
    dtype = volume.dtype if volume.dtype.is_floating_point else torch.float32
    volume, before = statistics(volume)
    curve = Struct("GammaCurve", costly=True, gamma=f32(gamma), sign=f32(-1 if invert else 1), statistics=before.found)
    volume = pointwise.apply(volume, curve, dtype)
    if not retain_stats:
        return volume
    volume, now = statistics(volume)
    return pointwise.apply(volume, Struct("RestoreMoments", now=now.found, before=before.found), dtype)


class AdjustContrast(ArrayTransform):
    """Raises the range, or its negative, to the power `gamma`. `retain_stats` restores the mean and deviation."""

    call_order = ("gamma",)

    gamma: float
    invert_image: bool = False
    retain_stats: bool = False

    def check(self) -> None:
        require(is_number(self.gamma) and self.gamma >= 0, f"gamma must be a number from 0 up, got {self.gamma!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        return gamma_corrected(volume, self.gamma, self.invert_image, self.retain_stats)


class AdjustContrastd(DictForm, form=AdjustContrast): ...


class RandAdjustContrast(RandomTransform):
    """AdjustContrast with a power drawn from the pair `gamma`, or from 0.5 up to a single number."""

    prob: float = 0.1
    gamma: Interval = (0.5, 4.5)
    invert_image: bool = False
    retain_stats: bool = False

    def _range(self) -> tuple[float, float]:
        return pair("gamma", (0.5, self.gamma) if is_number(self.gamma) else self.gamma)

    def check(self) -> None:
        low, high = self._range()
        require(low >= 0, f"gamma must not be negative, got {self.gamma!r}")
        require(high > 0.5 or not is_number(self.gamma), f"a single gamma must be above 0.5, got {self.gamma!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        gamma = volume.scope.draws.uniform("gamma", *self._range())[0]
        return gamma_corrected(volume.noted(gamma=gamma), gamma, self.invert_image, self.retain_stats)


class RandAdjustContrastd(DictForm, form=RandAdjustContrast): ...


def _scaled(
    volume: Volume, factor: Array | float, step: ScaleIntensityFixedMean | RandScaleIntensityFixedMean
) -> Volume:
    gain, dtype = pointwise.per_channel(1 + factor), step.output_dtype(volume)
    if not (step.fixed_mean or step.preserve_range):
        return pointwise.apply(volume, pointwise.scale(gain), dtype)
    volume, found = statistics(volume, step.channel_wise)
    scale = Struct("ScaleAbout", gain=gain, centre=found.mean if step.fixed_mean else pointwise.per_channel(0))
    if not step.preserve_range:
        return pointwise.apply(volume, scale, dtype)
    return pointwise.apply(pointwise.apply(volume, scale), Struct("ClipBetween", low=found.low, high=found.high), dtype)


class ScaleIntensityFixedMean(ArrayTransform):
    """Multiplies the distance from the mean by 1 + `factor`. `preserve_range` clips to the range before."""

    call_order = ("factor",)

    factor: float = 0
    preserve_range: bool = False
    fixed_mean: bool = True
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        numbers(factor=self.factor)

    def apply(self, volume: Volume) -> Volume:
        return _scaled(volume, self.factor, self)


class ScaleIntensityFixedMeand(DictForm, form=ScaleIntensityFixedMean): ...


class RandScaleIntensityFixedMean(RandomTransform):
    """Multiplies the distance from the mean by 1 + a factor drawn from `factors`."""

    prob: float = 0.1
    factors: Interval = 0
    fixed_mean: bool = True
    preserve_range: bool = False
    dtype: DType = np.float32
    channel_wise: bool = False

    def check(self) -> None:
        interval("factors", self.factors)

    def apply(self, volume: Volume) -> Volume:
        count = volume.channels if self.channel_wise else 1
        factor = volume.scope.draws.uniform("factor", *interval("factors", self.factors), count)
        return _scaled(volume.noted(factor=factor), factor, self)

    def drawn_or_not(self, volume: Volume) -> Volume:
        return pointwise.cast(volume, self.output_dtype(volume))


class RandScaleIntensityFixedMeand(
    DictForm,
    form=RandScaleIntensityFixedMean,
    order="factors fixed_mean preserve_range prob dtype allow_missing_keys channel_wise",
): ...


def _shifted_by_deviations(
    volume: Volume, factor: Array | float, step: StdShiftIntensity | RandStdShiftIntensity
) -> Volume:
    volume, found = statistics(volume, step.channel_wise, step.nonzero)
    shift = Struct("ShiftByUnits", nonzero=i32(step.nonzero), count=f32(factor), unit=found.deviation)
    return pointwise.apply(volume, shift, step.output_dtype(volume))


class StdShiftIntensity(ArrayTransform):
    """Adds `factor` times the image's deviation."""

    factor: float
    nonzero: bool = False
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        numbers(factor=self.factor)

    def apply(self, volume: Volume) -> Volume:
        return _shifted_by_deviations(volume, self.factor, self)


class StdShiftIntensityd(DictForm, form=StdShiftIntensity): ...


class RandStdShiftIntensity(RandomTransform):
    """Adds the image's deviation times a factor drawn from `factors`."""

    factors: Interval
    prob: float = 0.1
    nonzero: bool = False
    channel_wise: bool = False
    dtype: DType = np.float32

    def check(self) -> None:
        interval("factors", self.factors)

    def apply(self, volume: Volume) -> Volume:
        factor = volume.scope.draws.uniform("factor", *interval("factors", self.factors))[0]
        return _shifted_by_deviations(volume.noted(factor=factor), factor, self)

    def drawn_or_not(self, volume: Volume) -> Volume:
        return pointwise.cast(volume, self.output_dtype(volume))


class RandStdShiftIntensityd(DictForm, form=RandStdShiftIntensity): ...
