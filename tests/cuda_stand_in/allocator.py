"""How much of a card torch's caching allocator would reserve, at its default settings. The bytes are not held here."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import torch

_MIB = 1 << 20
_SMALLEST_BLOCK = 512


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _segment_size(size: int) -> int:
    if size <= _MIB:
        return 2 * _MIB
    return 20 * _MIB if size < 10 * _MIB else _rounded_up(size, 2 * _MIB)


@dataclass(eq=False)
class Segment:
    """What one cudaMalloc gave. `gaps` has the start and the end of each free part, in order."""

    size: int
    gaps: list[tuple[int, int]]

    @property
    def is_unused(self) -> bool:
        return self.gaps == [(0, self.size)]


class Block(NamedTuple):
    segment: Segment
    start: int
    end: int


class Allocator:
    """Each stream has one pool of segments for blocks of up to 1 MiB, and one for larger blocks."""

    def __init__(self) -> None:
        self._pools: defaultdict[tuple[int, bool], list[Segment]] = defaultdict(list)
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0

    def allocate(self, size: int, stream: int, limit: int) -> Block:
        size = _rounded_up(size, _SMALLEST_BLOCK)
        is_small = size <= _MIB
        pool = self._pools[stream, is_small]
        fitting = [Block(segment, *gap) for segment in pool for gap in segment.gaps if gap[1] - gap[0] >= size]
        if not fitting:
            pool.append(self._reserve(_segment_size(size), limit))
            fitting = [Block(pool[-1], 0, pool[-1].size)]
        segment, start, end = min(fitting, key=lambda gap: gap.end - gap.start)
        segment.gaps.remove((start, end))
        if end - start - size >= (_SMALLEST_BLOCK if is_small else _MIB + 1):
            insort(segment.gaps, (start + size, end))
            end = start + size
        self.allocated += end - start
        self.most_allocated = max(self.most_allocated, self.allocated)
        return Block(segment, start, end)

    def _reserve(self, size: int, limit: int) -> Segment:
        if self.reserved + size > limit:
            self.release_unused()
        if self.reserved + size > limit:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / _MIB:.2f} MiB.")
        self.reserved += size
        self.most_reserved = max(self.most_reserved, self.reserved)
        return Segment(size, [(0, size)])

    def free(self, block: Block) -> None:
        segment, start, end = block
        self.allocated -= end - start
        for neighbour in [gap for gap in segment.gaps if gap[1] == start or gap[0] == end]:
            segment.gaps.remove(neighbour)
            start, end = min(start, neighbour[0]), max(end, neighbour[1])
        insort(segment.gaps, (start, end))

    def release_unused(self) -> None:
        for pool in self._pools.values():
            self.reserved -= sum(segment.size for segment in pool if segment.is_unused)
            pool[:] = [segment for segment in pool if not segment.is_unused]

    def reset_peaks(self) -> None:
        self.most_allocated, self.most_reserved = self.allocated, self.reserved
