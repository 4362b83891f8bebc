"""Keeps threads apart in the user's own code, which need not be thread-safe."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

_inside = ContextVar("inside the user's own code", default=False)


def inside_own_code() -> bool:
    """Whether this thread is in a step of the user's. If that step asks for a sample, it must not wait for other
    threads to build one: they may be waiting for the step to end."""
    return _inside.get()


class OwnCodeLock:
    """One for each dataset. A forked or unpickled copy starts out free."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __reduce__(self) -> Any:
        return OwnCodeLock, ()

    @contextmanager
    def held(self, is_thread_safe: bool = False) -> Iterator[None]:
        """Surrounds a call of the user's code. Code that `is_thread_safe` does not take the lock."""
        with nullcontext() if is_thread_safe else self._by_process.setdefault(os.getpid(), threading.RLock()):
            token = _inside.set(True)
            try:
                yield
            finally:
                _inside.reset(token)
