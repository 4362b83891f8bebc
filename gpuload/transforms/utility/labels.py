"""Recoding the classes of a label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np
import torch

from gpuload.core.dtypes import as_dtype
from gpuload.primitives import channels, pointwise
from gpuload.primitives.reduce import assert_finite, audit
from gpuload.primitives.structs import Struct, f64, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, numbers, option, require, unsupported, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, DType
from gpuload.transforms.utility.types import OnAnyValue

_FEW_LABELS = 16  # more comparisons than this cost more than storing their result


def _relabel(old: Sequence[float], new: Sequence[float], keeps_others: bool) -> Struct:
    values = {"keeps_others": i32(keeps_others), "from": f64(old)[:, None], "to": f64(new)[:, None]}
    return Struct("Relabel", len(old), costly=len(old) > _FEW_LABELS, **values)


def _among(volume: Volume, labels: Sequence[float]) -> Volume:
    return pointwise.apply(volume, _relabel(labels, [1] * len(labels), False), torch.bool, exact=True)


class MapLabelValue(OnAnyValue):
    """Replaces each of `orig_labels` by its entry in `target_labels`, in an image or in a class number or name."""

    orig_labels: Sequence[Any]
    target_labels: Sequence[float]
    dtype: DType = np.float32

    def check(self) -> None:
        old, new = as_tuple(self.orig_labels), as_tuple(self.target_labels)
        require(len(old) == len(new), f"orig_labels has {len(old)} entries, but target_labels has {len(new)}")
        require(all(map(is_number, new)), f"target_labels must be numbers, got {self.target_labels!r}")

    def _changes(self) -> dict[Any, float]:
        pairs = zip(as_tuple(self.orig_labels), as_tuple(self.target_labels), strict=True)
        return {old: new for old, new in pairs if old != new}

    def convert(self, value: Any) -> torch.Tensor:
        given, changes = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value), self._changes()
        mapped = [changes.get(entry, entry) for entry in given.ravel().tolist()]
        require(all(map(is_number, mapped)), f"it is no number, and not among the orig_labels {self.orig_labels!r}")
        result = torch.from_numpy(np.reshape(mapped, given.shape))
        return result if self.dtype is None else result.to(as_dtype(self.dtype))

    def apply(self, volume: Volume) -> Volume:
        changes = {old: new for old, new in self._changes().items() if is_number(old)}
        if not changes:
            return pointwise.cast(volume.changed(), self.output_dtype(volume))
        return pointwise.apply(volume, _relabel([*changes], [*changes.values()], True), self.output_dtype(volume))


class MapLabelValued(DictForm, form=MapLabelValue): ...


class ConvertToMultiChannelBasedOnBratsClasses(ArrayTransform):
    """Turns BraTS's labels into three bool channels: tumour core, whole tumour and enhancing tumour (`et_label`)."""

    et_label: int = 4

    def check(self) -> None:
        numbers(et_label=self.et_label)
        require(self.et_label not in (1, 2), f"et_label must differ from the labels 1 and 2, got {self.et_label!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        axes = len(volume.full_shape())
        label = channels.channel_first(volume) if axes == 4 else channels.rearranged(volume, [None, *range(axes)])
        volume.require(label.channels == 1, lambda _: f"a BraTS label has one channel, and this has {label.channels}")
        label, enhancing = label.cheap(), self.et_label
        regions = [_among(label, labels) for labels in ((1, enhancing), (1, 2, enhancing), (enhancing,))]
        return channels.concatenate(regions).but(may_have_nan=False)


class ConvertToMultiChannelBasedOnBratsClassesd(
    DictForm, form=ConvertToMultiChannelBasedOnBratsClasses, order="allow_missing_keys et_label"
): ...


class LabelToMask(ArrayTransform):
    """Marks where a label is among `select_labels`; of several channels, picks those. `merge_channels` ors them."""

    call_order = ("select_labels", "merge_channels")

    select_labels: Sequence[int] | int
    merge_channels: bool = False

    def check(self) -> None:
        require(as_tuple(self.select_labels), "select_labels must not be empty")
        whole_numbers("select_labels", self.select_labels)

    @property
    def takes_mask(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        labels, count = [int(label) for label in as_tuple(self.select_labels)], volume.channels
        if count == 1:
            return _among(volume, labels).but(may_have_nan=False)
        fits = all(-count <= label < count for label in labels)
        volume.require(fits, lambda _: f"it has {count} channels, but select_labels={self.select_labels!r}")
        picked = channels.picked(volume, [label % count for label in labels])
        if not self.merge_channels:
            return picked
        merged = channels.maximum(pointwise.compare(picked, "!=", 0))
        return merged.but(dtype=torch.uint8) if volume.dtype == torch.uint8 else merged  # as torch.any


class LabelToMaskd(DictForm, form=LabelToMask): ...


class AsDiscrete(OnAnyValue):
    """In turn, each if asked: the channel with the greatest value, one-hot channels, a threshold, rounding.

    A class outside `to_onehot` is an error, except in batches that are planned ahead, where it sets no channel.
    """

    call_order = ("argmax", "to_onehot", "threshold", "rounding")

    argmax: bool = False
    to_onehot: int | None = None
    threshold: float | None = None
    rounding: str | None = None
    _: KW_ONLY
    dim: int = 0
    keepdim: bool = True
    dtype: DType = torch.float32

    def check(self) -> None:
        for name in ("to_onehot", "threshold"):
            require(not isinstance(getattr(self, name), bool), f"{name} takes a number or None, not True or False")
        whole_numbers("to_onehot", self.to_onehot, least=1, optional=True)
        numbers(optional=True, threshold=self.threshold)
        if self.rounding is not None:
            option("rounding", self.rounding, ("torchrounding",))
        unsupported(self, dim=0, keepdim=True)

    def apply(self, volume: Volume) -> Volume:
        dtype, volume = self.output_dtype(volume), volume.changed()
        if self.argmax or self.to_onehot is not None:
            volume = assert_finite(channels.channel_first(volume))
        known_classes = volume.channels if self.argmax else None
        if self.argmax:
            volume = channels.maximum(volume, position=True).but(dtype=torch.float32)
        if self.to_onehot is not None:
            volume = _one_hot(volume, int(self.to_onehot), known_classes)
        if self.threshold is not None:
            volume = pointwise.compare(volume, ">=", self.threshold)
        if self.rounding is not None and volume.dtype.is_floating_point:
            volume = pointwise.apply(volume, Struct("RoundToEven"), volume.dtype, exact=True)
        return pointwise.cast(volume, dtype)

    def convert(self, value: Any) -> torch.Tensor:
        tensor = given = torch.as_tensor(value)
        if self.argmax:
            tensor = tensor.argmax(dim=0, keepdim=True)
        if self.to_onehot is not None:
            require(tensor.numel() == 1, "one-hot channels come from a single class")
            tensor = torch.nn.functional.one_hot(tensor.reshape(()).long(), int(self.to_onehot))
        if self.threshold is not None:
            tensor = tensor >= self.threshold
        if self.rounding is not None and tensor.is_floating_point():
            tensor = tensor.round()
        return tensor.to(given.dtype if self.dtype is None else as_dtype(self.dtype))


class AsDiscreted(DictForm, form=AsDiscrete, per_key="argmax to_onehot threshold rounding"): ...


def _one_hot(label: Volume, classes: int, known_classes: int | None) -> Volume:
    label.require(label.channels == 1, lambda _: f"to_onehot needs one channel, and it has {label.channels}")
    label = label.cheap()
    if label.scope.may_specialise and (known_classes is None or known_classes > classes):
        _, _, low, high = audit(label)
        label.require(
            (low > -1) & (high < classes),
            lambda row: f"its classes run from {low[row]:g} to {high[row]:g}, but to_onehot={classes}",
        )
    return pointwise.apply(channels.select(label, 0, 1, classes), Struct("OneHot"), torch.bool, exact=True)
