"""The tiers in memory, and the directory that says where each sample is."""

from __future__ import annotations

import mmap
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.cache.budgets import Allowance, Ledger, SharedVram, shared_host, shared_vram
from gpuload.cache.entries import ADDRESS, Entries, Slab, Tier
from gpuload.core.memory import ram
from gpuload.core.sizes import Budget, rounded_up
from gpuload.primitives.structs import Array, Mask


class Watcher(Protocol):
    def expire(self) -> None:
        """Samples have moved: let go of their old memory."""


class MemoryCache:
    """Holds at most its budgets, of the samples below `capacity`.

    Whoever planned with an address also holds its slab, so moving a sample never frees memory under a launch.
    """

    def __init__(self, device: Device, samples: int, capacity: int, vram: Budget | None, host: Budget | None) -> None:
        self.device, self.capacity = device, capacity
        self.directory = Entries.blank(samples, 0)
        self.held = [0, 0]
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._slabs: list[list[Slab]] = [[], []]
        self._moving = threading.RLock()
        self.allowances = [self._allowance(Tier.VRAM, vram), self._allowance(Tier.HOST, host)]

    def _allowance(self, tier: Tier, budget: Budget | None) -> Allowance:
        if budget is None:
            allowance = shared_vram(self.device) if tier == Tier.VRAM else shared_host()
        else:
            allowance = Allowance(tier, budget.of(self.device.memory().total if tier == Tier.VRAM else ram()[0]))
        allowance.holders.add(self)
        return allowance

    def _replace_allowance(self, tier: Tier, budget: Budget | None) -> None:
        with Ledger.lock:
            self.allowances[tier].holders.discard(self)
            self.allowances[tier] = self._allowance(tier, budget)

    def set_budgets(self, budgets: dict[Tier, Budget | None]) -> None:
        for tier, budget in budgets.items():
            self._replace_allowance(tier, budget)
        self.rebalance()

    def follow_the_model(self) -> None:
        if isinstance(allowance := self.allowances[Tier.VRAM], SharedVram):
            allowance.look()

    def give_way(self) -> bool:
        """After the device ran out of memory: halves what the cache holds there. False if it holds nothing."""
        held = self.held[Tier.VRAM]
        if held:
            self.set_budgets({Tier.VRAM: Budget(held // 2)})
        return held > 0

    def holds(self, samples: Array) -> Mask:
        return np.asarray(self.directory.tiers[samples] != Tier.NOWHERE)

    def look_up(self, samples: Array) -> Entries:
        with Ledger.lock:
            return self.directory.take(samples)

    @property
    def room(self) -> int:
        """The largest sample that could still be kept."""
        rooms = (a.room - a.room % self._charge(a.tier, 1) for a in self.allowances)
        return max(0, *rooms) if self.capacity else 0

    def _charge(self, tier: Tier, size: int) -> int:
        unit = self.device.granularity if tier == Tier.VRAM else mmap.PAGESIZE
        return rounded_up(size, unit)  # type: ignore[no-any-return]

    def offer(self, entries: Entries) -> bool:
        """Keeps as many samples of a slab as fit. False if there was no room for some."""
        slab = entries.slabs[0]
        wanted = slab.samples < self.capacity
        wanted[wanted] = ~self.holds(slab.samples[wanted])
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist()
        left = [self._keep(entries, first, end, (Tier.VRAM, Tier.HOST)) < end for first, end in edges]
        return not any(left)

    def _keep(self, entries: Entries, first: int, end: int, tiers: tuple[Tier, ...]) -> int:
        """Puts rows of a slab's entries into `tiers` in turn. Returns the first row that found no place."""
        slab = entries.slabs[0]
        for tier in tiers:
            with Ledger.lock:
                room = self.allowances[tier].room
                sizes = slab.bounds[first + 1 : end + 1] - slab.bounds[first]
                last = first + int(np.searchsorted(self._charge(tier, np.maximum(sizes, 1)), room, side="right"))
                if last == first:
                    continue
                charge = self._charge(tier, max(int(sizes[last - first - 1]), 1))
                self.held[tier] += charge
            try:
                copy = self._copy(slab, first, last, Tier(entries.tiers[0]), tier)
            except BaseException as error:
                with Ledger.lock:
                    self.held[tier] -= charge
                if not isinstance(error, MemoryError | torch.OutOfMemoryError):
                    raise
                self._replace_allowance(tier, Budget(self.held[tier]))
                continue
            moved = entries.take(np.arange(first, last))
            moved.cells[:, :, ADDRESS] += copy.memory.data_ptr() - slab.memory.data_ptr() - int(slab.bounds[first])
            moved.tiers[:], moved.slabs[:] = tier, copy
            with Ledger.lock:
                was_beaten = entries.tiers[0] > Tier.HOST and self.holds(copy.samples).any()  # by another thread
                if was_beaten or not self.capacity:
                    self.held[tier] -= charge
                else:
                    self.directory.put(copy.samples, moved)
                    self._slabs[tier].append(copy)
            first = last
        return first

    def _copy(self, slab: Slab, first: int, end: int, source: Tier, tier: Tier) -> Slab:
        start, size = int(slab.bounds[first]), int(slab.bounds[end] - slab.bounds[first])
        stays = not self.device.is_gpu or (source == Tier.HOST) == (tier == Tier.HOST)
        memory = slab.memory
        if not stays or end - first < len(slab.samples):
            with self.device.side_stream("fill"):
                memory = (self.device.allocate_pinned if tier == Tier.HOST else self.device.allocate_cache)(
                    max(size, 1)
                )
                memory[:size].copy_(slab.memory[start : start + size])
                self.device.synchronize_stream()
        return Slab(memory, slab.samples[first:end], slab.bounds[first : end + 1] - start)

    def _take_out(self, slab: Slab, source: Tier) -> Entries:
        with Ledger.lock:
            entries = self.directory.take(slab.samples)
            self._slabs[source].remove(slab)
            self.held[source] -= self._charge(source, len(slab.memory))
            self.directory.put(slab.samples, Entries.blank(len(entries), entries.cells.shape[1]))
        return entries

    def _move(self, slab: Slab, source: Tier, tiers: tuple[Tier, ...]) -> None:
        """What fits in none of `tiers` is dropped."""
        self._keep(self._take_out(slab, source), 0, len(slab.samples), tiers)

    def rebalance(self) -> None:
        """Moves samples down until each tier is within its budget, and up where VRAM has room."""
        with self._moving:
            if not any(a.room < 0 < self.held[a.tier] for a in self.allowances) and self._next_to_rise() is None:
                return
            self._expire_plans()
            while (slab := self._next_to_rise()) is not None:
                self._move(slab, Tier.HOST, (Tier.VRAM, Tier.HOST))
            for tier, below in ((Tier.HOST, ()), (Tier.VRAM, (Tier.HOST,))):
                while self._slabs[tier] and self.allowances[tier].room < 0:
                    self._move(self._slabs[tier][-1], tier, (tier, *below))
            self._expire_plans()
            self.device.synchronize_and_trim()

    def _next_to_rise(self) -> Slab | None:
        room = self.allowances[Tier.VRAM].room
        fitting = (s for s in self._slabs[Tier.HOST] if self._charge(Tier.VRAM, max(int(s.bounds[1]), 1)) <= room)
        return next(fitting, None)

    def _expire_plans(self) -> None:
        with Ledger.lock:
            watchers = list(self.watchers)
        for watcher in watchers:
            watcher.expire()

    def watch(self, watcher: Watcher) -> None:
        with Ledger.lock:
            self.watchers.add(watcher)

    def slabs(self) -> list[Entries]:
        """Everything that is held, slab by slab."""
        with Ledger.lock:
            return [self.directory.take(slab.samples) for tier in self._slabs for slab in tier]

    def drain(self) -> Iterator[Entries]:
        """Gives up one slab after another, for good: the budgets are the next cache's, even if a pass still runs."""
        with self._moving:
            self.capacity = 0
            self._expire_plans()
            for tier in (Tier.VRAM, Tier.HOST):
                while self._slabs[tier]:
                    yield self._take_out(self._slabs[tier][-1], tier)
            self.device.synchronize_and_trim()
