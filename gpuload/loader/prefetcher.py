"""Prepares, on threads, the batches whose samples are not all in memory."""

from __future__ import annotations

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuload.cache.disk_cache import Fetched
from gpuload.cache.tiers import Tiers
from gpuload.core.stages import stage
from gpuload.loader.gathering import block_of, with_entries
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Block, Tail
from gpuload.primitives.structs import Array, Mask

# Batches that need only windows from the disk are planned together, up to this much.
_MOST_WINDOW_BYTES, _MOST_BATCHES = 128 << 20, 64


class Workers:
    """Threads that start only once there is work for them, and end with their owner."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="gpuload-worker")
        self.close = weakref.finalize(self, self.pool.shutdown, wait=False, cancel_futures=True)


def _prepare(engine: Tiers, tail: Tail, span: Span, pool: Array, jobs: list[Future[Fetched]]) -> Block:
    """On a worker, after the jobs, which were queued before it."""
    found = [piece for job in jobs for piece in job.result().found]
    with engine.device.side_stream("fill"):
        block = with_entries(engine, span, pool, found, partial(block_of, engine, tail))
        engine.device.synchronize_stream()
    return block


class _Order(NamedTuple):
    """The batches up to `end`, which keep about `threads` busy."""

    end: int
    block: Future[Block]
    jobs: list[Future[Fetched]]
    threads: int


class Prefetcher:
    """Keeps more than `depth` batches on order, and enough of them to give every worker a job."""

    def __init__(self, engine: Tiers, tail: Tail, workers: Workers, depth: int) -> None:
        self._engine, self._tail, self._workers, self._depth = engine, tail, workers, depth
        self._orders: dict[int, _Order] = {}
        self._together = 1

    def cancel(self, outside: range = range(0)) -> None:
        for tick in [tick for tick in self._orders if tick not in outside]:
            order = self._orders.pop(tick)
            order.block.cancel()
            for job in order.jobs:
                job.cancel()

    def close(self) -> None:
        self.cancel()
        self._workers.close()

    def on_order(self, span: Span) -> Mask:
        ordered = np.zeros(span.batches, bool)
        for tick, order in self._orders.items():
            ordered[max(0, tick - span.tick) : max(0, order.end - span.tick)] = True
        return ordered

    def _needs_only_windows(self, span: Span) -> Mask:
        if self._together == 1:
            return np.zeros(span.batches, bool)
        return span.every(self._engine.holds(span.samples) | self._engine.stays_on_disk(span.samples))

    def order(self, span: Span, in_memory: Mask, pool: Array) -> bool:
        """Whether that was enough; if not, a longer span would have let more workers work."""
        engine, workers = self._engine, self._workers
        free = ~self.on_order(span)
        joins = np.append(free & self._needs_only_windows(span), False)
        for index in np.flatnonzero(~in_memory).tolist():
            if not free[index]:
                continue
            busy = sum(order.threads for order in self._orders.values())
            if index and len(self._orders) > self._depth and busy > workers.count:
                return True
            end = index + max(1, min(self._together, int(joins[index:].argmin())))
            part, jobs = span.part(index, end), []
            if not joins[index]:
                missing = np.unique(part.samples[~engine.holds(part.samples)])
                jobs = [workers.pool.submit(engine.fetch, job) for job in engine.jobs(missing, workers.count)]
            block = workers.pool.submit(_prepare, engine, self._tail, part, pool, jobs)
            # Windows are read on all cores, whoever asks for them.
            self._orders[part.tick] = _Order(span.tick + end, block, jobs, len(jobs) or workers.count)
            free[index:end] = False
        return False

    def wait_for(self, tick: int, timeout: float | None) -> Block:
        future = self._orders.pop(tick).block
        try:
            with stage("wait for workers"):
                block = future.result(timeout)
        except TimeoutError:
            if future.done():  # a step's own error
                raise
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
        read = work[0].program.window_bytes if isinstance(work := block.work, tuple) else 0
        self._together = (
            max(1, min(_MOST_BATCHES, _MOST_WINDOW_BYTES * (block.end - block.first) // read)) if read else 1
        )
        return block
