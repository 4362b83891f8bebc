"""Takes a dataset apart, through any Subsets and ConcatDatasets around it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset

from gpuload.interop.adapters import adapters
from gpuload.interop.protocol import Contents
from gpuload.interop.refusals import Unsupported

_ITEM_ACCESS = ("__getitem__", "__getitems__", "__len__")


def reads_items_as(dataset: Any, kind: type, *more_methods: str) -> bool:
    """Whether `dataset` is a `kind`, or of a subclass that leaves item access alone."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) and name not in vars(dataset)
        for name in (*_ITEM_ACCESS, *more_methods)
    )


def datasets_in(dataset: Any) -> list[Any]:
    """Returns a dataset, and all those that it holds."""
    found, seen = [dataset], {id(dataset)}
    for owner in found:
        values = getattr(owner, "__dict__", {}).values()
        for inner in chain.from_iterable(value if isinstance(value, list | tuple) else [value] for value in values):
            if isinstance(inner, Dataset) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def _unknown(dataset: Any) -> Contents:
    if isinstance(dataset, IterableDataset):
        raise Unsupported("it is iterable")
    raise Unsupported(f"gpuload cannot see what {type(dataset).__name__} does to get an item")


def contents_of(dataset: Any, loader: Any = None, of_unknown: Callable[[Any], Contents] = _unknown) -> Contents:
    """Describes what a dataset would do. `of_unknown` is asked about one that no adapter knows."""
    if reads_items_as(dataset, Subset):
        whole = _indexed(contents_of(dataset.dataset, loader, of_unknown))
        part = whole.take([int(index) for index in dataset.indices])
        return replace(part, places=(*part.places, (dataset, "dataset"), (dataset, "indices")))
    if reads_items_as(dataset, ConcatDataset):
        first, *others = (_indexed(contents_of(part, loader, of_unknown)) for part in dataset.datasets)
        if not all(map(first.runs_like, others)):
            raise Unsupported("the parts of the ConcatDataset have different recipes")
        whole = functools.reduce(operator.add, others, first)
        return replace(whole, places=(*whole.places, (dataset, "datasets")))
    found = (adapter.contents(dataset, loader) for adapter in adapters())
    return next(filter(None, found), None) or of_unknown(dataset)


def _indexed(contents: Contents) -> Contents:
    if contents.regroup is not None:
        raise Unsupported("it holds a dataset that ignores its indices")
    return contents
