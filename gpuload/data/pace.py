"""Whether the steps that stay in Python are better left to the original's workers."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuload import io
from gpuload.adapters.recipes import item_as_before, run_as_before
from gpuload.adapters.source import Source
from gpuload.cache.fingerprint import texts_in
from gpuload.core.memory import ram
from gpuload.data.dataset import CacheDataset
from gpuload.data.preview import generators_seeded
from gpuload.engine.head import bytes_in

# Workers overlap with the training step, and steps in the loop do not. So these must be far quicker to be no loss.
IN_THE_LOOP = 4
_ROUNDS = 2


def uncached_share(dataset: CacheDataset) -> float:
    """A guess, from the first sample's files, at how much of the dataset will be built again in every epoch."""
    if dataset.cache_dir is not None or not len(dataset):
        return 0
    options, item, (total, free) = dataset.cache.options, dataset.cache.data[0], ram()
    size = bytes_in(item) + sum(map(io.decoded_size_hint, texts_in(item)))
    room = free // 2 if options.host is None else options.host.of(total)
    if options.vram is not None:  # a share of a device that is not chosen yet counts for nothing
        room += options.vram.of(0)
    return 1 - min(dataset.cache_num, room // max(size, 1)) / len(dataset)


def workers_are_faster(
    source: Source, workers: int, weight: Callable[[Any], float], collate: Callable[[Any], Any] | None
) -> bool:
    """Times the original's steps on one sample. `weight` is how much a step's time would count against gpuload."""
    is_cached = source.folder is not None or all(source.kept or [False])
    stored = source.recipes[None][: source.trusted] if is_cached else ()
    seconds: dict[str, float] = {}

    def count(started: float, factor: float) -> None:
        took = time.perf_counter() - started
        seconds["theirs"] += took
        seconds["ours"] += took * factor

    def timed(step: Any, value: Any) -> Any:
        twin, started = _copy_of(step), time.perf_counter()
        value = run_as_before(twin, value)
        if not any(step is other for other in stored):
            count(started, weight(step))
        return value

    shares = []
    with generators_seeded(0), suppress(Exception):  # a fault is for the loop to report, with the sample's name
        for _ in range(_ROUNDS):
            seconds.update(theirs=1e-9, ours=0)
            item = item_as_before(source, 0, timed)
            if collate is not None:
                started = time.perf_counter()
                collate([item])
                count(started, IN_THE_LOOP)
            shares.append(seconds["ours"] / seconds["theirs"])
    return workers * min(shares, default=0) > 1


def _copy_of(step: Any) -> Any:
    """So that timing it does not advance its generator."""
    with suppress(Exception):  # it may hold a lock or a file
        return copy.deepcopy(step)
    return step
