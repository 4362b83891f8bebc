"""Translates MONAI's objects in, and its metadata out.

This module asks questions about objects that may or may not be MONAI's. It imports MONAI only once the user has.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch

from gpuload.interop.origins import originals_of
from gpuload.interop.source import Source
from gpuload.loader.delivery import Metadata
from gpuload.primitives.history import Meta
from gpuload.primitives.items import unpacked
from gpuload.primitives.steps import Placed, Step
from gpuload.transforms.base import Transform
from gpuload.transforms.compose import Compose
from gpuload.transforms.own import Marked, marks_of


def has_monai() -> bool:
    """If nobody has imported it, no object can be one of its own."""
    return "monai" in sys.modules


def _monai() -> Any:
    return sys.modules["monai"]


def _leaves(transform: Any) -> list[Any]:
    """The transform and all that it holds."""
    inner: Any = transform.function if isinstance(transform, Marked) else getattr(transform, "transforms", transform)
    entries = inner if isinstance(inner, list | tuple) else [inner] * (inner is not transform)
    return [transform, *(leaf for entry in entries for leaf in _leaves(entry))]


def is_from_monai(transform: Any) -> bool:
    """Whether a recipe holds any of MONAI's transforms, or of their subclasses, that is yet to be translated."""
    return has_monai() and any(map(derives_from_monai, _leaves(transform)))


def steps_inside(transform: Any) -> Sequence[Any] | None:
    """Those of a Compose that does no more than run them in turn."""
    if not has_monai():
        return None
    from gpuload.interop.monai.translate import entries_of

    steps = entries_of(transform)
    return None if steps and steps[0] is transform else steps


def holds_any(functions: Sequence[Any], transform: Any) -> bool:
    return any(leaf is function for leaf in _leaves(transform) for function in functions)


def holds_random_steps(owner: Any) -> bool:
    """Whether a transform is known to draw, or a dataset to have one that does."""
    held = [owner] if callable(owner) else list(getattr(owner, "__dict__", {}).values())
    return any(map(_is_random, (leaf for value in held if callable(value) for leaf in _leaves(value))))


def _is_random(transform: Any) -> bool:
    if isinstance(transform, Transform):
        return not transform.is_cacheable
    T = _monai().transforms if has_monai() else None
    return T is not None and isinstance(transform, T.RandomizableTrait) and type(transform) is not T.Compose


def has_probability(transform: Any) -> bool:
    """Whether its `prob` is the chance that it does its work."""
    return (
        has_monai() and isinstance(transform, _monai().transforms.RandomizableTransform) and hasattr(transform, "prob")
    )


def lists_made_by(transform: Any, is_cached: bool) -> int:
    """How many of the steps in it may give a list for an item. One that is cached has to say so."""
    if not has_monai():
        return 0
    from gpuload.interop.monai.arguments import is_monai_class

    T, leaves = _monai().transforms, _leaves(transform)
    own = [
        leaf
        for leaf in leaves
        if isinstance(leaf, T.Lambda) or not (is_monai_class(type(leaf)) or isinstance(leaf, Transform))
    ]
    is_cached = is_cached or "deterministic" in marks_of(transform)
    return sum(isinstance(leaf, T.MultiSampleTrait) for leaf in leaves) + (0 if is_cached else len(own))


def may_be_deterministic(step: Step) -> bool:
    return not holds_random_steps(getattr(step, "function", step))


def derives_from_monai(value: Any) -> bool:
    return any(kind.__module__.startswith("monai.") for kind in type(value).__mro__)


def datasets_in(dataset: Any) -> list[Any]:
    """The dataset, and all those that it holds."""
    found, seen = [dataset], {id(dataset)}
    for owner in found:
        values = getattr(owner, "__dict__", {}).values()
        for inner in chain.from_iterable(value if isinstance(value, list | tuple) else [value] for value in values):
            if isinstance(inner, torch.utils.data.Dataset) and id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def swaps_its_samples(dataset: Any) -> bool:
    return has_monai() and isinstance(dataset, _monai().data.SmartCacheDataset) and len(dataset) < len(dataset.data)


def is_plain_thread_loader(loader: Any) -> bool:
    return has_monai() and type(loader).__iter__ is _monai().data.ThreadDataLoader.__iter__ and loader.repeats == 1


def loader_defaults(dataset: Any, is_batched: bool) -> dict[str, Any]:
    """What MONAI's loader would add. Without its seeding, all workers of a MONAI recipe would draw alike."""
    if not has_monai():
        return {}
    collate = {"collate_fn": _monai().data.list_data_collate} if is_batched and derives_from_monai(dataset) else {}
    return collate | {"worker_init_fn": _monai().data.worker_init_fn}


def adopt(transform: Any, data: Sequence[Any] = ()) -> Any:
    """The recipe as gpuload runs it on `data`."""
    if not is_from_monai(transform):
        return transform
    from gpuload.interop.monai.translate import translated, with_context

    return with_context(translated(transform, data))


Compose.adopt = adopt


def source_of(dataset: Any) -> Source:
    """What a dataset would do, as lists and recipes. Raises Unclear if that cannot be told for sure."""
    from gpuload.interop.monai.datasets import taken_apart

    return taken_apart(dataset)


def metadata_for(steps: Sequence[Placed], was_monai: bool) -> Metadata:
    """MetaTensors for what came from MONAI, and tagged tensors for anything else."""
    if not (was_monai or any(originals_of(step) or hasattr(step, "context") for _, step, _ in steps)):
        return Metadata()
    from gpuload.interop.monai.meta_tensors import MetaTensors

    return MetaTensors(steps)


def collate_for(metadata: Metadata | None) -> Callable[[Any], Any] | None:
    """The one that keeps what `metadata` adds to items, if gpuload's does not."""
    return None if metadata is None or type(metadata) is Metadata else _monai().data.list_data_collate


def holds_meta_tensors(item: Any) -> bool:
    return has_monai() and any(isinstance(value, _monai().data.MetaTensor) for value in unpacked(item)[1].values())


def as_input(item: Any) -> Any:
    """An item with its MetaTensors as tagged tensors over the same memory."""
    if not holds_meta_tensors(item):
        return item
    from gpuload.interop.monai.meta_tensors import as_tagged

    return as_tagged(item)


def geometry_of(tensor: Any) -> Meta | list[Meta] | None:
    if not holds_meta_tensors(tensor):
        return None
    from gpuload.interop.monai import meta_tensors

    return meta_tensors.geometry_of(tensor)
