"""Keeps one pass over a schedule supplied with blocks."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from gpuload.cache.budgets import WARM_UP_BATCHES
from gpuload.cache.tiers import Tiers
from gpuload.loader.gathering import block_of, replace_skipped, with_entries
from gpuload.loader.prefetcher import Prefetcher, Workers
from gpuload.loader.schedule import Schedule, Span
from gpuload.loader.tail import Block, Tail

# A block starts small, so that the first batch is quick, and grows until planning costs next to nothing a batch.
_FIRST_BLOCK_ROWS, _MOST_BLOCK_ROWS, _MOST_BLOCK_BATCHES = 64, 1 << 14, 512


class Supply:
    """What the passes of one loader share. A block may reach into the next epochs, and so may persistent workers."""

    def __init__(self, engine: Tiers, tail: Tail, workers: int, depth: int, timeout: float | None) -> None:
        self.engine, self.tail, self.worker_count, self.depth, self.timeout = engine, tail, workers, depth, timeout
        self.latest: tuple[Schedule, Block] | None = None
        self.left_over: tuple[Schedule, Prefetcher] | None = None
        self.block_rows = _FIRST_BLOCK_ROWS
        self.delivered = 0
        self.feeds: weakref.WeakSet[Feed] = weakref.WeakSet()

    def close(self) -> None:
        for feed in list(self.feeds):
            feed.close()
        if self.left_over is not None:
            self.left_over[1].cancel()
        self.latest = self.left_over = None


class Feed:
    """Batches from memory are planned and launched on the caller's thread. Others are prepared ahead by workers.

    The pass ends before the tick `end`, or with the schedule. `workers` are given if they outlast it.
    """

    def __init__(self, supply: Supply, schedule: Schedule, end: int | None, workers: Workers | None) -> None:
        self._supply, self._engine, self._schedule, self._end = supply, supply.engine, schedule, end
        self._workers = workers
        supply.feeds.add(self)
        latest, left_over, supply.left_over = supply.latest, supply.left_over, None
        self._block = latest[1] if latest is not None and latest[0] is schedule else None
        self._ahead = left_over[1] if left_over is not None and left_over[0] is schedule else None

    def close(self) -> None:
        if self._ahead is not None:
            if self._workers is None:
                self._ahead.close()
            elif self._end is None:  # the next pass has a schedule of its own
                self._ahead.cancel()
            else:
                self._supply.left_over = self._schedule, self._ahead
        self._ahead = self._block = self._workers = None
        self._engine.flush()

    def batch(self, tick: int) -> list[Any] | None:
        """The batch in a list, or None after the last one."""
        supply, block = self._supply, self._block
        supply.delivered += 1
        if supply.delivered > WARM_UP_BATCHES:
            self._engine.follow_the_model()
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
        span = (
            replace_skipped(engine, span, self._schedule.samples)
            if engine.skipped and engine.options.skips_errors
            else span
        )
        ready = span.every(engine.holds(span.samples))
        if self._ahead is not None or not ready.all():
            self._ahead = ahead = self._ahead or Prefetcher(
                engine, supply.tail, self._workers or Workers(supply.worker_count), supply.depth
            )
            ahead.cancel(outside=range(tick, tick + _MOST_BLOCK_ROWS))
            # Workers that end with the pass do no work for the next one.
            count = span.batches if self._workers or self._end is None else min(span.batches, self._end - tick)
            is_enough = ahead.order(span.part(0, count), ready[:count], self._schedule.samples)
            ready &= ~ahead.on_order(span)
            if not ready[0]:
                if not is_enough and count == span.batches:
                    supply.block_rows = min(2 * supply.block_rows, 4 * _MOST_BLOCK_ROWS)
                return ahead.wait_for(tick, supply.timeout)
        block = self._plan(span if ready.all() else span.part(0, int(ready.argmin())))
        if block.end - block.first == span.batches:
            most = min(_MOST_BLOCK_ROWS, _MOST_BLOCK_BATCHES * int(span.starts[1]))
            supply.block_rows = min(4 * supply.block_rows, most)
        else:
            supply.block_rows = max(_FIRST_BLOCK_ROWS, supply.block_rows // 2)
        return block

    def _plan(self, span: Span) -> Block:
        tail, structures = self._supply.tail, self._engine.structures(span.samples)
        alike = span.every(structures == structures[0]) & tail.can_plan(structures[0])
        span = span if alike.all() else span.part(0, max(1, int(alike.argmin())))
        return with_entries(self._engine, span, self._schedule.samples, [], partial(block_of, self._engine, tail))
