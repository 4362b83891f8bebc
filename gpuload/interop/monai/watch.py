"""Notices when a dataset that was translated has been given another list, recipe or argument."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch

from gpuload.interop.monai import has_monai, source_of
from gpuload.interop.monai.readings import Reading
from gpuload.interop.monai.stand_in import alike
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.primitives.items import detached, is_image, packed, unpacked

# What MONAI changes by itself as it reads.
_SCRATCH = frozenset({"R", "_do_transform", "_read_env", "_seed", "_tracing"})
# Arrays up to this size are taken for columns of labels, and are compared.
_MOST_COLUMN_BYTES = 8 << 20


def _members(values: Sequence[Any]) -> list[Any]:
    """The entries of each list and dict, and those of the rows that it is made of."""
    found: list[Any] = []
    for value in values:
        if isinstance(value, list | dict):
            entries = value.values() if isinstance(value, dict) else value
            found += entries
            if (kinds := {*map(type, entries)}) in ({dict}, {list}):
                found += chain.from_iterable(map(dict.values, entries) if dict in kinds else entries)
    return found


def _columns(values: Sequence[Any]) -> list[Any]:
    arrays = (value for value in values if isinstance(value, np.ndarray) and value.nbytes <= _MOST_COLUMN_BYTES)
    return [
        *(array.tobytes() for array in arrays),
        *(v._version for v in values if isinstance(v, torch.Tensor) and not v.is_inference()),
    ]


def _snapshot(item: Any) -> Any:
    """With its labels copied, since they may be views of a column."""
    form, values = unpacked(item)
    return packed(form, {key: value if is_image(value) else detached(value) for key, value in values.items()})


class _Attributes:
    def __init__(self, places: Sequence[tuple[Any, str]]) -> None:
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._values = list(self._now())
        self._mutable = [v for v in self._values if isinstance(v, list | dict | np.ndarray | torch.Tensor)]
        self._members, self._columns = _members(self._mutable), _columns(self._mutable)

    def _now(self) -> Iterator[Any]:
        return map(getattr, self._owners, self._names, repeat(None))

    def are_unchanged(self) -> bool:
        if not all(map(operator.is_, self._now(), self._values)):
            return False
        if not self._mutable:
            return True
        members = _members(self._mutable)
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return is_same and _columns(self._mutable) == self._columns


class Watch:
    """Cheap enough to ask before every epoch. It sees attributes that were set or changed in place, and other items."""

    def __init__(self, dataset: Any, sources: Sequence[Source]) -> None:
        self._dataset, self._sources, self._length = dataset, sources, len(dataset)
        self._owners, self._readings = self._of_owners(), self._read()
        self._data = [_snapshot(item) for item in sources[0].data]
        places = []
        if has_monai():
            from gpuload.interop.monai.arguments import places_of_arguments

            steps = (step for source in sources for recipe in source.recipes.values() for step in recipe)
            places = [place for step in steps for place in places_of_arguments(step)]
        self._arguments = _Attributes(places)

    def _of_owners(self) -> _Attributes:
        owners = (owner for source in self._sources for owner in source.owners)
        return _Attributes([(o, name) for o in owners for name in getattr(o, "__dict__", ()) if name not in _SCRATCH])

    def _read(self) -> list[Reading] | None:
        try:
            return [read() for source in self._sources for read in source.readers]
        except Exception:  # the dataset's own read will raise it, if it is more than the stand-in's doing
            return None

    def has_changed(self) -> bool:
        if len(self._dataset) != self._length or not self._arguments.are_unchanged():
            return True
        readings = self._read()
        if readings is not None and readings == self._readings and self._owners.are_unchanged():
            return False
        self._owners, self._readings = self._of_owners(), readings
        try:  # an attribute such as the epoch may have no bearing on the items
            old, new = self._sources[0], source_of(self._dataset)
        except Unsupported:
            return True
        is_alike = new.joins(old) and alike(self._data, list(new.data))
        return not (is_alike and all(map(operator.is_, old.filled or (), new.filled or ())))
