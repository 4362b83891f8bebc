"""One cache's VRAM and host memory: reserves room within the budgets, and copies slabs into it."""

from __future__ import annotations

import mmap
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.cache.budgets import TierBudget, accounts_lock, host_budget, vram_budget
from gpuload.cache.entries import ADDRESS, Entries, Slab, Tier
from gpuload.cache.segments import SLAB_ALIGNMENT, Segment, largest_vram_segment, vram_segment_size
from gpuload.core.sizes import Budget, format_size, rounded_up
from gpuload.primitives.structs import Array

# A sample's names, numbers and metadata go with its images, even if the budget of the memory that they lie in is 0.
SMALL_VALUE_BYTES = 32 << 10
_MOST_OPEN_SEGMENTS = 8


class _Reservation(NamedTuple):
    """Room for `count` samples, from `start` on in a segment."""

    segment: Segment
    start: int
    count: int  # type: ignore[assignment]


def relocated(entries: Entries, first: int, end: int, tier: Tier, slab: Slab) -> Entries:
    """Some rows of one slab's entries, after their bytes were copied to `slab`."""
    source, moved = entries.slabs[0], entries.take(np.arange(first, end))
    moved.cells[:, :, ADDRESS] += slab.memory.data_ptr() - source.memory.data_ptr() - int(source.bounds[first])
    moved.tiers[:], moved.slabs[:] = tier, slab
    return moved


def _allocate(device: Device, trims: bool, size: int) -> torch.Tensor:
    if trims:
        device.synchronize_and_trim()
    return device.allocate_segment(size)


class MemoryTiers:
    """Room is reserved under the lock on the accounts, filled outside it, and entered in the directory under it again.

    `held` is what each budget is charged, and `value_bytes` what each sample's Python values take in either memory.
    """

    def __init__(self, device: Device, samples: int, expected: int, rebalance: Callable[[], bool]) -> None:
        self.device, self.expected_samples = device, expected
        self._rebalance = weakref.WeakMethod(rebalance)  # so that a dropped cache is freed without the collector
        self.held = [0, 0]
        self.budgets = [TierBudget(Tier.VRAM, 0), TierBudget(Tier.HOST, 0)]
        self.value_bytes = np.zeros((2, samples), np.int64)
        self._trims = False
        self._segments: dict[Segment, None] = {}  # a set in the order of arrival
        self._open: deque[Segment] = deque(maxlen=_MOST_OPEN_SEGMENTS)

    def rebalance(self) -> None:
        if (rebalance := self._rebalance()) is not None:
            rebalance()

    def set_budget(self, tier: Tier, budget: Budget | None) -> None:
        with accounts_lock():
            self.budgets[tier].users.discard(self)
            self.budgets[tier] = vram_budget(budget, self.device) if tier == Tier.VRAM else host_budget(budget)
            self.budgets[tier].users.add(self)

    @contextmanager
    def trimming(self) -> Iterator[None]:
        """Keeps torch from cutting a new segment out of a larger one that was just freed, and so holding on to it all.

        That waits for the whole device.
        """
        self._trims = True
        try:
            yield
        finally:
            self._trims = False

    def segments(self, tier: Tier) -> list[Segment]:
        with accounts_lock():
            return [segment for segment in self._segments if segment.tier == tier]

    def _is_on_card(self, tier: Tier) -> bool:
        return tier == Tier.VRAM and self.device.is_gpu

    def _unreserved(self, tier: Tier) -> int:
        """The size of the largest new segment that the budget allows."""
        budget = self.budgets[tier]
        if self._is_on_card(tier):
            return largest_vram_segment(budget.limit, budget.used)
        return max(0, budget.room - budget.room % mmap.PAGESIZE)

    def room(self, tier: Tier) -> int:
        """The bytes of the largest sample that the tier could take."""
        with accounts_lock():
            return max([self._unreserved(tier), *(segment.free for segment in self._open if segment.tier == tier)])

    def next_to_evict(self, tier: Tier) -> Segment | None:
        """The newest segment that counts against the tier's budget, if that is exceeded."""
        with accounts_lock():
            charged = (segment for segment in reversed(self._segments) if segment.charges[tier])
            return next(charged, None) if self.budgets[tier].room < 0 else None

    def remove(self, segment: Segment) -> None:
        with accounts_lock():
            if segment in self._segments:
                del self._segments[segment]
                self._charge(segment, -segment.charges[Tier.VRAM], -segment.charges[Tier.HOST])
            if segment in self._open:
                self._open.remove(segment)

    def charge_host(self, size: int) -> bool:
        """Counts bytes outside the segments against the host budget, or gives them back. Returns whether they fit."""
        with accounts_lock():
            if fits := size <= max(0, self.budgets[Tier.HOST].room):
                self.held[Tier.HOST] += size
        return fits

    def _charge(self, segment: Segment, *amounts: int) -> None:
        for tier, amount in enumerate(amounts):
            segment.charges[tier] += int(amount)
            self.held[tier] += int(amount)

    def _value_charges(self, tier: Tier, samples: Array) -> Array:
        """What the values of `samples` would cost in each budget, as running totals."""
        charges = self.value_bytes[:, samples]
        other = charges[1 - tier]
        if self.device.is_gpu:
            other[other <= SMALL_VALUE_BYTES] = 0
        elif tier == Tier.VRAM:  # both tiers are ordinary memory
            charges = charges[::-1]
        return np.asarray(charges.cumsum(axis=1))

    def _reserve(self, tier: Tier, slab: Slab, first: int, end: int) -> _Reservation | None:
        """Reserves room for as many rows from `first` on as fit in one segment."""
        sizes = np.maximum(slab.bounds[first + 1 : end + 1] - slab.bounds[first], 1)
        values = self._value_charges(tier, slab.samples[first:end])
        rooms = np.array([[max(0, budget.room)] for budget in self.budgets])
        allowed = (values <= rooms).all(axis=0)
        segment = next((s for s in self._open if s.tier == tier and s.free >= sizes[0]), None)
        is_new = segment is None
        if segment is None:
            largest = self._unreserved(tier) - values[tier]
            allowed &= (sizes if self._is_on_card(tier) else rounded_up(sizes, mmap.PAGESIZE)) <= largest
        else:
            allowed &= sizes <= segment.free
        if not (count := int(allowed.sum())):
            return None
        size = int(sizes[count - 1])
        if segment is None:
            segment = self._new_segment(tier, size, count, int(values[tier, count - 1]))
            if size > segment.size:  # the values left room for no segment of that size that torch reserves exactly
                return None
            self._segments[segment] = None
        charges = values[:, count - 1]
        charges[tier] += segment.size * is_new
        self._charge(segment, *charges)
        start, segment.filled = segment.filled, rounded_up(segment.filled + size, SLAB_ALIGNMENT)
        if is_new and self._is_on_card(tier):
            self._open.append(segment)
        return _Reservation(segment, start, count)

    def _new_segment(self, tier: Tier, size: int, count: int, value_bytes: int) -> Segment:
        device, budget = self.device, self.budgets[tier]
        if not self._is_on_card(tier):
            return Segment(tier, rounded_up(size, mmap.PAGESIZE), device.allocate_pinned)
        to_come = size * self.expected_samples // count - self.held[tier]
        largest = largest_vram_segment(budget.limit, budget.used + value_bytes)
        return Segment(tier, min(vram_segment_size(size, to_come), largest), partial(_allocate, device, self._trims))

    def keep(self, tier: Tier, entries: Entries, first: int, end: int, enter: Callable[[Entries], bool]) -> None:
        """Copies rows of one slab into `tier` until it is full. `enter` takes each new slab, or returns False."""
        source = entries.slabs[0]
        if self._is_on_card(tier) and source.bounds[first] == source.bounds[end]:  # they have no images
            return
        while first < end:
            with accounts_lock():
                reservation = self._reserve(tier, source, first, end)
            if reservation is None:
                return
            segment, last, is_entered = reservation.segment, first + reservation.count, False
            try:
                slab = self._copy(source, first, last, reservation)
                with accounts_lock():
                    if segment not in self._segments:  # it was moved meanwhile
                        continue
                    if is_entered := enter(relocated(entries, first, last, tier, slab)):
                        segment.slabs.append(slab)
                first = last
            except (MemoryError, torch.OutOfMemoryError) as error:
                self._give_up_if_empty(segment)
                return self.refused(tier, error)
            finally:
                if not is_entered:
                    self._give_up_if_empty(segment)

    def _give_up_if_empty(self, segment: Segment) -> None:
        with accounts_lock():
            if not segment.slabs:
                self.remove(segment)

    def _copy(self, source: Slab, first: int, end: int, reservation: _Reservation) -> Slab:
        start, size = int(source.bounds[first]), int(source.bounds[end] - source.bounds[first])
        memory = source.memory
        if self.device.is_gpu or end - first < len(source.samples) or type(source) is not Slab:
            with self.device.side_stream("fill"):
                memory = reservation.segment.memory(reservation.start, max(size, 1))
                memory[:size].copy_(source.memory[start : start + size])
                self.device.synchronize_stream()
        return Slab(memory, source.samples[first:end], source.bounds[first : end + 1] - start)

    def refused(self, tier: Tier, error: BaseException) -> None:
        """Lowers a budget to what it holds, after the system has refused more."""
        with accounts_lock():
            is_news = self.budgets[tier].room > 0
            self.set_budget(tier, Budget(self.held[tier]))
        if is_news and tier == Tier.HOST:
            warnings.warn(
                f"The host tier stays at {format_size(self.held[tier])}, since more memory was refused ({error}). "
                "The other samples come from the cache_dir, or are built again for every batch. "
                "Pinned memory is limited under WSL, and in some containers by `ulimit -l`.",
                stacklevel=2,
            )
