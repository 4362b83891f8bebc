"""Rows of a data list that give the same result under the head, such as the slices or the nodules of one scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuload.cache.entries import Entries
from gpuload.cache.identity import Identifier
from gpuload.primitives.items import Key, unpacked
from gpuload.primitives.structs import Array, Mask


def put_values(entries: Entries, row: int, values: dict[Key, Any]) -> None:
    """Replaces some of the values of one entry, which are no images."""
    keys = entries.structures[row].keys
    for key, value in values.items():
        entries.values[row, keys.index(key)] = value


class SharedRows:
    """Rows share an entry if they name the same files, and agree in every value that the head can read.

    The first of them is the entry's `owner`, and the only one that the tiers know. The others get their own values
    back when they are looked up.
    """

    def __init__(self, data: Sequence[Any], identify: Identifier) -> None:
        self.owners = np.arange(len(data))
        # For each key that the head cannot read, the rows that must get their own value back, and those values.
        self._passed: dict[Key, tuple[Mask, Array]] = {}
        by_paths: dict[tuple[str, ...], list[int]] = {}
        for row, item in enumerate(data if isinstance(data, list | tuple) and identify.loads_files else ()):
            by_paths.setdefault(tuple(identify.paths(item)), []).append(row)
        for rows in (rows for paths, rows in by_paths.items() if paths and len(rows) > 1):
            firsts: dict[str, int] = {}
            for row in rows:
                self.owners[row] = owner = firsts.setdefault(identify.by_values(data[row]), row)
                if owner != row:
                    self._note_values(row, identify.passed(unpacked(data[row])[1]))
        self.distinct = np.flatnonzero(self.owners == np.arange(len(data)))
        self.is_shared = len(self.distinct) < len(data)

    def _note_values(self, row: int, passed: dict[Key, Any]) -> None:
        for key, value in passed.items():
            if key not in self._passed:
                self._passed[key] = np.zeros(len(self.owners), bool), np.empty(len(self.owners), object)
            differs, values = self._passed[key]
            differs[row], values[row] = True, value

    def owners_of(self, rows: Array) -> Array:
        return self.owners[rows] if self.is_shared else rows

    def distinct_owners(self, rows: Array) -> Array:
        return np.unique(self.owners[rows]) if self.is_shared else rows

    def sharing_with(self, row: int) -> list[int]:
        """All rows that have the entry of `row`."""
        return np.flatnonzero(self.owners == self.owners[row]).tolist() if self.is_shared else [row]

    def restore_values(self, entries: Entries, rows: Array) -> None:
        """Puts the values of `rows` into the entries of their owners, which must be a copy."""
        for structure in set(entries.structures) if self._passed else ():
            alike = entries.structures == structure
            for column, key in enumerate(structure.keys):
                if key in self._passed:
                    differs, values = self._passed[key]
                    chosen = np.flatnonzero(alike & differs[rows])
                    entries.values[chosen, column] = values[rows[chosen]]
