"""Notices when a dataset that was translated has been given another list, recipe or argument."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any

from gpuload.adapters import has_monai, source_of
from gpuload.adapters.origins import Unclear
from gpuload.adapters.source import Source
from gpuload.adapters.stand_in import alike

# What MONAI changes by itself as it reads.
_SCRATCH = frozenset({"R", "_do_transform", "_read_env", "_seed", "_tracing"})


class _Attributes:
    def __init__(self, places: Sequence[tuple[Any, str]]) -> None:
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._values = list(self._now())

    def _now(self) -> Iterator[Any]:
        return map(getattr, self._owners, self._names, repeat(None))

    def are_unchanged(self) -> bool:
        return all(map(operator.is_, self._now(), self._values))


class Watch:
    """Cheap enough to ask before every epoch. It sees attributes that were set, and not lists changed in place."""

    def __init__(self, dataset: Any, sources: Sequence[Source]) -> None:
        self._dataset, self._sources, self._length = dataset, sources, len(dataset)
        self._owners = self._of_owners()
        places = []
        if has_monai():
            from gpuload.adapters.arguments import places_of_arguments

            steps = (step for source in sources for recipe in source.recipes.values() for step in recipe)
            places = [place for step in steps for place in places_of_arguments(step)]
        self._arguments = _Attributes(places)

    def _of_owners(self) -> _Attributes:
        owners = (owner for source in self._sources for owner in source.owners)
        return _Attributes([(o, name) for o in owners for name in getattr(o, "__dict__", ()) if name not in _SCRATCH])

    def has_changed(self) -> bool:
        if len(self._dataset) != self._length or not self._arguments.are_unchanged():
            return True
        if self._owners.are_unchanged():
            return False
        self._owners = self._of_owners()
        try:  # an attribute such as the epoch may have no bearing on the items
            old, new = self._sources[0], source_of(self._dataset)
        except Unclear:
            return True
        is_alike = new.joins(old) and alike(list(old.data), list(new.data))
        return not (is_alike and all(map(operator.is_, old.filled or (), new.filled or ())))
