"""Stores entries in the background, within the disk budget. A disk that refuses never stops training."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from gpuload.cache.disk.codec import Unstorable
from gpuload.cache.disk.store import Claims, Store
from gpuload.core.sizes import format_size
from gpuload.core.stages import stage

Encoded = Sequence[tuple[str, Sequence[Any]]]

_THREADS, _MOST_WAITING = 4, 8
_LOCK_SECONDS = 60


class Writer:
    def __init__(self, store: Store, budget: int | None) -> None:
        self._store, self._budget = store, budget
        self.is_storing = True
        self._is_prepared = self._is_counted = False
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="gpuload-writer")
        self._room = threading.Semaphore(_MOST_WAITING)
        self._pending: list[Future[None]] = []
        self._guard = threading.Lock()

    def _give_up(self, why: str) -> None:
        with self._guard:
            is_news, self.is_storing = self.is_storing, False
        if is_news:
            warnings.warn(
                f"No more samples are stored in {self._store.folder}, and training goes on: {why}", stacklevel=2
            )

    def prepare(self) -> bool:
        """Only once there is something to store, so that a full folder which is read-only draws no warning."""
        if self.is_storing and not self._is_prepared:
            try:
                self._store.prepare()
                self._is_prepared = True
            except OSError as error:
                self._give_up(str(error))
        return self.is_storing

    def submit(self, encode: Callable[[], Encoded], claimed: Sequence[str], stored: Callable[[Encoded], None]) -> None:
        """Takes over the `claimed` keys. Waits if the disk is far behind, so that memory stays bounded."""
        if self._process != os.getpid():
            self._start()
        self._room.acquire()
        future = self._pool.submit(self._write, encode, claimed, stored)
        with self._guard:
            self._pending = [*(other for other in self._pending if not other.done() or other.exception()), future]

    def flush(self) -> None:
        with self._guard:
            pending, self._pending = self._pending if self._process == os.getpid() else [], []
        for future in pending:
            future.result()

    def _write(self, encode: Callable[[], Encoded], claimed: Sequence[str], stored: Callable[[Encoded], None]) -> None:
        try:
            if self.prepare():
                with stage("disk write"), self._within_budget(encode()) as entries:
                    self._store.put(entries)
                stored(entries)
        except OSError as error:
            self._give_up(str(error))
        except Unstorable as error:
            self._give_up(f"the head gives {error}, which cannot be stored without pickle")
        finally:
            for key in claimed:
                Claims.of(self._store.folder).release(key)
            self._room.release()

    @contextmanager
    def _within_budget(self, entries: Encoded) -> Iterator[Encoded]:
        """The count is in a file, and is locked through the write, so that the cap holds among processes."""
        if self._budget is None:
            yield entries
            return
        from filelock import FileLock

        counter = self._store.folder / "usage.count"
        with FileLock(self._store.folder / "usage.lock", timeout=_LOCK_SECONDS):
            counted = counter.read_text() if self._is_counted and counter.exists() else ""
            used = int(counted) if counted.isdecimal() else sum(entry.nbytes for entry in self._store.listed())
            fitting = []
            for key, pieces in entries:
                if used + (size := sum(map(len, pieces))) <= self._budget:
                    fitting.append((key, pieces))
                    used += size
            counter.unlink(missing_ok=True)  # it might be a link
            counter.write_text(str(used))
            self._is_counted = True
            yield fitting
        if len(fitting) < len(entries):
            self._give_up(
                f"it has reached disk_budget ({format_size(self._budget)}). `gpuload cache prune` makes room."
            )
