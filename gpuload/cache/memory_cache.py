"""The tiers in memory, and the directory that says where each sample is."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from gpuload.backend import Device
from gpuload.cache.budgets import accounts_lock
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.memory_tiers import MemoryTiers
from gpuload.cache.segments import Segment
from gpuload.core.options import Options
from gpuload.core.sizes import Budget
from gpuload.primitives.structs import Array, Mask

_BOTH = (Tier.VRAM, Tier.HOST)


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
    """

    def __init__(self, device: Device, samples: int, options: Options, measure: Callable[[Entries], Array]) -> None:
        self.device, self.capacity, self._measure = device, options.capacity, measure
        self.directory = Entries.blank(samples, 0)
        self.tiers = MemoryTiers(device, samples, self.capacity, self.rebalance)
        self._watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._moving = threading.RLock()
        self.tiers.set_budget(Tier.VRAM, options.vram)
        self.tiers.set_budget(Tier.HOST, options.host)

    def set_budgets(self, budgets: dict[Tier, Budget | None]) -> None:
        """Moves samples at once, and hands the memory that they left back to the driver."""
        for tier, budget in budgets.items():
            self.tiers.set_budget(tier, budget)
        if self.rebalance():
            self.device.synchronize_and_trim()

    def follow_the_model(self) -> None:
        self.tiers.budgets[Tier.VRAM].update()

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

    def offer(self, entries: Entries) -> bool:
        """Keeps as many samples of a slab as fit. Returns False if there was no room for some."""
        samples = entries.slabs[0].samples
        wanted = self._slower_than(Tier.HOST, samples)
        if wanted.any():
            self.tiers.value_bytes[:, samples[wanted]] = self._measure(entries)[:, wanted]
            self._place(entries, _BOTH, wanted)
        return not self._slower_than(Tier.HOST, samples).any()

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
                self.directory.put(slab.samples, Entries.blank(len(slab.samples), self.directory.cells.shape[1]))
        return taken

    def _move(self, segment: Segment, tiers: tuple[Tier, ...]) -> None:
        """What fits in none of `tiers` is dropped."""
        for entries in self._take_out(segment):
            self._place(entries, tiers)

    def rebalance(self) -> bool:
        """Moves samples up where VRAM has room, and down until each tier is within its budget.

        It waits only for its own copies, on a side stream. Returns whether there was anything to move.
        """
        with self._moving:
            rising = [segment for segment in self.tiers.segments(Tier.HOST) if self._may_rise(segment)]
            if not rising and not any(map(self.tiers.next_to_evict, _BOTH)):
                return False
            self._expire_plans()
            while rising:  # one by one, so that each is freed before the next is copied
                if self._may_rise(rising[0]):
                    self._move(rising[0], _BOTH)
                del rising[0]
            for tier in (Tier.HOST, Tier.VRAM):
                while (segment := self.tiers.next_to_evict(tier)) is not None:
                    self._move(segment, _BOTH[segment.tier :])
            self._expire_plans()
        return True

    def _may_rise(self, segment: Segment) -> bool:
        return bool(segment.slabs) and 0 < segment.slabs[0].bounds[1] <= self.tiers.room(Tier.VRAM)

    def _expire_plans(self) -> None:
        with accounts_lock():
            watchers = list(self._watchers)
        for watcher in watchers:
            watcher.expire()

    def watch(self, watcher: Watcher) -> None:
        with accounts_lock():
            self._watchers.add(watcher)

    def drain(self) -> Iterator[Entries]:
        """Gives up one slab after another, for good: the budgets are the next cache's, even if a pass still runs."""
        with self._moving:
            self.capacity = 0
            self._expire_plans()
            for tier in _BOTH:
                segments = self.tiers.segments(tier)
                while segments:
                    yield from self._take_out(segments.pop())
            self.device.synchronize_and_trim()
