"""Steps that no mask can hold, such as a crop that makes several rows of one, applied to only some rows of a trace.

Each branch is traced on its own rows. The results are then joined again, so that one launch still serves all.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from gpuload.primitives.channels import Diverges
from gpuload.primitives.history import History, Meta, Moved, Record
from gpuload.primitives.items import Key, column
from gpuload.primitives.program import Position
from gpuload.primitives.source import EYE, View
from gpuload.primitives.steps import Placed, Step, keys_written, label_keys_of, lower
from gpuload.primitives.structs import Array, Mask, Struct, i32
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Rows, Scope, Volume


class BranchIndexes(Step):
    """Builds for the cache what the steps of several branches ask of it. Their positions follow on from its own."""

    def __init__(self, indexers: Sequence[Placed]) -> None:
        self._indexers = indexers

    @classmethod
    def of(cls, branches: Sequence[Sequence[Placed]], written: frozenset[Key] | None) -> BranchIndexes | None:
        """`written` are the keys that may change before any of the branches begins."""
        indexers = []
        for steps in branches:
            for i, placed in enumerate(steps):
                own = keys_written(steps[:i])
                if indexer := placed.step.index_step(None if own is None or written is None else own | written):
                    indexers.append(Placed(placed.position, indexer))
        return cls(indexers) if indexers else None

    @property
    def name(self) -> str:
        return self._indexers[0].step.name

    @property
    def arguments(self) -> dict[str, Any]:
        return {str(position): step.arguments for position, step, _ in self._indexers}  # type: ignore[attr-defined]

    def label_keys(self) -> frozenset[Key]:
        return label_keys_of(self._indexers)

    def lower(self, trace: Trace) -> None:
        outer = trace.scope.position
        lower(trace, [Placed((*outer, *position), step) for position, step, _ in self._indexers])


@dataclass
class _Joined(History):
    """Row r is row `rows[r]` of the history `branch[r]`."""

    histories: Sequence[History]
    branch: Array
    rows: Array

    def _affines(self) -> Array:
        affines = np.empty((len(self.rows), 4, 4))
        for number, history in enumerate(self.histories):
            affines[self.branch == number] = history.affines[self.rows[self.branch == number]]
        return affines

    def origin(self, row: int) -> Meta:
        return self.histories[int(self.branch[row])].origin(self.rows[row])

    def records(self, row: int) -> tuple[Record, ...]:
        return self.histories[int(self.branch[row])].records(self.rows[row])

    def moves(self, row: int) -> tuple[History, list[tuple[Moved, int]]]:
        return self.histories[int(self.branch[row])].moves(self.rows[row])


class _Unlike(Exception):
    """Two expressions differ in more than their numbers."""


def _blended(mask: Mask, chosen: Any, other: Any) -> Any:
    """One expression, with the numbers of `chosen` in the rows of `mask` and those of `other` in the rest."""
    if chosen is other:
        return chosen
    if type(chosen) is not type(other):
        raise _Unlike
    if isinstance(chosen, np.ndarray) and chosen.shape[:-1] == other.shape[:-1]:
        return np.where(mask, chosen, other)
    if isinstance(chosen, Struct) and (chosen.name, chosen.static) == (other.name, other.static):
        return chosen.but(**{name: _blended(mask, part, other[name]) for name, part in chosen.fields.items()})
    if isinstance(chosen, View):
        matrices = [EYE if view.matrix is None else view.matrix for view in (chosen, other)]
        matrix = None if chosen.matrix is other.matrix is None else np.where(mask, *matrices)
        return View(np.where(mask, chosen.origin, other.origin), matrix)
    if is_dataclass(chosen) and hasattr(chosen, "take"):
        parts = {f.name: _blended(mask, getattr(chosen, f.name), getattr(other, f.name)) for f in fields(chosen)}
        return replace(chosen, **parts)  # type: ignore[type-var]
    if isinstance(chosen, int) and chosen == other:
        return chosen
    raise _Unlike


def _joined_volume(volumes: Sequence[Volume], branch: Array, rows: Array, scope: Scope) -> Volume:
    # In the rows of other branches, each repeats its first row, which nothing will read.
    first, *others = (volume.take(rows * (branch == number), scope) for number, volume in enumerate(volumes))
    node, extent = first.node, first.extent
    for number, other in enumerate(others, 1):
        mask = branch == number
        extent = np.where(mask, other.extent, extent)
        try:
            node = _blended(mask, other.node, node)
        except _Unlike:
            node = Struct("Choice", on=i32(mask), chosen=other.node, otherwise=node)
    traits = first.traits._replace(may_have_nan=any(volume.traits.may_have_nan for volume in volumes))
    history = _Joined([volume.history for volume in volumes], branch, rows)
    steps = first.steps.union(*(other.steps for other in others))
    return Volume(scope, node, traits, extent, history, first.key, first.fastest, steps)


def _form(trace: Trace) -> Any:
    """What traces must share to be joined."""
    traits = [v.traits._replace(may_have_nan=False) if isinstance(v, Volume) else None for v in trace.values.values()]
    return trace.form, trace.is_cropped, list(trace.values), traits


def _traced(trace: Trace, rows: Array, steps: Sequence[Placed], chosen: Array, turn: Position) -> tuple[Trace, Array]:
    """Returns the trace of `rows` after `steps`, and for each of its rows the one of `trace` that it came from."""
    scope = replace(trace.scope, rows=trace.scope.rows.take(rows))
    values = {k: v.take(rows, scope) if isinstance(v, Volume) else v[rows] for k, v in trace.values.items()}
    parents = Hidden(turn, "parents")
    known = {key: of_rows[rows] for key, of_rows in trace.known.items()}
    part = replace(trace, scope=scope, values={**values, parents: rows}, known=known)
    try:
        lower(part, steps)
    except Diverges as divergence:
        label_of = dict(zip(part.scope.rows.order.tolist(), divergence.groups, strict=True))
        raise Diverges(
            list(zip(chosen.tolist(), map(label_of.get, trace.scope.rows.order.tolist()), strict=True))
        ) from None
    return part, np.asarray(part.values.pop(parents))


def lower_branches(trace: Trace, chosen: Array, branches: Sequence[Sequence[Placed]], turn: Position) -> None:
    """Row r goes through `branches[chosen[r]]`, or none where that is -1. All their positions begin with `turn`."""
    drawn = np.unique(chosen).tolist()
    parts, parents = zip(
        *(_traced(trace, np.flatnonzero(chosen == i), branches[i] if i >= 0 else (), chosen, turn) for i in drawn),
        strict=True,
    )
    images = {key for part in parts for key, value in part.values.items() if isinstance(value, Volume)}
    for part in parts:
        for key in list(part.values):
            if isinstance(key, Hidden) and key.position[: len(turn)] == turn:  # it was for a branch not taken
                del part.values[key]
            elif key in images:
                part.raw(key)
    first = parts[0]
    if any(_form(part) != _form(first) for part in parts[1:]):
        raise Diverges(chosen.tolist())
    if len(parts) == 1:
        vars(trace).update(vars(first))
        return

    order = np.concatenate(parents).argsort(kind="stable")
    branch = np.repeat(np.arange(len(parts)), [len(of_part) for of_part in parents])[order]
    rows = np.concatenate([np.arange(len(of_part)) for of_part in parents])[order]
    numbers = (np.concatenate(each)[order] for each in zip(*(part.scope.rows for part in parts), strict=True))
    scope = replace(trace.scope, rows=Rows(*numbers))
    values: dict[Key, Any] = {}
    for key in first.values:
        each: list[Any] = [part.values[key] for part in parts]
        values[key] = _joined_volume(each, branch, rows, scope) if key in images else np.concatenate(each)[order]
    known = {
        key: np.concatenate([part.known.get(key, column([None] * part.scope.count)) for part in parts])[order]
        for key in {key for part in parts for key in part.known}
    }
    vars(trace).update(vars(replace(first, scope=scope, values=values, known=known)))
