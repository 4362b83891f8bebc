"""Transforms that hold others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gpuload.core.draws import Draws
from gpuload.primitives.branching import BranchIndexes, lower_branches
from gpuload.primitives.items import Key, Sample
from gpuload.primitives.steps import Placed, Step, keys_written, label_keys_of, lower, run_samples
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Setting
from gpuload.transforms.arguments import as_tuple, is_number, require, unsupported, whole_numbers
from gpuload.transforms.base import Transform
from gpuload.transforms.own import OwnStep, run_where

Callables = Sequence[Callable[..., Any]] | Callable[..., Any] | None

# A SomeOf with more pairs of turn and transform than this would make one kernel too large.
_MOST_FUSED_BRANCHES = 16

_translators: list[Callable[[Any, Sequence[Any]], Any]] = []


def register_translator(translate: Callable[[Any, Sequence[Any]], Any]) -> None:
    """Has a Compose that is called on its own pass itself and its items through `translate`, for others' steps."""
    _translators.append(translate)


def place(entry: Any, position: tuple[int, ...], lazy: bool | None) -> list[Placed]:
    """A subclass with a `__call__` of its own is the user's step."""
    if isinstance(entry, Transform) and type(entry).__call__.__module__.startswith("gpuload."):
        return entry.placed(position, lazy)
    return [Placed(position, entry if isinstance(entry, OwnStep) else OwnStep(entry))]


class Compose(Transform):
    """Runs `transforms` in turn.

    With `lazy=True`, warps that have only crops, flips and turns between them become one resample. With None, each
    transform's own `lazy` decides.
    """

    def __init__(
        self,
        transforms: Callables = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool = False,
        lazy: bool | None = False,
        overrides: None = None,
    ) -> None:
        self.transforms: tuple[Any, ...] = () if transforms is None else as_tuple(transforms)
        self.map_items, self.unpack_items, self.log_stats, self.overrides = (
            map_items,
            unpack_items,
            log_stats,
            overrides,
        )
        self.lazy = lazy
        unsupported(self, map_items=True, unpack_items=False, log_stats=False, overrides=None)
        for entry in self.transforms:
            if isinstance(entry, type) or not (callable(entry) or isinstance(entry, OwnStep)):
                raise TypeError(f"each transform must be callable and already built, got {entry!r}")

    @property
    def arguments(self) -> dict[str, Any]:
        return {"transforms": list(self.transforms), "lazy": self.lazy}

    def steps_for(self, items: Sequence[Any]) -> list[Placed]:
        recipe = self
        for translate in _translators:
            recipe = translate(recipe, items)
        return recipe.placed()

    def __len__(self) -> int:
        return len(self.flatten().transforms)

    def flatten(self) -> Self:
        nested = (entry.flatten().transforms if type(entry) is Compose else [entry] for entry in self.transforms)
        return self.holding([entry for entries in nested for entry in entries]) if type(self) is Compose else self

    def holding(self, transforms: Sequence[Any]) -> Self:
        """A copy with other transforms."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), transforms=tuple(transforms))
        return copy

    def placed(self, position: tuple[int, ...] = (), lazy: bool | None = None) -> list[Placed]:
        lazy = self.lazy if lazy is None else lazy
        return [step for i, entry in enumerate(self.transforms) for step in place(entry, (*position, i), lazy)]


class _Branching(Compose):
    """Runs drawn transforms in each of several turns. As in MONAI, all crops of a sample share the choice."""

    turns = 1

    def choose(self, draws: Draws) -> Array:
        """(turns, rows): which transform, or -1 for none."""
        raise NotImplementedError

    def placed(self, position: tuple[int, ...] = (0,), lazy: bool | None = None) -> list[Placed]:
        return [Placed(position, self, bool(self.lazy if lazy is None else lazy))] if self.transforms else []

    def _branches(self, position: tuple[int, ...] = (), lazy: bool = False) -> list[tuple[int, int, list[Placed]]]:
        pairs = ((turn, i, entry) for turn in range(self.turns) for i, entry in enumerate(self.transforms))
        return [(turn, i, place(entry, (*position, turn, i), lazy)) for turn, i, entry in pairs]

    def _inner(self) -> list[Placed]:
        return [step for entry in self.transforms for step in place(entry, (), False)]

    @property
    def is_cacheable(self) -> bool:
        return False

    @property
    def lowers(self) -> bool:
        fusible = all(s.lowers and s.preparation() is None for _, s, _ in self._inner())
        return fusible and (self.turns == 1 or self.turns * len(self.transforms) <= _MOST_FUSED_BRANCHES)

    @property
    def takes_mask(self) -> bool:
        return all(step.takes_mask for _, step, _ in self._inner())

    def index_step(self, written: frozenset[Key] | None) -> Step | None:
        return BranchIndexes.of([steps for turn, _, steps in self._branches() if turn == 0], written)

    @property
    def fallback(self) -> str | None:
        own = [f"{step.name} ({step.fallback})" for _, step, _ in self._inner() if step.fallback]
        return f"holds {', '.join(own)}" if own else None

    def written_keys(self) -> frozenset[Key] | None:
        return keys_written(self._inner())

    def label_keys(self) -> frozenset[Key]:
        return label_keys_of(self._inner())

    def may_remove_nan(self) -> bool:
        return any(step.may_remove_nan() for _, step, _ in self._inner())

    def lower(self, trace: Trace) -> None:
        scope, position = trace.scope, trace.scope.position
        branches = self._branches(position, scope.lazy)
        if self.takes_mask:
            chosen = self.choose(Draws(scope.rows.sample_seeds, position))
            for turn, index, steps in branches:
                with scope.only(chosen[turn] == index):
                    lower(trace, steps)
            return
        for turn in range(self.turns):  # a turn may add rows
            chosen = self.choose(Draws(trace.scope.rows.sample_seeds, position))[turn]
            lower_branches(trace, chosen, [steps for own, _, steps in branches if own == turn], (*position, turn))

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        for turn, index, steps in self._branches(placed.position, placed.lazy):
            keys = np.array([sample.sample_seed for sample in samples], np.uint64)
            drawn = (self.choose(Draws(keys, placed.position))[turn] == index).tolist()
            samples = run_where(samples, drawn, functools.partial(run_samples, steps=steps, setting=setting))
        return samples


def _weights(weights: Sequence[float] | float | None, count: int) -> Array:
    values = (1.0,) * count if weights is None else as_tuple(weights)
    is_valid = len(values) == count and all(is_number(w) and w >= 0 for w in values) and (any(values) or not count)
    require(
        is_valid, f"weights needs a number from 0 up for each of the {count} transforms, not all 0, got {weights!r}"
    )
    return np.array(values, float)[:, None]


class OneOf(_Branching):
    """Runs one of `transforms`, drawn by `weights`."""

    def __init__(
        self,
        transforms: Callables = None,
        weights: Sequence[float] | float | None = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool = False,
        lazy: bool | None = False,
        overrides: None = None,
    ) -> None:
        super().__init__(transforms, map_items, unpack_items, log_stats, lazy, overrides)
        self.weights, self._given_weights = _weights(weights, len(self.transforms)), weights

    @property
    def arguments(self) -> dict[str, Any]:
        return super().arguments | {"weights": self._given_weights}

    def choose(self, draws: Draws) -> Array:
        return draws.choice("branch", self.weights)[None]


class SomeOf(_Branching):
    """Runs `num_transforms` (a number or a range) of `transforms`, drawn by `weights`, in the order drawn."""

    def __init__(
        self,
        transforms: Callables = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool = False,
        num_transforms: int | tuple[int, int] | None = None,
        replace: bool = False,
        weights: Sequence[float] | None = None,
        lazy: bool | None = False,
        overrides: None = None,
    ) -> None:
        super().__init__(transforms, map_items, unpack_items, log_stats, lazy, overrides)
        self.replace, self.weights = replace, _weights(weights, len(self.transforms))
        self._given = {"num_transforms": num_transforms, "replace": replace, "weights": weights}
        counts = as_tuple(len(self.transforms) if num_transforms is None else num_transforms)
        whole_numbers("num_transforms", counts, least=0)
        self.fewest, self.turns = int(counts[0]), int(counts[-1])
        available = np.inf if replace else np.count_nonzero(self.weights)
        require(
            len(counts) <= 2 and self.fewest <= self.turns <= available,
            f"num_transforms must be a number or a rising pair of at most {available}, got {num_transforms!r}",
        )

    @property
    def arguments(self) -> dict[str, Any]:
        return super().arguments | self._given

    def choose(self, draws: Draws) -> Array:
        count = draws.integers("count", self.fewest, self.turns)[0]
        weights = np.repeat(self.weights, len(count), axis=1)
        chosen = np.empty((self.turns, len(count)), np.int64)
        for turn in range(self.turns):
            chosen[turn] = draws.choice(f"branch {turn}", weights)
            if not self.replace:
                weights[chosen[turn], np.arange(len(count))] = 0
        return np.where(np.arange(self.turns)[:, None] < count, chosen, -1)


class RandomOrder(SomeOf):
    """Runs all of `transforms`, in a random order."""

    def __init__(
        self,
        transforms: Callables = None,
        map_items: bool = True,
        unpack_items: bool = False,
        log_stats: bool = False,
        lazy: bool | None = False,
        overrides: None = None,
    ) -> None:
        super().__init__(transforms, map_items, unpack_items, log_stats, lazy=lazy, overrides=overrides)
        self._given = {}
