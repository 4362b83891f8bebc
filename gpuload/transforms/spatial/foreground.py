"""The crop to what an image holds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from gpuload.primitives import channels, geometry
from gpuload.primitives.importing import imported
from gpuload.primitives.items import Key, column
from gpuload.primitives.output import tensors_of
from gpuload.primitives.reduce import bounding_box
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, per_axis, require, whole_numbers
from gpuload.transforms.base import DictForm
from gpuload.transforms.own import name_of
from gpuload.transforms.spatial.pads import Padding


def is_positive(image: Any) -> Any:
    return image > 0


class CropForeground(Padding):
    """Cuts to the box around what `select_fn` picks, plus `margin`, grown to a multiple of `k_divisible`.

    A margin beyond the image is padded, unless `allow_smaller`. A `select_fn` of your own gets a tensor.
    """

    select_fn: Callable[[Any], Any] = is_positive
    channel_indices: Sequence[int] | int | None = None
    margin: Sequence[int] | int = 0
    allow_smaller: bool = False
    return_coords: bool = False
    k_divisible: Sequence[int] | int = 1
    mode: str = "constant"
    lazy: bool = False

    def check(self) -> None:
        super().check()
        require(callable(self.select_fn), f"select_fn must be callable, got {self.select_fn!r}")
        whole_numbers("channel_indices", self.channel_indices, optional=True)
        whole_numbers("margin", self.margin, least=0)
        whole_numbers("k_divisible", self.k_divisible)

    @property
    def takes_mask(self) -> bool:
        return False

    @property
    def fallback(self) -> str | None:
        return None if self.select_fn is is_positive else f"its select_fn, {name_of(self.select_fn)}, is your own"

    def _selected(self, source: Volume) -> Volume:
        if self.channel_indices is not None:
            count, listed = source.channels, as_tuple(self.channel_indices)
            fits = all(-count <= channel < count for channel in listed)
            source.require(fits, lambda _: f"it has {count} channels, but channel_indices={listed}")
            source = channels.concatenate([channels.select(source, channel % count, 1) for channel in listed])
        if self.select_fn is is_positive:
            return source
        with source.scope.setting.own_code.held():
            masks = column(self.select_fn(tensor) != 0 for tensor in tensors_of(source))
        return imported(source.scope, source.key, masks, [None] * len(masks), ["the result of select_fn"] * len(masks))

    def _box(self, source: Volume) -> tuple[Array, Array]:
        start, end = bounding_box(self._selected(source))
        source.require(
            (end > 0).all(axis=0), lambda _: "CropForeground finds no foreground in it, so nothing would be left"
        )
        margin = per_axis(source, "margin", self.margin).astype(int)
        start, end = start - margin, end + margin
        if self.allow_smaller:
            start, end = np.maximum(start, 0), np.minimum(end, source.shape)
        growth = (start - end) % np.maximum(per_axis(source, "k_divisible", self.k_divisible).astype(int), 1)
        return start - growth // 2, end - start + growth

    def source_of(self, steps: Mapping[Key, Self]) -> Key:
        return next(iter(steps))

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        key = self.source_of(steps)
        trace[key] = source = trace[key].cheap()
        geometry.require_one_grid([source, *(trace[other] for other in steps if other != key)])
        start, size = self._box(source)
        for key, step in steps.items():
            inside, before = geometry.clipped(trace[key], start, size)
            trace[key] = step.grown(inside, before, size)
        self.add_corners(trace, column(start.T), column((start + size).T))

    def add_corners(self, trace: Trace, start: Array, end: Array) -> None:
        if self.return_coords:
            trace.form, trace.values = tuple, dict(enumerate([*trace.values.values(), start, end]))


class _CropForegroundKey(CropForeground):
    """Cuts all keys to the box that CropForeground finds in `source_key`, and adds its corners to the sample."""

    _: KW_ONLY
    source_key: Key
    start_coord_key: Key = "foreground_start_coord"
    end_coord_key: Key = "foreground_end_coord"

    def source_of(self, steps: Mapping[Key, Self]) -> Key:
        return self.source_key

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return self.start_coord_key, self.end_coord_key

    def add_corners(self, trace: Trace, start: Array, end: Array) -> None:
        for key, corner in ((self.start_coord_key, start), (self.end_coord_key, end)):
            if key is not None:
                trace[key] = corner


class CropForegroundd(
    DictForm,
    form=_CropForegroundKey,
    per_key="mode",
    order="source_key select_fn channel_indices margin allow_smaller k_divisible mode start_coord_key end_coord_key",
): ...
