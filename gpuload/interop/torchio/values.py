"""TorchIO's fixed changes of intensities and of labels."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from gpuload.interop.torchio.base import SubjectStep
from gpuload.interop.torchio.masks import check_masking_method, mask_of, relabel
from gpuload.primitives import channels, pointwise
from gpuload.primitives.reduce import assert_finite, audit, statistics
from gpuload.primitives.structs import Struct, f32, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import is_number, require
from gpuload.transforms.mri.standardization import checked_landmarks, percentiles_inside, standardized


def _may_read_back(volume: Volume) -> bool:
    """Whether values can be checked without making a training step wait, as while the cache is filled."""
    return volume.scope.may_specialise and volume.scope.setting.keeps_details


class _Normalization(SubjectStep):
    """Measures inside a mask, and changes all voxels."""

    acts_on = "scalars"

    masking_method: Any

    def check(self) -> None:
        check_masking_method(self.masking_method)

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        volume = assert_finite(volume).cheap()
        return self.normalized(volume, mask_of(volume, self.masking_method, trace))

    def normalized(self, volume: Volume, mask: Volume | None) -> Volume:
        raise NotImplementedError


class ZNormalization(_Normalization):
    def normalized(self, volume: Volume, mask: Volume | None) -> Volume:
        if mask is None:
            found, share = statistics(volume)[1], pointwise.per_channel(1)
        else:
            found = statistics(pointwise.combine(volume, mask, Struct("NonzeroInside")), nonzero=True)[1]
            share = statistics(mask)[1].mean
        if _may_read_back(volume):
            volume.require(found.read(volume)[1, 0] > 0, lambda _: "ZNormalization needs values that differ")
        return pointwise.apply(volume, Struct("ZScore", voxels=f32(volume.voxels), statistics=found.found, share=share))


class RescaleIntensity(_Normalization):
    out_min: float
    out_max: float
    percentiles: tuple[float, float]
    in_min_max: tuple[float, float] | None

    def normalized(self, volume: Volume, mask: Volume | None) -> Volume:
        is_whole_range = mask is None and tuple(self.percentiles) == (0, 100)
        found = statistics(volume)[1] if is_whole_range else percentiles_inside(volume, mask, self.percentiles)
        low, high = self.in_min_max or (0, 0)
        given = {"given": i32(self.in_min_max is not None), "given_from": f32(low), "given_span": f32(high - low)}
        wanted = {"to": f32(self.out_min), "to_span": f32(self.out_max - self.out_min)}
        return pointwise.apply(volume, Struct("ClipAndStretch", **given, **wanted, low=found.low, high=found.high))


class HistogramStandardization(_Normalization):
    landmarks_dict: Mapping[Any, Any]

    def check(self) -> None:
        super().check()
        require(all(len(landmarks) == 13 for landmarks in self.landmarks_dict.values()), "it needs 13 landmarks")
        for landmarks in self.landmarks_dict.values():
            checked_landmarks(landmarks)

    def normalized(self, volume: Volume, mask: Volume | None) -> Volume:
        volume.require(volume.key in self.landmarks_dict, lambda _: f"only {list(self.landmarks_dict)} have landmarks")
        return standardized(volume, mask, self.landmarks_dict[volume.key])


class Clamp(SubjectStep):
    acts_on = "scalars"

    out_min: float | None
    out_max: float | None

    def check(self) -> None:
        require((self.out_min, self.out_max) != (None, None), "it has no bound")
        require(all(isinstance(end, Real | None) for end in (self.out_min, self.out_max)), "a bound is no number")

    @property
    def keeps_type(self) -> bool:  # type: ignore[override]
        return self._result_type(torch.int64) == torch.int64

    def _result_type(self, dtype: torch.dtype) -> torch.dtype:
        return torch.zeros(1, dtype=dtype, device="cpu").clamp(self.out_min, self.out_max).dtype

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        return pointwise.apply(volume, pointwise.clip(self.out_min, self.out_max), self._result_type(volume.dtype))


class OneHot(SubjectStep):
    acts_on = "labels"
    keeps_type = True

    num_classes: int | None
    invert_transform: bool

    def check(self) -> None:
        require(not self.invert_transform, "it is inverted")
        require(self.probability == 1, "it gives some subjects more channels than others")

    @property
    def takes_mask(self) -> bool:
        return False

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        volume.require(volume.channels == 1, lambda _: f"OneHot needs one channel, and it has {volume.channels}")
        volume, classes = volume.cheap(), self.num_classes or -1
        if classes == -1 or _may_read_back(volume):
            _, _, low, high = audit(volume)
            classes = channels.agreed(high.astype(np.int64)) + 1 if classes == -1 else classes
            volume.require(
                (low > -1) & (high < classes),
                lambda row: f"its classes run from {low[row]:g} to {high[row]:g}, but OneHot has {classes}",
            )
        return pointwise.apply(channels.select(volume, 0, 1, classes), Struct("OneHot"), volume.dtype, exact=True)


class RemapLabels(SubjectStep):
    acts_on = "labels"
    keeps_type = True

    remapping: Mapping[float, float]
    masking_method: Any

    def check(self) -> None:
        check_masking_method(self.masking_method)
        require(all(is_number(label) for pair in self.remapping.items() for label in pair), "a label is no number")

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        if not self.remapping:
            return volume
        function = relabel(list(self.remapping), list(self.remapping.values()), keeps_others=True)
        volume = volume if self.masking_method is None else volume.cheap()
        if (mask := mask_of(volume, self.masking_method, trace)) is None:
            return pointwise.apply(volume, function, volume.dtype)
        return pointwise.combine(volume, mask, Struct("OnlyInside", function=function), volume.dtype)
