"""The tiers in memory, and the directory that says where each sample is."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import numpy as np

from gpuload.cache.budgets import accounts_lock
from gpuload.cache.builder import Builder
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.memory_tiers import SMALL_VALUE_BYTES, MemoryTiers
from gpuload.cache.node_tier import NodeTier, SharedSlab
from gpuload.cache.object_sizes import ValueSizes
from gpuload.cache.packing_rule import PackingRule, room_for_plain
from gpuload.cache.segments import Segment
from gpuload.core.memory import ranks_on_node
from gpuload.core.options import Options
from gpuload.core.sizes import Budget
from gpuload.primitives.structs import Array, Mask

_BOTH = (Tier.VRAM, Tier.HOST)
_SECONDS_BETWEEN_RISES = 0.5


class Watcher(Protocol):
    def expire(self) -> None:
        """Samples have moved, so the watcher must let go of their old memory."""


def _runs(mask: Mask) -> list[list[int]]:
    """The first and the end of each run of set rows."""
    runs: list[list[int]] = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    return runs


class MemoryCache:
    """Decides in which tier each of the samples below `capacity` is kept, and moves them when the budgets change.

    Whoever planned with an address also holds its slab, so moving a sample never frees memory under a launch.

    With a `node`, a new sample goes to the host memory that the ranks share, at the cost of the rank that built it. It
    stays there for the others, and this rank's VRAM gets a copy.
    """

    def __init__(self, builder: Builder, expected: int, options: Options) -> None:
        """`expected` is how many distinct samples lie below the capacity."""
        self.device, self.capacity, samples = builder.setting.device, options.capacity, len(builder.data)
        self.directory = Entries.blank(samples, 0)
        self.tiers = MemoryTiers(self.device, samples, expected, self.rebalance)
        self.tiers.set_budget(Tier.VRAM, options.vram)
        self.tiers.set_budget(Tier.HOST, options.host)
        self.packing = PackingRule(builder, expected)
        self.node: NodeTier | None = None
        self._measure = ValueSizes(builder.data)
        self._has_refused = False
        self._next_rise = math.inf  # when VRAM next gets copies of what is new in the node's memory
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._moving = threading.RLock()

    def set_budgets(self, budgets: dict[Tier, Budget | None]) -> None:
        """Moves samples at once, and hands the memory that they left back to the driver."""
        for tier, budget in budgets.items():
            self.tiers.set_budget(tier, budget)
        self._has_refused = False
        with self._moving, self.tiers.trimming():
            if self.rebalance(may_unpack=True):
                self.device.synchronize_and_trim()

    def follow_the_model(self) -> None:
        self.tiers.budgets[Tier.VRAM].update()
        if self.node is not None and time.monotonic() > self._next_rise:
            self.rebalance()

    def copy_from_node(self) -> None:
        """Gives VRAM its copies of what is new in the node's memory, now."""
        if self._next_rise < math.inf:
            self.rebalance()

    def give_way(self) -> bool:
        """Halves what the cache holds on the device, which ran out of memory. Returns False if it holds nothing."""
        held = self.tiers.held[Tier.VRAM]
        if held:
            self.set_budgets({Tier.VRAM: Budget(held // 2)})
        return held > 0

    def holds(self, samples: Array) -> Mask:
        return np.asarray(self.directory.tiers[samples] != Tier.NOWHERE)

    def look_up(self, samples: Array) -> Entries:
        with accounts_lock():
            return self.directory.take(samples)

    @property
    def room(self) -> int:
        """The bytes of the largest sample that could still be kept."""
        return max(map(self.tiers.room, _BOTH)) if self.capacity else 0

    @property
    def packs(self) -> bool:
        """Whether samples are kept packed, since not all of them would fit plain in the fastest memory."""
        ranks = 1 if self.node is None else ranks_on_node()
        with accounts_lock():
            return self.packing.packs(room_for_plain(self.device, self.tiers.budgets, self.tiers.held, ranks))

    def offer(self, entries: Entries) -> bool:
        """Keeps as many samples of a slab as fit, plain or packed. Returns False if there was no room for some."""
        samples = entries.slabs[0].samples
        if (wanted := self._slower_than(Tier.HOST, samples)).any():
            self.tiers.value_bytes[:, samples[wanted]] = self._measure(entries)[:, wanted]
            with accounts_lock():
                self.packing.note(samples[wanted], entries.plain_bytes[wanted])
            if self.packs and self.packing.would_fit(self.room):
                entries = self.packing.packed(entries)
            if (node := self.usable_node) is not None:
                self._enter_from(node, node.adopt(samples[wanted].tolist()))
                most = np.maximum(np.diff(entries.slabs[0].bounds), SMALL_VALUE_BYTES)
                small = (self.tiers.value_bytes[:, np.where(wanted, samples, 0)] <= most).all(axis=0)
                for first, end in _runs(small & self._slower_than(Tier.HOST, samples)):
                    self._enter_from(node, node.keep(entries, first, end))
            self._place(entries, _BOTH, self._slower_than(Tier.HOST, samples))
        is_kept = not self._slower_than(Tier.HOST, samples).any()
        self._has_refused |= not is_kept
        return is_kept

    @property
    def usable_node(self) -> NodeTier | None:
        node = self.node
        return node if node is not None and node.is_usable else None

    def missing(self, samples: list[int]) -> list[int]:
        """Those of `samples` that are not in memory, after taking up what other ranks have built."""
        if (node := self.usable_node) is not None:
            self._enter_from(node, node.adopt([sample for sample in samples if sample < self.capacity]))
        return [sample for sample in samples if self.directory.tiers[sample] == Tier.NOWHERE]

    def _enter_from(self, node: NodeTier, samples: Array) -> None:
        with accounts_lock():
            if self.node is node and len(new := samples[self._slower_than(Tier.HOST, samples)]):
                self.directory.put(new, node.directory.take(new))
                self._next_rise = min(self._next_rise, time.monotonic() + _SECONDS_BETWEEN_RISES)

    def _leave_node(self) -> list[Entries]:
        """Returns the slabs that this rank wrote. The node's memory is freed once all ranks have dropped theirs."""
        with accounts_lock():
            node, self.node = self.node, None
            if node is None:
                return []
            self._forget(np.flatnonzero([isinstance(slab, SharedSlab) for slab in self.directory.slabs]))
            return node.leave()

    def _forget(self, samples: Array) -> None:
        """Takes samples out of the directory, except that those in the node's memory are found there again."""
        self.directory.put(samples, Entries.blank(len(samples), self.directory.cells.shape[1]))
        if self.node is not None:
            self.directory.put(samples, self.node.directory.take(samples))

    def _slower_than(self, tier: Tier, samples: Array) -> Mask:
        """Which of `samples` may be kept, and are neither in `tier` nor in a faster one."""
        slower = samples < self.capacity
        slower[slower] = self.directory.tiers[samples[slower]] > tier
        return np.asarray(slower)

    def _place(self, entries: Entries, tiers: tuple[Tier, ...], wanted: Mask | bool = True) -> None:
        """Puts the `wanted` rows of one slab into `tiers` in turn, as far as they have room."""
        for tier in tiers:
            for first, end in _runs(wanted & self._slower_than(tier, entries.slabs[0].samples)):
                self.tiers.keep(tier, entries, first, end, self._enter)

    def _enter(self, kept: Entries) -> bool:
        """Enters a new slab in the directory, unless another thread was quicker or the cache has been drained."""
        samples = kept.slabs[0].samples
        is_needed = bool(self._slower_than(Tier(kept.tiers[0]), samples).all())
        if is_needed:
            self.directory.put(samples, kept)
        return is_needed

    def _take_out(self, segment: Segment) -> list[Entries]:
        """Frees a segment's share of the budgets. Its memory lives for as long as the entries that are returned."""
        with accounts_lock():
            self.tiers.remove(segment)
            taken = [self.directory.take(slab.samples) for slab in segment.slabs]
            for slab in segment.slabs:
                self._forget(slab.samples)
        return taken

    def _move(self, segment: Segment, tiers: tuple[Tier, ...]) -> None:
        """What fits in none of `tiers` is dropped."""
        for entries in self._take_out(segment):
            self._place(entries, tiers)

    def rebalance(self, may_unpack: bool = False) -> bool:
        """Packs what has to be, moves samples up where VRAM has room, and down until each tier is within its budget.

        It waits only for its own work, on a side stream. Returns whether there was anything to do.
        """
        with self._moving:
            self._next_rise, packs = math.inf, self.packs
            misfits = self._in_the_wrong_form(packs) if packs or may_unpack else []
            is_over = any(self.tiers.budgets[tier].room < 0 < self.tiers.held[tier] for tier in _BOTH)
            if not (
                misfits or is_over or self._worth_a_copy() or any(map(self._may_rise, self.tiers.segments(Tier.HOST)))
            ):
                return False
            self._expire_plans()
            self._change_form(misfits, self.packing.packed if packs else self.packing.plain)
            self._move_up()
            self._move_down()
            self._expire_plans()
        return True

    def _in_the_wrong_form(self, packs: bool) -> list[Segment]:
        with accounts_lock():
            is_packed = self.directory.is_packed
            is_wrong = ~is_packed & self.packing.may_shrink(np.arange(len(is_packed))) if packs else is_packed
            segments = [segment for tier in _BOTH for segment in self.tiers.segments(tier)] if is_wrong.any() else []
            return [segment for segment in segments if any(is_wrong[slab.samples].any() for slab in segment.slabs)]

    def _change_form(self, segments: list[Segment], form: Callable[[Entries], Entries]) -> None:
        """All leave the budgets first, so that none is dropped for room that a later one is about to give up."""
        slabs = [entries for segment in segments for entries in self._take_out(segment)][::-1]
        segments.clear()
        while slabs:  # one by one, so that each is freed before the next is copied
            self._place(form(slabs.pop()), _BOTH)

    def _move_up(self) -> None:
        segments = self.tiers.segments(Tier.HOST)[::-1]
        while segments:
            if self._may_rise(segment := segments.pop()):
                self._move(segment, _BOTH)
        for entries, rows in self._worth_a_copy():
            self._place(entries, (Tier.VRAM,), rows)

    def _move_down(self) -> None:
        if self.node is not None and self.node.written_bytes > self.tiers.budgets[Tier.HOST].limit:
            for entries in self._leave_node():
                self._place(self.packing.packed(entries) if self.packs else entries, _BOTH)
        for tier in (Tier.HOST, Tier.VRAM):
            while (segment := self.tiers.next_to_evict(tier)) is not None:
                self._move(segment, _BOTH[segment.tier :])

    def _may_rise(self, segment: Segment) -> bool:
        return bool(segment.slabs) and 0 < segment.slabs[0].bounds[1] <= self.tiers.room(Tier.VRAM)

    def _worth_a_copy(self) -> list[tuple[Entries, Mask]]:
        """The slabs and rows in the node's memory that VRAM has room for, unless uncached samples need that room."""
        with accounts_lock():
            if self.node is None or self._has_refused:
                return []
            room = self.tiers.room(Tier.VRAM)
            fitting = [(slab, entries) for slab, entries in self.node.slabs.items() if 0 < slab.bounds[1] <= room]
            rows = ((entries, self.directory.slabs[slab.samples] == slab) for slab, entries in fitting)
            return [(entries, in_use) for entries, in_use in rows if in_use.any()]

    def _expire_plans(self) -> None:
        with accounts_lock():
            watchers = list(self._watchers)
        for watcher in watchers:
            watcher.expire()

    def watch(self, watcher: Watcher) -> None:
        with accounts_lock():
            self._watchers.add(watcher)

    @contextmanager
    def beside(self, old: MemoryCache) -> Iterator[None]:
        """Counts what `old` wrote to the node's memory against this host budget: it is freed only as a whole."""
        size = 0 if old.node is None else old.node.written_bytes
        with accounts_lock():
            self.tiers.held[Tier.HOST] += size
        try:
            yield
        finally:
            self.tiers.charge_host(-size)
            self._has_refused &= not size

    def drain(self) -> Iterator[Entries]:
        """Gives up one slab after another, for good: the budgets are the next cache's, even if a pass still runs."""
        with self._moving:
            self.capacity = 0
            self._expire_plans()
            yield from self._leave_node()
            for tier in _BOTH:
                segments = self.tiers.segments(tier)
                while segments:
                    yield from self._take_out(segments.pop())
            self.device.synchronize_and_trim()
