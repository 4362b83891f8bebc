"""Which samples make up which batch, and the seed of each. Batches are numbered on across epochs where they can be."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.core.draws import Seeds, derive
from gpuload.primitives.items import detached
from gpuload.primitives.structs import Array

_SHUFFLE, _ROWS = 0, 1
_STRETCH = 1 << 12


def row_seeds(seed: int, epochs: Array | int, positions: Array) -> Seeds:
    """Returns the seeds of the samples at some positions in their epochs."""
    return derive(seed, _ROWS, epochs, positions)


class Span(NamedTuple):
    """The batches from number `first` on. The ith has the samples from starts[i] to starts[i + 1], with their seeds."""

    first: int
    starts: Array
    samples: Array
    seeds: Seeds

    @property
    def batches(self) -> int:
        return len(self.starts) - 1

    def part(self, first: int, end: int) -> Span:
        rows = slice(self.starts[first], self.starts[end])
        starts = self.starts[first : end + 1] - rows.start
        return Span(self.first + first, starts, self.samples[rows], self.seeds[rows])

    def up_to(self, rows: int) -> Span:
        """Returns the first batches, as far as they come to `rows` samples, but at least one."""
        return self if len(self.samples) <= rows else self.part(0, max(1, int(self.starts.searchsorted(rows))))

    def every(self, holds: Array) -> Array:
        """Returns for each batch whether `holds` is true of all its samples."""
        return np.asarray(np.logical_and.reduceat(holds, self.starts[:-1]))


class Schedule(ABC):
    """`samples` are the dataset's indices that this rank may read. `seed` stands for the loader's and for the rank."""

    # How many batches the sampler is read ahead of the loop. None is as many as suit the planning.
    lookahead: int | None = None

    def __init__(self, samples: Array, seed: int) -> None:
        self.samples, self.seed = samples, seed

    @abstractmethod
    def span(self, first: int, rows: int) -> Span:
        """Returns at least one batch, unless none is left, and then more until there are about `rows` samples."""

    def indices(self, first: int, end: int | None) -> Iterator[Any]:
        """Gives batch after batch of indices, as a batch sampler does."""
        while first != end and (span := self.span(first, _STRETCH)).batches:
            batches = np.split(span.samples, span.starts[1:-1])[: None if end is None else end - first]
            first += len(batches)
            yield from (batch.tolist() for batch in batches)


class OwnSchedule(Schedule):
    """Follows from the seeds alone, so it is known for any epoch ahead. Epoch e starts at batch e * length.

    The order of epoch e comes from `order_seed`, and its draws are those of epoch e + `draw_offset` of `seed`.
    """

    def __init__(
        self, samples: Array, seed: int, draw_offset: int, order_seed: int | None, batch_size: int, drop_last: bool
    ) -> None:
        super().__init__(samples, seed)
        self._draw_offset, self._order_seed, self._batch_size = draw_offset, order_seed, batch_size
        self.length = len(samples) // batch_size if drop_last else -(-len(samples) // batch_size)
        self._last_orders: tuple[int, Array] = (0, np.empty((0, 0), np.int64))

    def _orders(self, first: int, end: int) -> Array:
        """Returns positions in `samples` for some epochs, as (epochs, samples)."""
        start, orders = self._last_orders
        if not start <= first <= end <= start + len(orders):
            positions = np.arange(len(self.samples))
            if self._order_seed is None:
                orders = np.broadcast_to(positions, (end - first, len(positions)))
            else:
                orders = derive(self._order_seed, _SHUFFLE, np.arange(first, end)[:, None], positions).argsort(axis=1)
            start, self._last_orders = first, (first, orders)
        return orders[first - start : end - start]

    def span(self, first: int, rows: int) -> Span:
        size = min(self._batch_size, len(self.samples))
        epochs, numbers = np.divmod(np.arange(first, first + max(1, rows // size)), self.length)
        sizes = np.minimum(size, len(self.samples) - numbers * size)
        starts = np.append(0, sizes.cumsum())
        positions = np.arange(starts[-1]) + np.repeat(numbers * size - starts[:-1], sizes)
        epoch, epochs = int(epochs[0]), np.repeat(epochs, sizes)
        chosen = self._orders(epoch, int(epochs[-1]) + 1)[epochs - epoch, positions]
        seeds = row_seeds(self.seed, epochs + self._draw_offset, positions)
        return Span(first, starts, self.samples[chosen], seeds)


def copy_of(batch: Any) -> Any:
    """A sampler may use one buffer for all its batches."""
    return detached(batch) if isinstance(batch, np.ndarray | torch.Tensor) else list(batch)


class SamplerSchedule(Schedule):
    """One pass over a batch sampler, whose batches are numbered from 0."""

    def __init__(self, samples: Array, seed: int, epoch: int, batches: Iterable[Any], lookahead: int | None) -> None:
        super().__init__(samples, seed)
        self._epoch, self.lookahead, self._position = epoch, lookahead, 0
        self._source: Iterator[Any] = map(copy_of, batches)
        self._read: list[Any] = []
        self._first = 0  # The number of the first batch in `_read`.
        self._real: Iterator[Any] | None = None
        self._lag = self._checked = 0

    def _forget_before(self, first: int) -> None:
        passed = self._read[: first - self._first]
        passed += islice(self._source, first - self._first - len(passed))
        del self._read[: len(passed)]
        self._first, self._position = first, self._position + sum(map(len, passed))

    def guess_from(self, batches: Iterable[Any]) -> None:
        """Plans ahead from a second reading of the sampler, for as long as `read_for` finds that it was right."""
        self._real, self._source = self._source, map(copy_of, batches)
        self._lag, self.lookahead = self.lookahead or 0, None

    @property
    def needs_reading(self) -> bool:
        return bool(self.lookahead) or self._real is not None

    def _read_until(self, number: int) -> None:
        self._read += islice(self._source, max(0, number + 1 - self._first - len(self._read)))

    def read_for(self, number: int) -> bool:
        """Reads as far as torch's loader would have, by the time that it hands out batch `number`.

        Returns False if that shows a guess to have been wrong, so that what was planned must go.
        """
        if self._real is None:
            self._read_until(number + (self.lookahead or 0))
            return True
        while self._checked <= number + self._lag:
            real, at = next(self._real, None), self._checked - self._first
            if at >= len(self._read):
                self._read_until(self._checked)
            self._checked += 1
            guess = None if at >= len(self._read) else self._read[at] if at >= 0 else real
            if real is not guess and (real is None or guess is None or list(real) != list(guess)):
                self._read[at:] = [] if real is None else [real]
                self._source, self._real, self.lookahead = self._real, None, self._lag
                return False
        return True

    def span(self, first: int, rows: int) -> Span:
        self._forget_before(first)
        batches = total = 0
        while total < rows and (self.lookahead is None or batches <= self.lookahead):
            if batches == len(self._read):
                self._read += islice(self._source, 1)
                if batches == len(self._read):
                    break
            if not len(self._read[batches]):
                raise ValueError("the batch_sampler gave an empty batch")
            batches, total = batches + 1, total + len(self._read[batches])
        try:
            indices = np.fromiter(map(operator.index, chain.from_iterable(self._read[:batches])), np.int64, total)
        except TypeError as error:
            raise TypeError(f"the sampler must give indices ({error}). Lists of them need batch_sampler") from None
        outside = indices[(indices >= len(self.samples)) | (indices < -len(self.samples))]
        if len(outside):
            raise IndexError(
                f"the sampler gave the index {outside[0]}, but the dataset has {len(self.samples)} samples"
            )
        starts = np.cumsum([0, *map(len, self._read[:batches])])
        seeds = row_seeds(self.seed, self._epoch, self._position + np.arange(total))
        return Span(first, starts, self.samples[indices], seeds)

    def indices(self, first: int, end: int | None) -> Iterator[Any]:
        """They are given as they came, since a dataset of the user's own may take any kind of index."""
        for number in count(first):
            self._forget_before(number)
            self._read += islice(self._source, 0 if self._read else 1)
            if not self._read:
                return
            yield self._read[0]
