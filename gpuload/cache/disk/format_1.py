"""Reads the images of disk format 1, which are plain voxels cut into equal bricks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuload.primitives.structs import Array

# By the number of axes longer than one voxel.
_LONGEST_SIDE = {0: 1, 1: 2048, 2: 128, 3: 32}


class _Piece(NamedTuple):
    """Along one axis: the same `inside` of each of `bricks`, which together fill `window`."""

    bricks: slice
    inside: slice
    window: slice


def _pieces(start: int, length: int, side: int) -> Iterator[_Piece]:
    position, end = start, start + length
    while position < end:
        brick, offset = divmod(position, side)
        count = max(1, 0 if offset else (end - position) // side)
        width = min(side - offset, end - position)
        window = slice(position - start, position - start + count * width)
        yield _Piece(slice(brick, brick + count), slice(offset, offset + width), window)
        position += count * width


class Bricks:
    """The bricks lie in row-major order, each as (channels, x, y, z). Each is one piece for the checksums."""

    def __init__(self, channels: int, extent: Sequence[int], item_size: int) -> None:
        longest = _LONGEST_SIDE[sum(length > 1 for length in extent)]
        self.counts = tuple(-(-length // longest) for length in extent)
        self.sides = tuple(-(-length // count) for length, count in zip(extent, self.counts, strict=True))
        self.channels, self.item_size, self.count = channels, item_size, math.prod(self.counts)
        self.brick_bytes = channels * math.prod(self.sides) * item_size

    def read(self, block: Array, start: Sequence[int], image: Array) -> None:
        """Fills `image`, bytes of shape (channels, x, y, z, item size), from the box at `start`, in up to 27 copies."""
        size = self.item_size
        bricks = block.reshape(*self.counts, self.channels, *self.sides[:2], -1)
        bricks, image = bricks.transpose(3, 0, 4, 1, 5, 2, 6), image.reshape(*image.shape[:3], -1)
        *across, along = (
            list(pieces) for pieces in map(_pieces, start, (*image.shape[1:3], image.shape[3] // size), self.sides)
        )
        for z in along:
            # As one element, a short row is copied several times faster.
            row = np.dtype((np.void, (z.inside.stop - z.inside.start) * size))
            stored_rows = bricks[..., z.bricks, z.inside.start * size : z.inside.stop * size].view(row)[..., 0]
            rows = image[..., z.window.start * size : z.window.stop * size].view(row)
            for x, y in itertools.product(*across):
                stored = stored_rows[:, x.bricks, x.inside, y.bricks, y.inside]
                rows[:, x.window, y.window].reshape(stored.shape, copy=False)[...] = stored

    def under(self, start: Sequence[int], size: Sequence[int]) -> Array:
        """The numbers of the bricks that a box touches, in rising order."""
        x, y, z = (
            np.arange(a // side, (a + n - 1) // side + 1) for a, n, side in zip(start, size, self.sides, strict=True)
        )
        return np.asarray((x[:, None] * self.counts[1] + y).reshape(-1, 1) * self.counts[2] + z).ravel()
