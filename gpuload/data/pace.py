"""Whether the steps that stay in Python are better left to the original's workers."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpuload.adapters.recipes import item_as_before, run_as_before
from gpuload.adapters.source import Source
from gpuload.data.preview import generators_seeded

# Workers overlap with the training step, and steps in the loop do not. So these must be far quicker to be no loss.
_MARGIN = 4
_ROUNDS = 2


def workers_are_faster(
    source: Source, workers: int, in_python: Callable[[Any], bool], collate: Callable[[Any], Any] | None
) -> bool:
    """Times the original's steps on one sample. `in_python` says which of them gpuload would run for every batch."""
    is_cached = source.folder is not None or all(source.kept or [False])
    stored = source.recipes[None][: source.trusted] if is_cached else ()
    seconds: dict[bool, float] = {}

    def timed(step: Any, value: Any) -> Any:
        twin, started = _copy_of(step), time.perf_counter()
        value = run_as_before(twin, value)
        if not any(step is other for other in stored):
            seconds[in_python(step)] += time.perf_counter() - started
        return value

    shares = []
    with generators_seeded(0), suppress(Exception):  # a fault is for the loop to report, with the sample's name
        for _ in range(_ROUNDS):
            seconds.update({False: 1e-9, True: 0.0})
            item = item_as_before(source, 0, timed)
            if collate is not None:
                started = time.perf_counter()
                collate([item])
                seconds[True] += time.perf_counter() - started
            shares.append(seconds[True] / sum(seconds.values()))
    return _MARGIN * workers * min(shares, default=0) > 1


def _copy_of(step: Any) -> Any:
    """So that timing it does not advance its generator."""
    with suppress(Exception):  # it may hold a lock or a file
        return copy.deepcopy(step)
    return step
