"""`dataset[i]`: one finished sample out of a cache."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from gpuload.cache.cache import Cache
from gpuload.cache.entries import Entries
from gpuload.core.draws import derive
from gpuload.interop.adapters import batch_form
from gpuload.loader.block import with_entries
from gpuload.loader.delivery import Delivery
from gpuload.loader.schedule import Span
from gpuload.loader.tail import Tail
from gpuload.primitives.structs import Array
from gpuload.transforms.base import Transform
from gpuload.transforms.direct import torch_seed


class CachedItems(torch.utils.data.Dataset[Any]):
    """A dataset whose items are those of its `cache`, after the tail. A loader reads the cache, and not the items."""

    def __init__(self, cache: Cache, transform: Any = None) -> None:
        self.cache, self._transform = cache, transform

    def next_seed(self) -> int:
        return self._transform.next_seed() if isinstance(self._transform, Transform) else torch_seed()

    def follow_changes(self) -> None:
        """Takes over what has been changed in place in the list or the recipe. A loader asks before each pass."""

    def __len__(self) -> int:
        return len(self.cache.data)

    def __getitem__(self, index: Any) -> Any:
        """Returns one finished sample, or the list of its crops. A slice or a list of indices gives a Subset."""
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index])
        if np.ndim(index):
            return Subset(self, index)
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index {index} is outside a dataset of {len(self)} samples")
        seed = functools.cache(self.next_seed)
        return self.cache.settled(lambda: self._item(np.array([operator.index(index) % len(self)]), seed))

    def _item(self, samples: Array, seed: Callable[[], int]) -> Any:
        tiers, split = self.cache.tiers, self.cache.split
        tiers.check_files(samples)
        seeds = derive(seed() if split.tail else 0, samples)
        tail = Tail(split, tiers.setting, Delivery(form=batch_form(True, split.steps)))

        def finished(span: Span, entries: Entries) -> Any:
            item = tail.item(span, entries)
            tiers.hits[entries.tiers[0]] += 1
            return item

        item = with_entries(tiers, Span(0, np.arange(2), samples, seeds), np.arange(len(self)), [], finished)
        tiers.flush()
        return item


def cache_of(dataset: Any) -> Cache | None:
    """Returns the cache of a gpuload dataset, unless a subclass has its own way to read an item."""
    is_plain = isinstance(dataset, CachedItems) and type(dataset).__getitem__ is CachedItems.__getitem__
    return dataset.cache if is_plain and type(dataset).__len__ is CachedItems.__len__ else None
