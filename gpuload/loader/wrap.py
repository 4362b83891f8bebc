"""One line for an existing training loop."""

from __future__ import annotations

import dataclasses
import logging
import sys
from typing import Any

import torch
from torch.utils import data as torch_data

from gpuload.backend import DeviceLike
from gpuload.core.sizes import Size
from gpuload.datasets.dataset import Dataset, Folder
from gpuload.interop import monai as adapters
from gpuload.loader.loader import DataLoader
from gpuload.loader.order import below_subsets
from gpuload.loader.route import Route
from gpuload.loader.routing import Request
from gpuload.loader.sharding import Shard, rank_and_world
from gpuload.transforms.arguments import require
from gpuload.transforms.compose import Callables

log = logging.getLogger("gpuload")

_CARRIED_OVER = [
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "in_order",
]
_TRAINERS_THAT_SHARD = ("accelerate", "lightning", "pytorch_lightning")


def wrap(
    loader: Any,
    *,
    vram_budget: Size | None = None,
    host_budget: Size | None = None,
    cache_dir: Folder | None = None,
    device: DeviceLike = None,
    output_device: torch.device | str | None = None,
    seed: int | None = None,
    shard: Shard = False,
    meta: bool | None = None,
    cache: bool | None = None,
    transform: Callables = None,
) -> DataLoader:
    """A loader that gives what `loader` would, faster and already on the device. See docs/wrap.md."""
    options = {name: value for name, value in locals().items() if name != "loader" and value is not None}
    if not shard:
        del options["shard"]
    if isinstance(loader, DataLoader):
        return _again(loader, options)
    if not isinstance(loader, torch_data.DataLoader):
        is_dataset = isinstance(loader, torch_data.Dataset)
        hint = " For a dataset, use gpuload.DataLoader(dataset, ...)." if is_dataset else ""
        raise TypeError(f"wrap takes a DataLoader of torch's or MONAI's, got {type(loader).__name__}.{hint}")
    if not isinstance(below_subsets(loader.dataset), Dataset):
        return _Wrapped(loader, options)
    budgets = _pop_budgets(options)
    return _with_budgets(_Wrapped(loader, options), budgets)


def _pop_budgets(options: dict[str, Any]) -> dict[str, Size]:
    return {tier: options.pop(f"{tier}_budget") for tier in ("vram", "host") if f"{tier}_budget" in options}


def _with_budgets(loader: DataLoader, budgets: dict[str, Size]) -> DataLoader:
    if budgets:
        loader.cache.set_budget(**budgets)
    return loader


def _again(loader: DataLoader, options: dict[str, Any]) -> DataLoader:
    if isinstance(loader, _Wrapped):
        is_same = all(loader.options.get(name, loader) == value for name, value in options.items())
        return loader if is_same else wrap(loader.original, **loader.options | options)
    budgets = _pop_budgets(options)
    require(not options, f"this is already a gpuload.DataLoader. Give {', '.join(options)} to it or to its dataset")
    return _with_budgets(loader, budgets)


def _iterates_as_torch(loader: Any) -> bool:
    usual = torch_data.DataLoader
    iterates = type(loader).__iter__ is usual.__iter__ or adapters.is_plain_thread_loader(loader)
    return iterates and all(
        getattr(type(loader), name) is getattr(usual, name) for name in ("__len__", "_get_iterator")
    )


def _order_of(loader: Any, shard: Shard) -> tuple[dict[str, Any], Any]:
    """The arguments that say what is read, and a DistributedSampler that `shard` has taken the place of."""
    batches, sampler = loader.batch_sampler, loader.sampler
    if batches is not None and type(batches) is not torch_data.BatchSampler:
        return {"batch_sampler": batches}, None
    sizes: dict[str, Any] = {"batch_size": None if batches is None else batches.batch_size}
    if batches is not None:
        sampler, sizes["drop_last"] = batches.sampler, batches.drop_last
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return sizes, None
    kind = type(sampler)
    if kind in (torch_data.SequentialSampler, torch_data.RandomSampler):
        is_whole = len(sampler) == len(sampler.data_source) == len(loader.dataset)
        if is_whole and not getattr(sampler, "replacement", False):
            return sizes | {"shuffle": kind is torch_data.RandomSampler}, sampler
    if shard and kind.__iter__ is torch_data.DistributedSampler.__iter__:
        is_usual = (sampler.rank, sampler.num_replicas) == rank_and_world()
        require(is_usual, "shard splits by the process group's ranks, but the DistributedSampler was given others")
        return sizes | {"shuffle": sampler.shuffle}, sampler
    return sizes | {"sampler": sampler}, None


class _Wrapped(DataLoader):
    def __init__(self, original: Any, options: dict[str, Any]) -> None:
        self.original, self.options = original, options
        self._is_steered = _iterates_as_torch(original)
        shard = options.get("shard", False)
        require(self._is_steered or not shard, f"{type(original).__name__} has its own order, so it takes no shard")
        order, replaced = _order_of(original, shard) if self._is_steered else ({}, None)
        carried = {name: getattr(original, name) for name in _CARRIED_OVER}
        generator = None if "seed" in options else getattr(replaced, "generator", None) or original.generator
        super().__init__(original.dataset, generator=generator, **order, **carried, **options)
        self._may_lack_shard = not shard and "shuffle" in order
        if hasattr(replaced, "set_epoch"):
            self._order.follow(replaced)
        if not self._is_steered:
            self.batch_size, self.drop_last = original.batch_size, original.drop_last
            self.sampler, self.batch_sampler = original.sampler, original.batch_sampler
            self._order.follow(next((s for s in (original, original.sampler) if hasattr(s, "set_epoch")), None))

    def _request(self) -> Request:
        # A ThreadDataLoader works beside the loop even with no workers.
        workers = max(self.num_workers, int(adapters.is_plain_thread_loader(self.original)))
        return dataclasses.replace(super()._request(), workers=workers, is_steered=self._is_steered)

    def _start(self) -> Route:
        if self._may_lack_shard:
            self._may_lack_shard = False
            if rank_and_world()[1] > 1 and any(name in sys.modules for name in _TRAINERS_THAT_SHARD):
                log.warning(
                    "gpuload: every rank reads all samples. Lightning and Accelerate split only torch's loaders, "
                    "so pass shard=True to wrap."
                )
        return super()._start()
