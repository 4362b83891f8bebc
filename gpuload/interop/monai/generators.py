"""Whether the user's code draws random numbers. A draw that seldom changes a result would not show in two of them."""

from __future__ import annotations

import gc
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_STATES: dict[type, Callable[[Any], Any]] = {
    random.SystemRandom: lambda _: None,
    random.Random: random.Random.getstate,
    np.random.RandomState: lambda generator: generator.get_state(legacy=False),
    np.random.Generator: lambda generator: generator.bit_generator.state,
    torch.Generator: lambda generator: generator.get_state().numpy(),
}
_GENERATORS = tuple(_STATES)
# Functions and frames lead to all of a program, and those that ran are looked into by themselves.
_DEAD_ENDS = (str, int, float, FunctionType, FrameType)


def global_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _states(generators: list[Any]) -> bytes:
    return pickle.dumps([next(get(g) for kind, get in _STATES.items() if isinstance(g, kind)) for g in generators])


@contextmanager
def on_each_call(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Not under a profiler, whose own hook could not be put back."""
    is_free = sys.getprofile() is None
    if is_free:
        sys.setprofile(hook)
    try:
        yield
    finally:
        if is_free:
            sys.setprofile(None)


class _Reach:
    """What the functions that ran could get at: their arguments, and the globals and modules that they name."""

    def __init__(self, dataset: Any) -> None:
        self.has_drawn = False
        self._codes: set[CodeType] = set()
        self._roots = [dataset]
        if isinstance(read := type(dataset).__getitem__, FunctionType):
            self._add_named(read.__code__, read.__globals__)

    def _add_named(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._roots += [place.get(name) for place in (namespace, sys.modules) for name in code.co_names]

    def note(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and frame.f_code not in self._codes:
            self._codes.add(frame.f_code)
            self._roots += frame.f_locals.values()
            self._add_named(frame.f_code, frame.f_globals)
        elif event == "c_call":
            # A generator made on the spot is gone by the end. NumPy's ask the system for a seed; others show as used.
            owner = type(getattr(called, "__self__", None))
            self.has_drawn |= called is os.urandom or issubclass(owner, random.Random | torch.Generator)

    def generators(self) -> list[Any]:
        names = {name for code in self._codes for name in code.co_names}
        found, seen, waiting = [], set(), list(self._roots)
        for value in waiting:
            kind = type(value)  # and not isinstance, which would ask the value itself
            if issubclass(kind, _DEAD_ENDS) or id(value) in seen:
                continue
            seen.add(id(value))
            if issubclass(kind, _GENERATORS):
                found.append(value)
            elif issubclass(kind, ModuleType):
                waiting += map(vars(value).get, vars(value).keys() & names)
            else:
                waiting += gc.get_referents(value)
        return found


def draws(dataset: Any, indices: range) -> bool:
    """Reads the items twice: to find the generators within reach, and to see whether any of them moves."""
    reach = _Reach(dataset)
    with on_each_call(reach.note):
        for index in indices:
            dataset[index]
    generators = reach.generators()
    before = global_states(), _states(generators)
    for index in indices:
        dataset[index]
    return reach.has_drawn or before != (global_states(), _states(generators))
