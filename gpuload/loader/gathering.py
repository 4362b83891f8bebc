"""Brings together the entries of a span, from whichever tier, in spite of bad samples and damaged entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuload.cache.disk_cache import Found
from gpuload.cache.entries import Entries
from gpuload.cache.tiers import Tiers
from gpuload.core.draws import derive
from gpuload.core.errors import DataError
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Block, Tail
from gpuload.primitives.structs import Array

T = TypeVar("T")

_MOST_DRAWS = 1 << 20  # for a good sample to stand in for a bad one


def replace_skipped(engine: Tiers, span: Span, pool: Array) -> Span:
    """Each bad sample's stand-in is the first good one of a sequence drawn from its key, whenever it was found out."""
    bad = np.array(list(engine.skipped), np.int64)
    rows = np.flatnonzero(np.isin(span.samples, bad))
    if not len(rows):
        return span
    if np.isin(pool, bad).all():
        raise DataError(f"no sample can be used. The first: {next(iter(engine.skipped.values()))}")
    samples = span.samples.copy()
    for attempt in range(_MOST_DRAWS):
        samples[rows] = pool[derive(span.seeds[rows], attempt) % np.uint64(len(pool))]
        rows = rows[np.isin(samples[rows], bad)]
        if not len(rows):
            break
    return span._replace(samples=samples)


def with_entries(engine: Tiers, span: Span, pool: Array, found: Found, use: Callable[[Span, Entries], T]) -> T:
    """Calls `use` with the entries of a span, in which good samples stand in for skipped ones."""

    def choose() -> Array:
        nonlocal span
        span = replace_skipped(engine, span, pool) if engine.skipped and engine.options.skips_errors else span
        return span.samples

    return engine.with_entries(choose, found, lambda entries: use(span, entries))


def block_of(engine: Tiers, tail: Tail, span: Span, entries: Entries) -> Block:
    try:
        block = Block(tail, span, entries)
    except DataError:  # it may belong to a later batch, and those before it are sound
        if span.batches == 1:
            raise
        block = Block(tail, span.part(0, 1), entries.take(np.arange(span.starts[1])))
    if isinstance(block.work, Entries):  # so that the loop itself never waits for the disk
        engine.read_whole(block.work, block.span.samples)
    engine.watch(block)
    return block
