"""Chooses the entries that make room under a disk budget."""

from __future__ import annotations

from collections import deque
from pathlib import Path

import torch

from gpuload.cache.disk import blob
from gpuload.cache.disk.jobs import is_complete, jobs_in, last_uses
from gpuload.cache.disk.store import Listed, Store


class Evictor:
    """Removes the entries that were used least recently, and never one that a running job lists."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._queue: deque[Listed] = deque()
        self._running: dict[tuple[Path, int], set[str]] = {}
        # Whether entries were spared only because another job has not yet listed all of its own.
        self.may_free_more_later = False

    def survey(self) -> int:
        """Queues the entries that no running job lists, the least recently used first. Returns the store's bytes."""
        entries, (listed, _) = list(self._store.listed()), self._in_use()
        used = last_uses(job for job in jobs_in(self._store.folder) if not job.is_running)
        idle = (entry for entry in entries if not any(entry.key in keys for keys in listed))
        self._queue = deque(sorted(idle, key=lambda entry: (max(entry.written, used.get(entry.key, 0)), entry.written)))
        return sum(entry.nbytes for entry in entries)

    @property
    def has_candidates(self) -> bool:
        return bool(self._queue)

    def _in_use(self) -> tuple[list[set[str]], set[str]]:
        """The keys that each running job lists, and the recipes of the jobs whose lists are not complete."""
        running = {(job.path, job.nbytes): job for job in jobs_in(self._store.folder) if job.is_running}
        self._running = {state: self._running.get(state) or job.keys() for state, job in running.items()}
        unlisted = {job.recipe for state, job in running.items() if not is_complete(self._running[state])}
        return list(self._running.values()), unlisted

    def _recipe_of(self, key: str) -> str | None:
        with self._store.reading(key) as reading:
            try:
                return reading and str(blob.read_header(key, reading.data, torch.device("cpu")).about.get("recipe"))
            except blob.Damaged:
                return None

    def evict(self, needed: int) -> int:
        """Frees at least `needed` bytes, or none if that cannot be done. Returns how many it freed."""
        (listed, unlisted), chosen, freed = self._in_use(), list[Listed](), 0
        self.may_free_more_later = False
        while freed < needed and self._queue:
            entry = self._queue.popleft()
            if any(entry.key in keys for keys in listed) or not self._store.has(entry.key):
                continue
            if unlisted and self._recipe_of(entry.key) in unlisted:
                self.may_free_more_later = True
            else:
                chosen.append(entry)
                freed += entry.nbytes
        if freed < needed:
            self._queue.extendleft(reversed(chosen))
            return 0
        for entry in chosen:
            self._store.remove(entry.key)
        return freed
