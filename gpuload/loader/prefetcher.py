"""Prepares, on threads, the batches whose samples are not all in memory."""

from __future__ import annotations

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpuload.cache.disk_cache import Fetched
from gpuload.cache.tiers import Tiers
from gpuload.core.stages import stage
from gpuload.loader.block import Block, plan_block
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Tail
from gpuload.primitives.structs import Array, Mask

# Batches that need only windows from the disk are planned together, up to this much.
_MOST_WINDOW_BYTES, _MOST_BATCHES, _MOST_ROWS = 128 << 20, 64, 1 << 14
# Samples built ahead take at most these shares of the device's memory, and of what is free there now. The first
# matters before the model has run, when nearly all is free.
_OF_TOTAL, _OF_FREE = 1 / 20, 1 / 4


class Workers:
    """Threads that start only once there is work for them, and end with their owner."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="gpuload-worker")
        self.close = weakref.finalize(self, self.pool.shutdown, wait=False, cancel_futures=True)


def _prepare(tiers: Tiers, tail: Tail, span: Span, pool: Array, jobs: list[Future[Fetched]]) -> Block:
    """Runs on a worker. It may wait for `jobs`, because the pool takes work in order and they were queued first."""
    found = [piece for job in jobs for piece in job.result().found]
    with tiers.device.side_stream("fill"):
        block = plan_block(tiers, tail, span, pool, found)
        tiers.device.synchronize_stream()
    return block


class _Request(NamedTuple):
    """The batches up to `end`. They keep about `threads` busy, and their samples take `size` bytes."""

    end: int
    block: Future[Block]
    jobs: list[Future[Fetched]]
    threads: int
    size: int


class Prefetcher:
    """Keeps more than `depth` batches in the making, and enough to give every worker a job, as far as memory allows."""

    def __init__(self, tiers: Tiers, tail: Tail, workers: Workers, depth: int) -> None:
        self._tiers, self._tail, self._workers, self._depth = tiers, tail, workers, depth
        self._requests: dict[int, _Request] = {}
        self._together = 1

    def cancel(self, outside: range = range(0)) -> None:
        """Drops the requests for batches that are not in a range."""
        for number in [number for number in self._requests if number not in outside]:
            request = self._requests.pop(number)
            request.block.cancel()
            for job in request.jobs:
                job.cancel()

    def close(self) -> None:
        self.cancel()
        self._workers.close()

    def requested(self, span: Span) -> Mask:
        """Returns which batches of a span are in the making."""
        found = np.zeros(span.batches, bool)
        for number, request in self._requests.items():
            found[max(0, number - span.first) : max(0, request.end - span.first)] = True
        return found

    def _needs_only_windows(self, span: Span) -> Mask:
        if self._together == 1:
            return np.zeros(span.batches, bool)
        return span.every(self._tiers.holds(span.samples) | self._tiers.stays_on_disk(span.samples))

    def _room(self) -> float:
        memory = self._tiers.device.memory()
        return min(memory.total * _OF_TOTAL, (memory.usable - memory.held) * _OF_FREE)

    def request(self, span: Span, in_memory: Mask, pool: Array) -> bool:
        """Starts work on the batches of `span` that are not `in_memory`.

        Returns False if the span ended before the workers had enough to do, so that the next should be longer.
        """
        tiers, workers, room = self._tiers, self._workers, None
        free = ~self.requested(span)
        joins = np.append(free & self._needs_only_windows(span), False)
        for index in np.flatnonzero(~in_memory).tolist():
            if not free[index]:
                continue
            busy = sum(request.threads for request in self._requests.values())
            if index and len(self._requests) > self._depth and busy > workers.count:
                return True
            end = index + max(1, min(self._together, int(joins[index:].argmin())))
            part = span.part(index, end)
            missing = part.samples[:0] if joins[index] else np.unique(part.samples[~tiers.holds(part.samples)])
            size = len(missing) and len(missing) * tiers.builder.sample_bytes(int(missing[0]))
            if index and size:  # The batch that the loop waits for is built in any case.
                room = self._room() if room is None else room
                if size + sum(request.size for request in self._requests.values()) > room:
                    return True
            jobs = [workers.pool.submit(tiers.fetch, job) for job in tiers.jobs(missing, workers.count)]
            block = workers.pool.submit(_prepare, tiers, self._tail, part, pool, jobs)
            # Windows are read on all cores, whoever asks for them.
            self._requests[part.first] = _Request(span.first + end, block, jobs, len(jobs) or workers.count, size)
            free[index:end] = False
        return False

    def wait_for(self, number: int, timeout: float | None) -> Block:
        future = self._requests.pop(number).block
        try:
            with stage("wait for workers"):
                block = future.result(timeout)
        except TimeoutError:
            if future.done():  # It is a step's own error.
                raise
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
        batches = block.end - block.first
        fitting = _MOST_WINDOW_BYTES * batches // block.window_bytes if block.window_bytes else 1
        self._together = max(1, min(_MOST_BATCHES, fitting, _MOST_ROWS * batches // block.rows))
        return block
