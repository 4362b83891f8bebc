"""Finds the entries of format 1 whose values the same head would no longer give, so that only those are rebuilt."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuload.cache.disk.blob import Picture
from gpuload.cache.identity import has_reader
from gpuload.core.dtypes import dtype_name
from gpuload.primitives.items import Key, unpacked
from gpuload.primitives.steps import Placed
from gpuload.transforms.base import ArrayTransform, DictForm
from gpuload.transforms.utility.loading import revisions


def _shapes(picture: Picture) -> set[tuple[int, ...]]:
    """The spatial shapes that an image had on its way through the head."""
    return {picture.extent[3 - picture.traits.ndim :], *(record.input_shape for record in picture.meta.records)}


def _axes(picture: Picture) -> int:
    return picture.traits.ndim + (picture.traits.layout != "none")


class Format1Changes:
    """Since format 1, a few files read differently, bare masks stay aligned, and the labels of a tuple stay labels."""

    def __init__(self, head: Sequence[Placed]) -> None:
        # The revisions of another library's reader are in the sample's digest.
        self._loaders = [step for _, step, _ in head if step.preparation() is not None and not has_reader(step)]
        own = [step for _, step, _ in head if isinstance(step, ArrayTransform | DictForm) and not step.originals]
        self._on_tuples = [step for step in own if isinstance(step, ArrayTransform)]
        spatial = [step for step in own if isinstance(step, DictForm) and step.form.role == "spatial"]
        self._moved = {key for step in spatial for key in (*step.keys, step.arguments.get("source_key"))}

    def affect(self, item: Any, stored: Callable[[], Mapping[Key, Any]]) -> bool:
        """`stored` reads the values of the item's entry."""
        if any(revisions(step, item) for step in self._loaders):
            return True
        form, values = unpacked(item)
        if len(values) < 2 or not (self._moved if form is dict else self._on_tuples):
            return False
        pictures = {key: value for key, value in stored().items() if isinstance(value, Picture)}
        if any(picture.packed_bytes for picture in pictures.values()):  # it is of format 2, under the same key
            return False
        if form is dict:
            return self._has_moved_a_bare_mask(pictures, self._moved & pictures.keys())
        moves = any(step.role == "spatial" for step in self._on_tuples)
        return (moves and self._has_moved_a_bare_mask(pictures, set(pictures))) or any(
            self._has_changed_a_label(values.get(key), pictures[key], next(iter(pictures.values())))
            for key in list(pictures)[1:]
        )

    def _has_moved_a_bare_mask(self, pictures: Mapping[Key, Picture], moved: set[Key]) -> bool:
        """The first spatial axis of such a mask was taken for its channels."""
        less_one_axis = {shape[1:] for picture in pictures.values() for shape in _shapes(picture)}
        return any(less_one_axis & _shapes(pictures[key]) for key in moved)

    def _has_changed_a_label(self, given: Any, picture: Picture, image: Picture) -> bool:
        changes_intensity = any(step.role == "intensity" for step in self._on_tuples)
        dtype = str(given.dtype).removeprefix("torch.") if isinstance(given, np.ndarray | torch.Tensor) else ""
        is_bare = _axes(picture) < _axes(image)
        if dtype not in ("int64", "bool") and not (is_bare and "int" in dtype):
            return is_bare and changes_intensity
        # A step that interpolates has None for its usual mode.
        blends = any(getattr(type(step), "mode", "") is None for step in self._on_tuples)
        return changes_intensity or blends or dtype != dtype_name(picture.traits.dtype)
