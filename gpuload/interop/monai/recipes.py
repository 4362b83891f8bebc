"""A Source's steps as one of gpuload's recipes, and as they ran before."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpuload.interop.monai import adopt, as_input, derives_from_monai, is_from_monai
from gpuload.interop.monai.keyed import AsTuple, merged
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.primitives.items import Key, detached, packed
from gpuload.transforms.compose import Compose


class Adapted(NamedTuple):
    """`is_monai` if the original gave MetaTensors."""

    data: Sequence[Any]
    recipe: Compose
    is_monai: bool


def adapted(source: Source, further: Any = None, seeds_own_steps: bool = False) -> Adapted:
    """`further` steps run at the end."""
    data, recipes = source.data, source.recipes
    is_monai = any(map(derives_from_monai, source.owners)) or any(
        is_from_monai(list(steps)) for steps in recipes.values()
    )
    parts: dict[Key, Compose] = {key: Compose(steps, lazy=None) for key, steps in recipes.items()}
    drawing: dict[Key, list[int]] = {key: [] for key in recipes}
    if is_monai:
        from monai.transforms import Randomizable

        from gpuload.interop.monai import translate

        for key, steps in recipes.items():
            if key is not None and any(map(translate.gives_crops, steps)):
                raise Unsupported("it cuts several crops from one part of a sample")
            values = data if key is None else [item[key] for item in data]
            parts[key] = translate.translated(steps, values, source.trusted)
            drawing[key] = [index for index, step in enumerate(steps) if isinstance(step, Randomizable)]
        data = [as_input(item) for item in data]
    steps = list(parts[None].transforms) if None in parts else merged(parts, drawing)
    steps += [AsTuple()] * source.as_tuple
    if further is not None:
        added = adopt(further)
        steps.append(added if isinstance(added, Compose) else Compose(added, lazy=None))
    recipe = Compose(steps, lazy=None)
    return Adapted(data, translate.with_context(recipe, seeds_own_steps) if is_monai else recipe, is_monai)


def run_as_before(step: Any, value: Any) -> Any:
    """One of the user's steps, on a sample or on the list of its crops."""
    return [step(crop) for crop in value] if isinstance(value, list) else step(value)


def item_as_before(source: Source, index: int, run: Callable[[Any, Any], Any] = run_as_before) -> Any:
    """Built from its files by the user's own steps, each of which goes through `run`."""
    item = detached(source.data[index])
    for key, steps in source.recipes.items():
        value = item if key is None else item[key]
        for step in steps:
            value = run(step, value)
        item = value if key is None else {**item, key: value}
    return packed(tuple, item) if source.as_tuple else item
