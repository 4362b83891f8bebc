"""How a loader gets its batches. The usual way is through a gpuload dataset's cache and kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gpuload.cache.cache import Cache
from gpuload.cache.filling import fill
from gpuload.core.figures import PathLike
from gpuload.datasets.dataset import Dataset
from gpuload.loader.delivery import Delivery
from gpuload.loader.epoch import Feed, Supply
from gpuload.loader.order import Order, below_subsets, indices_below_subsets
from gpuload.loader.prefetcher import Workers
from gpuload.loader.schedule import GivenSchedule, OwnSchedule, Schedule
from gpuload.loader.sharding import rank_and_world
from gpuload.loader.tail import Tail
from gpuload.plan.report import Plan
from gpuload.tools.preview import preview_samples

# Each batch comes in a list that the loader empties, so that nothing here keeps it, and its memory serves the next.
Batches = Generator[list[Any], None, None]


class Route(ABC):
    @property
    @abstractmethod
    def cache(self) -> Any: ...

    @property
    @abstractmethod
    def plan(self) -> Any: ...

    def length(self, order: Order) -> int:
        return len(order.batch_sampler)

    def prepare(self, order: Order) -> None:  # noqa: B027
        """The work before a pass. If it fails, the epoch has not begun."""

    @abstractmethod
    def batches(self, order: Order, epoch: int, first: int) -> Batches: ...

    def preview(self, path: PathLike, count: int, seed: int, channel: int | None) -> Path | None:
        """None if that takes real batches."""
        return None

    def close(self) -> None:  # noqa: B027
        pass


@dataclass(frozen=True)
class Threads:
    """What works ahead of the loop for samples that are not in memory. A `count` of 0 leaves that to the dataset."""

    count: int = 0
    depth: int = 2
    timeout: float | None = None
    are_kept: bool = False


class KernelRoute(Route):
    """`dataset` is one of gpuload's, or a Subset of one."""

    def __init__(self, dataset: Any, delivery: Delivery, threads: Threads) -> None:
        self.dataset, self.delivery, self._threads = dataset, delivery, threads
        self._running: tuple[Any, Supply, OwnSchedule, Workers | None] | None = None

    @property
    def cache(self) -> Cache:
        base: Dataset = below_subsets(self.dataset)
        return base.cache

    @property
    def plan(self) -> Plan:
        return Plan(
            self.cache.split, partial(self.cache.dry_run, self.cache.split, meta=self.delivery.metadata is not None)
        )

    def preview(self, path: PathLike, count: int, seed: int, channel: int | None) -> Path:
        return preview_samples(self.cache, indices_below_subsets(self.dataset), path, count, seed, channel)

    def close(self) -> None:
        if self._running is not None:
            self._running[1].close()
        self._running = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def prepare(self, order: Order) -> None:
        """Starts afresh only when the dataset, the seed or the ranks have changed."""
        engine, own, given = self.cache.tiers, order.own, self._threads
        basis = engine, own.seed, rank_and_world(), len(self.dataset)
        if self._running is not None and self._running[0] == basis:
            return
        samples = indices_below_subsets(self.dataset)[own.share()]
        threads = given.count or engine.workers
        engine.check_files(samples)
        if engine.options.fills_first and not order.reads_a_part:
            fill(engine, samples, engine.options.workers or threads)
        tail = Tail(engine.split, engine.setting, self.delivery, threads)
        supply = Supply(engine, tail, threads, given.depth, given.timeout)
        schedule = OwnSchedule(samples, own.key, order.batch_size, own.shuffle, order.drop_last)
        self._running = basis, supply, schedule, Workers(threads) if given.are_kept else None

    def batches(self, order: Order, epoch: int, first: int) -> Batches:
        assert self._running is not None
        _, supply, own, workers = self._running
        schedule: Schedule = own
        start, end = epoch * own.length, (epoch + 1) * own.length if not order.is_given else None
        if order.is_given:
            schedule, start = GivenSchedule(own.samples, own.key, epoch, order.batches(epoch)), 0
        tick, feed = start + first, Feed(supply, schedule, end, workers)
        try:
            while (end is None or tick < end) and (made := feed.batch(tick)) is not None:
                tick += 1
                yield made
        finally:
            feed.close()
