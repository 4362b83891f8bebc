"""Trial runs of the original's steps on a few samples, for what cannot be told by looking at them."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from gpuload.interop import monai as adapters
from gpuload.interop.monai.recipes import item_as_before, run_as_before
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.loader.seeding import generators_seeded

_FEWEST_TIMED, _MOST_TIMED, _SECONDS = 2, 32, 1.0


def _copy_of(step: Any) -> Any:
    """So that a trial does not advance its generator."""
    with suppress(Exception):  # it may hold a lock or a file
        return copy.deepcopy(step)
    return step


def require_flat_crops(source: Source) -> None:
    """MONAI keeps crops of crops as lists in a list, which collate to several batches. The kernels would give one."""
    steps = enumerate(source.recipes.get(None, ()))
    if sum(adapters.lists_made_by(step, is_cached=index < source.trusted) for index, step in steps) < 2:
        return
    item = None
    with generators_seeded(0), suppress(Exception):  # a fault is for the loop to report, with the sample's name
        item = item_as_before(source, 0, lambda step, value: run_as_before(_copy_of(step), value))
    if isinstance(item, list) and any(isinstance(crop, list) for crop in item):
        raise Unsupported("its recipe makes a list of each of its crops")


class _Stopwatch:
    def __init__(self, source: Source, weight: Callable[[Any], float]) -> None:
        is_cached = source.folder is not None or all(source.kept or [False])
        self._stored = source.recipes[None][: source.trusted] if is_cached else ()
        self._twins = {id(step): _copy_of(step) for steps in source.recipes.values() for step in steps}
        self._weight = weight
        self.seconds = self.weighted = 0.0

    def time(self, work: Callable[[], Any], weight: float, chance: float = 1) -> Any:
        started = perf_counter()
        result = work()
        took = (perf_counter() - started) * chance
        self.seconds += took
        self.weighted += took * weight
        return result

    def run(self, step: Any, value: Any) -> Any:
        twin, chance = self._twins[id(step)], 1.0
        if any(step is other for other in self._stored):
            return run_as_before(twin, value)
        if twin is not step and adapters.has_probability(step):  # a few samples would miss a rare step, or overrate it
            twin.prob, chance = 1.0, step.prob
        return self.time(partial(run_as_before, twin, value), self._weight(step), chance)


def weighted_share(source: Source, weight: Callable[[Any], float], collate: Callable[[Any], Any] | None) -> float:
    """The mean `weight` of the steps, and of `collate`, by the time that the original spends in each."""
    watch, order = _Stopwatch(source, weight), np.random.default_rng(0).permutation(len(source.data))

    def build(index: int) -> None:
        item = item_as_before(source, index, watch.run)
        if collate is not None:
            watch.time(partial(collate, [item]), weight(collate))

    with generators_seeded(0), suppress(Exception):
        build(0)  # the first calls also import and compile
        watch.seconds, watch.weighted, started = 0, 0, perf_counter()
        for count, index in enumerate(np.resize(order, _MOST_TIMED).tolist(), 1):
            build(index)
            if count >= _FEWEST_TIMED and perf_counter() - started > _SECONDS:
                break
        return watch.weighted / watch.seconds
    return 0
