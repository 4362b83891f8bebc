"""A ConcatDataset whose parts have different recipes: each keeps its own cache and kernels."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from gpuload.cache.cache import Cache
from gpuload.core.draws import derive
from gpuload.core.options import Options
from gpuload.loader.delivery import Delivery, on_device
from gpuload.loader.fetcher import END, Cursor, Fetcher
from gpuload.loader.fused import FusedCursor, FusedFetcher, Planner
from gpuload.loader.order import Pass, seed_of
from gpuload.loader.schedule import Schedule, Span, row_seeds
from gpuload.loader.subsets import below_subsets, indices_below_subsets
from gpuload.plan import Split
from gpuload.plan.report import Plan
from gpuload.primitives.structs import Array
from gpuload.transforms.compose import Compose

# The parts plan and prefetch within stretches of this many samples.
_STRETCH = 1 << 12


class _PartSchedule(Schedule):
    """The rows of a stretch of batches that belong to one part. Batches with none of them are left out."""

    def __init__(self, samples: Array, span: Span) -> None:
        super().__init__(samples, 0)
        self._span = span

    def span(self, first: int, rows: int) -> Span:
        return self._span.part(first, self._span.batches).up_to(rows)


class _ConcatCursor(Cursor):
    """Each part draws from a seed of its own, by the position of a row among that part's rows."""

    def __init__(
        self, run: Pass, first: int, planners: Sequence[Planner], pools: list[Array], fetcher: ConcatFetcher
    ) -> None:
        self._run, self._planners, self._pools, self._delivery = run, planners, pools, fetcher.delivery
        self._below, self._starts = fetcher.layout()
        self._span: Span | None = None
        self._cursors: list[FusedCursor] = []
        seeds = derive(run.draws.seed % 2**64, np.arange(len(planners))).tolist()
        self._seeds = [seed_of(run.draws._replace(seed=seed)) for seed in seeds]
        # A resumed pass counts the rows that it leaves out. One that was reopened only needs positions not yet used.
        self._positions = [0 if first == run.start + run.done else first << 32] * len(planners)
        while (
            run.done and (start := run.start if self._span is None else self._span.first + self._span.batches) < first
        ):
            if not self._begin_stretch(start).batches:
                break

    def _begin_stretch(self, first: int) -> Span:
        self.close()
        span, end = self._run.schedule.span(first, _STRETCH), self._run.end
        span = span if end is None else span.part(0, min(span.batches, end - first))
        samples, batch_of = self._below[span.samples], np.repeat(np.arange(span.batches), np.diff(span.starts))
        self._owners = np.searchsorted(self._starts, samples, side="right") - 1
        self._batches: list[Array] = []  # For each part, the batches of the stretch that it has rows in.
        for part, planner in enumerate(self._planners):
            rows = self._owners == part
            batches, counts = np.unique(batch_of[rows], return_counts=True)
            seeds = row_seeds(self._seeds[part], self._run.draws.epoch, self._positions[part] + np.arange(rows.sum()))
            self._positions[part] += len(seeds)
            own = Span(0, np.append(0, counts.cumsum()), samples[rows] - self._starts[part], seeds)
            self._batches.append(batches)
            self._cursors.append(planner.open(_PartSchedule(self._pools[part], own), None))
        self._span = span
        return span

    def _parts_of(self, number: int) -> tuple[list[int], dict[int, int]]:
        """Returns the part of each row of a batch, and the number that the batch has in each of those parts."""
        span = self._span
        if span is None or not span.first <= number < span.first + span.batches:
            span = self._begin_stretch(number)
        if not span.batches:
            return [], {}
        index = number - span.first
        owners = self._owners[span.starts[index] : span.starts[index + 1]].tolist()
        return owners, {part: int(self._batches[part].searchsorted(index)) for part in set(owners)}

    def has_stale_files(self, number: int) -> bool:
        return any(self._cursors[part].has_stale_files(own) for part, own in self._parts_of(number)[1].items())

    def batch(self, number: int) -> Any:
        owners, numbers = self._parts_of(number)
        if not owners:
            return END
        items = {part: iter(self._cursors[part].batch(own)) for part, own in numbers.items()}
        assert self._delivery.collate_fn is not None
        batch = self._delivery.collate_fn([next(items[part]) for part in owners])
        return self._delivery.sent(on_device(batch, self._planners[0].tiers.device))

    def close(self) -> None:
        for cursor in self._cursors:
            cursor.close()
        self._cursors, self._span = [], None


class ConcatFetcher(Fetcher):
    """The `parts` deliver lists of items, which `delivery` collates."""

    def __init__(self, dataset: Any, parts: Sequence[FusedFetcher], delivery: Delivery) -> None:
        self._dataset, self.parts, self.delivery = dataset, parts, delivery
        self.cache = Cache([], Split.of(Compose()), Options(), [part.cache for part in parts])

    @property
    def plan(self) -> Plan:
        return Plan(self.cache.split, parts=[part.plan for part in self.parts])

    @property
    def watches_files(self) -> bool:
        return any(part.watches_files for part in self.parts)

    @property
    def watches_functions(self) -> bool:
        return any(part.watches_functions for part in self.parts)

    def follow_functions(self) -> bool:
        return sum(part.follow_functions() for part in self.parts) > 0

    def layout(self) -> tuple[Array, Array]:
        """Returns the ConcatDataset's index of each sample that the loader sees, and where each part starts."""
        return indices_below_subsets(self._dataset), np.array([0, *below_subsets(self._dataset).cumulative_sizes])

    def open(self, run: Pass, first: int, loader: Any) -> Cursor:
        below, starts = self.layout()
        read = below[run.schedule.samples]
        pools = [read[(start <= read) & (read < end)] - start for start, end in pairwise(starts)]
        pairs = zip(self.parts, pools, strict=True)
        return _ConcatCursor(run, first, [part.planner_for(pool, True, loader) for part, pool in pairs], pools, self)

    def close(self) -> None:
        for part in self.parts:
            part.close()
