"""Finds out what a user's own Dataset does, by calling a copy of it with a stand-in for its Compose."""

from __future__ import annotations

import copy
import inspect
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from gpuload.interop.monai import has_monai
from gpuload.interop.monai.generators import draws, global_states, on_each_call
from gpuload.interop.monai.readings import Reading, spell_out
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.primitives.items import Key, unpacked
from gpuload.transforms.compose import Compose

_MOST_LABEL_VALUES = 1024


def _sealed(touches: list[str]) -> Any:
    """A result that can be handed on, and notes any attempt to look at it. Even isinstance does that."""

    class Sealed:
        def __getattribute__(self, name: str) -> Any:
            touches.append(name)
            raise AttributeError(name)

        def _compared(self, *_: Any) -> Any:
            touches.append("a comparison")
            return NotImplemented

        __bool__ = __eq__ = __ne__ = __repr__ = _compared

    return Sealed()


class _StandIn:
    def __init__(self) -> None:
        self.calls: list[Any] = []
        self.touches: list[str] = []
        self.result = _sealed(self.touches)

    def __call__(self, given: Any) -> Any:
        self.calls.append(given)
        return self.result


def _nothing_saved(stand_in: _StandIn) -> AbstractContextManager[None]:
    """Stops a dataset that keeps results on disk before it can leave a broken file there."""

    def guard(frame: FrameType, event: str, called: Any) -> None:
        is_handed_on = event == "call" and any(value is stand_in.result for value in frame.f_locals.values())
        if is_handed_on or (event == "c_call" and called is open and stand_in.calls):
            stand_in.touches.append("a call")
            raise Unsupported

    return on_each_call(guard)


def _contents(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


@contextmanager
def _containers_put_back(dataset: Any) -> Iterator[None]:
    """So that a dataset which memorises its items is never left holding the stand-in's result."""
    values = [value for owner in (dataset, *type(dataset).__mro__) for value in vars(owner).values()]
    read = type(dataset).__getitem__
    if inspect.isfunction(read):
        values += map(read.__globals__.get, read.__code__.co_names)
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    saved: list[tuple[Any, Any]] = [(value, value.copy()) for value in values if isinstance(value, dict | list | set)]
    try:
        yield
    finally:
        for container, before in saved:
            if len(container) != len(before) or any(map(operator.is_not, _contents(container), _contents(before))):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)


def _is_label(value: Any) -> bool:
    if type(value) in (np.ndarray, torch.Tensor):
        return bool(value.ndim <= 1 and value.reshape(-1).shape[0] <= _MOST_LABEL_VALUES)
    if type(value) in (list, tuple):
        return all(map(_is_label, value))
    return value is None or isinstance(value, str | int | float | np.generic | os.PathLike)


def _names_files(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_label, value.values())) and any(map(_names_files, value.values()))
    return isinstance(value, str | os.PathLike)


def _read(twin: Any, stand_in: _StandIn, index: int) -> tuple[Any, Key, Any]:
    """The form of the item, the key of the Compose's result in it, and the item with the Compose's input there."""
    stand_in.calls.clear()
    try:
        with nullcontext() if index else _nothing_saved(stand_in):
            item = twin[index]
    except Exception:
        raise Unsupported("its __getitem__ does more than call its Compose") from None
    if stand_in.touches or len(stand_in.calls) != 1 or not _names_files(stand_in.calls[0]):
        raise Unsupported("its __getitem__ does more than call its Compose on a file's name")
    if item is stand_in.result:
        return None, None, copy.copy(stand_in.calls[0])
    form, values = unpacked(item)
    keys = [key for key, value in values.items() if value is stand_in.result]
    rest = (value for value in values.values() if value is not stand_in.result)
    is_clear = type(item) in (dict, tuple) and len(keys) == 1 and not isinstance(stand_in.calls[0], Mapping)
    if not (is_clear and all(map(_is_label, rest))):
        raise Unsupported("its items hold more than the result of its Compose and labels")
    return form, keys[0], {key: stand_in.calls[0] if key == keys[0] else copy.copy(v) for key, v in values.items()}


def alike(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict | list | tuple):
        mine, theirs = unpacked(first)[1], unpacked(second)[1]
        return mine.keys() == theirs.keys() and all(alike(value, theirs[key]) for key, value in mine.items())
    if isinstance(first, np.ndarray | torch.Tensor):
        return first.shape == second.shape and bool((first == second).all())
    return bool(first == second)


def _twin(dataset: Any, name: str) -> tuple[Any, _StandIn]:
    twin, stand_in = object.__new__(type(dataset)), _StandIn()
    vars(twin).update(vars(dataset) | {name: stand_in})
    return twin, stand_in


def _read_again(dataset: Any, name: str) -> Reading:
    """Items may come from a table, a global or a file, so only reading them shows for sure that they are the same."""
    (twin, stand_in), reading = _twin(dataset, name), Reading()
    with _containers_put_back(dataset):
        _read(twin, stand_in, 0)  # the one that is guarded against saving
        for index in range(len(dataset)):
            stand_in.calls.clear()
            spell_out((twin[index], *stand_in.calls), reading, stand_in.result)
    return reading + stand_in.touches


def observed(dataset: Any) -> Source:
    kinds = (Compose, sys.modules["monai"].transforms.Compose) if has_monai() else (Compose,)
    held = getattr(dataset, "__dict__", {})
    names = [name for name, value in held.items() if isinstance(value, kinds)]
    if len(names) != 1 or not hasattr(dataset, "__len__") or hasattr(dataset, "__getitems__") or not len(dataset):
        raise Unsupported(f"gpuload cannot see what {type(dataset).__name__} does to get an item")
    recipe, (twin, stand_in) = held[names[0]], _twin(dataset, names[0])
    before, generators, indices = dict(vars(twin)), global_states(), range(len(dataset))
    with _containers_put_back(dataset):
        first, second = ([_read(twin, stand_in, index) for index in indices] for _ in range(2))
        try:
            is_random = generators != global_states() or draws(twin, indices)
        except Exception:  # where the same reads have just worked
            is_random = True
    is_unchanged = before.keys() == vars(twin).keys() and all(vars(twin)[k] is v for k, v in before.items())
    if is_random or not is_unchanged or not alike(first, second):
        raise Unsupported("its __getitem__ draws at random, or keeps state")
    form, key, _ = first[0]
    if any(found[:2] != (form, key) for found in first):
        raise Unsupported("its items differ in form")
    steps = (recipe,)
    if not isinstance(recipe, Compose):
        from gpuload.interop.monai.translate import entries_of

        steps = entries_of(recipe)
    items, reader = [item for *_, item in first], partial(_read_again, dataset, names[0])
    return Source(items, {key: steps}, [dataset, recipe], as_tuple=form is tuple, readers=[reader])
