"""Notices what a script changes in a dataset after that has been translated."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from gpuload import io
from gpuload.cache.fingerprint import digest, texts_in
from gpuload.interop.adapters import PLAIN, adapters, holds_random_steps
from gpuload.interop.protocol import Contents, Place, leaves_of
from gpuload.plan import Split
from gpuload.transforms.bodies import body_of
from gpuload.transforms.compose import Compose
from gpuload.transforms.direct import torch_seed


def _checksum(array: Any) -> int:
    if isinstance(array, torch.Tensor):
        if array.is_cuda:  # Reading it would wait for the device.
            return 0 if array.is_inference() else array._version
        array = array.detach().as_subclass(torch.Tensor).contiguous().view(-1).view(torch.uint8).numpy()
    try:
        return xxhash.xxh3_64_intdigest(array)
    except (ValueError, BufferError):  # It is not contiguous.
        return xxhash.xxh3_64_intdigest(array.tobytes())


class Snapshot:
    """Remembers what is at some places and in some `values`, down through their lists, tuples and dicts.

    Arrays are compared by a checksum, unless their contents are taken `on_trust`. Anything else counts by identity.
    """

    def __init__(self, places: Sequence[Place], on_trust: bool = False, values: Sequence[Any] = ()) -> None:
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._lists: list[list[Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._arrays: list[Any] = []
        waiting, seen = [*self._values(), *values], set()
        for value in waiting:
            if isinstance(value, list | tuple | dict | np.ndarray | torch.Tensor) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, np.ndarray | torch.Tensor):
                    self._arrays += [] if on_trust or isinstance(value, np.memmap) else [value]
                    continue
                waiting += value.values() if isinstance(value, dict) else value
                if not isinstance(value, tuple):
                    (self._dicts if isinstance(value, dict) else self._lists).append(value)  # type: ignore[arg-type]
        self._members, self._sums = self._members_now(), self._sums_now()

    def _values(self) -> Iterable[Any]:
        return map(getattr, self._owners, self._names, repeat(None))

    def _members_now(self) -> list[Any]:
        return list(chain(self._values(), *self._lists, chain.from_iterable(map(dict.values, self._dicts))))

    def _sums_now(self) -> list[int]:
        return list(map(_checksum, self._arrays))

    def holds(self) -> bool:
        members = self._members_now()
        is_same = len(members) == len(self._members) and all(map(operator.is_, members, self._members))
        return is_same and self._sums_now() == self._sums


class ItemWatch:
    """Sees another list, other items or another recipe. It is cheap enough to ask before every pass."""

    def __init__(self, dataset: Any, contents: Sequence[Contents], on_trust: bool) -> None:
        self._dataset, self._readers = dataset, [read for one in contents for read in one.readers]
        self._snapshot = Snapshot([place for one in contents for place in one.places], on_trust)
        self._readings = self._read()

    def _read(self) -> list[object]:
        return [len(self._dataset), *(read() for read in self._readers)]

    def has_changed(self) -> bool:
        return not self._snapshot.holds() or self._read() != self._readings


def _ask(question: Callable[[Any, Any], list[Place]], steps: Iterable[Any]) -> list[Place]:
    known = [PLAIN, *adapters()]
    return [place for step in steps for adapter in known for place in question(adapter, step)]


def _running_as_they_are(splits: Sequence[Split]) -> set[int]:
    """Returns the ids of the user's objects that the tails call."""
    tails = (step for split in splits for _, step, _ in split.tail if not body_of(step))  # Those may yet be fused.
    running = (getattr(step, "function", None) for step in tails if step.fallback)
    return {id(leaf) for function in running for leaf in leaves_of(function)}


class ArgumentWatch:
    """Sees an argument of a translated step being set. `may_have_changed` is cheap enough for every batch."""

    def __init__(self, steps: Sequence[Any], splits: Sequence[Split]) -> None:
        # A step that runs as it is follows its own arguments, and may also set them as it draws.
        live = _running_as_they_are(splits)
        leaves = [leaf for step in steps for leaf in leaves_of(step) if id(leaf) not in live]
        places = _ask(lambda adapter, step: adapter.arguments(step), leaves)
        self._snapshot = Snapshot(places, values=steps)
        self._attributes = [vars(owner) for owner in {id(owner): owner for owner, _ in places}.values()]
        self._seen = list(map(dict.copy, self._attributes))

    def may_have_changed(self) -> bool:
        try:
            return self._attributes != self._seen
        except (ValueError, RuntimeError):  # An attribute has become another array.
            return True

    def has_changed(self) -> bool:
        self._seen = list(map(dict.copy, self._attributes))
        return not self._snapshot.holds()


class Reseeding(NamedTuple):
    """`generator` is a new one. `is_whole` is whether each translated step has got one."""

    generator: Any
    is_whole: bool


class SeedWatch:
    """Sees `set_random_state` on `owners`, which are recipes or datasets that seed their recipes, or on their steps."""

    def __init__(self, owners: Sequence[Any], splits: Sequence[Split], loader: Any) -> None:
        self._owners, self._seen = owners, dict[int, Any]()
        steps = self.follow_steps(splits)
        deciding = [*owners, *(own[0] for own in steps if len(own) == 1)]
        seeded = [o for o in deciding if any(adapter.is_seeded(o, loader) for adapter in (PLAIN, *adapters()))]
        places = _ask(lambda adapter, owner: adapter.generators(owner), seeded[:1])
        # This is the generator that the user seeded before the loader was made.
        self.seeded_before = getattr(*places[0]) if places else None

    def watches(self, owners: Sequence[Any]) -> bool:
        return list(map(id, owners)) == list(map(id, self._owners))

    def follow_steps(self, splits: Sequence[Split]) -> list[list[Any]]:
        """Finds the steps of each owner that gpuload draws for. A seeding that has not been asked about yet is kept."""
        owners, live = self._owners, _running_as_they_are(splits)
        steps = [[leaf for leaf in leaves_of(owner) if _draws(leaf) and id(leaf) not in live] for owner in owners]
        # Each step draws anew once it, or its owner, has a new generator.
        self._seeded_by = [(id(step), id(owner)) for owner, own in zip(owners, steps, strict=True) for step in own]
        self.places = _ask(lambda adapter, owner: adapter.generators(owner), [*owners, *chain.from_iterable(steps)])
        self._seen = {key: self._seen.get(key, now) for key, now in self._now().items()}
        self.has_generators = any(map(holds_random_steps, owners)) and any(g is not None for g in self._seen.values())
        return steps

    def _now(self) -> dict[int, Any]:
        return {id(owner): getattr(owner, name) for owner, name in self.places}

    def reseeding(self) -> Reseeding | None:
        """Says what has been seeded since the last call, if anything has."""
        before, self._seen = self._seen, self._now()
        new = {key: now for key, now in self._seen.items() if now is not before[key]}
        if not new:
            return None
        is_whole = all(step in new or owner in new for step, owner in self._seeded_by)
        return Reseeding(next(iter(new.values())), is_whole)


def generator_states(places: Sequence[Place]) -> list[int | None]:
    """Returns a number for the state of the generator at each place."""
    return [None if (generator := getattr(*place)) is None else seed_from(generator) for place in places]


def _draws(step: Any) -> bool:
    """Whether a step draws by itself, as a OneOf does, and a Compose that only holds random steps does not."""
    return type(step) is not Compose and any(adapter.is_random(step) for adapter in (PLAIN, *adapters()))


def seed_from(generator: Any, advances: bool = False) -> int:
    """Returns a number for the state of a generator of torch's or NumPy's. If that `advances`, the next one differs."""
    if isinstance(generator, torch.Generator):
        return torch_seed(generator if advances else generator.clone_state())
    seed = int(digest(generator.get_state())[:15], 16)
    if advances:
        generator.random()
    return seed


def _state_of(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatch:
    """Sees that the files of a sample were written again, where the original would have read them anew."""

    def __init__(self, data: Sequence[Any], split: Split, kept: Sequence[bool] | None) -> None:
        self._data, self._split, self._kept = data, split, kept
        self._has_own_steps = any(step.fallback for _, step, _ in split.head)
        self._files: list[list[str]] = []
        self._states: list[list[Any]] = []
        self._is_stale = self._has_files = False

    def _files_of(self, sample: int) -> list[str]:
        if self._kept is not None and self._kept[sample]:
            return []
        item = self._data[sample]
        paths = set(self._split.paths(item))
        if self._has_own_steps:  # They may open any path.
            paths.update(filter(os.path.exists, texts_in(item)))
        return list({os.path.expanduser(str(file)) for path in paths for file in (path, *io.source_files(path))})

    def refresh(self) -> bool:
        """Notes the files' states before samples are built, at first and after a change. Returns whether one did."""
        was_stale, self._is_stale = self._is_stale, False
        if was_stale or not self._files:
            self._files = list(map(self._files_of, range(len(self._data))))
            self._states = [list(map(_state_of, files)) for files in self._files]
            self._has_files = any(self._files)
        return was_stale

    @property
    def has_files(self) -> bool:
        return self._has_files

    def has_changed(self, samples: Iterable[int]) -> bool:
        for sample in samples:
            if list(map(_state_of, self._files[sample])) != self._states[sample]:
                self._is_stale = True
        return self._is_stale
