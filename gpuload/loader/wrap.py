"""One line for an existing training loop."""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from gpuload.backend import DeviceLike
from gpuload.core.figures import PathLike
from gpuload.core.options import Options, Shard
from gpuload.core.sizes import Size
from gpuload.loader.indexing import cache_of
from gpuload.loader.loader import DataLoader, options_of
from gpuload.loader.pipeline import Pipeline
from gpuload.loader.rebuilt import Collate, shared_pipeline, unwrapped
from gpuload.loader.samplers import ShardSampler, own_sampler
from gpuload.loader.sharding import rank_and_world
from gpuload.loader.subsets import below_subsets
from gpuload.transforms.arguments import require
from gpuload.transforms.compose import Callables

_CARRIED_OVER = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("prefetch_factor", "persistent_workers", "multiprocessing_context", "in_order"),
)
# The attributes under which Accelerate's and Fabric's loaders hold the one that they iterate.
_HOLDERS = {"accelerate": "base_dataloader", "lightning": "_dataloader", "lightning_fabric": "_dataloader"}


def wrap(
    loader: Any,
    *,
    vram_budget: Size | None = None,
    host_budget: Size | None = None,
    cache_dir: PathLike | None = None,
    device: DeviceLike = None,
    output_device: torch.device | str | None = None,
    seed: int | None = None,
    shard: Shard = False,
    meta: bool | None = None,
    cache: bool | None = None,
    transform: Callables = None,
) -> DataLoader:
    """Returns a loader that gives what `loader` would, faster and already on the device. See docs/wrap.md."""
    options = options_of(
        vram_budget, host_budget, cache_dir, device, output_device, seed, shard, meta, cache, transform
    )
    holder = _HOLDERS.get(type(loader).__module__.partition(".")[0])
    if holder is not None and holder in vars(loader):  # The trainer's own loader goes on doing its work around ours.
        require(not shard, "a trainer has prepared this loader, and so has split it already. Leave shard out")
        vars(loader)[holder] = _wrap(vars(loader)[holder], options, vram_budget, host_budget)
        return loader  # type: ignore[no-any-return]
    if not isinstance(loader, torch_data.DataLoader):
        hint = " For a dataset, use gpuload.DataLoader(dataset, ...)." if isinstance(loader, torch_data.Dataset) else ""
        if type(loader).__module__.startswith(("nnunetv2.", "batchgenerators.")):
            hint = " For nnU-Net, use gpuload.nnunet.loaders(trainer), or the command gpuload nnunet train."
        raise TypeError(f"wrap takes a DataLoader of torch's or MONAI's, got {type(loader).__name__}.{hint}")
    return _wrap(loader, options, vram_budget, host_budget)


def _wrap(loader: Any, options: Options, vram: Size | None, host: Size | None) -> DataLoader:
    shared = _pipeline_of(loader)
    is_native = cache_of(below_subsets(unwrapped(loader.dataset))) is not None
    takes_budgets = is_native or (shared is not None and not shared.is_wrapped)
    if takes_budgets:  # They go to the cache that is there.
        options = replace(options, vram=None, host=None)
    given = {f.name: value for f in fields(options) if (value := getattr(options, f.name)) != f.default}
    if shared is None:
        wrapped = _around(loader, Pipeline(loader, options, is_wrapped=True))
    elif replace(shared.options, **given) == shared.options:
        wrapped = loader if isinstance(loader, DataLoader) else _around(loader, shared)
    else:
        require(
            shared.is_wrapped, f"this is already a gpuload.DataLoader. Give {', '.join(given)} to it or to its dataset"
        )
        order = shared.reference if isinstance(loader, DataLoader) else loader
        wrapped = _around(order, Pipeline(shared.reference, replace(shared.options, **given), is_wrapped=True))
    budgets = {tier: size for tier, size in (("vram", vram), ("host", host)) if size is not None}
    if takes_budgets and budgets:
        wrapped.cache.set_budget(**budgets)
    return wrapped


def _pipeline_of(loader: Any) -> Pipeline | None:
    """Returns the pipeline of a gpuload loader, or of the one that a loader of torch's was rebuilt from."""
    if isinstance(loader, DataLoader):
        return loader._pipeline
    return shared_pipeline(loader.collate_fn, loader.dataset, loader.batch_sampler is not None)


def _sampler_for(sampler: Any, pipeline: Pipeline) -> Any:
    """Returns one of the loader's own in place of a sampler that only shuffles or counts, or that `shard` replaces."""
    kind, shard, dataset = type(sampler), pipeline.options.shard, pipeline.dataset
    is_plain = kind in (SequentialSampler, RandomSampler) and not getattr(sampler, "replacement", False)
    if is_plain and hasattr(dataset, "__len__") and len(sampler) == len(sampler.data_source) == len(dataset):
        generator = getattr(sampler, "generator", None)
        return own_sampler(dataset, pipeline.epochs, kind is RandomSampler, shard, generator)
    if shard and getattr(kind, "__iter__", None) is DistributedSampler.__iter__:
        is_usual = (sampler.rank, sampler.num_replicas) == rank_and_world()
        require(is_usual, "shard splits by the process group's ranks, but the DistributedSampler was given others")
        return ShardSampler(dataset, pipeline.epochs, sampler.shuffle, shard, replaced=sampler)
    require(not shard or kind is ShardSampler, "shard chooses each rank's samples, so it does not go with a sampler")
    return sampler


def _around(loader: Any, pipeline: Pipeline) -> DataLoader:
    """Returns a gpuload loader that reads in the order of `loader`, and has the same attributes."""
    batches, sampler, takes_order = unwrapped(loader.batch_sampler), loader.sampler, pipeline.original.takes_order
    has_own_order = "an iterable dataset" if pipeline.original.iterates_as_torch else type(loader).__name__
    require(takes_order or not pipeline.options.shard, f"{has_own_order} has its own order, so it takes no shard")
    if takes_order and type(batches) is BatchSampler:
        if (own := _sampler_for(batches.sampler, pipeline)) is not batches.sampler:
            is_automatic = batches.sampler is sampler or isinstance(own, ShardSampler)
            batches, sampler = (
                BatchSampler(own, batches.batch_size, batches.drop_last),
                own if is_automatic else sampler,
            )
    elif takes_order and batches is None:
        sampler = _sampler_for(sampler, pipeline)
    else:
        require(not pipeline.options.shard, "shard chooses each rank's samples, so it does not go with a batch_sampler")
    source = pipeline.reference if loader.dataset is not unwrapped(loader.dataset) else loader
    carried = {name: getattr(source, name) for name in _CARRIED_OVER}
    collate = Collate(pipeline.reference.collate_fn, pipeline)
    wrapped = DataLoader(pipeline.dataset, 1 if batches is not None else None, collate_fn=collate, **carried)
    vars(wrapped).update(
        sampler=sampler, batch_sampler=batches, batch_size=loader.batch_size, drop_last=loader.drop_last
    )
    return wrapped
