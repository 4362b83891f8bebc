"""Takes torch's and MONAI's datasets apart."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuload.interop.monai import has_monai
from gpuload.interop.monai.readings import Reading, spell_out
from gpuload.interop.monai.stand_in import observed
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source

_ITEM_ACCESS = [
    "__getitem__",
    "__getitems__",
    "__len__",
    "_transform",
    "_load_cache_item",
    "_pre_transform",
    "_post_transform",
    "_cachecheck",
    "randomize",
]


def reads_items_as(dataset: Any, kind: type) -> bool:
    """Whether it is a `kind`, or of a subclass that leaves item access alone."""
    # MONAI's Decathlon and MedNIST datasets have a `randomize` that only splits their list.
    names = [name for name in _ITEM_ACCESS if name != "randomize" or hasattr(kind, name)]
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), name, None) is getattr(kind, name, None) and name not in vars(dataset) for name in names
    )


def taken_apart(dataset: Any) -> Source:
    if reads_items_as(dataset, Subset):
        return taken_apart(dataset.dataset).take([int(index) for index in dataset.indices], dataset)
    if reads_items_as(dataset, ConcatDataset):
        first, *others = map(taken_apart, dataset.datasets)
        if not all(map(first.joins, others)):
            raise Unsupported("the parts of the ConcatDataset have different recipes")
        return functools.reduce(operator.add, others, first)
    found = _of_monai(dataset) if has_monai() else None
    return observed(dataset) if found is None else found


def _of_monai(dataset: Any) -> Source | None:
    from monai import data as D

    readers = {
        D.LMDBDataset: _on_disk,
        D.PersistentDataset: _on_disk,
        D.CacheDataset: _in_memory,
        D.Dataset: _plain,
        D.ImageDataset: _of_images,
        D.ArrayDataset: _of_arrays,
    }
    return next((read(dataset) for kind, read in readers.items() if reads_items_as(dataset, kind)), None)


def _is_list(data: Any) -> bool:
    return isinstance(data, list | tuple | range | np.ndarray | torch.Tensor)


def _listed(data: Any) -> list[Any]:
    if type(data) is Subset:
        whole = _listed(data.dataset)
        return [whole[index] for index in data.indices]
    if not _is_list(data):
        raise Unsupported(
            f"its data is a {type(data).__name__} and not a list, so an item may differ from read to read"
        )
    items = list(data)
    if any(isinstance(item, list | tuple) for item in items):
        raise Unsupported("its items are lists or tuples, which MONAI takes for several samples")
    return items


def _plain(dataset: Any) -> Source:
    from gpuload.interop.monai.translate import entries_of

    return Source(_listed(dataset.data), {None: entries_of(dataset.transform)}, [dataset, dataset.transform])


def _caching(dataset: Any) -> Source:
    from gpuload.interop.monai.translate import cached_by_monai

    source = _plain(dataset)
    if source.recipes[None] != tuple(dataset.transform.transforms):
        raise Unsupported("its Compose has options or methods of its own")
    return replace(source, trusted=cached_by_monai(source.recipes[None]), progress=getattr(dataset, "progress", True))


def _in_memory(dataset: Any) -> Source:
    source, held = _caching(dataset), dataset._cache
    if dataset.hash_as_key:
        return replace(source, kept=[dataset.cache_num > 0] * len(source.data))
    filled = [*held, *[None] * (len(source.data) - len(held))] if isinstance(held, list) else None
    if any(isinstance(item, list) for item in filled or ()):
        raise Unsupported("its cache holds several crops of each sample")
    return replace(source, kept=[index < dataset.cache_num for index in range(len(source.data))], filled=filled)


def _on_disk(dataset: Any) -> Source:
    folder = None if dataset.cache_dir is None else Path(dataset.cache_dir) / "gpuload"
    return replace(_caching(dataset), folder=folder, is_lmdb=hasattr(dataset, "db_file"))


def _of_parts(parts: list[tuple[Any, tuple[Any, ...]]], owners: list[Any]) -> Source:
    if len(parts) == 1:
        return Source(parts[0][0], {None: parts[0][1]}, owners)
    items = [dict(enumerate(values)) for values in zip(*(values for values, _ in parts), strict=False)]
    if any(isinstance(value, Mapping) for value in (items[0].values() if items else ())):
        raise Unsupported("its parts are dicts")
    return Source(items, {index: steps for index, (_, steps) in enumerate(parts)}, owners, as_tuple=True)


def _labels(dataset: Any) -> list[Any]:
    """By index, as the dataset takes them: a dict or a pandas Series iterates differently."""
    try:
        return [dataset.labels[index] for index in range(len(dataset))]
    except LookupError:
        raise Unsupported("it lacks a label for some of its images") from None


def _read_labels(dataset: Any) -> Reading:
    return spell_out(_labels(dataset), [])


def _of_images(dataset: Any) -> Source:
    from gpuload.interop.monai.translate import entries_of

    if not dataset.image_only:
        raise Unsupported("it gives metadata beside its images (image_only=False)")
    files = [(dataset.image_files, dataset.transform), (dataset.seg_files, dataset.seg_transform)]
    parts = [(_listed(paths), (dataset.loader, *entries_of(steps))) for paths, steps in files if paths is not None]
    if dataset.labels is not None:
        steps = entries_of(dataset.label_transform)
        if any(hasattr(step, "set_random_state") for step in steps):
            raise Unsupported("its labels have a random transform")
        parts.append((_labels(dataset), steps))
    source = _of_parts(parts, [dataset, dataset.transform, dataset.seg_transform, dataset.label_transform])
    is_watched = dataset.labels is None or _is_list(dataset.labels)
    return source if is_watched else replace(source, readers=[functools.partial(_read_labels, dataset)])


def _of_arrays(dataset: Any) -> Source:
    from monai.data import ZipDataset

    inner = dataset.dataset.data if isinstance(dataset.dataset, ZipDataset) else [dataset.dataset]
    sources = [_plain(part) for part in inner]
    owners = [owner for source in sources for owner in source.owners]
    return _of_parts([(source.data, tuple(source.recipes[None])) for source in sources], owners)
