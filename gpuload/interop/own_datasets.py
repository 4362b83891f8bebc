"""What `cache=True` makes of a Dataset of the user's own, which it takes at the user's word to be pure."""

from __future__ import annotations

import copy
import pickle
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpuload.cache.fingerprint import digest
from gpuload.interop.adapters import adapter_for, holds_random_steps
from gpuload.interop.datasets import datasets_in
from gpuload.interop.protocol import Contents, leaves_of
from gpuload.interop.recipes import translation_of
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.items import Key, unpacked

# A flip with probability 0.1 shows in 64 pairs of reads all but three times in a million.
_FEWEST_PAIRS, _MOST_PAIRS = 3, 64
# With no sign of randomness, the comparison ends once it has read this much.
_MOST_BYTES = 256 << 20
_ATTRIBUTES = ("transform", "transforms")


def _global_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _spread(dataset: Any, count: int) -> list[int]:
    return list(map(int, np.linspace(0, len(dataset) - 1, count if len(dataset) else 0)))


def _bytes_in(item: Any) -> int:
    form, values = unpacked(item)
    return int(getattr(item, "nbytes", 0)) if form is None else sum(map(_bytes_in, values.values()))


def _has_random_steps(dataset: Any) -> bool:
    held = (value for part in datasets_in(dataset) for value in getattr(part, "__dict__", {}).values())
    return any(holds_random_steps(value) for value in held if callable(value))


def differing_item(dataset: Any, may_draw: bool = False) -> int | None:
    """Returns the index of an item whose two reads differ, if it finds one."""
    generators, size = _global_generators(), 0
    for pair, index in enumerate(_spread(dataset, _MOST_PAIRS), 1):
        first = digest(item := dataset[index])  # The dataset may use the same buffer for the second read.
        if first != digest(dataset[index]):
            return index
        size += _bytes_in(item)
        if pair >= _FEWEST_PAIRS and size > _MOST_BYTES and not may_draw and generators == _global_generators():
            break
    return None


def require_repeatable(dataset: Any, reason: str = "") -> None:
    """Raises ValueError unless the finished items of any dataset may be cached."""
    parts = datasets_in(dataset)
    if any(hasattr(part, "update_cache") and len(part) < len(part.data) for part in parts):
        raise ValueError(
            "a SmartCacheDataset swaps its samples between epochs, so cache=True would freeze it at the first ones. "
            "Leave cache out, or wrap a CacheDataset of the whole list with cache_rate=0, and give wrap a budget."
        )
    if (index := differing_item(dataset, _has_random_steps(dataset))) is not None:
        raise ValueError(
            f"two reads of item {index} of {type(dataset).__name__} differ, so cache=True would freeze its "
            f"augmentation. It cannot be cached up to its transform either, because {reason}. Make the call of "
            "self.transform its last act, or take the random steps out and pass them as transform=."
        )


class _Recorder:
    """Stands where the dataset keeps its transform, and notes each call. Without a `transform` it only notes them."""

    def __init__(self, transform: Any = None) -> None:
        self.transform, self.calls = transform, list[tuple[Any, Any, str | None]]()

    def __call__(self, given: Any) -> Any:
        result = object() if self.transform is None else self.transform(given)
        self.calls.append((given, result, None if self.transform is None else digest(result)))
        return result


def _read(dataset: Any, name: str, index: int, transform: Any = None) -> tuple[Any, Key, Any]:
    """Returns the form of an item, the key of the transform's result in it, and the item with the input there."""
    twin, recorder = copy.copy(dataset), _Recorder(transform)
    vars(twin)[name] = recorder
    try:
        item = twin[index]
    except Exception as error:
        if transform is None and not recorder.calls:  # The dataset failed by itself.
            raise
        raise Unsupported(f"it does more with its {name} than call it, for item {index} ({error})") from error
    if len(recorder.calls) != 1:
        raise Unsupported(f"it calls its {name} {len(recorder.calls)} times for item {index}")
    [(given, result, as_returned)] = recorder.calls
    form, values = (None, {None: item}) if item is result else unpacked(item)
    keys = [key for key, value in values.items() if value is result]
    is_plain = form is None or type(item) in (dict, tuple)
    if len(keys) != 1 or not is_plain or (as_returned is not None and as_returned != digest(result)):
        raise Unsupported(f"it does not return the result of its {name} as it is, for item {index}")
    return form, keys[0], given if form is None else {**values, keys[0]: given}


class Inputs(Sequence[Any]):
    """The items of a dataset as they are just before its transform."""

    def __init__(self, dataset: Any, name: str, shape: tuple[Any, Key]) -> None:
        self._dataset, self._name, self._shape = dataset, name, shape

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        try:
            form, key, item = _read(self._dataset, self._name, index)
            if (form, key) != self._shape:
                raise Unsupported(f"its item {index} has another form than the others")
        except Unsupported as reason:
            raise ValueError(f"cache=True does not fit {type(self._dataset).__name__}, because {reason}") from None
        return item


def _is_listed(value: Any) -> bool:
    """Whether an input only names its files, so that all of them can be listed at once."""
    form, values = unpacked(value)
    if form is None:
        return isinstance(value, str) or hasattr(value, "__fspath__")
    return any(map(_is_listed, values.values())) and _bytes_in(value) < 1 << 14


def up_to_transform(dataset: Any, is_checked: bool = True) -> Contents:
    """Describes a dataset that calls its `transform` or `transforms` once, and returns the result untouched.

    Where it `is_checked`, its inputs must repeat, and it is refused if caching its whole items would do more.
    """
    if isinstance(dataset, torch.utils.data.IterableDataset):
        raise Unsupported("it is iterable")
    names = [name for name in _ATTRIBUTES if callable(getattr(dataset, "__dict__", {}).get(name))]
    if len(names) != 1 or hasattr(dataset, "__getitems__") or not len(dataset):
        raise Unsupported("it does not have exactly one attribute named transform or transforms")
    name, transform, generators = names[0], vars(dataset)[names[0]], _global_generators()
    # The real transform runs first, so that a dataset which keeps its results never keeps a placeholder.
    shapes = {_read(dataset, name, index, transform)[:2] for index in _spread(dataset, _FEWEST_PAIRS) * 2}
    if len(shapes) > 1:
        raise Unsupported("its items differ in form")
    may_draw = holds_random_steps(transform) or generators != _global_generators()
    [(form, key)] = shapes
    inputs = Inputs(dataset, name, (form, key))
    if is_checked and (index := differing_item(inputs)) is not None:
        raise Unsupported(f"two reads of item {index} differ even before its {name}")
    given = inputs[0] if key is None else inputs[0][key]
    if key is not None and isinstance(given, Mapping | tuple | list):
        raise Unsupported(f"its {name} takes several values, and its items hold others beside them")
    data = [inputs[index] for index in range(len(inputs))] if _is_listed(given) else inputs
    steps = adapter_for(leaves_of(transform)).steps_of(transform)
    contents = Contents(data, {key: steps}, as_tuple=form is tuple, places=((dataset, name),), seeded=(transform,))
    runs_python = any(step.fallback for _, step, _ in translation_of(contents).recipe.placed())
    if is_checked and runs_python and not may_draw and differing_item(dataset) is None:
        raise Unsupported("its whole items can be cached")
    return contents
