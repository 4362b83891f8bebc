"""Recoding the classes of a label."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from gpuload.core.dtypes import as_dtype
from gpuload.primitives import channels, pointwise
from gpuload.primitives.items import Key, column, is_image
from gpuload.primitives.structs import Struct, f64, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, numbers, require
from gpuload.transforms.base import ArrayTransform, DictForm, DType

_FEW_LABELS = 16  # more comparisons than this cost more than storing their result


def _relabel(old: Sequence[float], new: Sequence[float], keeps_others: bool) -> Struct:
    values = {"keeps_others": i32(keeps_others), "old": f64(old)[:, None], "new": f64(new)[:, None]}
    return Struct("Relabel", len(old), costly=len(old) > _FEW_LABELS, **values)


def _among(volume: Volume, labels: Sequence[float]) -> Volume:
    return pointwise.apply(volume, _relabel(labels, [1] * len(labels), False), torch.bool, exact=True)


class MapLabelValue(ArrayTransform):
    """Replaces each of `orig_labels` by its entry in `target_labels`, in an image or in a class number or name."""

    orig_labels: Sequence[Any]
    target_labels: Sequence[float]
    dtype: DType = np.float32

    def check(self) -> None:
        old, new = as_tuple(self.orig_labels), as_tuple(self.target_labels)
        require(len(old) == len(new), f"orig_labels has {len(old)} entries, but target_labels has {len(new)}")
        require(all(map(is_number, new)), f"target_labels must be numbers, got {self.target_labels!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def _changes(self) -> dict[Any, float]:
        pairs = zip(as_tuple(self.orig_labels), as_tuple(self.target_labels), strict=True)
        return {old: new for old, new in pairs if old != new}

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key, step in steps.items():
            values = trace.values[key]
            if isinstance(values, Volume) or is_image(values[0]):
                trace[key] = step.apply(trace.raw(key))
            else:
                trace[key] = column(step._mapped(trace, key, row) for row in range(len(values)))

    def _mapped(self, trace: Trace, key: Key, row: int) -> torch.Tensor:
        value, changes = trace.values[key][row], self._changes()  # type: ignore[index]
        given = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
        mapped = [changes.get(entry, entry) for entry in given.ravel().tolist()]
        if unknown := [entry for entry in mapped if not is_number(entry)]:
            raise trace.fault(f"{unknown[0]!r} is not among the orig_labels {self.orig_labels!r}", key, row)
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
        return channels.concatenate(regions).but(suspect=False)


class ConvertToMultiChannelBasedOnBratsClassesd(
    DictForm, form=ConvertToMultiChannelBasedOnBratsClasses, order="allow_missing_keys et_label"
): ...
