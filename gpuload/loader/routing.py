"""Chooses the quickest route that is sure to give what a dataset would."""

from __future__ import annotations

import dataclasses
import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset, IterableDataset, default_collate

from gpuload.backend import DeviceLike
from gpuload.core.options import Options
from gpuload.core.sizes import Size
from gpuload.datasets.dataset import CacheDataset, Dataset, Folder
from gpuload.datasets.persistent import LMDBDataset, PersistentDataset
from gpuload.interop import monai as adapters
from gpuload.interop.monai.datasets import reads_items_as
from gpuload.interop.monai.recipes import Adapted, adapted
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.loader.cached_items import CachedItemsRoute, Items, require_repeatable
from gpuload.loader.collate import list_data_collate
from gpuload.loader.concat import ConcatRoute, collate_tagged, part_of
from gpuload.loader.delivery import Delivery, Metadata
from gpuload.loader.order import below_subsets, gives_lists
from gpuload.loader.pace import KeepWorkers, require_gain
from gpuload.loader.passthrough import PrefetchRoute, variant_of
from gpuload.loader.route import KernelRoute, Route, Threads
from gpuload.loader.trials import require_flat_crops
from gpuload.primitives.collate import map_tensors
from gpuload.primitives.steps import Placed
from gpuload.primitives.tags import moved
from gpuload.transforms.arguments import require
from gpuload.transforms.compose import Callables, Compose

log = logging.getLogger("gpuload")
Collate = Callable[[Any], Any]

_LISTS = "its sampler may give lists of indices, and batch_size is None. Pass such a sampler as batch_sampler"


@dataclass(frozen=True)
class Wishes:
    """The options that `wrap` and `DataLoader` share. Up to `transform`, gpuload's own datasets take them instead."""

    vram_budget: Size | None = None
    host_budget: Size | None = None
    cache_dir: Folder | None = None
    device: DeviceLike = None
    cache: bool | None = None
    transform: Callables = None
    meta: bool | Metadata | None = None
    output_device: torch.device | str | None = None

    def given(self, names: str) -> list[str]:
        return [name for name in names.split() if getattr(self, name) is not None]


@dataclass(frozen=True)
class Request:
    """`torch_loader` makes the loader that would read the dataset without gpuload."""

    dataset: Any
    wishes: Wishes
    torch_loader: Callable[[], Any]
    collate_fn: Collate | None
    is_batched: bool
    pin_memory: bool
    threads: Threads
    workers: int
    is_steered: bool = True
    sampler: Any = None

    def reads_lists(self) -> bool:
        return not self.is_batched and gives_lists(self.sampler, self.dataset)


@cache
def _tell_once(message: str) -> None:
    log.warning(message)


def _first(collate: Collate | None, items: list[Any]) -> Any:
    return items[0] if collate is None else collate(items[0])


def _on_host(collate: Collate, items: Any) -> Any:
    return collate(map_tensors(items, partial(moved, move=torch.Tensor.cpu)))


def _flattens(collate: Collate | None) -> bool:
    theirs = sys.modules["monai"].data.list_data_collate if adapters.has_monai() else None
    return collate in (None, list_data_collate, theirs)


def _is_your_own(collate: Any) -> bool:
    module = getattr(getattr(collate, "func", collate), "__module__", None) or ""
    return collate is not None and module.partition(".")[0] not in ("gpuload", "monai", "torch")


def _delivery(request: Request, metadata: Metadata | None, may_give_lists: bool, is_foreign: bool = True) -> Delivery:
    """The collate functions that the kernels can stand in for are left out."""
    collate, place = request.collate_fn, request.wishes.output_device
    if is_foreign and collate is not None and _is_your_own(collate):
        collate = partial(_on_host, collate)
    if not request.is_batched:
        collate = partial(_first, collate)
    elif _flattens(collate) or (collate is default_collate and not may_give_lists):
        collate = None
    return Delivery(collate, metadata, None if place is None else torch.device(place), request.pin_memory)


def _metadata(wish: bool | Metadata | None, steps: list[Placed], was_monai: bool) -> Metadata | None:
    if isinstance(wish, Metadata):
        return wish
    return adapters.metadata_for(steps, was_monai) if wish or (wish is None and was_monai) else None


def route_for(request: Request) -> tuple[Route, list[Source]]:
    """Also what the route was made from, where that is a description of another dataset."""
    wishes, base = request.wishes, below_subsets(request.dataset)
    if isinstance(base, Dataset):
        return _direct(request), []
    try:
        if isinstance(base, IterableDataset) or not request.is_steered:
            raise Unsupported(
                "it is iterable" if isinstance(base, IterableDataset) else "its loader has code of its own"
            )
        if wishes.cache is False:
            raise Unsupported("cache=False was given")
        try:
            source = adapters.source_of(request.dataset)
        except Unsupported:
            if not reads_items_as(base, ConcatDataset):
                raise
            return _in_parts(request, base)
        return _translated(request, source), [source]
    except Unsupported as reason:
        return _cached_items(request) if wishes.cache else _prefetched(request, reason), []


def _direct(request: Request) -> KernelRoute:
    misplaced = request.wishes.given("vram_budget host_budget cache_dir device cache transform")
    require(not misplaced, f"a gpuload dataset has a cache and a recipe of its own. Give it {', '.join(misplaced)}")
    require(not request.reads_lists(), f"this loader cannot read a gpuload dataset, because {_LISTS}")
    metadata = _metadata(request.wishes.meta, below_subsets(request.dataset).cache.split.steps, False)
    return KernelRoute(request.dataset, _delivery(request, metadata, True, is_foreign=False), request.threads)


def _in_parts(request: Request, whole: ConcatDataset[Any]) -> tuple[Route, list[Source]]:
    parts, sources, wishes = list[KernelRoute](), list[Source](), request.wishes
    for dataset in whole.datasets:
        share = len(dataset) / max(len(whole), 1)  # type: ignore[arg-type]
        budgets: Any = {name: part_of(getattr(wishes, name), share, name) for name in ("vram_budget", "host_budget")}
        own = dataclasses.replace(wishes, output_device=None, **budgets)
        of_part = dataclasses.replace(request, dataset=dataset, wishes=own, collate_fn=None, pin_memory=False)
        if isinstance(below_subsets(dataset), Dataset):
            part = _direct(of_part)
        else:
            sources.append(adapters.source_of(dataset))
            part = _translated(of_part, sources[-1])
        part.delivery = dataclasses.replace(part.delivery, collate_fn=list)
        parts.append(part)
    delivery = _delivery(request, None, True, is_foreign=bool(sources))
    usual = adapters.collate_for(parts[0].delivery.metadata) or partial(collate_tagged, parts[0].delivery.metadata)
    return ConcatRoute(
        request.dataset, parts, dataclasses.replace(delivery, collate_fn=delivery.collate_fn or usual)
    ), sources


def _translated(request: Request, source: Source) -> KernelRoute:
    wishes = request.wishes
    if request.reads_lists():
        raise KeepWorkers(_LISTS, [])
    # Entries on disk are known by their source files, so they have to be made from those.
    start = source.from_its_cache() if wishes.cache_dir is None else source
    require_flat_crops(start)
    recipe = adapted(start, wishes.transform, seeds_own_steps=request.workers > 0)
    held = next((item for item in source.filled or () if item is not None), None)
    tensors: list[torch.Tensor] = []
    map_tensors(held, tensors.append)
    is_in_vram = any(tensor.is_cuda for tensor in tensors)
    dataset = _dataset(source, recipe, dataclasses.replace(wishes, vram_budget=0) if is_in_vram else wishes)
    split = dataset.cache.split
    if not wishes.cache:
        collate = request.collate_fn if _is_your_own(request.collate_fn) and request.is_batched else None
        require_gain(start, dataset, request.workers, collate)
    if held is not None:
        remark = " That cache is in VRAM, so gpuload keeps its copy in host memory, which is slower."
        _tell_once(
            "gpuload: MONAI has filled a cache of its own first. To skip that wait and its memory, build the dataset "
            f"with cache_rate=0 and give wrap a vram_budget.{remark if is_in_vram else ''}"
        )
    if split.tail and (first := split.tail[0].step).fallback and adapters.may_be_deterministic(first):
        log.warning(
            "gpuload: %s ends caching. If it always gives the same result, wrap it in gpuload.deterministic.",
            first.name,
        )
    may_give_lists = any(step.fallback or not step.takes_mask for _, step, _ in split.tail if step.name != "AsTuple")
    delivery = _delivery(request, _metadata(wishes.meta, split.steps, recipe.is_monai), may_give_lists)
    return KernelRoute(dataset, delivery, dataclasses.replace(request.threads, count=0))


def _dataset(source: Source, recipe: Adapted, wishes: Wishes) -> CacheDataset:
    options: dict[str, Any] = {"vram_budget": wishes.vram_budget, "host_budget": wishes.host_budget}
    options |= {"device": wishes.device, "progress": source.progress}
    if source.kept is not None and not wishes.given("vram_budget host_budget") and not wishes.cache:
        options["cache_num"] = sum(source.kept)
    kind: Any = CacheDataset if source.folder is None else LMDBDataset if source.is_lmdb else PersistentDataset
    dataset: CacheDataset = kind(recipe.data, recipe.recipe, cache_dir=wishes.cache_dir or source.folder, **options)
    dataset.cache.options = dataclasses.replace(dataset.cache.options, is_strict=False)
    return dataset


def _cached_items(request: Request) -> Route:
    dataset, wishes = request.dataset, request.wishes
    is_indexed = request.is_steered and not isinstance(dataset, IterableDataset)
    require(is_indexed, "cache=True needs a map-style dataset in a loader that iterates as torch's does")
    require(wishes.cache_dir is None, "cache_dir needs a dataset whose files gpuload can see, to notice their changes")
    require(not request.reads_lists(), f"cache=True does not fit this loader, because {_LISTS}")
    require_repeatable(dataset)
    first = dataset[0] if len(dataset) else None
    ours = CacheDataset(
        Items(request.torch_loader()),
        wishes.transform,
        runtime_cache=True,
        vram_budget=wishes.vram_budget,
        host_budget=wishes.host_budget,
        device=wishes.device,
    )
    ours.cache.options = dataclasses.replace(ours.cache.options, is_strict=False)
    steps = ours.cache.split.steps
    delivery = _delivery(request, _metadata(wishes.meta, steps, adapters.holds_meta_tensors(first)), False)
    if isinstance(first, list) and request.is_batched:  # whether it is one item or several is the collate's to say
        delivery = dataclasses.replace(delivery, collate_fn=delivery.collate_fn or request.torch_loader().collate_fn)
    return CachedItemsRoute(ours, delivery, dataclasses.replace(request.threads, count=0))


def _prefetched(request: Request, reason: Unsupported) -> Route:
    wishes, loader, further = request.wishes, request.torch_loader(), None
    unused = wishes.given("vram_budget host_budget cache_dir")
    require(wishes.cache is not False or not unused, f"cache=False does not go with {', '.join(unused)}")
    if unused or isinstance(reason, KeepWorkers):
        hint = "" if isinstance(reason, KeepWorkers) else " If its items never change, pass cache=True."
        log.warning("gpuload only prefetches this dataset and caches nothing, because %s.%s", reason, hint)
    if wishes.meta is True and wishes.transform is None:
        log.warning("gpuload: meta=True adds nothing to batches that are only prefetched, as here, because %s.", reason)
    delivery = _delivery(request, None, False)
    if wishes.transform is not None:
        is_plain = request.is_batched and (request.is_steered or isinstance(request.dataset, IterableDataset))
        require(is_plain, "transform= needs a loader that has a batch_size and iterates as torch's does")
        loader, further = variant_of(loader, collate_fn=list), Compose(adapters.adopt(wishes.transform), lazy=None)
        was_monai = adapters.derives_from_monai(below_subsets(request.dataset))
        delivery = dataclasses.replace(delivery, metadata=_metadata(wishes.meta, further.placed(), was_monai))
    is_steered = request.is_steered and not isinstance(request.dataset, IterableDataset)
    options = Options(wishes.device)
    route = PrefetchRoute(loader, is_steered, further, delivery, options, str(reason), getattr(reason, "fallbacks", ()))
    route.gives_plain_tensors = wishes.meta is False
    return route
