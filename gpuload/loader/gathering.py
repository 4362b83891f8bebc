"""Brings together the entries of a span, from whichever tier, in spite of bad samples and damaged entries."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuload.cache.disk.blob import Damaged
from gpuload.cache.disk_cache import Found
from gpuload.cache.engine import Engine
from gpuload.cache.entries import Entries, Tier
from gpuload.core.draws import derive
from gpuload.core.errors import DataError
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Block, Tail
from gpuload.primitives.structs import Array

T = TypeVar("T")

_MOST_DRAWS = 1 << 20  # for a good sample to stand in for a bad one


def replace_skipped(engine: Engine, span: Span, pool: Array) -> Span:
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


def _gather(engine: Engine, span: Span, pool: Array, found: Found) -> tuple[Span, Entries]:
    """The entries of a span, out of `found` or the cache. What is in neither is built here and now."""
    while True:
        span = replace_skipped(engine, span, pool) if engine.skipped else span
        entries = engine.resident.look_up(span.samples)
        for samples, built in found:
            order = samples.argsort()
            at = order[np.minimum(np.searchsorted(samples, span.samples, sorter=order), len(samples) - 1)]
            rows = np.flatnonzero(samples[at] == span.samples)
            entries.put(rows, built.take(at[rows]))
        missing = np.unique(span.samples[entries.tiers == Tier.NOWHERE])
        if not len(missing):
            return span, entries
        found = found + engine.fetch(missing).found


def with_entries(engine: Engine, span: Span, pool: Array, found: Found, use: Callable[[Span, Entries], T]) -> T:
    """Tries again, with the sample rebuilt, if `use` finds a damaged entry on disk."""
    while True:
        try:
            return use(*_gather(engine, span, pool, found))
        except Damaged as fault:
            assert engine.shelf is not None
            engine.shelf.disk.discard(fault)
            found = [(samples, entries) for samples, entries in found if entries.tiers[0] != Tier.DISK]


def block_of(engine: Engine, tail: Tail, span: Span, entries: Entries) -> Block:
    try:
        block = Block(tail, span, entries)
    except DataError:  # it may belong to a later batch, and those before it are sound
        if span.batches == 1:
            raise
        block = Block(tail, span.part(0, 1), entries.take(np.arange(span.starts[1])))
    if isinstance(block.work, Entries) and engine.shelf is not None:  # so that the loop itself never waits for the disk
        engine.shelf.read_whole(block.work, block.span.samples)
    engine.resident.watch(block)
    return block
