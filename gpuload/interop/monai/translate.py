"""MONAI's transforms become gpuload's. Whatever would not do the same stays as it is, in a Fallback."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import monai.transforms as M
import numpy as np
import torch
from monai.transforms.traits import RandomizableTrait, ReduceTrait

from gpuload import transforms as T
from gpuload.interop.monai import conversions, lazy, meta_dicts, readers, relabel
from gpuload.interop.monai.arguments import (
    arguments_of,
    defaults_of,
    is_default,
    is_monai_class,
    makes_list,
    parts_of,
    require_untouched,
)
from gpuload.interop.monai.fallback import Fallback
from gpuload.interop.monai.meta_tensors import MetaTensors
from gpuload.interop.origins import originals_of, standing_for
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.items import Key, is_image
from gpuload.transforms.base import DictForm, Transform
from gpuload.transforms.own import Marked, OwnStep, marks_of

_RUNS_YOUR_FUNCTION = (M.Lambda, M.Lambdad)
# These also take what is no image, such as a class number.
_TAKE_ANYTHING = (
    *(M.CopyItemsd, M.DeleteItemsd, M.EnsureTyped, M.Identityd, M.LoadImaged),
    *(M.RandIdentity, M.SelectItemsd, M.ToNumpyd, M.ToTensord),
)
_NEED_THE_AFFINE = (M.Orientation, M.Orientationd, M.ResampleToMatch, M.ResampleToMatchd, M.Spacing, M.Spacingd)
# Only these move an image to their `device`. The warps build their grid there, and leave the image where it was.
_MOVE_TO_DEVICE = (M.EnsureType, M.EnsureTyped, M.ToDevice, M.ToDeviced, M.ToTensor, M.ToTensord)
_NEED_USUAL_CONVENTIONS = (M.EnsureChannelFirst, M.EnsureChannelFirstd, M.Orientation, M.Orientationd)


def entries_of(transform: Any, is_cached: bool = False) -> tuple[Any, ...]:
    """The steps of a Compose that does no more than run them in turn. Anything else is one step.

    Lazy steps that end in one resample are one step too. Where the dataset `is_cached`, its cache ends such a run.
    """
    if type(transform) is M.Compose and not _special_option(transform):
        return lazy.in_runs(transform, cached_by_monai(transform.transforms) if is_cached else None)
    return () if transform is None else (transform,)


def _special_option(compose: Any) -> str | None:
    """Why its steps cannot be taken one by one."""
    for name, usual in (("map_items", True), ("unpack_items", False), ("log_stats", False)):
        if getattr(compose, name) != usual:
            return f"it is given {name}={getattr(compose, name)!r}"
    inside = list(all_in(compose))
    if compose.lazy is not False and any(isinstance(entry, M.ApplyPendingd) for entry in inside):
        return "it resamples some of its lazy keys before the others"
    return "it holds a step that joins crops" if any(isinstance(entry, ReduceTrait) for entry in inside) else None


def all_in(transform: Any) -> list[Any]:
    if not isinstance(transform, M.Compose):
        return [transform]
    return [transform, *(inner for entry in transform.transforms for inner in all_in(entry))]


def gives_crops(transform: Any) -> bool:
    return any(map(makes_list, all_in(transform)))


def cached_by_monai(entries: Sequence[Any]) -> int:
    """How many of the first steps its caching datasets would store the result of."""
    stops = (lazy.is_random(entry) or not isinstance(entry, M.Transform) for entry in entries)
    return next((index for index, stop in enumerate(stops) if stop), len(entries))


def _counterpart(kind: type) -> Any:
    if kind in (M.FromMetaTensord, M.ToMetaTensord):
        return getattr(conversions, kind.__name__)
    return getattr(meta_dicts if kind in (M.LoadImaged, M.Spacingd) else T, kind.__name__, None)


def _form_of(step: Transform) -> Any:
    """The array form that does a step's work."""
    return next(iter(step.steps.values())) if isinstance(step, DictForm) else step


def _loader_in(transform: Any) -> Any:
    if not isinstance(transform, M.LoadImage | M.LoadImaged):
        return None
    return next((part for part in parts_of(transform) if isinstance(part, M.LoadImage)), None)


def _is_known_to_repeat(transform: Any) -> bool:
    """Whether gpuload knows this transform of MONAI's to be deterministic, though it cannot translate an argument."""
    kind = type(transform)
    if not is_monai_class(kind) or _counterpart(kind) is None or isinstance(transform, RandomizableTrait):
        return False
    parts, loader = list(parts_of(transform)), _loader_in(transform)
    values = (value for part in parts for value in vars(part).values())
    held = (entry for value in values for entry in (value if isinstance(value, list | tuple) else [value]))
    has_own_code = any(callable(entry) and not isinstance(entry, type | M.Transform) for entry in held)
    exact = all(is_monai_class(type(part)) for part in parts)
    return exact and not has_own_code and (loader is None or readers.reads_predictably(loader))


def _marks_on(entry: Any) -> frozenset[str]:
    """A Lambda, which does nothing but call its functions, has the marks that all of them have."""
    if type(entry) not in (M.Lambda, M.Lambdad):
        return marks_of(entry)
    return frozenset.intersection(*map(marks_of, entry.func if type(entry) is M.Lambdad else [entry.func]))


def _only_reads(entry: Any) -> bool:
    """Whether it loads files with MONAI's own readers, which MONAI's CacheDataset runs on threads too."""
    loader = entry._loader if type(entry) is M.LoadImaged else entry
    return type(loader) is M.LoadImage and all(type(r).__module__.startswith("monai.") for r in loader.readers)


class _Translator:
    """Goes through a recipe in order, keeping track of what is known about the samples at each step."""

    def __init__(self, data: Sequence[Any], threads: bool, has_own_steps: bool) -> None:
        self._caches_on_threads, self._has_own_steps = threads, has_own_steps
        # Reading an item of any other sequence may be slow, or random.
        self._items = data if isinstance(data, list | tuple | np.ndarray) else None
        first = data[0] if self._items is not None and len(data) else {}
        self._not_images = {key for key, value in _by_key(first).items() if _is_no_image(value)}
        self._has_own_conventions = False
        self._without_affine: set[Key] = set()

    def step(self, entry: Any, is_cached: bool = False) -> Any:
        if isinstance(entry, T.Compose):
            return entry.holding([self.step(inner) for inner in entry.transforms])
        if isinstance(entry, Transform | OwnStep) or "batched" in marks_of(entry):
            return entry
        try:
            return self._translated(entry)
        except Unsupported as reason:
            loader = _loader_in(entry)
            self._has_own_conventions |= loader is not None and readers.has_own_conventions(loader)
            marks = _marks_on(entry)
            repeats = is_cached or "deterministic" in marks or _is_known_to_repeat(entry)
            is_thread_safe = "threads" in marks or (is_cached and self._caches_on_threads) or _only_reads(entry)
            return Fallback(entry, str(reason), repeats and not gives_crops(entry), is_thread_safe)

    def _translated(self, entry: Any) -> Transform:
        kind = type(entry)
        if isinstance(entry, lazy.LazyRun):
            return lazy.translated_run(entry, self._translated)
        if relabel.is_relabeld(kind):
            self._require_usual_input(entry, entry.keys)
            return standing_for(relabel.translated(entry), dict.fromkeys(entry.keys, entry))
        if isinstance(entry, Marked) or not is_monai_class(kind):
            raise Unsupported("your own step, called once for each sample")
        if isinstance(entry, M.Compose):
            return self._composed(entry)
        if isinstance(entry, _RUNS_YOUR_FUNCTION):
            raise Unsupported("it calls your own function")
        if (ours := _counterpart(kind)) is None:
            raise Unsupported("gpuload has no such transform")
        if kind is M.ToTensord and not entry.converter.track_meta:
            ours = conversions.ToTensord
        require_untouched(entry)
        keys = entry.keys if isinstance(entry, M.MapTransform) else (None,)
        self._require_usual_input(entry, keys)
        try:
            step: Transform = ours(**self._arguments(entry, ours))
        except (TypeError, ValueError) as error:
            raise Unsupported(str(error)) from None
        if step.arguments.get("track_meta") is False or getattr(_form_of(step), "gives_numpy", False):
            self._without_affine.update(keys)
        elif isinstance(entry, M.ToMetaTensord | M.LoadImaged):
            self._without_affine.difference_update(keys)
        return standing_for(step, dict.fromkeys(keys, entry))

    def _require_usual_input(self, entry: Any, keys: Sequence[Key]) -> None:
        if (loader := _loader_in(entry)) is not None:
            if type(entry) is M.LoadImage and not loader.image_only:
                raise Unsupported("it gives the image and its metadata as a pair")
            for key in keys:
                values = self._values(key, getattr(entry, "allow_missing_keys", False))
                readers.require_same_reading(loader, values, self._has_own_steps)
        if not isinstance(entry, _TAKE_ANYTHING) and self._not_images.intersection(keys):
            raise Unsupported("it is given a value that is no image")
        if isinstance(entry, _NEED_THE_AFFINE) and self._without_affine.intersection(keys):
            raise Unsupported("a step before it has dropped the image's affine, which gpuload would still go by")
        if isinstance(entry, _NEED_USUAL_CONVENTIONS) and self._has_own_conventions:
            raise Unsupported("the reader before it has conventions of its own")

    def _values(self, key: Key, may_be_missing: bool) -> list[Any] | None:
        if self._items is None:
            return None
        found = [values[key] for item in self._items if key in (values := _by_key(item))]
        return found if found or may_be_missing or not len(self._items) else None

    def _arguments(self, entry: Any, ours: type) -> dict[str, Any]:
        usual, accepted, arguments = defaults_of(type(entry)), defaults_of(ours), {}
        for name, value in arguments_of(entry).items():
            if name == "select_fn" and value is not usual[name]:
                raise Unsupported("its select_fn is your own")
            is_moot = name not in accepted and name in usual and is_default(value, usual[name])
            is_moot |= name == "device" and not isinstance(entry, _MOVE_TO_DEVICE)
            # No step of a translated Compose is lazy, whatever its own argument says.
            if not is_moot and name not in ("lazy", "select_fn"):
                arguments[name] = value
        return arguments

    def _composed(self, compose: Any) -> Transform:
        if reason := _special_option(compose):
            raise Unsupported(reason)
        if any(isinstance(entry, lazy.LazyRun) for entry in lazy.in_runs(compose)):
            raise Unsupported("it is lazy, and inside another Compose or a choice")
        steps = [self.step(entry) for entry in compose.transforms]
        if type(compose) is M.Compose:
            return T.Compose(steps)
        if kept := [step for _, step, _ in T.Compose(steps).placed() if step.fallback]:
            raise Unsupported(f"it holds {kept[0].name} ({kept[0].fallback})")
        try:
            return standing_for(_branching(compose, steps), {None: compose})
        except ValueError as error:
            raise Unsupported(str(error)) from None


def _branching(compose: Any, steps: list[Any]) -> Transform:
    if type(compose) is M.RandomOrder:
        return T.RandomOrder(steps)
    weights = None if compose.weights is None else [float(weight) for weight in compose.weights]
    if type(compose) is M.OneOf:
        return T.OneOf(steps, weights)
    counts = compose.min_num_transforms, compose.max_num_transforms
    return T.SomeOf(steps, num_transforms=counts, replace=compose.replace, weights=weights)


def _by_key(item: Any) -> Mapping[Key, Any]:
    return item if isinstance(item, Mapping) else {None: item[0] if isinstance(item, tuple) and item else item}


def _is_no_image(value: Any) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return not is_image(value) and getattr(value.dtype, "kind", "") not in ("U", "O")
    return isinstance(value[0] if isinstance(value, list | tuple) and value else value, int | float | np.number)


def translated(transform: Any, data: Sequence[Any], cached: int = 0, threads: bool = False) -> T.Compose:
    """The first `cached` steps count as deterministic, even unknown ones, and with `threads` as thread-safe too."""
    if type(transform) is T.Compose:
        return transform.holding(translated(transform.transforms, data, cached, threads).transforms)
    entries = transform if isinstance(transform, list | tuple) else entries_of(transform)
    steps = [step for entry in entries for step in all_in(entry) if not isinstance(step, Transform)]
    has_own_steps = any(not is_monai_class(type(step)) or isinstance(step, _RUNS_YOUR_FUNCTION) for step in steps)
    translator = _Translator(data, threads, has_own_steps)
    return T.Compose([translator.step(entry, index < cached) for index, entry in enumerate(entries)], lazy=None)


def with_context(recipe: T.Compose, seeds_own_steps: bool = False) -> T.Compose:
    """Tells the fallbacks of a finished recipe about the steps around them."""
    steps = recipe.placed()
    context = MetaTensors(steps)
    for (_, step, _), later in ((placed, steps[index + 1 :]) for index, placed in enumerate(steps)):
        if isinstance(step, Fallback):
            step.precedes_crops = any(gives_crops(theirs) for p in later for theirs in originals_of(p.step).values())
    holders = [recipe]
    for holder in holders:
        holders += [entry for entry in holder.transforms if isinstance(entry, T.Compose)]
        for entry in holder.transforms:
            if isinstance(entry, Fallback | conversions.OnMetadata):
                entry.context = context
            if isinstance(entry, Fallback):
                entry.is_seeded |= seeds_own_steps
    return recipe
