"""Stores entries in the background, within the disk budget. A disk that refuses never stops training."""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpuload.cache.disk.codec import Unstorable
from gpuload.cache.disk.eviction import Evictor
from gpuload.cache.disk.keys import list_all_in
from gpuload.cache.disk.store import Store, claims_in
from gpuload.core.sizes import format_size
from gpuload.core.stages import stage

Encoded = Sequence[tuple[str, Sequence[Any]]]

_THREADS, _MOST_WAITING = 4, 8
_LOCK_SECONDS, _RETRY_SECONDS = 60, 10
USAGE_FILE = "usage.count"


class Writer:
    def __init__(self, store: Store, budget: int | None) -> None:
        self._store, self._budget = store, budget
        self.is_storing = True
        self._is_prepared = self._is_counted = False
        self._evictor = Evictor(store)
        self._has_listed = False
        self._next_try = 0.0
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
        """It is called only once there is something to store, so that a full, read-only folder draws no warning."""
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
                with stage("disk write"):
                    stored(self._put(encode()))
        except OSError as error:
            self._give_up(str(error))
        except Unstorable as error:
            self._give_up(f"the head gives {error}, which cannot be stored without pickle")
        finally:
            for key in claimed:
                claims_in(self._store.folder).release(key)
            self._room.release()

    def _put(self, entries: Encoded) -> Encoded:
        """Returns the entries that there was room for."""
        if self._budget is None:
            self._store.put(entries)
            return entries
        if time.monotonic() < self._next_try:
            return []
        fitting = self._put_within(self._budget, entries)
        if len(fitting) < len(entries) and not self._has_listed and self._evictor.has_candidates:
            list_all_in(self._store.folder)  # it may read many files, so it is not done under the folder's lock
            self._has_listed = True
        if len(fitting) < len(entries) and self._has_listed:
            fitting = [*fitting, *self._put_within(self._budget, entries[len(fitting) :])]
        if len(fitting) < len(entries) and self._evictor.may_free_more_later:
            self._next_try = time.monotonic() + _RETRY_SECONDS  # each try looks through the whole folder
            self._has_listed = False  # the job may be a new dataset of this process
        elif len(fitting) < len(entries):
            size = format_size(self._budget)
            self._give_up(f"it has reached disk_budget ({size}), and running jobs list the entries that fill it")
        return fitting

    def _put_within(self, budget: int, entries: Encoded) -> Encoded:
        """Stores the first entries that fit, after any evictions, and returns them.

        The count of bytes is in a file that is locked through the write, so that the cap holds among processes.
        """
        from filelock import FileLock

        counter = self._store.folder / USAGE_FILE
        with FileLock(self._store.folder / "usage.lock", timeout=_LOCK_SECONDS):
            counted = counter.read_text() if self._is_counted and counter.exists() else ""
            used = int(counted) if counted.isdecimal() else sum(entry.nbytes for entry in self._store.listed())
            count, has_surveyed = 0, False
            for size in (sum(map(len, pieces)) for _, pieces in entries):
                if used + size > budget and not has_surveyed and not self._evictor.has_candidates:
                    stored_now = sum(len(piece) for _, pieces in entries[:count] for piece in pieces)
                    used, has_surveyed = self._evictor.survey() + stored_now, True
                if used + size > budget and self._has_listed:
                    used -= self._evictor.evict(used + size - budget)
                if used + size > budget:
                    break
                used, count = used + size, count + 1
            counter.unlink(missing_ok=True)  # it might be a link
            counter.write_text(str(used))
            self._is_counted = True
            self._store.put(entries[:count])
        return entries[:count]
