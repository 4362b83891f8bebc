"""The loader: torch's arguments, without its worker processes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, Subset

from gpuload.core.draws import derive
from gpuload.core.figures import PathLike
from gpuload.data.collate import list_data_collate
from gpuload.data.dataset import Dataset
from gpuload.data.preview import preview_samples
from gpuload.data.sharding import Shard, own_share, rank_and_world
from gpuload.engine.control import Cache
from gpuload.engine.delivery import Delivery, Metadata
from gpuload.engine.feed import Feed, Supply, Workers
from gpuload.engine.schedule import GivenSchedule, OwnSchedule, Schedule
from gpuload.engine.tail import Tail
from gpuload.plan.report import Plan
from gpuload.primitives.structs import Array
from gpuload.transforms.arguments import is_number, require, whole_numbers
from gpuload.transforms.base import torch_seed


class EpochSampler:
    """A loader's own order, for trainers that look for `loader.sampler`. Iterating shows the next epoch's indices."""

    def __init__(self, dataset: Any, shuffle: bool, shard: Shard, seed: Callable[[], int]) -> None:
        self.dataset, self.shuffle, self.shard = dataset, shuffle, shard
        self.epoch = 0
        self._draw_seed = seed
        self._seed: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = int(epoch)

    @property
    def seed(self) -> int:
        """Drawn at first use, as torch does."""
        if self._seed is None:
            self._seed = self._draw_seed()
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    def key(self) -> int:
        return int(derive(self.seed % 2**64, rank_and_world()[0])[0])

    def share(self) -> Array:
        return own_share(np.arange(len(self.dataset)), self.shard)

    def __len__(self) -> int:
        return len(self.share()) if self.shard else len(self.dataset)

    def __iter__(self) -> Iterator[int]:
        schedule = OwnSchedule(self.share(), self.key, 1, self.shuffle, False)
        yield from schedule.samples[schedule.orders(self.epoch, self.epoch + 1)[0]].tolist()


def _first(items: list[Any]) -> Any:
    return items[0]


def _unwrapped(dataset: Any) -> tuple[Any, Array]:
    """The dataset below any Subsets, and the index in it of each sample."""
    if type(dataset) is not Subset:
        return dataset, np.arange(len(dataset))
    base, samples = _unwrapped(dataset.dataset)
    return base, samples[np.asarray(dataset.indices, np.int64)]


class DataLoader:
    """Yields batches on the dataset's device, ready on the caller's current stream. See docs/loader.md."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        *,
        generator: torch.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        seed: int | None = None,
        shard: Shard = False,
        meta: bool | Metadata = False,
        output_device: torch.device | str | None = None,
    ) -> None:
        whole_numbers("batch_size", batch_size, least=1, optional=True)
        whole_numbers("num_workers", num_workers, least=0)
        whole_numbers("prefetch_factor", prefetch_factor, least=1, optional=True)
        whole_numbers("seed", seed, optional=True)
        require(is_number(timeout) and timeout >= 0, f"timeout must be seconds from 0 up, got {timeout!r}")
        require(shard in (False, True, "exact"), f"shard must be False, True or 'exact', got {shard!r}")
        require(seed is None or generator is None, "give a seed or a generator, not both")
        require(sampler is None or not shuffle, "a sampler decides the order, so it does not go with shuffle")
        require(batch_size is not None or not drop_last, "drop_last needs a batch_size")
        if batch_sampler is not None:
            alone = batch_size == 1 and not shuffle and sampler is None and not drop_last
            require(alone, "a batch_sampler does not go with batch_size, shuffle, sampler or drop_last")
        self._is_given = sampler is not None or batch_sampler is not None
        require(not (shard and self._is_given), "shard chooses each rank's samples, so it does not go with a sampler")
        if not isinstance(_unwrapped(dataset)[0], Dataset):
            raise TypeError(f"dataset must be one of gpuload's, or a Subset of one, got {type(dataset).__name__}")

        self.dataset, self.batch_size = dataset, None if batch_sampler is not None else batch_size
        self.num_workers, self.collate_fn, self.pin_memory = num_workers, collate_fn or list_data_collate, pin_memory
        self.drop_last, self.timeout, self.worker_init_fn, self.generator = (
            drop_last,
            timeout,
            worker_init_fn,
            generator,
        )
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        drawn = partial(torch_seed, generator) if generator else _unwrapped(dataset)[0].next_seed
        self._own = EpochSampler(dataset, bool(shuffle), shard, drawn)
        if seed is not None:
            self._own.seed = int(seed)
        self.sampler: Any = self._own if sampler is None else sampler
        self.batch_sampler: Any = batch_sampler
        if batch_sampler is None:
            self.batch_sampler = BatchSampler(self.sampler, int(batch_size or 1), drop_last)

        custom = None if collate_fn is list_data_collate else collate_fn
        if batch_size is None:
            custom = _first if collate_fn is None else lambda items: collate_fn(items[0])
        metadata = meta if isinstance(meta, Metadata) else Metadata() if meta else None
        place = None if output_device is None else torch.device(output_device)
        self._delivery = Delivery(custom, metadata, place, pin_memory)
        self._samplers_epoch: Any = self._epoch_of_sampler()
        self._resume: tuple[int, int] | None = None
        self._progress: tuple[int, int] | None = None
        self._needs_init = worker_init_fn is not None
        self._running: tuple[Any, Supply, Schedule, Workers | None] | None = None

    @property
    def cache(self) -> Cache:
        cache: Cache = _unwrapped(self.dataset)[0].cache
        return cache

    @property
    def plan(self) -> Plan:
        return Plan(self.cache.split, partial(self.cache.rehearse, meta=self._delivery.metadata is not None))

    def preview(
        self, path: PathLike = "preview.png", *, count: int = 6, seed: int = 0, channel: int | None = None
    ) -> Path:
        """Saves a picture of `count` augmented patches. The loader's epoch, draws and cache stay as they are."""
        return preview_samples(self.cache, _unwrapped(self.dataset)[1], path, count, seed, channel)

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def _user_sampler(self) -> Any:
        """The one that has epochs, if any."""
        candidates = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        return next((s for s in candidates if hasattr(s, "set_epoch") and s is not self._own), None)

    def _epoch_of_sampler(self) -> Any:
        return getattr(self._user_sampler(), "epoch", None)

    def set_epoch(self, epoch: int) -> None:
        """The epoch of the next pass. Otherwise the loader counts on by itself."""
        self._own.set_epoch(epoch)
        self._progress = None
        if (sampler := self._user_sampler()) is not None:
            sampler.set_epoch(epoch)

    def state_dict(self) -> dict[str, int]:
        epoch, batch = self._resume or self._progress or (self._own.epoch, 0)
        return {"seed": self._own.seed, "epoch": epoch, "batch": batch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """The next pass goes on where the saved one stood."""
        self.set_epoch(state["epoch"])
        self._own.seed, self._resume = int(state["seed"]), (int(state["epoch"]), int(state["batch"]))

    def close(self) -> None:
        """Stops the threads, and lets go of batches planned ahead. The cache stays with the dataset."""
        if self._running is not None:
            self._running[1].close()
        self._running = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __iter__(self) -> Iterator[Any]:
        # A generator, so nothing happens until the first batch is asked for: trainers probe, and set the epoch late.
        supply, schedule, workers = self._supply()
        if (theirs := self._epoch_of_sampler()) != self._samplers_epoch:
            self._own.epoch = self._samplers_epoch = theirs
        epoch, resume, self._resume = self._own.epoch, self._resume, None
        self._own.epoch += 1
        first, end = 0, None
        if isinstance(schedule, OwnSchedule) and not self._is_given:
            first, end = epoch * schedule.length, (epoch + 1) * schedule.length
        else:
            schedule = GivenSchedule(schedule.samples, schedule.key, epoch, self.batch_sampler)
        length = end - first if end is not None else _length_if_any(self.batch_sampler)
        tick = first + (resume[1] if resume is not None and resume[0] == epoch else 0)
        feed = Feed(supply, schedule, end, workers)
        try:
            while (end is None or tick < end) and (made := feed.batch(tick)) is not None:
                tick += 1
                self._progress = None if tick - first == length else (epoch, tick - first)
                yield made.pop()  # and keep no reference, so that a dropped batch's memory serves the next
            self._progress = None
        finally:
            feed.close()

    def _supply(self) -> tuple[Supply, Schedule, Workers | None]:
        """Made anew only when the dataset, the seed or the ranks have changed."""
        if self._needs_init and self.worker_init_fn is not None:
            self.worker_init_fn(0)
            self._needs_init = False
        base = self.dataset
        while type(base) is Subset:
            base = base.dataset
        engine = base.cache.engine
        basis = engine, self._own.seed, rank_and_world(), len(self.dataset)
        if self._running is None or self._running[0] != basis:
            samples = _unwrapped(self.dataset)[1][self._own.share()]
            threads = self.num_workers or engine.workers
            engine.check_files(samples)
            if engine.options.fills_first and not self._is_split_by_sampler():
                engine.fill(samples, engine.options.workers or threads)
            tail = Tail(engine.split, engine.setting, self._delivery, threads)
            supply = Supply(engine, tail, threads, self.prefetch_factor or 2, self.timeout or None)
            schedule = OwnSchedule(samples, self._own.key, self.batch_size or 1, self._own.shuffle, self.drop_last)
            self._running = basis, supply, schedule, Workers(threads) if self.persistent_workers else None
        return self._running[1:]

    def _is_split_by_sampler(self) -> bool:
        """A rank that reads only a part of each epoch fills its cache as it goes, and not with everything first."""
        return getattr(self._user_sampler(), "num_replicas", 1) > 1


def _length_if_any(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
