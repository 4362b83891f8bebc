"""How everything is timed: after a warm-up, up to a device synchronise, and as a mean, so that rare costs count."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import islice

from torch.utils.data import RandomSampler

from benchmarks.machine import CORES, DEVICE, ON_GPU, synchronize
from benchmarks.scoreboard import Row, Scoreboard
from gpuload.primitives.collate import map_tensors

_BATCHES = 1000
_EPOCH_BATCHES = 40
# Workers deliver in bursts of one batch each, and a timing must span several.
_FEWEST_BATCHES = 8 * CORES
_MIN_SECONDS = 1
_MAX_SECONDS = 20 if ON_GPU else 3
_PER_SECOND = {"s": 1, "ms": 1000}


class Stopwatch:
    """Times one contender with pytest-benchmark, and enters the mean in each of the given rows."""

    def __init__(self, benchmark, scoreboard: Scoreboard) -> None:
        self._benchmark = benchmark
        self._scoreboard = scoreboard

    def per_call(self, rows: list[Row], contender: str, work: Callable[[], object], rounds: int = 1) -> None:
        """The time of `work`, which the caller has warmed up. Freeing its result is not timed."""
        kept = []

        def timed() -> None:
            kept.append(work())
            synchronize()

        def clear() -> None:
            kept.clear()
            gc.collect()
            synchronize()

        self._time(rows, contender, timed, setup=clear, rounds=rounds)
        clear()

    def once(self, row: Row, contender: str, work: Callable[[], object]):
        """Times one call beside the test's own benchmark, and returns its result."""
        started = time.perf_counter()
        result = work()
        synchronize()
        self._scoreboard.record(row, contender, (time.perf_counter() - started) * _PER_SECOND[row.unit])
        return result

    def per_batch(self, rows: list[Row], contender: str, loader) -> None:
        """The time per batch over epoch after epoch, so that epoch starts count too.

        Runs 1,000 batches or a second, whichever is longer, but stops a slow contender early.
        """
        with closing(_endless(loader)) as batches:
            _seconds_each(batches, 2)  # compiles kernels and starts workers
            seconds = _seconds_each(batches, 2)
            seconds = _seconds_each(batches, math.ceil(min(2 * len(loader), _MIN_SECONDS / seconds)))
            wanted = max(_BATCHES, _MIN_SECONDS / seconds)
            count = max(_FEWEST_BATCHES, math.ceil(min(wanted, _MAX_SECONDS / seconds)))
            gc.collect()  # or what earlier benchmarks left would be charged to this one
            _seconds_each(batches, _FEWEST_BATCHES // 4)  # what workers made in that pause would come for free
            self._time(rows, contender, partial(next, _steps(batches, count), None), iterations=count)

    def _time(self, rows: list[Row], contender: str, work: Callable[[], object], **repeats) -> None:
        self._benchmark.group = rows[0].name
        self._benchmark.pedantic(work, **repeats)
        if self._benchmark.enabled:
            for row in rows:
                self._scoreboard.record(row, contender, self._benchmark.stats["mean"] * _PER_SECOND[row.unit])


class OnDevice:
    """A peer's loader, with its batches moved to where gpuload's arrive."""

    def __init__(self, loader) -> None:
        self.loader = loader

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self):
        return (map_tensors(batch, lambda tensor: tensor.to(DEVICE, non_blocking=True)) for batch in self.loader)


class Calls:
    """A function as a loader, where each call is a batch."""

    def __init__(self, work: Callable[[], object]) -> None:
        self.work = work

    def __len__(self) -> int:
        return 8

    def __iter__(self):
        return (self.work() for _ in range(len(self)))


def long_epochs(dataset, batch_size: int) -> dict:
    """A loader's arguments for shuffled epochs of 40 batches or more. Shorter ones would starve a peer's workers."""
    samples = max(len(dataset), _EPOCH_BATCHES * batch_size)
    return {"batch_size": batch_size, "sampler": RandomSampler(dataset, num_samples=samples)}


def _endless(loader) -> Iterator:
    while True:
        yield from loader


def _steps(batches: Iterator, count: int) -> Iterator[None]:
    """Takes one batch for each `next`, and synchronises with the last."""
    for _batch in islice(batches, count - 1):
        yield
    next(batches)
    synchronize()
    yield


def _seconds_each(batches: Iterator, count: int) -> float:
    started = time.perf_counter()
    for _ in _steps(batches, count):
        pass
    return (time.perf_counter() - started) / count
