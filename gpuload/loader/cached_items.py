"""`cache=True`: the finished items of any dataset as the data list of one of gpuload's."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gpuload.cache.fingerprint import digest
from gpuload.interop import monai as adapters
from gpuload.interop.monai.generators import draws, global_states
from gpuload.loader.order import Order
from gpuload.loader.passthrough import variant_of
from gpuload.loader.route import Batches, KernelRoute
from gpuload.primitives.items import detached

# A flip with probability 0.1 shows in 64 pairs of reads all but three times in a million.
_FEWEST_PAIRS, _MOST_PAIRS, _SECONDS = 3, 64, 1.0


def require_repeatable(dataset: Any) -> None:
    """Reads for about a second, and for longer where there is a sign of randomness."""
    parts = adapters.datasets_in(dataset)
    if any(map(adapters.swaps_its_samples, parts)):
        raise ValueError(
            "a SmartCacheDataset swaps its samples between epochs, so cache=True would freeze it at the first ones. "
            "Leave cache out, or wrap a CacheDataset of the whole list with cache_rate=0, and give wrap a budget."
        )
    if not len(dataset):
        return
    may_draw = any(map(adapters.holds_random_steps, parts)) or draws(dataset, range(1))
    started, states = time.monotonic(), global_states()
    for pair, index in enumerate(np.linspace(0, len(dataset) - 1, _MOST_PAIRS).astype(int)):
        if digest(dataset[int(index)]) != digest(dataset[int(index)]):
            raise ValueError(
                f"two reads of item {index} of {type(dataset).__name__} differ, so cache=True would freeze its "
                "augmentation. Take the random steps out of the dataset, and pass them as transform=."
            )
        is_suspect = may_draw or states != global_states()
        if pair >= _FEWEST_PAIRS and not is_suspect and time.monotonic() - started > _SECONDS:
            return


def _as_it_is(item: Any) -> Any:
    return item


class Items(Sequence[Any]):
    """Reads through the loader's workers what it was told to expect, and anything else here, one item at a time."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._lock = threading.Lock()
        self._expected: set[int] = set()
        self._coming: Iterator[tuple[int, Any]] = iter(())
        self._arrived: dict[int, Any] = {}

    def __reduce__(self) -> Any:
        return Items, (self._loader,)

    def __len__(self) -> int:
        return len(self._loader.dataset)

    @property
    def has_workers(self) -> bool:
        return bool(self._loader.num_workers)

    def expect(self, indices: list[int]) -> None:
        batches = [indices[start : start + 1] for start in range(len(indices))]
        changes = {"batch_sampler": batches, "collate_fn": _as_it_is, "pin_memory": False, "persistent_workers": False}
        # Started here: forking from a thread that fills the cache would not be safe.
        coming = iter(variant_of(self._loader, in_order=True, **changes)) if indices else ()
        with self._lock:
            self._expected, self._arrived = set(indices), {}
            self._coming = zip(indices, chain.from_iterable(coming), strict=False)

    def __getitem__(self, index: Any) -> Any:
        with self._lock:
            try:
                while index in self._expected:
                    arrived, self._arrived[arrived] = next(self._coming)
                    self._expected.remove(arrived)
            except Exception:  # reading here raises it again, for the item that is to blame
                self._expected = set()
            # A copy, since a dataset may reuse its buffer, and a worker's tensor holds a file open.
            item = detached(self._arrived.pop(index) if index in self._arrived else self._loader.dataset[index])
        return adapters.as_input(item)


class CachedItemsRoute(KernelRoute):
    def batches(self, order: Order, epoch: int, first: int) -> Batches:
        items = self.cache.data
        assert isinstance(items, Items)
        held = self.cache.tiers.holds(np.arange(len(items)))
        if not items.has_workers or held.all() or not hasattr(order.batch_sampler, "__len__"):
            yield from super().batches(order, epoch, first)
            return
        batches = [list(batch) for batch in order.batches(epoch)]
        items.expect([index for index in dict.fromkeys(chain.from_iterable(batches[first:])) if not held[index]])
        try:
            fixed = Order(order.own, 1, False, batch_sampler=batches) if order.is_given else order
            yield from super().batches(fixed, epoch, first)
        finally:
            items.expect([])
