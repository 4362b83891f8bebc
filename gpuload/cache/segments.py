"""The allocations in which a memory tier keeps its slabs."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from gpuload.cache.entries import Slab, Tier
from gpuload.core.sizes import rounded_up

# torch takes memory from the card in pages of 2 MiB. Two requests of 1 MiB share a page, and one of 10 MiB or more
# gets its own pages. Any size between the two is cut from a block of 20 MiB, so the cache never asks for one.
_PAGE, _SMALL, _LARGE = 2 << 20, 1 << 20, 10 << 20
# From this size on, a slab loses less to whole pages of its own than to the unused end of a shared segment.
_LEAST_ALONE, _MOST_SHARED = 16 << 20, 128 << 20
SLAB_ALIGNMENT = 512


class Segment:
    """One allocation, which is filled from the front and freed as a whole. `charges` are its bytes in each budget."""

    def __init__(self, tier: Tier, size: int, allocate: Callable[[int], torch.Tensor]) -> None:
        self.tier, self.size, self.filled = tier, size, 0
        self.slabs: list[Slab] = []
        self.charges = [0, 0]
        self._allocate = allocate
        self._memory: torch.Tensor | None = None
        self._allocating = threading.Lock()

    @property
    def free(self) -> int:
        return self.size - self.filled

    def memory(self, start: int, size: int) -> torch.Tensor:
        """The first call allocates, so that the lock on the accounts need not be held for that."""
        with self._allocating:
            if self._memory is None:
                self._memory = self._allocate(self.size)
        return self._memory[start : start + size]


def largest_vram_segment(limit: int, used: int) -> int:
    """The largest segment that keeps what the card loses within `limit`, or within one page if that is more."""
    room = (limit - limit % _PAGE if limit >= _PAGE else limit) - used
    return room - room % _PAGE if room >= _LARGE else max(0, min(room - room % SLAB_ALIGNMENT, _SMALL))


def vram_to_hold(total_bytes: float, sample_bytes: float) -> int:
    """The VRAM budget whose segments have room for `total_bytes` of samples, each of about `sample_bytes`."""
    if total_bytes <= _SMALL:
        return int(total_bytes)
    return int(max(rounded_up(total_bytes, _PAGE), _LARGE if sample_bytes > _SMALL / 4 else 0))


def vram_segment_size(slab_bytes: int, expected_bytes: int) -> int:
    """The size of a segment for a slab, with room for more like it if `expected_bytes` in all are still to come."""
    slab_bytes = rounded_up(max(slab_bytes, 1), SLAB_ALIGNMENT)
    count = 1 if slab_bytes >= _LEAST_ALONE else min(-(-expected_bytes // slab_bytes), _MOST_SHARED // slab_bytes)
    size = max(count, 1) * slab_bytes
    return _SMALL if size <= _SMALL else max(rounded_up(size, _PAGE), _LARGE)
