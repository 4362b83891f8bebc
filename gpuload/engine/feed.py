"""Keeps one pass over a schedule supplied with blocks."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpuload.cache.budgets import WARM_UP_BATCHES
from gpuload.cache.disk.blob import Damaged
from gpuload.cache.entries import Entries, Tier
from gpuload.core.draws import derive
from gpuload.core.errors import DataError
from gpuload.core.stages import stage
from gpuload.engine.engine import Engine
from gpuload.engine.schedule import Schedule, Span
from gpuload.engine.shelf import Fetched, Found
from gpuload.engine.tail import Block, Tail
from gpuload.primitives.structs import Array

T = TypeVar("T")

# A block starts small, so that the first batch is quick, and grows until planning costs next to nothing a batch.
_FIRST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _MOST_BLOCK_BATCHES = 64, 1 << 14, 512
_MOST_DRAWS = 1 << 20  # for a good sample to stand in for a bad one


def replace_skipped(engine: Engine, span: Span, pool: Array) -> Span:
    """Each bad sample's stand-in is the first good one of a sequence drawn from its key, whenever it was found out."""
    bad = np.array(list(engine.skipped), np.int64)
    rows = np.flatnonzero(np.isin(span.samples, bad))
    if not len(rows):
        return span
    if np.isin(pool, bad).all():
        raise DataError(f"no sample can be used. The first: {next(iter(engine.skipped.values()))}")
    samples = span.samples.copy()
    for attempt in range(_MOST_DRAWS):
        samples[rows] = pool[derive(span.keys[rows], attempt) % np.uint64(len(pool))]
        rows = rows[np.isin(samples[rows], bad)]
        if not len(rows):
            break
    return span._replace(samples=samples)


def _gather(engine: Engine, span: Span, pool: Array, found: Found) -> tuple[Span, Entries]:
    """The entries of a span, out of `found` or the cache. What is in neither is built here and now."""
    while True:
        span = replace_skipped(engine, span, pool) if engine.skipped else span
        entries = engine.resident.look_up(span.samples)
        for samples, built in found:
            order = samples.argsort()
            at = order[np.minimum(np.searchsorted(samples, span.samples, sorter=order), len(samples) - 1)]
            rows = np.flatnonzero(samples[at] == span.samples)
            entries.put(rows, built.take(at[rows]))
        missing = np.unique(span.samples[entries.tiers == Tier.NOWHERE])
        if not len(missing):
            return span, entries
        found = found + engine.fetch(missing).found


def with_entries(engine: Engine, span: Span, pool: Array, found: Found, use: Callable[[Span, Entries], T]) -> T:
    """Tries again, with the sample rebuilt, if `use` finds a damaged entry on disk."""
    while True:
        try:
            return use(*_gather(engine, span, pool, found))
        except Damaged as fault:
            assert engine.shelf is not None
            engine.shelf.disk.discard(fault)
            found = [(samples, entries) for samples, entries in found if entries.tiers[0] != Tier.DISK]


def _block(engine: Engine, tail: Tail, span: Span, entries: Entries) -> Block:
    try:
        block = Block(tail, span, entries)
    except DataError:  # it may belong to a later batch, and those before it are sound
        if span.batches == 1:
            raise
        block = Block(tail, span.part(0, 1), entries.take(np.arange(span.starts[1])))
    if isinstance(block.work, Entries) and engine.shelf is not None:  # so that the loop itself never waits for the disk
        engine.shelf.read_whole(block.work, block.span.samples)
    return block


def _prepare(engine: Engine, tail: Tail, span: Span, pool: Array, jobs: list[Future[Fetched]]) -> Block:
    """On a worker, after the jobs, which were queued before it."""
    found = [piece for job in jobs for piece in job.result().found]
    with engine.device.aside("fill"):
        block = with_entries(engine, span, pool, found, partial(_block, engine, tail))
        engine.device.wait()
    return block


class Workers:
    """Threads that exist only once there is something to recompute, and end with their owner."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool = ThreadPoolExecutor(count, thread_name_prefix="gpuload-worker")
        self.close = weakref.finalize(self, self.pool.shutdown, wait=False, cancel_futures=True)


class Supply:
    """What the passes of one loader share: a block may reach into the next epochs."""

    def __init__(self, engine: Engine, tail: Tail, workers: int, depth: int, timeout: float | None) -> None:
        self.engine, self.tail, self.worker_count, self.depth, self.timeout = engine, tail, workers, depth, timeout
        self.latest: tuple[Schedule, Block] | None = None
        self.block_rows = _FIRST_BLOCK_ROWS
        self.delivered = 0
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def close(self) -> None:
        self.latest = None
        for feed in list(self.feeds):
            feed.close()


class Feed:
    """Batches from memory are planned and launched on the caller's thread. Others are prepared ahead by workers."""

    def __init__(self, supply: Supply, schedule: Schedule, end: int | None, workers: Workers | None) -> None:
        self._supply, self._engine, self._schedule, self._end = supply, supply.engine, schedule, end
        self._workers = workers
        self._ahead: dict[int, tuple[Future[Block], list[Any]]] = {}
        supply.feeds.add(self)
        latest = supply.latest
        self._block = latest[1] if latest is not None and latest[0] is schedule else None

    def close(self) -> None:
        for block, jobs in self._ahead.values():
            for future in (block, *jobs):
                future.cancel()
        self._ahead, self._block, self._workers = {}, None, None
        self._engine.flush()

    def batch(self, tick: int) -> list[Any] | None:
        """The batch in a list, or None after the last one."""
        supply, block = self._supply, self._block
        supply.delivered += 1
        if supply.delivered > WARM_UP_BATCHES:
            self._engine.resident.follow_the_model()
        while block is None or (work := block.work) is None or not block.first <= tick < block.end:
            self._block = block = supply.latest = None  # its memory can serve the next one
            if (block := self._next_block(tick)) is None:
                return None
            self._block = block
            supply.latest = (self._schedule, block) if block.end - block.first > 1 else None
        index, hits = tick - block.first, self._engine.hits
        for tier, counts in block.hits:
            hits[tier] += counts[index]
        if isinstance(work, tuple):
            return [block.tail.batch(*work, index)]
        return [block.tail.batch_now(block.span, work)]

    def _next_block(self, tick: int) -> Block | None:
        supply, engine = self._supply, self._engine
        span = self._schedule.span(tick, supply.block_rows)
        if not span.batches:
            return None
        span = replace_skipped(engine, span, self._schedule.samples) if engine.skipped else span
        ready = span.every(engine.resident.holds(span.samples))
        ready[[ahead - tick for ahead in self._ahead if ahead - tick < len(ready)]] = False
        if not ready.all():
            self._work_ahead(span, ready)
        if tick in self._ahead:
            if span.batches <= supply.depth + supply.worker_count:
                supply.block_rows = min(2 * supply.block_rows, _MOST_BLOCK_ROWS << 4)
            return self._wait_for(tick)
        block = self._plan(span if ready.all() else span.part(0, int(ready.argmin())))
        if block.end - block.first == span.batches:
            most = min(_MOST_BLOCK_ROWS, _MOST_BLOCK_BATCHES * int(span.starts[1]))
            supply.block_rows = min(4 * supply.block_rows, most)
        else:
            supply.block_rows = max(_FIRST_BLOCK_ROWS, supply.block_rows // 2)
        engine.resident.watch(block)
        return block

    def _plan(self, span: Span) -> Block:
        tail, structures = self._supply.tail, self._engine.resident.directory.structures[span.samples]
        alike = span.every(structures == structures[0]) & tail.can_plan(structures[0])
        span = span if alike.all() else span.part(0, max(1, int(alike.argmin())))
        return with_entries(self._engine, span, self._schedule.samples, [], partial(_block, self._engine, tail))

    def _work_ahead(self, span: Span, ready: Array) -> None:
        """Queues batches until `depth` of them wait and every worker has a job."""
        supply, engine = self._supply, self._engine
        self._workers = workers = self._workers or Workers(supply.worker_count)
        for index in np.flatnonzero(~ready).tolist():
            tick, queued = span.tick + index, sum(len(jobs) for _, jobs in self._ahead.values())
            if tick in self._ahead:
                continue
            is_enough = len(self._ahead) > supply.depth and queued > workers.count
            if index and (is_enough or (self._end is not None and tick >= self._end)):
                return
            batch = span.part(index, index + 1)
            missing = np.unique(batch.samples[~engine.resident.holds(batch.samples)])
            jobs = [workers.pool.submit(engine.fetch, job) for job in engine.jobs(missing, workers.count)]
            block = workers.pool.submit(_prepare, engine, supply.tail, batch, self._schedule.samples, jobs)
            self._ahead[tick] = block, jobs

    def _wait_for(self, tick: int) -> Block:
        future, timeout = self._ahead.pop(tick)[0], self._supply.timeout
        try:
            with stage("wait for workers"):
                return future.result(timeout)
        except TimeoutError:
            if future.done():  # a step's own error
                raise
            raise RuntimeError(f"DataLoader timed out after {timeout} seconds") from None
