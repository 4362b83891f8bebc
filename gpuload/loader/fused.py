"""Makes batches from a cache, with kernels. This is the fast path."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuload.cache.budgets import WARM_UP_BATCHES
from gpuload.cache.cache import Cache
from gpuload.cache.filling import fill
from gpuload.cache.tiers import Tiers
from gpuload.interop.watch import FileWatch
from gpuload.loader.block import Block, plan_block, replace_skipped
from gpuload.loader.delivery import Delivery
from gpuload.loader.fetcher import END, Cursor, Fetcher
from gpuload.loader.order import Pass
from gpuload.loader.prefetcher import Prefetcher, Workers
from gpuload.loader.schedule import Schedule, Span
from gpuload.loader.subsets import indices_below_subsets
from gpuload.loader.tail import Tail
from gpuload.plan import Split
from gpuload.plan.report import Plan
from gpuload.primitives.structs import Array

# A block starts small, so that the first batch is quick, and grows until planning costs next to nothing a batch.
# Rows count each crop, since the memory for planning goes by those.
_FIRST_BLOCK_SAMPLES, _MOST_BLOCK_ROWS, _MOST_BLOCK_BATCHES = 64, 1 << 14, 512


class Planner:
    """Holds what the passes over one cache share. A block may reach into the next epochs, and so may kept workers."""

    def __init__(self, tiers: Tiers, tail: Tail, below: Array | None, threads: int, loader: Any) -> None:
        self.tiers, self.tail, self._below, self._threads = tiers, tail, below, threads
        self._depth, self._timeout = loader.prefetch_factor or 2, loader.timeout or None
        self._kept_workers = Workers(threads) if loader.persistent_workers else None
        self._schedule: Schedule | None = None
        self._latest: Block | None = None
        self._left_over: Prefetcher | None = None
        self._block_samples = _FIRST_BLOCK_SAMPLES
        # This is a guess, until a block has shown how many crops a sample gives.
        crops = math.prod(getattr(step, "arguments", {}).get("num_samples", 1) for _, step, _ in tail.split.planned)
        self._most_samples = _MOST_BLOCK_ROWS // crops
        self._cursors: weakref.WeakSet[FusedCursor] = weakref.WeakSet()
        self.batches_made = 0
        self.files: FileWatch | None = None

    def serves(self, tiers: Tiers, below: Array | None) -> bool:
        return tiers is self.tiers and (below is self._below or np.array_equal(below, self._below))  # type: ignore[arg-type]

    def in_cache(self, samples: Array) -> Array:
        """Turns the dataset's indices into the cache's, which differ for a Subset."""
        return samples if self._below is None else np.asarray(self._below[samples])

    def open(self, schedule: Schedule, end: int | None) -> FusedCursor:
        if schedule is not self._schedule:
            self._forget()
            self._schedule = schedule
            if end is not None:  # Such a schedule has no end, and may serve only this one pass.
                self._block_samples = _FIRST_BLOCK_SAMPLES
        cursor = FusedCursor(self, schedule, end, self._latest, self._left_over)
        self._left_over = None
        self._cursors.add(cursor)
        return cursor

    def _forget(self) -> None:
        if self._left_over is not None:
            self._left_over.cancel()
        self._latest = self._left_over = None

    def close(self) -> None:
        for cursor in list(self._cursors):
            cursor.close()
        self._forget()

    def release(self, prefetcher: Prefetcher, schedule: Schedule, end: int | None) -> None:
        """Takes back the prefetcher of a pass that has ended."""
        if self._kept_workers is None:
            prefetcher.close()
        elif end is None or schedule is not self._schedule:
            prefetcher.cancel()
        else:
            self._left_over = prefetcher

    def next_block(self, cursor: FusedCursor, number: int) -> Block | None:
        """Plans batches from memory on the caller's thread. Any other come from the cursor's prefetcher."""
        self._latest = None  # Its memory can serve the next one.
        tiers, schedule, end = self.tiers, cursor.schedule, cursor.end
        span = schedule.span(number, self._block_samples)
        if not span.batches:
            return None
        pool = self.in_cache(schedule.samples)
        span = replace_skipped(tiers, span._replace(samples=self.in_cache(span.samples)), pool)
        ready = span.every(tiers.holds(span.samples))
        if cursor.prefetcher is None and not ready.all():
            cursor.prefetcher = Prefetcher(tiers, self.tail, self._kept_workers or Workers(self._threads), self._depth)
        if (prefetcher := cursor.prefetcher) is not None:
            prefetcher.cancel(outside=range(number, number + _MOST_BLOCK_ROWS))
            # Workers that end with the pass do no work for the next one.
            count = span.batches if self._kept_workers or end is None else min(span.batches, end - number)
            is_enough = prefetcher.request(span.part(0, count), ready[:count], pool)
            ready &= ~prefetcher.requested(span)
            if not ready[0]:
                if not is_enough and count == span.batches:
                    self._block_samples = min(2 * self._block_samples, 4 * _MOST_BLOCK_ROWS)
                return self._note(prefetcher.wait_for(number, self._timeout), schedule)
        span = span.up_to(self._most_samples)
        ready = ready[: span.batches]
        block = self._note(self._plan(span if ready.all() else span.part(0, int(ready.argmin())), pool), schedule)
        if block.end - block.first == span.batches:
            most = min(self._most_samples, _MOST_BLOCK_BATCHES * int(span.starts[1]))
            self._block_samples = min(4 * self._block_samples, most)
        else:
            self._block_samples = max(_FIRST_BLOCK_SAMPLES, self._block_samples // 2)
        return block

    def _note(self, block: Block, schedule: Schedule) -> Block:
        self._most_samples = max(1, _MOST_BLOCK_ROWS * len(block.span.samples) // block.rows)
        if block.end - block.first > 1 and schedule is self._schedule:
            self._latest = block
        return block

    def _plan(self, span: Span, pool: Array) -> Block:
        structures = self.tiers.structures(span.samples)
        alike = span.every(structures == structures[0]) & self.tail.can_plan(structures[0])
        span = span if alike.all() else span.part(0, max(1, int(alike.argmin())))
        return plan_block(self.tiers, self.tail, span, pool, [])


class FusedCursor(Cursor):
    def __init__(
        self, planner: Planner, schedule: Schedule, end: int | None, block: Block | None, prefetcher: Prefetcher | None
    ) -> None:
        self._planner, self._tiers, self._block = planner, planner.tiers, block
        self.schedule, self.end, self.prefetcher = schedule, end, prefetcher
        self.on_close: Callable[[], None] | None = None

    def close(self) -> None:
        if self.prefetcher is not None:
            self._planner.release(self.prefetcher, self.schedule, self.end)
        self.prefetcher = self._block = None
        self._tiers.flush()
        if self.on_close is not None:
            self.on_close()

    def _block_with(self, number: int) -> Block | None:
        block = self._block
        while block is None or block.make is None or not block.first <= number < block.end:
            self._block = block = None  # Its memory can serve the next one.
            self._block = block = self._planner.next_block(self, number)
            if block is None:
                break
        return block

    def has_stale_files(self, number: int) -> bool:
        files = self._planner.files
        if files is None or (block := self._block_with(number)) is None:
            return False
        starts, index = block.span.starts, number - block.first
        return files.has_changed(block.span.samples[starts[index] : starts[index + 1]].tolist())

    def batch(self, number: int) -> Any:
        planner, block = self._planner, self._block
        planner.batches_made += 1
        if planner.batches_made > WARM_UP_BATCHES:
            self._tiers.follow_the_model()
        while block is None or (make := block.make) is None or not block.first <= number < block.end:
            del block
            if (block := self._block_with(number)) is None:
                return END
        index, hits = number - block.first, self._tiers.hits
        for tier, counts in block.hits:
            hits[tier] += counts[index]
        return make(index)


class FusedFetcher(Fetcher):
    """`subset` is the Subset through which the loader sees the cache, if any. `split` replaces the cache's tail.

    `threads` build what is not in memory; 0 leaves their number to the cache.
    """

    def __init__(
        self, cache: Cache, delivery: Delivery, threads: int = 0, subset: Any = None, split: Split | None = None
    ) -> None:
        self.cache, self.delivery, self._threads, self._subset, self._split = cache, delivery, threads, subset, split
        self._planner: Planner | None = None
        self._prepared: Array | None = None
        self._planned_for: tuple[Split, list[object]] | None = None
        # It is set where the original would read the files again.
        self.files: FileWatch | None = None

    @property
    def split(self) -> Split:
        return self._split or self.cache.split

    @property
    def plan(self) -> Plan:
        return Plan(self.split, partial(self.cache.dry_run, self.split, meta=self.delivery.form is not None))

    @property
    def watches_files(self) -> bool:
        return self.files is not None and self.files.has_files

    @property
    def watches_functions(self) -> bool:
        return bool(self.split.changing)

    def follow_functions(self) -> bool:
        split = self.split
        if split.functions is None:
            return False
        state = split.state()
        if split.is_outdated:
            self.cache.take_split(split := split.recut())
            self._split, state = self._split and split, split.state()
        if self._planned_for is not None and self._planned_for[0] is split and self._planned_for[1] == state:
            return False
        self._planned_for = split, state
        self.close()
        return True

    def samples(self) -> Array:
        """Returns the cache's index of each sample that the loader sees."""
        return np.arange(len(self.cache.data)) if self._subset is None else indices_below_subsets(self._subset)

    def close(self) -> None:
        if self._planner is not None:
            self._planner.close()
        self._planner = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_planner": None}

    def open(self, run: Pass, first: int, loader: Any) -> FusedCursor:
        return self.planner_for(run.schedule.samples, run.reads_a_part, loader).open(run.schedule, run.end)

    def planner_for(self, samples: Array, reads_a_part: bool, loader: Any) -> Planner:
        """Checks and fills `samples`, unless that has been done for this cache and these samples."""
        if self.files is not None and self.files.refresh():
            self.cache.replace(self.cache.data)
        tiers, below = self.cache.tiers, None if self._subset is None else self.samples()
        planner = self._planner
        if planner is None or not planner.serves(tiers, below):
            threads = self._threads or tiers.workers
            tail = Tail(self.split, tiers.setting, self.delivery, threads)
            self._planner = planner = Planner(tiers, tail, below, threads, loader)
            self._prepared, planner.files = None, self.files
        if samples is not self._prepared and not np.array_equal(samples, self._prepared):  # type: ignore[arg-type]
            tiers.check_files(planner.in_cache(samples))
            if tiers.options.fills_first and not reads_a_part:
                fill(tiers, planner.in_cache(samples), tiers.options.workers or self._threads or None)
        self._prepared = samples
        return planner
