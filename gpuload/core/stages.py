"""Marks the loader's stages for whoever is profiling. It costs next to nothing when no one is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

# Each takes a stage and a detail, such as a step's name, and is entered on the thread that does the work.
listeners: list[Callable[[str, str], AbstractContextManager[Any]]] = []

_UNWATCHED = nullcontext()


def stage(name: str, detail: str = "") -> AbstractContextManager[Any]:
    if not listeners:
        return _UNWATCHED
    stack = ExitStack()
    for listener in list(listeners):
        stack.enter_context(listener(name, detail))
    return stack
