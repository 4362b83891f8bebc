"""How everything is timed: after a warm-up, up to a device synchronise, and as a mean, so that rare costs count."""

from __future__ import annotations

import gc
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice, repeat

from benchmarks.machine import DEVICE, ON_GPU, synchronize
from benchmarks.scoreboard import Row, Scoreboard
from gpuload.primitives.collate import map_tensors

_BATCHES = 1000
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
        """The time per batch over whole epochs, so that epoch starts count too.

        Runs 1,000 batches or a second, whichever is longer, but stops a slow contender early.
        """
        _epoch_seconds(loader)  # compiles kernels and starts workers
        epoch_seconds = _epoch_seconds(loader)
        wanted = max(_BATCHES / len(loader), _MIN_SECONDS / epoch_seconds)
        epochs = max(2, math.ceil(min(wanted, _MAX_SECONDS / epoch_seconds)))
        gc.collect()  # or what earlier benchmarks left would be charged to this one
        self._time(rows, contender, partial(next, _steps(loader, epochs), None), iterations=epochs * len(loader))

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


def _steps(loader, epochs: int) -> Iterator[None]:
    """Takes one `next` per batch. It runs a batch ahead, so that the last one ends the epoch and synchronises."""
    for _batch in islice(chain.from_iterable(repeat(loader, epochs)), 1, None):
        yield
    synchronize()


def _epoch_seconds(loader) -> float:
    started = time.perf_counter()
    for _ in _steps(loader, 1):
        pass
    return time.perf_counter() - started
