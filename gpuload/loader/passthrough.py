"""A dataset that gpuload cannot see into keeps its workers. Its batches go to the device ahead of the loop."""

from __future__ import annotations

import copy
import multiprocessing
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from gpuload.backend import Device, get_device
from gpuload.cache.cache import Cache
from gpuload.core.draws import derive
from gpuload.core.options import Options
from gpuload.interop.monai import as_input
from gpuload.loader.delivery import Delivery, on_device
from gpuload.loader.order import Order
from gpuload.loader.route import Batches, Route
from gpuload.loader.tail import Tail
from gpuload.plan import Split
from gpuload.primitives.collate import map_tensors
from gpuload.primitives.items import Sample
from gpuload.primitives.steps import borrowed
from gpuload.primitives.tags import tags_in
from gpuload.primitives.volume import Setting
from gpuload.transforms.compose import Compose


def variant_of(loader: Any, **attributes: Any) -> Any:
    """A torch loader with other attributes, which it would refuse to have set. The original is left as it is."""
    variant = copy.copy(loader)
    vars(variant).update(attributes, _iterator=None)
    return variant


def can_pin(loader: Any) -> bool:
    """torch fails to pin a batch that is on the GPU already. Only forked workers are sure not to give one."""
    return bool(loader.num_workers) and (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"


class Indices:
    """The sampler of a torch loader whose workers may outlive the epoch. Its owner says what each pass reads."""

    def __init__(self, are_single: bool) -> None:
        self.batches: Iterable[Sequence[int]] = ()
        self._are_single = are_single

    def __iter__(self) -> Iterator[Any]:
        return (batch[0] for batch in self.batches) if self._are_single else iter(self.batches)


class PrefetchPlan:
    launches = None

    def __init__(self, loader: Any, reason: str, kept: Sequence[str], further: Split) -> None:
        self._loader, self._further = loader, further
        self.remarks = [f"nothing is cached, because {reason}"]
        own = [f"{step.name}: {step.fallback}" for _, step, _ in further.steps if step.fallback]
        self.fallbacks = [*(kept or [f"{type(loader.dataset).__name__}: {reason}"]), *own]

    def __repr__(self) -> str:
        workers = self._loader.num_workers
        where = f"in {workers} worker{'s' * (workers > 1)}" if workers else "in this process"
        names = " + ".join(step.name for _, step, _ in self._further.steps)
        return "\n".join(
            [
                "Plan: prefetch",
                f"  cpu  python  {type(self._loader.dataset).__name__}, as it is, {where}",
                "  gpu  upload",
                *([f"  gpu  kernels, planned per batch  {names}"] if names else []),
                *(f"note: {remark}" for remark in self.remarks),
            ]
        )


class PrefetchRoute(Route):
    """With `is_steered`, `loader` reads in gpuload's order. Otherwise it is iterated just as it is.

    With a `further` recipe, the loader hands over lists of items, and `delivery` collates them after that recipe.
    """

    def __init__(
        self,
        loader: Any,
        is_steered: bool,
        further: Compose | None,
        delivery: Delivery,
        options: Options,
        reason: str,
        kept: Sequence[str] = (),
    ) -> None:
        self._given, self._is_steered, self._delivery, self._options = loader, is_steered, delivery, options
        self._split = Split.of(further or Compose())
        self._plan = PrefetchPlan(loader, reason, kept, self._split)
        self._cache = Cache([], Split.of(Compose()), options)
        self._indices = Indices(are_single=loader.batch_sampler is None)
        self._loader: Any = None
        self.gives_plain_tensors = False

    @property
    def cache(self) -> Cache:
        return self._cache

    @property
    def plan(self) -> PrefetchPlan:
        return self._plan

    def length(self, order: Order) -> int:
        return super().length(order) if self._is_steered else len(self._given)

    def close(self) -> None:
        self._loader = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None}

    def _loader_for(self, order: Order, epoch: int, device: Device) -> Any:
        given = self._given
        if not self._is_steered and not isinstance(given.dataset, torch.utils.data.IterableDataset):
            return given
        if self._loader is None or not given.persistent_workers:
            self._indices = Indices(are_single=given.batch_sampler is None)
            changes: dict[str, Any] = {"pin_memory": device.place.type == "cuda" and can_pin(given)}
            if self._is_steered:
                changes["sampler" if given.batch_sampler is None else "batch_sampler"] = self._indices
            self._loader = variant_of(given, **changes)
        self._loader.generator = order.generator(epoch)  # the workers' seeds come from it
        if self._is_steered:
            self._indices.batches = order.batches(epoch)
        return self._loader

    def batches(self, order: Order, epoch: int, first: int) -> Batches:
        device = get_device(self._options.device)
        # Batches before `first` are read and dropped: only that brings the workers' generators to where they were.
        source = islice(self._loader_for(order, epoch, device), first, None)
        if self._split.steps:
            yield from self._augmented(source, int(derive(order.own.key, epoch)[0]), first)
            return
        stays = not device.is_gpu or self._delivery.output_device == torch.device("cpu")
        for batch in source if stays else _uploaded(source, device, self._is_steered and self._given.num_workers > 0):
            plain = map_tensors(batch, _plain) if self.gives_plain_tensors else batch
            yield [self._delivery.sent(plain)]

    def _augmented(self, source: Iterator[Any], key: int, first: int) -> Batches:
        split = self._split
        steps = Split([], [], [], split.head + split.planned + split.rest, split.closing)
        setting = Setting(
            get_device(self._options.device), "item {} of a batch".format, steps.label_keys, is_strict=False
        )
        tail = Tail(steps, setting, self._delivery)
        for number, items in enumerate(source, first):
            keys = derive(key, number, range(len(items))).tolist()
            slots = enumerate(zip(items, keys, strict=True))
            samples = [sample for slot, (item, own) in slots for sample in _samples(item, slot, own)]
            yield [tail.finish(borrowed(samples, tail.split.rest))]


def _samples(item: Any, slot: int, key: int) -> list[Sample]:
    is_crops = isinstance(item, list) and all(isinstance(crop, dict) for crop in item)
    crops = [as_input(crop) for crop in (item if is_crops else [item])]
    keys = derive(key, range(len(crops))).tolist()
    return [Sample(crop, slot, slot, own, key, tags_in(crop), is_crops) for crop, own in zip(crops, keys, strict=True)]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


def _uploaded(source: Iterator[Any], device: Device, ahead: bool) -> Iterator[Any]:
    """On a side stream. With `ahead`, the next batch travels while the loop works on this one."""
    waiting: list[tuple[Any, Any]] = []

    def handed_over() -> Any:
        batch, arrival = waiting.pop(0)
        tensors: list[torch.Tensor] = []
        map_tensors(batch, tensors.append)
        device.wait_event(arrival)
        device.record_stream(tensors)
        return batch

    try:
        for batch in source:
            with device.side_stream("upload"):
                waiting.append((on_device(batch, device), device.record_event()))
            if len(waiting) > ahead:
                yield handed_over()
    except Exception:
        if waiting:  # the batch before the fault is sound
            yield handed_over()
        raise
    if waiting:
        yield handed_over()
