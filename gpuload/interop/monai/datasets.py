"""Takes MONAI's datasets apart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import monai.data as D
import monai.transforms as M
import numpy as np
import torch
from torch.utils.data import Subset

from gpuload.cache.fingerprint import digest
from gpuload.interop.datasets import reads_items_as
from gpuload.interop.monai.patches import PatchStream
from gpuload.interop.monai.translate import cached_by_monai, entries_of
from gpuload.interop.protocol import Contents, Place
from gpuload.interop.refusals import Uncacheable, Unsupported

_ITEM_ACCESS = ("_transform", "_load_cache_item", "_pre_transform", "_post_transform", "_cachecheck")


def contents(dataset: Any, loader: Any = None) -> Contents | None:
    """Describes one of MONAI's datasets, unless it is of a subclass that reads its items in its own way."""
    if isinstance(dataset, D.PatchDataset) and type(dataset).__iter__ is D.PatchDataset.__iter__:
        return _of_patches(dataset, loader)
    if isinstance(dataset, D.SmartCacheDataset) and len(dataset) < len(dataset.data):
        raise Uncacheable("a SmartCacheDataset swaps its samples between epochs")
    readers = {
        D.LMDBDataset: _on_disk,
        D.CacheNTransDataset: _on_disk,
        D.PersistentDataset: _on_disk,
        D.CacheDataset: _in_memory,
        D.Dataset: _plain,
        D.ImageDataset: _of_images,
        D.ArrayDataset: _of_arrays,
    }
    for kind, read in readers.items():
        # The Decathlon and MedNIST datasets have a `randomize` that only splits their list.
        if reads_items_as(dataset, kind, *_ITEM_ACCESS, *["randomize"] * hasattr(kind, "randomize")):
            found = read(dataset)
            # The datasets of images and of arrays seed their recipes for each item.
            owner = dataset if kind in (D.ImageDataset, D.ArrayDataset) else dataset.transform
            return replace(found, seeded=(*found.seeded, owner))
    return None


def _is_list(data: Any) -> bool:
    return isinstance(data, list | tuple | range | np.ndarray | torch.Tensor)


def _listed(data: Any) -> list[Any]:
    if type(data) is Subset:
        whole = _listed(data.dataset)
        return [whole[index] for index in data.indices]
    if not _is_list(data):
        raise Unsupported(f"its data is a {type(data).__name__}, not a list, so an item may differ from read to read")
    items = list(data)
    if any(isinstance(item, list | tuple) for item in items):
        raise Unsupported("its items are lists or tuples, which MONAI takes for several samples")
    return items


def _places(owner: Any, *names: str) -> tuple[Place, ...]:
    """Returns attributes of a dataset, and what a Subset or a Compose that is at one of them holds."""
    found: list[Place] = [(owner, name) for name in names]
    for value in (getattr(owner, name) for name in names):
        if type(value) is Subset:
            found += _places(value, "dataset", "indices")
        elif isinstance(value, M.Compose):
            found += [(value, name) for name in ("transforms", "_lazy", "overrides", "map_items", "unpack_items")]
    return tuple(found)


def _plain(dataset: Any) -> Contents:
    steps, places = entries_of(dataset.transform), _places(dataset, "transform")
    if (inner := contents(dataset.data)) is None:
        return Contents(_listed(dataset.data), {None: steps}, places=places + _places(dataset, "data"))
    if None not in inner.recipes:
        raise Unsupported("its items are tuples, which MONAI takes for several samples")
    # A Dataset over another one goes on where the inner recipe ends.
    places += (*inner.places, (dataset, "data"))
    return replace(inner, recipes={None: (*inner.recipes[None], *steps)}, places=places)


def _caching(dataset: Any) -> Contents:
    data, steps = _listed(dataset.data), entries_of(dataset.transform, is_cached=True)
    if steps == (dataset.transform,):
        raise Unsupported("its Compose has options or methods of its own")
    places, progress = _places(dataset, "data", "transform"), getattr(dataset, "progress", True)
    return Contents(data, {None: steps}, places=places, cached_steps=cached_by_monai(steps), progress=progress)


def _identities(dataset: Any) -> object:
    return id(dataset._cache), list(map(id, dataset._cache))


def _in_memory(dataset: Any) -> Contents:
    found, held = _caching(dataset), dataset._cache
    found = replace(found, threads=dataset.num_workers is None or dataset.num_workers > 1)
    if dataset.hash_as_key:
        return replace(found, kept=[dataset.cache_num > 0] * len(found.data))
    kept = [index < dataset.cache_num for index in range(len(found.data))]
    if not isinstance(held, list) or dataset.runtime_cache:
        return replace(found, kept=kept)
    if any(isinstance(item, list) for item in held):
        raise Unsupported("its cache holds several crops of each sample")
    if all(kept):  # It never looks at its list again, until set_data fills another cache.
        found = replace(found, places=_places(dataset, "transform"), readers=(partial(_identities, dataset),))
    return replace(found, kept=kept, filled=[*held, *[None] * (len(kept) - len(held))])


def _on_disk(dataset: Any) -> Contents:
    found = _caching(dataset)
    if dataset.cache_dir is None:
        return replace(found, cached_steps=0)
    if (count := getattr(dataset, "cache_n_trans", None)) is not None:
        if found.recipes[None] != tuple(dataset.transform.transforms):
            raise Unsupported("it caches a number of steps, and some are lazy")
        if count > found.cached_steps and any(isinstance(s, M.RandomizableTrait) for s in found.recipes[None][:count]):
            raise Unsupported("it stores the results of a random step")
        found = replace(found, cached_steps=count)
    return replace(found, folder=Path(dataset.cache_dir) / "gpuload", is_lmdb=hasattr(dataset, "db_file"))


def _of_parts(parts: list[tuple[Any, tuple[Any, ...]]], places: tuple[Place, ...]) -> Contents:
    if len(parts) == 1:
        return Contents(parts[0][0], {None: parts[0][1]}, places=places)
    items = [dict(enumerate(values)) for values in zip(*(values for values, _ in parts), strict=False)]
    if any(isinstance(value, Mapping) for value in (items[0].values() if items else ())):
        raise Unsupported("its parts are dicts")
    return Contents(items, {index: steps for index, (_, steps) in enumerate(parts)}, as_tuple=True, places=places)


def _labels(dataset: Any) -> list[Any]:
    """Takes them by index, as the dataset does. A dict or a pandas Series iterates differently."""
    try:
        return [dataset.labels[index] for index in range(len(dataset))]
    except LookupError:
        raise Unsupported("it lacks a label for some of its images") from None


def _digest_of_labels(dataset: Any) -> object:
    try:
        return digest(_labels(dataset))
    except Unsupported:
        return None


def _of_images(dataset: Any) -> Contents:
    if not dataset.image_only:
        raise Unsupported("it gives metadata beside its images (image_only=False)")
    files = [(dataset.image_files, dataset.transform), (dataset.seg_files, dataset.seg_transform)]
    parts = [(_listed(paths), (dataset.loader, *entries_of(steps))) for paths, steps in files if paths is not None]
    if dataset.labels is not None:
        steps = entries_of(dataset.label_transform)
        if any(hasattr(step, "set_random_state") for step in steps):
            raise Unsupported("its labels have a random transform")
        parts.append((_labels(dataset), steps))
    names = "image_files", "seg_files", "labels", "loader", "transform", "seg_transform", "label_transform"
    found = _of_parts(parts, _places(dataset, *names))
    is_plain = dataset.labels is None or _is_list(dataset.labels)
    return found if is_plain else replace(found, readers=(partial(_digest_of_labels, dataset),))


def _of_arrays(dataset: Any) -> Contents:
    inner = dataset.dataset.data if isinstance(dataset.dataset, D.ZipDataset) else [dataset.dataset]
    parts = [(_listed(part.data), entries_of(part.transform)) for part in inner]
    places = (place for part in inner for place in _places(part, "data", "transform"))
    return _of_parts(parts, ((dataset, "dataset"), *places))


def _of_patches(dataset: Any, loader: Any) -> Contents:
    """A PatchDataset is iterable. It goes through its images in order, and each of its workers takes every nth."""
    sampler, count = dataset.patch_func, dataset.samples_per_image
    if loader is None or loader.batch_size is None or loader.collate_fn is not D.list_data_collate:
        raise Unsupported("it is iterable, and its loader does not batch as MONAI's does")
    if (
        not isinstance(sampler, M.MultiSampleTrait)
        or getattr(getattr(sampler, "cropper", sampler), "num_samples", 0) != count
    ):
        raise Unsupported("its patch_func is not one of MONAI's crops, with samples_per_image for its num_samples")
    images = contents(dataset.data) or Contents(_listed(dataset.data), {None: ()}, places=_places(dataset, "data"))
    if None not in images.recipes or images.regroup is not None:
        raise Unsupported("its images are tuples or patches")
    steps = (*images.recipes[None], sampler, *entries_of(dataset.patch_transform))
    places = (
        *images.places,
        (dataset, "data"),
        *_places(dataset, "patch_func", "samples_per_image", "patch_transform"),
    )
    stream = PatchStream(len(images.data), count, loader)
    found = replace(images, recipes={None: steps}, places=places, seeded=(*images.seeded, sampler))
    return replace(found, batch_sampler=stream.images, regroup=stream.regroup, regroups_items=not stream.is_aligned)
