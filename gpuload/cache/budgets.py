"""How many bytes the caches may hold. A budget that was not given is shared by all caches of the process."""

from __future__ import annotations

import os
import threading
import time
import weakref
from concurrent.futures import Future
from typing import Protocol

from gpuload.backend import Device
from gpuload.cache.entries import Tier
from gpuload.core.memory import ram, ranks_on_node
from gpuload.core.sizes import Budget

# By then the optimiser has its state, and the model's peak is known.
WARM_UP_BATCHES = 8
# So little that a later phase, such as a sliding-window validation, still fits if it had any memory to spare.
DEFAULT_VRAM = Budget(1 / 20, is_share=True, is_auto=True)
_SECONDS_BETWEEN_UPDATES = 0.5

_locks = [threading.RLock()]
os.register_at_fork(after_in_child=lambda: _locks.append(threading.RLock()))


def accounts_lock() -> threading.RLock:
    """The lock that guards every cache's directory and byte counts. It is one lock because caches share budgets."""
    return _locks[-1]


class BudgetUser(Protocol):
    held: list[int]

    def rebalance(self) -> None: ...


class TierBudget:
    """The bytes that its `users` may hold in one tier, together."""

    def __init__(self, tier: Tier, limit: int) -> None:
        self.tier, self.limit = tier, limit
        self.users: weakref.WeakSet[BudgetUser] = weakref.WeakSet()

    @property
    def used(self) -> int:
        return sum(user.held[self.tier] for user in list(self.users))

    @property
    def room(self) -> int:
        return self.limit - self.used

    @property
    def expected_limit(self) -> int:
        """The limit as it will probably be once training is under way."""
        return self.limit

    def update(self) -> None:
        """Sets the limit anew, if it depends on what the model needs."""


class AutoVramBudget(TierBudget):
    """The limit starts at 0. It becomes half of the room above the most that all else has needed, up to a ceiling."""

    def __init__(self, device: Device, ceiling: int) -> None:
        super().__init__(Tier.VRAM, 0)
        self._device, self._ceiling = device, ceiling
        self._next_update = 0.0
        self._others_peak = self._last_peak = 0
        self._trimming: Future[None] | None = None

    @property
    def expected_limit(self) -> int:
        return self.limit if self._next_update else self._ceiling

    def update(self) -> None:
        # Until a trim has ended, the memory that the caches gave up would look like the model's.
        if time.monotonic() < self._next_update or (self._trimming and not self._trimming.done()):
            return
        memory, used = self._device.memory(), self.used
        # The peak includes what the caches held when it was reached, which is known only if that was since last time.
        recent = memory.peak if memory.peak != self._last_peak else memory.held
        self._others_peak = max(self._others_peak, recent - used)
        limit = min(max(0, memory.usable - self._others_peak) // 2, self._ceiling)
        self._next_update = time.monotonic() + _SECONDS_BETWEEN_UPDATES
        if limit < used or limit > self.limit * 1.1:  # samples do not move for every small change
            self.limit = limit
            for user in list(self.users):
                user.rebalance()
        self.limit = min(self.limit, limit)
        self._last_peak = self._device.memory().peak
        if limit < used:
            self._trimming = self._device.trim_later()


_default_host = TierBudget(Tier.HOST, 0)
# Each goes with its last cache, since the next one may serve a larger model.
_auto_vram: weakref.WeakValueDictionary[tuple[Device, Budget], TierBudget] = weakref.WeakValueDictionary()


def host_budget(given: Budget | None) -> TierBudget:
    """The default is half of the RAM that would be free without the caches, divided among the ranks of this node."""
    if given is not None:
        return TierBudget(Tier.HOST, given.of(ram()[0]))
    _default_host.limit = (ram()[1] // ranks_on_node() + _default_host.used) // 2
    return _default_host


def vram_budget(given: Budget | None, device: Device) -> TierBudget:
    """Without a GPU there is no model to follow, and the host tier serves as well, so an automatic budget is 0."""
    budget = given or DEFAULT_VRAM
    limit = budget.of(device.memory().total)
    if budget.is_auto and device.is_gpu:
        return _auto_vram.setdefault((device, budget), AutoVramBudget(device, limit))
    return TierBudget(Tier.VRAM, 0 if budget.is_auto else limit)
