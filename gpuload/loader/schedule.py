"""Which samples make up which batch. Batches are counted by ticks, which run on across epochs where they can."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from gpuload.core.draws import Seeds, derive
from gpuload.primitives.structs import Array

_SHUFFLE, _ROWS = 0, 1


class Span(NamedTuple):
    """The batches from `tick` on. Batch i has the samples from starts[i] to starts[i + 1], with a key for each."""

    tick: int
    starts: Array
    samples: Array
    seeds: Seeds

    @property
    def batches(self) -> int:
        return len(self.starts) - 1

    def part(self, first: int, end: int) -> Span:
        rows = slice(self.starts[first], self.starts[end])
        return Span(self.tick + first, self.starts[first : end + 1] - rows.start, self.samples[rows], self.seeds[rows])

    def every(self, holds: Array) -> Array:
        """For each batch, whether `holds` is true of all its samples."""
        return np.asarray(np.logical_and.reduceat(holds, self.starts[:-1]))


class Schedule(ABC):
    """`samples` are the dataset indices that this loader may read. `key` stands for the seed and the rank."""

    def __init__(self, samples: Array, key: int) -> None:
        self.samples, self.key = samples, key

    @abstractmethod
    def span(self, tick: int, rows: int) -> Span:
        """At least one batch, unless there is none left, and then on until about `rows` samples."""


class OwnSchedule(Schedule):
    """A function of the seed alone, so it is known for any epoch ahead. Epoch e starts at tick e * length."""

    def __init__(self, samples: Array, key: int, batch_size: int, shuffle: bool, drop_last: bool) -> None:
        super().__init__(samples, key)
        self._batch_size, self._shuffle = batch_size, shuffle
        self.length = len(samples) // batch_size if drop_last else -(-len(samples) // batch_size)
        self._last_orders: tuple[int, Array] = (0, np.empty((0, 0), np.int64))

    def orders(self, first: int, end: int) -> Array:
        """Positions in `samples`, (epochs, samples)."""
        start, orders = self._last_orders
        if not start <= first <= end <= start + len(orders):
            positions = np.arange(len(self.samples))
            if self._shuffle:
                orders = derive(self.key, _SHUFFLE, np.arange(first, end)[:, None], positions).argsort(axis=1)
            else:
                orders = np.broadcast_to(positions, (end - first, len(positions)))
            start, self._last_orders = first, (first, orders)
        return orders[first - start : end - start]

    def span(self, tick: int, rows: int) -> Span:
        size = min(self._batch_size, len(self.samples))
        epochs, numbers = np.divmod(np.arange(tick, tick + max(1, rows // size)), self.length)
        sizes = np.minimum(size, len(self.samples) - numbers * size)
        starts = np.append(0, sizes.cumsum())
        positions = np.arange(starts[-1]) + np.repeat(numbers * size - starts[:-1], sizes)
        first, epochs = int(epochs[0]), np.repeat(epochs, sizes)
        chosen = self.orders(first, int(epochs[-1]) + 1)[epochs - first, positions]
        return Span(tick, starts, self.samples[chosen], derive(self.key, _ROWS, epochs, positions))


class GivenSchedule(Schedule):
    """One epoch of the user's sampler, read as far ahead as is asked for. Ticks count from 0."""

    def __init__(self, samples: Array, key: int, epoch: int, batches: Iterable[Sequence[int]]) -> None:
        super().__init__(samples, key)
        self._epoch = epoch
        self._source: Iterator[Sequence[int]] = iter(batches)
        self._read: list[Sequence[int]] = []
        self._tick = self._position = 0  # of the first batch in `_read`

    def forget_before(self, tick: int) -> None:
        passed = self._read[: tick - self._tick]
        passed += islice(self._source, tick - self._tick - len(passed))
        del self._read[: len(passed)]
        self._tick, self._position = tick, self._position + sum(map(len, passed))

    def span(self, tick: int, rows: int) -> Span:
        self.forget_before(tick)
        count = total = 0
        while total < rows:
            if count == len(self._read):
                self._read += islice(self._source, 1)
                if count == len(self._read):
                    break
            if not len(self._read[count]):
                raise ValueError("the batch_sampler gave an empty batch")
            count, total = count + 1, total + len(self._read[count])
        indices = np.fromiter(map(operator.index, chain.from_iterable(self._read[:count])), np.int64, total)
        outside = indices[(indices >= len(self.samples)) | (indices < -len(self.samples))]
        if len(outside):
            raise IndexError(
                f"the sampler gave the index {outside[0]}, but the dataset has {len(self.samples)} samples"
            )
        starts = np.cumsum([0, *map(len, self._read[:count])])
        keys = derive(self.key, _ROWS, self._epoch, self._position + np.arange(total))
        return Span(tick, starts, self.samples[indices], keys)
