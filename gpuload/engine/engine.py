"""One dataset's cache, and the ways in which samples get into it."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch

from gpuload.backend import get_device
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.resident import Resident
from gpuload.core.errors import DataError
from gpuload.core.memory import cores
from gpuload.core.stages import stage
from gpuload.engine.head import MOST_PER_SLAB, SLAB_BYTES, Head, missing_files, missing_files_error
from gpuload.engine.options import Options
from gpuload.plan import Split
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Setting

log = logging.getLogger("gpuload")

# Samples and their entries, in any order.
Found = list[tuple[Array, Entries]]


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
    return Setting(get_device(options.device), describe, split.label_keys, strict_grids=options.strict_grids)


class Engine:
    """Made at a dataset's first use, which is when its device is chosen."""

    def __init__(self, data: Sequence[Any], split: Split, options: Options) -> None:
        self.data, self.split, self.options = data, split, options
        self.setting = setting_for(data, split, options)
        self.device = self.setting.device
        self.device.settle()  # side streams may read tensors of the data list
        self.head = Head(data, split, self.setting, options.halves)
        self.resident = Resident(self.device, len(data), options.capacity, options.vram, options.host)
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
            raise missing_files_error([path for paths in missing.values() for path in paths])
        for sample, paths in missing.items():
            self._skip(sample, DataError("the file is missing", paths[0]))
        self._looked_for[samples] = True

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

    def fetch(self, samples: Array) -> tuple[Found, bool]:
        """Builds samples and offers them to the cache; also whether it kept all. Skipped ones are left out."""
        found: Found = []
        all_kept = True
        waiting = [sample for sample in samples.tolist() if sample not in self.skipped]
        with self.device.aside("fill"):
            while waiting:
                with self.head.turn(waiting[0]):
                    built, done = self._build(waiting)
                    self.device.wait()
                    for entries in built:
                        all_kept &= self.resident.offer(entries)
                        found.append((entries.slabs[0].samples, entries))
                waiting = waiting[done:]
        return found, all_kept

    def _build(self, samples: list[int]) -> tuple[list[Entries], int]:
        """The first slab's worth of `samples`, and how many that was."""
        while True:
            try:
                with stage("decode"):
                    decoded, size = self.head.decode(samples)
                with stage("head"):
                    built = self.head.run(decoded, size)
            except torch.OutOfMemoryError:
                if not self.resident.give_way():
                    raise
                continue
            except Exception as error:
                if len(samples) > 1:  # one at a time finds the sample that is to blame
                    some = samples[:MOST_PER_SLAB]
                    return [entries for sample in some for entries in self._build([sample])[0]], len(some)
                if not (self.options.skips_errors and isinstance(error, DataError)):
                    raise
                self._skip(samples[0], error)
                return [], 1
            with self._counting:
                self.decoded += len(decoded)
            return built, len(decoded)

    def _fill_job(self, samples: Array) -> bool:
        return self.fetch(samples)[1]

    def fill(self, samples: Array, workers: int | None = None, again: bool = False) -> None:
        """Builds `samples` on threads until the budgets are full. Each is tried only once, unless `again`."""
        with self._filling:
            self.check_files(samples)
            wanted = samples[(samples < self.options.capacity) & ~self.resident.holds(samples)]
            wanted = np.unique(wanted if again else wanted[~self._offered[wanted]])
            if len(wanted) and self.resident.has_room():
                with stage("fill"):
                    self._fill(wanted, workers or self.workers)
            self._offered[wanted] = True

    def _fill(self, samples: Array, workers: int) -> None:
        from tqdm import tqdm

        jobs = deque(self.jobs(samples, workers))
        running: deque[tuple[int, Future[bool]]] = deque()
        pool = ThreadPoolExecutor(workers, thread_name_prefix="gpuload-fill")
        try:
            with tqdm(total=len(samples), desc="Caching", unit="sample", disable=not self.options.progress) as bar:
                while jobs or running:
                    while jobs and len(running) < 2 * workers:
                        running.append((len(jobs[0]), pool.submit(self._fill_job, jobs.popleft())))
                    count, job = running.popleft()
                    if not job.result():
                        jobs.clear()
                        running = deque(other for other in running if not other[1].cancel())
                    bar.update(count)
        finally:
            pool.shutdown(cancel_futures=True)
            self.device.settle()  # the working memory is the model's again
