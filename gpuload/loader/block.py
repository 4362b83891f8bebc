"""A block: the batches of a span, planned together and ready to launch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpuload.cache.disk_cache import Found
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.tiers import Tiers
from gpuload.core.draws import derive
from gpuload.core.errors import DataError
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Tail
from gpuload.primitives.structs import Array

T = TypeVar("T")

_MOST_DRAWS = 1 << 20  # for a good sample to stand in for a bad one


def replace_skipped(tiers: Tiers, span: Span, pool: Array) -> Span:
    """With `on_error="skip"`, puts good samples from `pool` in the places of the bad ones.

    Each is the first good one of a sequence drawn from the row's seed, so it does not matter when the bad was found.
    """
    if not (tiers.skipped and tiers.options.skips_errors):
        return span
    bad = np.array(list(tiers.skipped), np.int64)
    rows = np.flatnonzero(np.isin(span.samples, bad))
    if not len(rows):
        return span
    if np.isin(pool, bad).all():
        raise DataError(f"no sample can be used. The first: {next(iter(tiers.skipped.values()))}")
    samples = span.samples.copy()
    for attempt in range(_MOST_DRAWS):
        samples[rows] = pool[derive(span.seeds[rows], attempt) % np.uint64(len(pool))]
        rows = rows[np.isin(samples[rows], bad)]
        if not len(rows):
            break
    return span._replace(samples=samples)


def with_entries(tiers: Tiers, span: Span, pool: Array, found: Found, use: Callable[[Span, Entries], T]) -> T:
    """Calls `use` with a span and its entries, which are in `found` or in a tier, or else are built now."""

    def choose() -> Array:
        nonlocal span
        span = replace_skipped(tiers, span, pool)
        return span.samples

    return tiers.with_entries(choose, found, lambda entries: use(span, entries))


class Block:
    """Holds the batches from `first` until `end`. It expires when the cache moves what it points at.

    Where a tail cannot be planned ahead, a block is one batch, which is traced when it is asked for.
    """

    def __init__(self, tiers: Tiers, tail: Tail, span: Span, entries: Entries) -> None:
        output = tail.plan(span, entries)
        # Makes the block's nth batch. It is None once the block has expired.
        self.make: Callable[[int], Any] | None
        if output is None:
            span = span.part(0, 1)
            entries = entries.take(np.arange(len(span.samples)))
            self.make = partial(tail.batch_now, span, entries)
        else:
            self.make = tail.batches_of(output)
        self.span, self.first, self.end = span, span.first, span.first + span.batches
        self.rows = len(span.samples) if output is None else output.starts[-1]
        self.window_bytes = 0 if output is None else output.program.window_bytes
        per_tier = entries.tiers == np.arange(Tier.NOWHERE)[:, None]
        counts = np.add.reduceat(per_tier, span.starts[:-1], axis=1, dtype=np.int64)
        self.hits: list[tuple[int, list[int]]] = [(tier, row.tolist()) for tier, row in enumerate(counts) if row.any()]
        if output is None:  # The loop itself must never wait for the disk.
            tiers.read_whole(entries, span.samples)
        tiers.watch(self)

    def expire(self) -> None:
        self.make = None


def plan_block(tiers: Tiers, tail: Tail, span: Span, pool: Array, found: Found) -> Block:
    """Plans `span`, or only its first batch if a later one has a fault. That one raises when its turn comes."""
    try:
        return with_entries(tiers, span, pool, found, partial(Block, tiers, tail))
    except DataError:
        if span.batches == 1:
            raise
    return plan_block(tiers, tail, span.part(0, 1), pool, found)
