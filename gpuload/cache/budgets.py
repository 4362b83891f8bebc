"""How many bytes the caches may hold. A budget that was not given is shared by all caches of the process."""

from __future__ import annotations

import os
import threading
import time
import weakref
from typing import Protocol

from gpuload.backend import Device
from gpuload.cache.entries import Tier
from gpuload.core.memory import ram, ranks_on_node

# By then the optimiser has its state, and the model's peak is known.
WARM_UP_BATCHES = 8
_SECONDS_BETWEEN_LOOKS = 0.5


class Ledger:
    """Guards every cache's directory and accounts."""

    lock = threading.RLock()


os.register_at_fork(after_in_child=lambda: setattr(Ledger, "lock", threading.RLock()))


class Holder(Protocol):
    held: list[int]

    def rebalance(self) -> None: ...


class Allowance:
    def __init__(self, tier: Tier, limit: int) -> None:
        self.tier, self.limit = tier, limit
        self.holders: weakref.WeakSet[Holder] = weakref.WeakSet()

    @property
    def used(self) -> int:
        return sum(holder.held[self.tier] for holder in list(self.holders))

    @property
    def room(self) -> int:
        return self.limit - self.used


_shared_host = Allowance(Tier.HOST, 0)


def shared_host() -> Allowance:
    """Half of the RAM that would be free without the caches, divided among the ranks of this node."""
    _shared_host.limit = (ram()[1] // ranks_on_node() + _shared_host.used) // 2
    return _shared_host


class SharedVram(Allowance):
    """Nothing at first; then half of the room above the most that everything else has needed."""

    def __init__(self, device: Device) -> None:
        super().__init__(Tier.VRAM, 0)
        self._device = device
        self._next_look = 0.0
        self._others_peak = self._last_peak = 0

    def look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        memory, used = self._device.memory(), self.used
        # The peak includes what the caches held when it was reached, which is known only if that was since last time.
        recent = memory.peak if memory.peak != self._last_peak else memory.held
        self._others_peak = max(self._others_peak, recent - used)
        limit = max(0, memory.usable - self._others_peak) // 2
        if limit < used or limit > self.limit * 1.1:  # not for every small change
            self.limit = limit
            for holder in list(self.holders):
                holder.rebalance()
        self.limit = min(self.limit, limit)
        self._last_peak = self._device.memory().peak
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS


# A pool goes with its last cache, since the next one may serve a larger model.
_shared_vram: weakref.WeakValueDictionary[Device, Allowance] = weakref.WeakValueDictionary()


def shared_vram(device: Device) -> Allowance:
    return _shared_vram.setdefault(device, SharedVram(device) if device.is_gpu else Allowance(Tier.VRAM, 0))
