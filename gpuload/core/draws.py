"""Keyed randomness: every number is a hash of what it is for, so no order, thread or block size can change it."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Seeds = NDArray[np.uint64]

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def derive(seeds: ArrayLike, *numbers: ArrayLike) -> Seeds:
    """New seeds from old ones and whole numbers, broadcast together. One round of SplitMix64 for each number."""
    mixed = np.atleast_1d(np.asarray(seeds, np.uint64))
    for number in numbers:
        mixed = mixed + (np.atleast_1d(number).astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            mixed ^= mixed >> np.uint64(shift)
            mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(31)
    return mixed


@dataclass(frozen=True)
class Draws:
    """The random numbers of one step, as (count, rows) arrays. The same `name` always gives the same numbers."""

    seeds: Seeds
    step: tuple[int, ...]

    def bits(self, name: str, count: int = 1) -> Seeds:
        stream = zlib.crc32(f"{self.step}{name}".encode()) << 24
        return derive(self.seeds, np.arange(stream, stream + count)[:, None])

    def uniform(self, name: str, low: ArrayLike = 0.0, high: ArrayLike = 1.0, count: int = 1) -> NDArray[np.float64]:
        unit = (self.bits(name, count) >> np.uint64(11)).view(np.int64) * 2.0**-53
        return np.asarray(low + unit * np.subtract(high, low))

    def integers(self, name: str, low: ArrayLike, high: ArrayLike, count: int = 1) -> NDArray[np.int64]:
        """From `low` to `high`, both included."""
        return np.asarray(np.add(low, self.uniform(name, 0, np.subtract(high, low) + 1, count).astype(np.int64)))

    def choice(self, name: str, weights: NDArray[np.float64]) -> NDArray[np.int64]:
        """An option for each row, in proportion to `weights` of shape (options, rows or 1)."""
        cumulative = np.cumsum(weights, axis=0)
        return np.asarray((self.uniform(name) * cumulative[-1] >= cumulative[:-1]).sum(axis=0))

    def bernoulli(self, chance: float) -> NDArray[np.bool_] | None:
        """Which rows a step applies to; None where it applies to all for certain."""
        return None if chance >= 1 else self.uniform("coin")[0] < chance
