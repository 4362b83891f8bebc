"""Decides whether the memory tiers hold samples plain or packed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.cache.budgets import TierBudget
from gpuload.cache.builder import Builder
from gpuload.cache.entries import Entries
from gpuload.cache.packing import pack_slab
from gpuload.primitives.structs import Array

# Packed samples cost more to read, which a smaller saving than this does not make up for.
_WORTH_PACKING = 0.9


def room_for_plain(device: Device, budgets: Sequence[TierBudget], held: Sequence[int] = (0, 0), ranks: int = 1) -> int:
    """The bytes that a cache, which now has `held`, may expect in its fastest memory. On a CPU both tiers are that."""
    vram, host = (max(0, budget.expected_limit - budget.used + own) for budget, own in zip(budgets, held, strict=True))
    return vram if device.is_gpu else vram + host * ranks


def packed_if_smaller(entries: Entries, device: Device) -> Entries:
    packed = pack_slab(entries, device)
    return packed if packed.slabs[0].bounds[-1] <= _WORTH_PACKING * entries.slabs[0].bounds[-1] else entries


class PackingRule:
    """Samples stay plain while all `expected` of them would fit in the fastest memory, judging by those seen so far."""

    def __init__(self, builder: Builder, expected: int) -> None:
        self._builder, self._device, self._expected = builder, builder.setting.device, expected
        self.plain_bytes = np.zeros(len(builder.data), np.int64)
        self._seen = self._seen_bytes = 0
        self._does_not_shrink = np.zeros(len(builder.data), bool)
        self._least_bytes: int | None = None

    def note(self, samples: Array, sizes: Array) -> None:
        is_new = (self.plain_bytes[samples] == 0) & (sizes > 0)
        self.plain_bytes[samples] = sizes
        self._seen += int(is_new.sum())
        self._seen_bytes += int(sizes[is_new].sum())

    def packs(self, room: int) -> bool:
        return self._seen_bytes * self._expected > room * self._seen

    def would_fit(self, room: int) -> bool:
        """Whether a packed sample might fit in `room`. If not, packing it would be wasted."""
        return room >= (self._least_bytes or 1)

    def may_shrink(self, samples: Array) -> Array:
        return np.asarray((self.plain_bytes[samples] > 0) & ~self._does_not_shrink[samples])

    def packed(self, entries: Entries) -> Entries:
        """One slab's samples, packed if that makes them smaller and the device has the memory for it."""
        samples = entries.slabs[0].samples
        known = samples[samples < len(self.plain_bytes)]
        if entries.is_packed.all() or not self.may_shrink(known).any():
            return entries
        try:
            with self._device.side_stream("fill"):
                packed = packed_if_smaller(entries, self._device)
        except torch.OutOfMemoryError:
            return entries
        self._does_not_shrink[known] = packed is entries
        least = int(np.diff(packed.slabs[0].bounds).min())
        self._least_bytes = min(least, self._least_bytes or least)
        return packed

    def plain(self, entries: Entries) -> Entries:
        if not entries.is_packed.any():
            return entries
        try:
            with self._device.side_stream("fill"):
                [plain] = self._builder.copied(entries, entries.slabs[0].samples)
                self._device.synchronize_stream()
        except torch.OutOfMemoryError:
            return entries
        return plain
