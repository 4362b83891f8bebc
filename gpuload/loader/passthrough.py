"""A dataset that gpuload leaves as it is keeps its workers. Its batches go to the device ahead of the loop."""

from __future__ import annotations

import copy
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset

from gpuload.backend import Device, get_device
from gpuload.cache.cache import Cache
from gpuload.core.draws import derive
from gpuload.core.options import Options
from gpuload.interop.adapters import adopt, as_input
from gpuload.loader.delivery import Delivery, on_device
from gpuload.loader.fetcher import END, Cursor, Fetcher
from gpuload.loader.order import Pass, seed_of
from gpuload.loader.tail import Tail
from gpuload.plan import Split
from gpuload.plan.report import PassedThrough, Plan
from gpuload.primitives.collate import map_tensors, tensors_in
from gpuload.primitives.items import Sample
from gpuload.primitives.steps import borrowed
from gpuload.primitives.tags import tags_in
from gpuload.primitives.volume import Setting
from gpuload.transforms.compose import Compose


def variant_of(loader: Any, **attributes: Any) -> Any:
    """Returns a torch loader with other attributes, which it would refuse to have set. The original stays as it is."""
    variant = copy.copy(loader)
    vars(variant).update(attributes, _iterator=None)
    return variant


def can_pin(loader: Any) -> bool:
    """torch fails to pin a batch that is on the GPU already. Only forked workers are sure not to give one."""
    return bool(loader.num_workers) and (loader.multiprocessing_context or multiprocessing).get_start_method() == "fork"


def fetch(dataset: Any, indices: Sequence[Any]) -> Any:
    """Reads the items of one batch, as torch does."""
    many = getattr(dataset, "__getitems__", None)
    return many(indices) if many else [dataset[index] for index in indices]


class FurtherSteps:
    """Runs the steps of `transform=` on items that a dataset has finished."""

    def __init__(self, transform: Any) -> None:
        split = Split.of(Compose(adopt(transform), lazy=None))
        self.split = Split([], [], [], split.head + split.planned + split.rest, split.closing)

    def tail(self, device: Device, delivery: Delivery) -> Tail:
        setting = Setting(device, "item {} of a batch".format, self.split.label_keys, is_strict=False)
        return Tail(self.split, setting, delivery)

    def samples(self, items: Sequence[Any], seeds: Sequence[int]) -> list[Sample]:
        samples = []
        for slot, (item, seed) in enumerate(zip(items, seeds, strict=True)):
            is_crops = isinstance(item, list) and all(isinstance(crop, dict) for crop in item)
            crops = [as_input(crop) for crop in (item if is_crops else [item])]
            for crop, own in zip(crops, derive(seed, range(len(crops))).tolist(), strict=True):
                samples.append(Sample(crop, slot, slot, own, seed, tags_in(crop), is_crops))
        return borrowed(samples, self.split.rest)


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


class _Indices:
    """The sampler of a torch loader whose workers may outlive the epoch. Its owner says what each pass reads."""

    def __init__(self, are_single: bool) -> None:
        self.batches: Iterable[Sequence[Any]] = ()
        self._are_single = are_single

    def __iter__(self) -> Iterator[Any]:
        return (batch[0] for batch in self.batches) if self._are_single else iter(self.batches)


class _UploadingCursor(Cursor):
    """Uploads on a side stream. With `ahead`, the next batch travels while the loop works on this one."""

    def __init__(
        self, source: Iterator[Any], device: Device | None, ahead: bool, delivery: Delivery, plain: bool
    ) -> None:
        self._source, self._device, self._delivery, self._gives_plain = source, device, delivery, plain
        self._depth = 1 + (ahead and device is not None)
        # Each is a batch and the event of its arrival, or an error that is raised when its turn comes.
        self._waiting: deque[tuple[Any, Any] | Exception] = deque()

    def _upload(self) -> tuple[Any, Any]:
        batch = next(self._source, END)
        if self._device is None or batch is END:
            return batch, None
        with self._device.side_stream("upload"):
            return on_device(batch, self._device), self._device.record_event()

    def batch(self, number: int) -> Any:
        while len(self._waiting) < self._depth:
            try:
                self._waiting.append(self._upload())
            except Exception as error:
                self._waiting.append(error)
        if isinstance(self._waiting[0], Exception):
            raise self._waiting.popleft()  # type: ignore[misc]
        batch, arrival = self._waiting.popleft()  # type: ignore[misc]
        if batch is END:
            return END
        if self._device is not None:
            self._device.wait_event(arrival)
            self._device.record_stream(tensors_in(batch))
        return self._delivery.sent(map_tensors(batch, as_plain) if self._gives_plain else batch)

    def close(self) -> None:
        self._source = iter(())
        self._waiting.clear()


class _TransformingCursor(Cursor):
    """Takes lists of items, and collates them after the further steps."""

    def __init__(self, source: Iterator[Any], further: FurtherSteps, tail: Tail, run: Pass) -> None:
        self._source, self._further, self._tail, self._start = source, further, tail, run.start
        self._seed = int(derive(seed_of(run.draws), run.draws.epoch)[0])

    def batch(self, number: int) -> Any:
        if (items := next(self._source, END)) is END:
            return END
        seeds = derive(self._seed, number - self._start, range(len(items))).tolist()
        return self._tail.finish(self._further.samples(items, seeds))

    def close(self) -> None:
        self._source = iter(())


class PassThroughFetcher(Fetcher):
    """With `takes_order`, the torch loader reads in gpuload's order. Otherwise it is iterated just as it is."""

    is_fused, uses_torch_loader = False, True

    def __init__(self, why: PassedThrough, takes_order: bool, delivery: Delivery, options: Options) -> None:
        self._why, self._takes_order, self._delivery, self._options = why, takes_order, delivery, options
        self._further = None if options.transform is None else FurtherSteps(options.transform)
        self.cache = Cache([], Split.of(Compose()), Options(options.device))
        self._running: tuple[Any, _Indices] | None = None

    @property
    def plan(self) -> Plan:
        return Plan(self.cache.split if self._further is None else self._further.split, passed_through=self._why)

    def close(self) -> None:
        self._running = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def _loader_for(self, run: Pass, given: Any, device: Device) -> Any:
        if not self._takes_order and not isinstance(given.dataset, IterableDataset):
            return given
        if self._running is None or not given.persistent_workers:
            indices = _Indices(are_single=given.batch_sampler is None)
            changes: dict[str, Any] = {"pin_memory": device.is_gpu and can_pin(given)}
            if self._takes_order:
                changes["sampler" if given.batch_sampler is None else "batch_sampler"] = indices
            if self._further is not None:
                changes["collate_fn"] = list
            self._running = variant_of(given, **changes), indices
        loader, indices = self._running
        loader.generator, indices.batches = run.workers_generator(), run.schedule.indices(run.start, run.end)
        return loader

    def open(self, run: Pass, first: int, loader: Any) -> Cursor:
        device = get_device(self._options.device)
        # Only reading and dropping the batches that a resumed run has had brings the workers' generators that far.
        run = run._replace(start=first - run.done)
        source = iter(self._loader_for(run, loader, device))
        deque(islice(source, run.done), maxlen=0)
        if self._further is not None:
            return _TransformingCursor(source, self._further, self._further.tail(device, self._delivery), run)
        stays = not device.is_gpu or self._options.output_device == torch.device("cpu")
        ahead = self._takes_order and loader.num_workers > 0 and run.schedule.lookahead is None
        return _UploadingCursor(source, None if stays else device, ahead, self._delivery, self._options.meta is False)
