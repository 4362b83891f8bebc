"""Where a volume came from, and what each step did to its grid. Nothing is worked out until someone asks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuload.primitives.structs import Array, Mask

IDENTITY = np.eye(4)
IDENTITY.flags.writeable = False


class Record(NamedTuple):
    """One step's effect on one image. `voxel_map` (4x4) takes an output index to the input position that it read."""

    position: tuple[int, ...]
    applied: bool
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...]
    voxel_map: Array
    details: dict[str, Any]


class Meta(NamedTuple):
    """`original_affine` is None for an array that came with no geometry."""

    source: str
    original_shape: tuple[int, ...]
    original_affine: Array | None
    affine: Array
    records: tuple[Record, ...] = ()

    @property
    def origin(self) -> Meta:
        return self


class Provenance:
    """The Meta of one row, put off because most are never looked at."""

    __slots__ = ("_history", "_meta", "_row")

    def __init__(self, history: History, row: int) -> None:
        self._history, self._row = history, row
        self._meta: Meta | None = None

    @property
    def affine(self) -> Array:
        return np.asarray(self._history.affines[self._row])

    @property
    def origin(self) -> Meta:
        return self._history.origin(self._row)

    @property
    def meta(self) -> Meta:
        if self._meta is None:
            self._meta = self.origin._replace(affine=self.affine, records=self._history.records(self._row))
        return self._meta


def as_meta(known: Meta | Provenance) -> Meta:
    return known.meta if isinstance(known, Provenance) else known


class History(ABC):
    @cached_property
    def affines(self) -> Array:
        """(rows, 4, 4)."""
        return self._affines()

    @abstractmethod
    def _affines(self) -> Array: ...

    @abstractmethod
    def origin(self, row: int) -> Meta:
        """Right in its source, original shape and original affine."""

    @abstractmethod
    def records(self, row: int) -> tuple[Record, ...]: ...

    def moves(self, row: int) -> tuple[History, list[tuple[Moved, int]]]:
        """Where the row began in this trace, and each move since, with the row's number at the time."""
        return self, []


@dataclass
class Start(History):
    known: Sequence[Meta | Provenance]

    def _affines(self) -> Array:
        return np.array([known.affine for known in self.known])

    def origin(self, row: int) -> Meta:
        return self.known[row].origin

    def records(self, row: int) -> tuple[Record, ...]:
        return as_meta(self.known[row]).records


@dataclass
class Taken(History):
    previous: History
    rows: Array

    def _affines(self) -> Array:
        return np.asarray(self.previous.affines[self.rows])

    def origin(self, row: int) -> Meta:
        return self.previous.origin(self.rows[row])

    def records(self, row: int) -> tuple[Record, ...]:
        return self.previous.records(self.rows[row])

    def moves(self, row: int) -> tuple[History, list[tuple[Moved, int]]]:
        return self.previous.moves(self.rows[row])


@dataclass
class Moved(History):
    """`voxel_map` gives (3, 4, rows) on the kernels' axes, where a 2D image lacks the first. `details` are per row."""

    previous: History
    position: tuple[int, ...]
    applied: Mask | None
    before: Array
    after: Array
    voxel_map: Callable[[], Array] | None
    details: Mapping[str, Any]

    @cached_property
    def maps(self) -> Array:
        ndim, rows = self.before.shape
        maps = IDENTITY[None].repeat(rows, axis=0)
        if self.voxel_map is not None:
            own = self.voxel_map().transpose(2, 0, 1)[:, 3 - ndim :, 3 - ndim :]
            maps[:, :ndim, :ndim], maps[:, :ndim, 3] = own[..., :-1], own[..., -1]
            if self.applied is not None:
                maps[~self.applied] = IDENTITY
        return maps

    def _affines(self) -> Array:
        return self.previous.affines if self.voxel_map is None else np.asarray(self.previous.affines @ self.maps)

    def origin(self, row: int) -> Meta:
        return self.previous.origin(row)

    def moves(self, row: int) -> tuple[History, list[tuple[Moved, int]]]:
        start, moves = self.previous.moves(row)
        return start, [*moves, (self, row)]

    def records(self, row: int) -> tuple[Record, ...]:
        return self.after_records(self.previous.records(row), row)

    def after_records(self, earlier: tuple[Record, ...], row: int) -> tuple[Record, ...]:
        details = {
            name: value[..., row % value.shape[-1]].tolist() if isinstance(value, np.ndarray) else value
            for name, value in self.details.items()
        }
        before, after = tuple(self.before[:, row].tolist()), tuple(self.after[:, row].tolist())
        applied = self.applied is None or bool(self.applied[row])
        if earlier and earlier[-1].position == self.position:  # a step made of several primitives
            *rest, first = earlier
            merged = first.voxel_map @ self.maps[row], first.details | details
            return (*rest, Record(self.position, first.applied or applied, first.input_shape, after, *merged))
        return (*earlier, Record(self.position, applied, before, after, self.maps[row].copy(), details))


class Repeated(History):
    """One row, which made from `start` the moves that another trace worked out."""

    def __init__(self, start: Meta | Provenance, moves: list[tuple[Moved, int]]) -> None:
        self._start, self._moves = start, moves

    def _affines(self) -> Array:
        affines = np.array([self._start.affine])
        for move, row in self._moves:
            affines = affines if move.voxel_map is None else affines @ move.maps[row]
        return affines

    def origin(self, row: int) -> Meta:
        return self._start.origin

    def records(self, row: int) -> tuple[Record, ...]:
        records = as_meta(self._start).records
        for move, its_row in self._moves:
            records = move.after_records(records, its_row)
        return records
