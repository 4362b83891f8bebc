"""Recipes in array form, one for each part of a sample, as one recipe over keys."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from numbers import Real
from typing import Any

from gpuload import transforms as T
from gpuload.cache.fingerprint import digest
from gpuload.interop.origins import originals_of, standing_for
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.items import Key
from gpuload.primitives.trace import Trace
from gpuload.transforms.base import ArrayTransform, Transform
from gpuload.transforms.compose import place
from gpuload.transforms.own import OwnStep

# Their dict forms draw anew for each key, while two array forms with one seed draw alike.
_DRAW_FOR_EACH_KEY = (T.RandCoarseDropout, T.RandCoarseShuffle, T.RandRicianNoise, T.RandSimulateLowResolution)


class KeyedStep(OwnStep):
    """With a `key`, the function gets only that value of the sample."""

    key: Key = None

    def on_part(self, function: Callable[[Any], Any], item: Any) -> Any:
        if self.key is None:
            return super().on_part(function, item)
        return {**item, self.key: self._checked(function(item[self.key]))}


class AsTuple(Transform):
    """The last step of a recipe whose samples went through as dicts of their positions."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {}

    @property
    def takes_mask(self) -> bool:
        return False

    def written_keys(self) -> frozenset[Key]:
        return frozenset()

    def lower(self, trace: Trace) -> None:
        trace.form = tuple


def _on_keys(steps: Mapping[Key, Any]) -> Any:
    """The dict form of one class of step. It draws once for all keys."""
    (key, first), *others = steps.items()
    form = getattr(T, f"{first.name}d", None) if isinstance(first, ArrayTransform) else None
    if form is None or any(type(step) is not type(first) for _, step in others):
        raise Unsupported(f"{' and '.join(step.name for step in steps.values())} cannot be run on parts of a sample")
    if others and isinstance(first, _DRAW_FOR_EACH_KEY) and not isinstance(getattr(first, "fill_value", None), Real):
        raise Unsupported(f"{first.name} would draw differently for the image and its mask")
    accepted, usual = inspect.signature(form).parameters, inspect.signature(type(first)).parameters
    arguments: dict[str, Any] = {"source_key": key} if "source_key" in accepted else {}
    if form is T.CropForegroundd:
        arguments |= {"start_coord_key": None, "end_coord_key": None}
    for name, value in first.arguments.items():
        each = [step.arguments[name] for step in steps.values()]
        if name in form.per_key:
            arguments[name] = each
        elif len(set(map(digest, each))) > 1:
            raise Unsupported(f"the image and its mask give {first.name} different values for {name}")
        elif name in accepted:
            arguments[name] = value
        elif digest(value) != digest(usual[name].default):
            raise Unsupported(f"{first.name} is given {name}")
    if not arguments.get("image_only", True) or arguments.get("num_samples"):
        raise Unsupported(f"{first.name} gives more than one image")
    try:
        built = form(tuple(steps), **arguments)
    except (TypeError, ValueError) as error:
        raise Unsupported(str(error)) from None
    return standing_for(built, {k: original for k, step in steps.items() for original in originals_of(step).values()})


def _keyed(entry: Any, key: Key) -> Any:
    if isinstance(entry, T.Compose):
        return entry.holding([_keyed(inner, key) for inner in entry.transforms])
    [(_, step, _)] = place(entry, (), False)
    if not isinstance(step, OwnStep):
        return _on_keys({key: step})
    if step.is_batched:
        raise Unsupported(f"{step.name} takes whole batches")
    own = copy.copy(step) if isinstance(step, KeyedStep) else KeyedStep(step.function)
    own.key = key
    return own


def merged(recipes: Mapping[Key, T.Compose], drawing: Mapping[Key, Sequence[int]]) -> list[Any]:
    """`drawing` are the indices of the steps that MONAI seeds alike in all recipes: the nth of each shares a draw."""
    done, steps = dict.fromkeys(recipes, 0), list[Any]()

    def run_up_to(ends: Mapping[Key, int]) -> None:
        for key, end in ends.items():
            steps.extend(_keyed(entry, key) for entry in recipes[key].transforms[done[key] : end])
            done[key] = end

    # What may be cached of one part must not end up behind a random step of another.
    cacheable = {key: _cacheable(recipe, drawing[key]) for key, recipe in recipes.items()}
    run_up_to(cacheable)
    for indices in zip_longest(*drawing.values()):
        together = {key: index for key, index in zip(drawing, indices, strict=True) if index is not None}
        if len(together) > 1:
            run_up_to(together)
            entries = {key: recipes[key].transforms[index] for key, index in together.items()}
            steps.append(_on_keys(entries))
            done |= {key: index + 1 for key, index in together.items()}
    run_up_to({key: len(recipe.transforms) for key, recipe in recipes.items()})
    return steps


def _cacheable(recipe: T.Compose, drawing: Sequence[int]) -> int:
    stops = [position[0] for position, step, _ in recipe.placed() if not step.is_cacheable]
    return min([*stops, *drawing, len(recipe.transforms)])
