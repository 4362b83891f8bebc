"""The loader: one of torch's, whose batches come from gpuload."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.context import BaseContext
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate, default_convert

from gpuload.backend import DeviceLike, check_device
from gpuload.cache.cache import Cache
from gpuload.core.figures import PathLike
from gpuload.core.options import Options, Shard
from gpuload.core.sizes import Budget, Size
from gpuload.interop.adapters import adapters
from gpuload.interop.datasets import datasets_in
from gpuload.loader.collate import list_data_collate
from gpuload.loader.indexing import CachedItems
from gpuload.loader.iterator import PassIterator, Regrouped
from gpuload.loader.order import epoch_sampler
from gpuload.loader.pipeline import Pipeline
from gpuload.loader.preview import preview
from gpuload.loader.rebuilt import Collate, served_attributes, shared_pipeline, shown_dataset, unwrapped
from gpuload.loader.samplers import own_sampler
from gpuload.loader.subsets import below_subsets
from gpuload.plan.report import Plan
from gpuload.transforms.arguments import is_number, require, whole_numbers
from gpuload.transforms.compose import Callables

# A script or a trainer may set these on a loader at any time.
_SETTINGS = ("collate_fn", "num_workers", "timeout", "worker_init_fn", "prefetch_factor", "pin_memory", "in_order")


class DataLoader(torch.utils.data.DataLoader[Any]):
    """Yields batches on the device, ready on the caller's current stream. See docs/loader.md.

    The options from `vram_budget` on are for datasets that are not gpuload's, as in `wrap`.
    """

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
        multiprocessing_context: BaseContext | str | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        shard: Shard = False,
        meta: bool | None = None,
        output_device: torch.device | str | None = None,
        vram_budget: Size | None = None,
        host_budget: Size | None = None,
        cache_dir: PathLike | None = None,
        device: DeviceLike = None,
        cache: bool | None = None,
        transform: Callables = None,
    ) -> None:
        options = options_of(
            vram_budget, host_budget, cache_dir, device, output_device, seed, shard, meta, cache, transform
        )
        whole_numbers("batch_size", batch_size, least=1, optional=True)
        whole_numbers("num_workers", num_workers, least=0)
        whole_numbers("prefetch_factor", prefetch_factor, least=1, optional=True)
        require(is_number(timeout) and timeout >= 0, f"timeout must be seconds from 0 up, got {timeout!r}")
        _check_torch_options(multiprocessing_context, pin_memory_device, in_order)
        require(seed is None or generator is None, "give a seed or a generator, not both")
        require(sampler is None or not shuffle, "a sampler decides the order, so it does not go with shuffle")
        is_given = sampler is not None or batch_sampler is not None
        require(not (shard and is_given), "shard chooses each rank's samples, so it does not go with a sampler")
        _check_dataset(dataset, is_ordered=bool(shuffle or shard or is_given))

        order: dict[str, Any] = {"batch_size": batch_size, "batch_sampler": batch_sampler, "drop_last": drop_last}
        workers: dict[str, Any] = {"num_workers": num_workers, "pin_memory": pin_memory, "generator": generator}
        workers |= {"worker_init_fn": worker_init_fn, "in_order": in_order}
        of_threads = {"timeout": timeout, "prefetch_factor": prefetch_factor, "persistent_workers": persistent_workers}
        if num_workers:  # torch takes these only where it starts workers, but they also apply to gpuload's threads.
            workers |= of_threads | {"multiprocessing_context": multiprocessing_context}
        is_batched = batch_size is not None or batch_sampler is not None
        pipeline = shared_pipeline(collate_fn, dataset, is_batched) if options == Options() else None
        if pipeline is None:
            usual: dict[str, Any] = _usual_arguments(dataset, is_batched) | {
                name: value
                for name, value in (("collate_fn", unwrapped(collate_fn)), ("worker_init_fn", worker_init_fn))
                if value
            }
            reference = _Reference(dataset, sampler=sampler, **order, **{**workers, **usual})
            pipeline = Pipeline(reference, options, is_wrapped=False)
        if not is_given and pipeline.original.takes_order:
            sampler = own_sampler(pipeline.dataset, pipeline.epochs, bool(shuffle), shard, generator)
        require(batch_sampler is None or not shuffle, "a batch_sampler does not go with shuffle")
        collate = Collate(pipeline.reference.collate_fn, pipeline)
        super().__init__(shown_dataset(pipeline), sampler=sampler, collate_fn=collate, **order, **workers)
        vars(self).update({} if num_workers else of_threads, pin_memory_device=pin_memory_device, _pipeline=pipeline)
        if type(self) is DataLoader:  # Lightning then rebuilds it from its attributes, and so finds the pipeline.
            for name in ("__pl_saved_args", "__pl_saved_kwargs", "__pl_saved_arg_names"):
                vars(self).pop(name, None)

    _pipeline: Pipeline

    def __getattr__(self, name: str) -> Any:
        """A loader that was wrapped may have attributes and methods of its own."""
        if name.startswith("_") or "_pipeline" not in vars(self):
            raise AttributeError(name)
        return getattr(self._pipeline.reference, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS and "_pipeline" in vars(self):
            self._pipeline.set(name, unwrapped(value))
            value = Collate(unwrapped(value), self._pipeline) if name == "collate_fn" else value
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, collate_fn=Collate(unwrapped(state["collate_fn"]), state["_pipeline"]))

    def check_worker_number_rationality(self) -> None:
        """torch checks the workers that it does start."""

    @property
    def cache(self) -> Cache:
        return self._pipeline.decision().fetcher.cache

    @property
    def plan(self) -> Plan:
        return self._pipeline.decision().fetcher.plan

    def preview(
        self, path: PathLike = "preview.png", *, count: int = 6, seed: int = 0, channel: int | None = None
    ) -> Path:
        """Saves a picture of `count` augmented patches. The loader's epoch, draws and cache stay as they are."""
        return preview(self._pipeline, self, path, count, seed, channel)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the next pass, which is then the same as the first time. Otherwise the loader counts on."""
        sampler = self._epoch_sampler()
        if sampler is not None:
            sampler.set_epoch(epoch)
            self._pipeline.epochs.follow_sampler(sampler)
        epochs, contents = self._pipeline.epochs, self._pipeline.regrouped
        # A queue may have begun that epoch's pass already, and would then draw the same twice.
        (epochs.follow if contents is not None and contents.outlasts_epochs else epochs.replay)(epoch)

    def _epoch_sampler(self) -> Any:
        pipeline = self._pipeline
        return (
            pipeline.reference
            if pipeline.is_wrapped and hasattr(pipeline.reference, "set_epoch")
            else epoch_sampler(self)
        )

    def state_dict(self) -> dict[str, Any]:
        return self._pipeline.epochs.state(self._epoch_sampler())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Makes the next pass go on where the saved one stood."""
        self._pipeline.epochs.load(state, self._epoch_sampler())

    def close(self) -> None:
        """Stops the threads and workers, and lets go of batches planned ahead. The cache stays."""
        self._pipeline.fetcher.close()

    def __len__(self) -> int:
        pipeline = self._pipeline
        return super().__len__() if pipeline.original.takes_order else len(pipeline.torch_loader(self))

    def __iter__(self) -> Any:
        pipeline = self._pipeline
        if pipeline.regrouped is not None:
            pipeline.decision()
        if (contents := pipeline.regrouped) is None:
            return PassIterator(pipeline, self)
        assert contents.regroup is not None and self.batch_sampler is not None
        passes = partial(PassIterator, pipeline, self, contents.batch_sampler)
        batches = contents.regroup(passes, map(len, self.batch_sampler))
        return Regrouped(map(pipeline.delivered, batches) if contents.regroups_items else batches, self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate asks this just before it builds a loader of torch's from our attributes, and splits that.

        A sharded loader is split already. Any other changes its attributes, so that the new loader's batches come from
        the same pipeline.
        """
        pipeline = self._pipeline
        if pipeline.options.shard:
            return True
        is_plain = pipeline.original.takes_order and pipeline.original.is_batched and pipeline.regrouped is None
        if is_plain and pipeline.fetcher.is_fused and self.batch_sampler is unwrapped(self.batch_sampler):
            own = copy.copy(self)
            if pipeline.is_wrapped:
                vars(self).update(sampler=pipeline.reference.sampler, batch_sampler=pipeline.reference.batch_sampler)
            vars(self).update(served_attributes(pipeline, own, self.batch_sampler))
        return False

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        """Accelerate marks what it returns, which is this loader only where that was true already."""


class _Reference(torch.utils.data.DataLoader[Any]):
    """The loader that torch would make of our arguments. It warns of too many workers only if it starts them."""

    def check_worker_number_rationality(self) -> None:
        if "_iterator" in vars(self) and "_is_built" in vars(self):
            super().check_worker_number_rationality()
        self._is_built = True


def options_of(
    vram_budget: Size | None,
    host_budget: Size | None,
    cache_dir: PathLike | None,
    device: DeviceLike,
    output_device: torch.device | str | None,
    seed: int | None,
    shard: Shard,
    meta: bool | None,
    cache: bool | None,
    transform: Callables,
) -> Options:
    """Checks the arguments that `wrap` and `DataLoader` share."""
    check_device(device)
    check_device(output_device)
    whole_numbers("seed", seed, optional=True)
    require(shard in (False, True, "exact"), f"shard must be False, True or 'exact', got {shard!r}")
    require(meta in (None, True, False), f"meta must be True, False or None, got {meta!r}")
    require(cache in (None, True, False), f"cache must be True, False or None, got {cache!r}")
    return Options(
        device=device,
        vram=None if vram_budget is None else Budget.parse(vram_budget, "vram_budget", may_be_auto=True),
        host=None if host_budget is None else Budget.parse(host_budget, "host_budget"),
        cache_dir=None if cache_dir is None else Path(cache_dir).expanduser().resolve(),
        cache=cache,
        transform=transform,
        meta=meta,
        output_device=None if output_device is None else torch.device(output_device),
        seed=None if seed is None else int(seed),
        shard=shard,
    )


def _as_it_is(item: Any) -> Any:
    return item


def _usual_arguments(dataset: Any, is_batched: bool) -> dict[str, Any]:
    """Returns the collate function and the seeding of workers that the dataset's own library would give a loader."""
    base, usual = below_subsets(dataset), dict[str, Any]()
    if any(isinstance(part, CachedItems) for part in datasets_in(base) if part is base or hasattr(base, "datasets")):
        return {"collate_fn": list_data_collate if is_batched else _as_it_is}
    for adapter in adapters():
        usual |= adapter.loader_defaults(base.datasets[0] if hasattr(base, "cumulative_sizes") else base)
    return {"collate_fn": default_collate} | usual if is_batched else usual | {"collate_fn": default_convert}


def _check_torch_options(context: Any, pinned_for: Any, in_order: Any) -> None:
    """Where no process starts, the first has nothing to decide. Batches in order suit either value of the last."""
    methods = multiprocessing.get_all_start_methods()
    is_known = context is None or isinstance(context, BaseContext) or context in methods
    require(is_known, f"multiprocessing_context must be a context or one of {methods}, got {context!r}")
    is_cuda = not pinned_for or str(pinned_for).partition(":")[0] == "cuda"
    require(is_cuda, f"gpuload pins memory for CUDA only, so pin_memory_device cannot be {pinned_for!r}")
    require(in_order in (True, False), f"in_order must be True or False, got {in_order!r}")


def _check_dataset(dataset: Any, is_ordered: bool) -> None:
    if isinstance(dataset, IterableDataset):
        require(not is_ordered, "an iterable dataset has its own order, so it takes no shuffle, sampler or shard")
    elif isinstance(dataset, str | bytes | dict) or not hasattr(dataset, "__getitem__"):
        raise TypeError(f"dataset must have __getitem__, or be iterable, got {type(dataset).__name__}")
