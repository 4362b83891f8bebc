"""A ConcatDataset whose parts have different recipes: each keeps its own cache and kernels."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from gpuload.cache.cache import Cache, CacheStats
from gpuload.core.draws import derive
from gpuload.core.sizes import Budget, Size
from gpuload.loader.collate import list_data_collate
from gpuload.loader.delivery import Delivery, Metadata, on_device
from gpuload.loader.order import EpochSampler, Order, below_subsets, indices_below_subsets
from gpuload.loader.route import Batches, KernelRoute, Route
from gpuload.plan.report import Plan
from gpuload.primitives.tags import tags_in

_MOST_PLANNED_BATCHES = 1 << 16


def part_of(size: Size | None, share: float, name: str) -> Size | None:
    if size is None:
        return None
    budget = Budget.parse(size, name)
    return f"{100 * budget.amount * share:.6f}%" if budget.is_share else int(budget.amount * share)


def collate_tagged(metadata: Metadata | None, items: list[Any]) -> Any:
    """As `list_data_collate`, with `metadata` for the images that are tagged in every item."""
    batch = list_data_collate(items)
    if metadata is None:
        return batch
    tags = [tags_in(crop) for item in items for crop in (item if isinstance(item, list) else [item])]
    return metadata.batch(
        batch, {key: [row[key] for row in tags] for key in tags[0] if all(key in row for row in tags)}
    )


class Caches:
    """Those of all parts. A budget is divided by their numbers of samples."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self.parts = caches

    def stats(self) -> CacheStats:
        return CacheStats(*map(sum, zip(*(dataclasses.astuple(c.stats()) for c in self.parts), strict=True)))

    def fill(self) -> None:
        for cache in self.parts:
            cache.fill()

    def clear(self) -> None:
        for cache in self.parts:
            cache.clear()

    def set_budget(self, **budgets: Size | None) -> None:
        total = sum(len(cache.data) for cache in self.parts)
        for cache in self.parts:
            cache.set_budget(**{name: part_of(size, len(cache.data) / total, name) for name, size in budgets.items()})


class Plans:
    launches = None

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._plans = plans

    @property
    def fallbacks(self) -> list[str]:
        return [fallback for plan in self._plans for fallback in plan.fallbacks]

    @property
    def remarks(self) -> list[str]:
        return [remark for plan in self._plans for remark in plan.remarks]

    def __repr__(self) -> str:
        return "\n\n".join(f"Part {number} of the ConcatDataset: {plan}" for number, plan in enumerate(self._plans))


class ConcatRoute(Route):
    """The `parts` deliver lists of items, which `delivery` collates."""

    def __init__(self, dataset: Any, parts: Sequence[KernelRoute], delivery: Delivery) -> None:
        self._dataset, self._parts, self._delivery = dataset, parts, delivery

    @property
    def cache(self) -> Caches:
        return Caches([part.cache for part in self._parts])

    @property
    def plan(self) -> Plans:
        return Plans([part.plan for part in self._parts])

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _order_of(self, number: int, order: Order, batches: list[list[int]]) -> Order:
        seed = int(derive(order.own.seed % 2**64, number)[0])
        own = EpochSampler(self._parts[number].dataset, False, False, partial(int, seed))
        of_part = Order(own, 1, False, batch_sampler=[batch for batch in batches if batch])
        of_part.reads_a_part = True
        return of_part

    def batches(self, order: Order, epoch: int, first: int) -> Batches:
        ends, samples = np.array(below_subsets(self._dataset).cumulative_sizes), indices_below_subsets(self._dataset)
        chosen = [samples[list(batch)] for batch in islice(order.batches(epoch), _MOST_PLANNED_BATCHES + 1)]
        if len(chosen) > _MOST_PLANNED_BATCHES:
            raise ValueError(f"an epoch over parts with different recipes has at most {_MOST_PLANNED_BATCHES} batches")
        owners = [np.searchsorted(ends, batch, side="right") for batch in chosen]
        collate, device = self._delivery.collate_fn, self._parts[0].cache.tiers.device
        assert collate is not None
        with ExitStack() as stack:
            sources = []
            for number, (part, start) in enumerate(zip(self._parts, [0, *ends], strict=False)):
                own = [(batch[owner == number] - start).tolist() for batch, owner in zip(chosen, owners, strict=True)]
                part.prepare(of_part := self._order_of(number, order, own))
                sources.append(stack.enter_context(closing(part.batches(of_part, epoch, sum(map(bool, own[:first]))))))
            for owner in owners[first:]:
                items = {number: iter(next(sources[number]).pop()) for number in set(owner.tolist())}
                yield [self._delivery.sent(on_device(collate([next(items[n]) for n in owner.tolist()]), device))]
