"""Gives memory back to the driver on a thread of its own, because that waits for the whole GPU."""

from __future__ import annotations

import atexit
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any

Chore = Callable[[], object]


class Releaser:
    """Runs each chore once the work that was queued on the GPU before it is done.

    A forked child has no such thread, so it holds its chores, and the memory in them, for good. It must: the child
    never had that memory mapped, and may have other memory at the same address.
    """

    def __init__(self, on_the_gpu: AbstractContextManager[Any], synchronize: Chore) -> None:
        self._chores: SimpleQueue[Chore] = SimpleQueue()
        self._synchronize = synchronize
        threading.Thread(target=self._run, args=(on_the_gpu,), name="gpuload-release", daemon=True).start()
        self._owner = os.getpid()
        atexit.register(self.catch_up)  # a thread that is inside CUDA when Python shuts down can abort the process

    def add(self, chore: Chore) -> None:
        """Never blocks, and takes no lock, so a finaliser may call it."""
        self._chores.put(chore)

    def submit(self, chore: Chore) -> Future[None]:
        done: Future[None] = Future()
        self.add(chore)
        self.add(lambda: done.set_result(None))
        return done

    def catch_up(self) -> None:
        """Blocks until the chores so far are done."""
        if os.getpid() == self._owner:
            self.submit(lambda: None).result()

    def _run(self, on_the_gpu: AbstractContextManager[Any]) -> None:
        with on_the_gpu:
            while True:
                self._do_next()

    def _do_next(self) -> None:
        """One wait for the GPU serves all the chores that are there."""
        chores = [self._chores.get()]
        chores += [self._chores.get() for _ in range(self._chores.qsize())]
        for chore in (self._synchronize, *chores):
            try:
                chore()
            except Exception:
                logging.getLogger("gpuload").exception("Could not give memory back to the GPU's driver")
