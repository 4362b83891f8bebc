"""The steps of a dataset as one of gpuload's recipes, and as the dataset itself runs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuload.interop.adapters import adapter_for, adopt
from gpuload.interop.array_recipes import AsTuple, merged
from gpuload.interop.protocol import Adapter, Contents, leaves_of
from gpuload.primitives.items import Key, detached, packed
from gpuload.transforms.compose import Compose


class Translation(NamedTuple):
    """`recipe` does to `data` what the dataset did. `adapter` is that of the library whose batches it gave."""

    data: Sequence[Any]
    recipe: Compose
    adapter: Adapter


def translation_of(contents: Contents, further: Any = None, has_workers: bool = False) -> Translation:
    """Translates a dataset's steps, and adds the `further` ones at the end."""
    data, recipes = contents.data, contents.recipes
    steps = [leaf for recipe in recipes.values() for leaf in leaves_of(list(recipe))]
    adapter = adapter_for([*(owner for owner, _ in contents.places), *steps])
    parts: dict[Key, Compose] = {}
    for key, recipe in recipes.items():
        values = [item[key] for item in data] if key is not None and isinstance(data, list) else data
        parts[key] = adapter.translate(list(recipe), values, contents)
    shared = {key: [i for i, step in enumerate(own) if adapter.shares_draws(step)] for key, own in recipes.items()}
    entries = list(parts[None].transforms) if None in parts else merged(parts, shared)
    entries += [AsTuple()] * contents.as_tuple
    if further is not None:
        added = adopt(further)
        entries.append(added if isinstance(added, Compose) else Compose(added, lazy=None))
    inputs = [adapter.as_input(item) for item in data] if isinstance(data, list) else data
    return Translation(inputs, adapter.connect(Compose(entries, lazy=None), has_workers), adapter)


def item_as_before(contents: Contents, index: int) -> Any:
    """Builds one item with the dataset's own steps."""
    item = detached(contents.data[index])
    for key, steps in contents.recipes.items():
        value = item if key is None else item[key]
        for step in steps:
            value = [step(crop) for crop in value] if isinstance(value, list) else step(value)
        item = value if key is None else {**item, key: value}
    return packed(tuple, item) if contents.as_tuple else item
