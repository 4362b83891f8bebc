"""Arithmetic of any shape on each voxel, as one node of a volume's expression (kernels/formulas.h).

A caller builds a `Term` for each channel of a result, and `Compiler` turns those into a `Formula`. That holds no
numbers, only their places in a list, so rows with different numbers can share one formula and one kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import torch

from gpuload.core.dtypes import WIDE
from gpuload.primitives import channels
from gpuload.primitives.items import Key
from gpuload.primitives.reduce import summary
from gpuload.primitives.source import Node
from gpuload.primitives.structs import Array, Pointer, Struct, f32, f64, i32, i64
from gpuload.primitives.volume import Volume

# Beyond these, compiling the kernel would take longer than it is worth.
_MOST_VALUES, _MOST_VOXELS, _MOST_PARTS = 200, 32, 16
_COSTLY = frozenset(["Cos", "Exp", "Expm1", "Log", "Log10", "Log1p", "Log2", "Power", "Remainder", "Sin", "Tanh"])
_ARRAYS = {"int": i32, "i64": i64, "float": f32, "double": f64}


class TooLarge(Exception):
    """A formula is past the limits of one kernel."""


def c_type(dtype: torch.dtype) -> str:
    """The C++ type in which values of `dtype` are worked on. No product of two of them overflows it, but for int64."""
    if dtype.is_floating_point:
        return "double" if dtype == torch.float64 else "float"
    return "i64" if dtype in WIDE else "int"


@dataclass(frozen=True, eq=False)
class Term:
    """One value at every position. Terms are told apart by identity, so one that is used twice is computed once."""

    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Voxel(Term):
    key: Key
    channel: int


@dataclass(frozen=True, eq=False)
class Number(Term):
    value: float


@dataclass(frozen=True, eq=False)
class Operation(Term):
    """`op::name` on the `operands`, each taken as a value of the type `taken_as`."""

    name: str
    taken_as: torch.dtype
    operands: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Summed:
    """Terms to be summed up over the voxels of the image `grid`, in so many `groups` of equal size."""

    terms: tuple[Term, ...]
    groups: int
    grid: Key


@dataclass(frozen=True, eq=False)
class Statistic(Term):
    """The double at `place` in the summary of `summed`, which has four for each group."""

    summed: Summed
    place: int


class _Code(NamedTuple):
    """What channels must share to be computed by the same code: the operations, and what kinds of value they take."""

    operations: tuple[str, ...]
    keys: tuple[Key, ...]
    number_types: tuple[str, ...]
    summaries: tuple[int, ...]
    is_costly: bool


class _Part(NamedTuple):
    """Neighbouring channels with one code. `places` has, for each of its values, where each channel finds that."""

    code: _Code
    channels: int
    places: tuple[tuple[int, ...], ...]


class Formula(NamedTuple):
    """An image of `dtype` with the size of the image `grid`."""

    parts: tuple[_Part, ...]
    dtype: torch.dtype
    grid: Key

    def reads(self) -> Counter[Key]:
        """How often the voxels of each key are read, at most."""
        return Counter(key for part in self.parts for key in part.code.keys)


def _in_order(term: Term, done: dict[Term, None]) -> dict[Term, None]:
    """Adds the term to `done`, after all that it is made from."""
    if term not in done:
        for operand in term.operands if isinstance(term, Operation) else ():
            _in_order(operand, done)
        done[term] = None
    return done


class Compiler:
    """Collects the `numbers` that its formulas refer to, and the `summaries` that must be taken first, in order."""

    def __init__(self) -> None:
        self._numbers: dict[Number, int] = {}
        self._summed: dict[Summed, int] = {}
        self.summaries: list[tuple[Formula, int]] = []

    @property
    def numbers(self) -> list[float]:
        return [number.value for number in self._numbers]

    def formula(self, terms: Sequence[Term], grid: Key) -> Formula:
        parts = []
        for code, alike in groupby(map(self._channel, terms), lambda channel: channel[0]):
            places = [places for _, places in alike]
            parts.append(_Part(code, len(places), tuple(zip(*places, strict=True))))
        if len(parts) > _MOST_PARTS:
            raise TooLarge(f"its channels follow more than {_MOST_PARTS} different formulas")
        return Formula(tuple(parts), terms[0].dtype, grid)

    def _summary(self, summed: Summed) -> int:
        if summed not in self._summed:
            self.summaries.append((self.formula(summed.terms, summed.grid), summed.groups))
            self._summed[summed] = len(self.summaries) - 1
        return self._summed[summed]

    def _channel(self, result: Term) -> tuple[_Code, list[int]]:
        if not isinstance(result, Operation | Voxel):
            result = Operation(result.dtype, "Same", result.dtype, (result,))
        terms = _in_order(result, {})
        voxels = [term for term in terms if isinstance(term, Voxel)]
        numbers = [term for term in terms if isinstance(term, Number)]
        statistics = [term for term in terms if isinstance(term, Statistic)]
        operations = [term for term in terms if isinstance(term, Operation)]
        if len(terms) > _MOST_VALUES or len(voxels) > _MOST_VOXELS:
            raise TooLarge(f"one voxel takes more than {_MOST_VALUES} operations or {_MOST_VOXELS} channels")
        index = {term: str(place) for place, term in enumerate([*voxels, *numbers, *statistics, *operations])}
        code = _Code(
            tuple(
                f"Do<op::{term.name}, {c_type(term.taken_as)}, {', '.join(index[o] for o in term.operands)}>"
                for term in operations
            ),
            tuple(voxel.key for voxel in voxels),
            tuple(c_type(number.dtype) for number in numbers),
            tuple(self._summary(statistic.summed) for statistic in statistics),
            any(term.name in _COSTLY for term in operations),
        )
        listed = [self._numbers.setdefault(number, len(self._numbers)) for number in numbers]
        return code, [*(voxel.channel for voxel in voxels), *listed, *(statistic.place for statistic in statistics)]


def _once_if_alike(places: Sequence[int]) -> list[int]:
    return list(places[:1] if len(set(places)) == 1 else places)


def _lane_type(dtype: torch.dtype) -> str:
    return "double" if dtype in WIDE else "float"


class Evaluation:
    """Formulas on the `volumes` of one trace. `numbers` is (numbers, rows or 1). Making it launches the summaries."""

    def __init__(self, volumes: Mapping[Key, Volume], numbers: Array, summaries: Sequence[tuple[Formula, int]]) -> None:
        self._volumes, self._numbers = volumes, numbers
        self._summaries: list[Pointer] = []
        for formula, groups in summaries:
            self._summaries.append(summary(self.volume(formula), groups))

    def volume(self, formula: Formula) -> Volume:
        """The result, channels first. Under a mask it is right only in the rows of the mask."""
        grid, read = self._volumes[formula.grid], [self._volumes[key] for key in formula.reads()]
        parts = [
            replace(grid, node=self._node(part, formula.dtype)).but(channels=part.channels, dtype=formula.dtype)
            for part in formula.parts
        ]
        steps = frozenset([grid.scope.position]).union(*(volume.steps for volume in read))
        may_have_nan = any(volume.traits.may_have_nan for volume in read)
        return channels.concatenate(parts).changed(steps=steps).but(layout="first", may_have_nan=may_have_nan)

    def _function(self, part: _Part) -> Struct:
        code, places = part.code, [_once_if_alike(places) for places in part.places]
        function = Struct("Formula", *code.operations or ["Do<op::Same, double, 0>"], costly=code.is_costly)
        for index in reversed(code.summaries):
            own = i32(places.pop())[:, None]
            function = Struct("WithStatistic", len(own), places=own, data=self._summaries[index], next=function)
        for name in reversed(code.number_types):
            values = _ARRAYS[name](self._numbers[places.pop()])
            function = Struct("WithNumber", name, len(values), values=values, next=function)
        return function

    def _node(self, part: _Part, dtype: torch.dtype) -> Node:
        volumes = [self._volumes[key] for key in part.code.keys]
        first = part.places[0][0] if volumes else 0
        if len(volumes) == 1 and part.places[0] == tuple(range(first, first + part.channels)):
            return self._map(part, channels.select(volumes[0], first, part.channels), dtype)
        node = Struct("Evaluate", function=self._function(part))
        for volume, places in reversed(list(zip(volumes, part.places, strict=False))):
            own = i32(_once_if_alike(places))[:, None]
            node = Struct("Operand", _lane_type(volume.dtype), len(own), channels=own, inner=volume.active, next=node)
        return node

    def _map(self, part: _Part, volume: Volume, dtype: torch.dtype) -> Node:
        """A function of one voxel is a Map, because later crops and warps read straight through those."""
        if not part.code.operations:
            return volume.active
        if volume.dtype not in WIDE and dtype not in WIDE:
            return Struct("Map", on=i32(1), function=self._function(part), inner=volume.active)
        inner = Struct("EvaluatedIn", _lane_type(volume.dtype), inner=volume.active)
        return Struct(
            "EvaluatedIn", "double", inner=Struct("Map", on=i32(1), function=self._function(part), inner=inner)
        )
