"""One dataset's cache, and the ways in which samples get into it."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gpuload.backend import get_device
from gpuload.cache.builder import MOST_PER_SLAB, SLAB_BYTES, Builder, may_wait, missing_files, missing_files_error
from gpuload.cache.disk_cache import DiskCache, Fetched
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.fingerprint import Identifier, Identity
from gpuload.cache.memory_cache import MemoryCache
from gpuload.cache.options import Options
from gpuload.core.errors import DataError
from gpuload.core.memory import cores
from gpuload.core.stages import stage
from gpuload.plan import Split
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Setting

log = logging.getLogger("gpuload")

# How long to wait for a sample that another process is building, before building it too.
_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.01


def name_sample(data: Sequence[Any], split: Split, sample: int) -> str:
    """By its first file, if it has one."""
    if not split.loaders and not isinstance(data, list | tuple):  # reading it again might be slow
        return f"sample {sample}"
    item = data[sample]
    texts = (os.fspath(value) for value in unpacked(item)[1].values() if isinstance(value, str | os.PathLike))
    paths = split.paths(item) or [text for text in texts if "." in text or os.sep in text]
    return paths[0] if paths else f"sample {sample}"


def setting_for(data: Sequence[Any], split: Split, options: Options) -> Setting:
    describe = partial(name_sample, data, split)
    return Setting(get_device(options.device), describe, split.label_keys, is_strict=options.is_strict)


class Engine:
    """Made at a dataset's first use, which is when its device is chosen."""

    def __init__(self, data: Sequence[Any], split: Split, options: Options) -> None:
        self.data, self.split, self.options = data, split, options
        self.setting = setting_for(data, split, options)
        self.device = self.setting.device
        self.device.synchronize_and_trim()  # side streams may read tensors of the data list
        self.head = Builder(data, split, self.setting, options.as_float16)
        self.resident = MemoryCache(self.device, len(data), options.capacity, options.vram, options.host)
        self.identify = Identifier(split.head, split.indexers, self.head.check_results.guarded)
        self.shelf = None if options.store is None else DiskCache(self.head, self.resident, self.identify, options)
        # What each sample was when it was built, so that a new list can take it over.
        self._digests = np.empty(options.capacity if isinstance(data, list | tuple) else 0, object)
        self.hits = [0] * len(Tier)
        self.decoded = 0
        self.skipped: dict[int, DataError] = {}
        self._counting = threading.Lock()
        self._filling = threading.Lock()
        self._looked_for = np.zeros(len(data), bool)
        self._offered = np.zeros(len(data), bool)

    @property
    def workers(self) -> int:
        return self.options.workers or cores()

    def check_files(self, samples: Array) -> None:
        samples = samples[~self._looked_for[samples]]
        missing = missing_files(self.data, samples, self.split)
        if missing and not self.options.skips_errors:
            raise missing_files_error(missing)
        for sample, paths in missing.items():
            self._skip(sample, DataError("the file is missing", paths[0]))
        if self.shelf is not None and len(samples):
            self._count(self.shelf.revalidate([sample for sample in samples.tolist() if sample not in missing]))
        self._looked_for[samples] = True

    def _count(self, decoded: int) -> None:
        with self._counting:
            self.decoded += decoded

    def _skip(self, sample: int, error: DataError) -> None:
        if sample not in self.skipped:
            self.skipped[sample] = DataError(error.cause, error.source, error.key)  # without its frames' memory
            log.warning("Skipping sample %d: %s", sample, error)

    def jobs(self, samples: Array, workers: int) -> list[Array]:
        """`samples` in pieces of about a slab, small enough to give every worker one."""
        if not len(samples):
            return []
        size = min(MOST_PER_SLAB, SLAB_BYTES // self.head.sample_bytes(int(samples[0])), -(-len(samples) // workers))
        return np.split(samples, range(max(size, 1), len(samples), max(size, 1)))

    def fetch(self, samples: Array, is_patient: bool = True) -> Fetched:
        """Finds samples on disk or builds them, and offers them to the cache. Skipped ones are left out."""
        fetched = Fetched()
        waiting = [sample for sample in samples.tolist() if sample not in self.skipped]
        keepable = [sample for sample in waiting if sample < len(self._digests)]
        self._digests[keepable] = [self._identity(sample).digest for sample in keepable]
        with self.device.side_stream("fill"):
            if self.shelf is None:
                self._build_all(waiting, fetched)
            else:
                self._fetch_through(self.shelf, waiting, fetched, is_patient)
        return fetched

    def _identity(self, sample: int) -> Identity:
        return self.identify(self.data[sample]) if self.shelf is None else self.shelf.disk.identity(sample)

    def _fetch_through(self, shelf: DiskCache, waiting: list[int], fetched: Fetched, is_patient: bool) -> None:
        """Builds only what it can claim, so that processes which share a folder share the work."""
        deadline = time.monotonic() + (_PATIENCE_SECONDS if may_wait() else 0)
        while waiting := self._from_shelf(shelf, waiting, fetched):
            claims = {sample for sample in waiting if shelf.disk.claim(sample)}
            mine = waiting if time.monotonic() > deadline else [sample for sample in waiting if sample in claims]
            waiting = sorted(set(waiting) - set(mine))
            try:
                self._build_all(self._from_shelf(shelf, mine, fetched), fetched, claims)  # it may have just been stored
            finally:
                for sample in claims:
                    shelf.disk.release(sample)
            if waiting and not is_patient:
                fetched.put_off += waiting
                return
            if not mine:
                time.sleep(_POLL_SECONDS)

    def _from_shelf(self, shelf: DiskCache, samples: list[int], fetched: Fetched) -> list[int]:
        """Returns those that are not there."""
        try:
            return shelf.take(samples, fetched)
        except DataError as error:  # the tail has changed, and refuses one of them
            if not self.options.skips_errors:
                raise
            if len(samples) == 1:
                self._skip(samples[0], error)
                return []
        return [missing for sample in samples for missing in self._from_shelf(shelf, [sample], fetched)]

    def _build_all(self, waiting: list[int], fetched: Fetched, claims: set[int] | None = None) -> None:
        while waiting:
            with self.head.turn(self.head.sample_bytes(waiting[0])):
                built, done = self._build(waiting, claims or set())
                self.device.synchronize_stream()
                for entries in built:
                    fetched.add(entries, self.resident.offer(entries))
            fetched.has_built, waiting = True, waiting[done:]

    def _build(self, samples: list[int], claims: set[int]) -> tuple[list[Entries], int]:
        """The first slab's worth of `samples`, and how many that was."""
        while True:
            try:
                with stage("decode"):
                    decoded, size = self.head.decode(samples)
                with stage("head"):
                    built = self.head.run(decoded, size, with_index=self.shelf is None)
                    if self.shelf is not None:
                        built = [indexed for plain in built for indexed in self.shelf.put(plain, claims)]
                    for entries in built:
                        self.head.check(entries, entries.slabs[0].samples)
            except torch.OutOfMemoryError:
                if not self.resident.give_way():
                    raise
                continue
            except Exception as error:
                if len(samples) > 1:  # one at a time finds the sample that is to blame
                    some = samples[:MOST_PER_SLAB]
                    return [entries for sample in some for entries in self._build([sample], claims)[0]], len(some)
                if not (self.options.skips_errors and isinstance(error, DataError)):
                    raise
                self._skip(samples[0], error)
                return [], 1
            self._count(len(decoded))
            return built, len(decoded)

    def take_over(self, old: Engine) -> None:
        """Keeps what `old` holds of the samples that are in this list too, and whose files have not changed."""
        identities = {sample: self._identity(sample) for sample in range(len(self._digests))}
        places = {identity.digest: sample for sample, identity in reversed(identities.items())}
        for entries in old.resident.drain():
            slab, keys = entries.slabs[0], [structure.keys for structure in entries.structures]
            digests = old._digests[slab.samples] if len(old._digests) else [""] * len(entries)
            samples = np.array([places.pop(digest, len(self.data)) for digest in digests])
            for row in np.flatnonzero(samples < len(self.data)):
                identity = identities[samples[row]]
                self._digests[samples[row]] = identity.digest
                for key, value in identity.passed.items():
                    entries.values[row, keys[row].index(key)] = value
            entries.slabs[:] = replace(slab, samples=samples)
            self.resident.offer(entries)

    def flush(self) -> None:
        """Waits until all that was built is on disk."""
        if self.shelf is not None:
            self.shelf.disk.writer.flush()

    def fill(self, samples: Array, workers: int | None = None, thorough: bool = False) -> None:
        """Builds `samples` on threads until the budgets are full. Unless `thorough`, it tries each only once, and
        leaves off where memory is full and the disk already has what follows."""
        with self._filling:
            self.check_files(samples)
            wanted = samples[~self.resident.holds(samples) & ((samples < self.options.capacity) | bool(self.shelf))]
            wanted = np.unique(wanted if thorough else wanted[~self._offered[wanted]])
            if len(wanted) and (self.shelf or self.resident.room):
                has_choice = self.options.workers is None and self.shelf is None
                workers = 1 if has_choice and self.head.decodes_in_python(wanted) else workers or self.workers
                with stage("fill"):
                    self._fill(wanted, workers, thorough)
            self._offered[wanted] = True

    def _fill_job(self, samples: Array, is_patient: bool, thorough: bool) -> tuple[bool, list[int]]:
        """Whether the fill should go on, and the samples that someone else is building."""
        fetched = self.fetch(samples, is_patient)
        stores_more = self.shelf is not None and self.shelf.disk.writer.is_storing
        goes_on = fetched.all_kept or (stores_more and (thorough or fetched.has_built or bool(fetched.put_off)))
        return goes_on, fetched.put_off

    def _fill(self, samples: Array, workers: int, thorough: bool) -> None:
        from tqdm import tqdm

        jobs = deque((job, False) for job in self.jobs(samples, workers))
        running: deque[tuple[int, Future[tuple[bool, list[int]]]]] = deque()
        pool = ThreadPoolExecutor(workers, thread_name_prefix="gpuload-fill")
        try:
            with tqdm(total=len(samples), desc="Caching", unit="sample", disable=not self.options.progress) as bar:
                while jobs or running:
                    while jobs and len(running) < 2 * workers:
                        running.append((len(jobs[0][0]), pool.submit(self._fill_job, *jobs.popleft(), thorough)))
                    count, job = running.popleft()
                    goes_on, put_off = job.result()
                    if not goes_on:
                        jobs.clear()
                        running = deque(other for other in running if not other[1].cancel())
                    elif put_off:
                        jobs.append((np.array(put_off), True))
                    bar.update(count - len(put_off))
        finally:
            pool.shutdown(cancel_futures=True)
            self.flush()
            self.device.synchronize_and_trim()  # the working memory is the model's again
