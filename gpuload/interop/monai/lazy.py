"""MONAI's lazy resampling, with its values.

There, a run of lazy steps only multiplies up their matrices. One resample follows, which knows nothing of the steps'
modes, crops or pads: it blends linearly and repeats the edge, or copies and pads with zeros where whole voxels map to
whole voxels. Only the Compose's `overrides` change that.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import monai.transforms as M
import numpy as np
import torch
from monai.transforms.traits import LazyTrait, RandomizableTrait

from gpuload.core.dtypes import as_dtype
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.items import Key, column
from gpuload.primitives.program import Program
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.resample import Sampler, warp
from gpuload.primitives.source import source_below
from gpuload.primitives.structs import Array, Mask, Struct, i32
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import option
from gpuload.transforms.base import ArrayTransform, DictForm, Transform
from gpuload.transforms.compose import Compose
from gpuload.transforms.spatial.foreground import CropForeground
from gpuload.transforms.spatial.guided import GuidedCrop
from gpuload.transforms.spatial.spacing import own_affines

_WHOLE = 1e-3  # how far an entry of a matrix may lie from a whole number and still count as one
_INTERPOLATIONS = {"nearest": "Nearest", "bilinear": "Linear", "trilinear": "Linear", "linear": "Linear"}
# For a resample that blends, and for one that copies.
_PADDINGS = {
    "none": ("Border", "Zeros"),
    "zeros": ("Zeros", "Zeros"),
    "border": ("Border", "Border"),
    "reflection": ("Mirror<1>", "Mirror<0>"),
}
_SCOPE = Hidden((), "scope before a lazy run")


class LazyRun(M.Compose):  # type: ignore[misc]
    """Steps of a Compose that end in one resample. Called, it runs them as the Compose would have."""

    def __init__(self, compose: Any, steps: Sequence[Any]) -> None:
        self.__dict__.update(vars(compose), transforms=tuple(steps))  # Compose's own constructor would seed them anew

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LazyRun) and (self.transforms, self.overrides) == (other.transforms, other.overrides)

    def __hash__(self) -> int:
        return hash(self.transforms)


def is_random(entry: Any) -> bool:
    steps = entry.transforms if isinstance(entry, LazyRun) else [entry]
    return any(isinstance(step, RandomizableTrait) for step in steps)


def _is_lazy_within(step: Any) -> bool:
    return isinstance(step, M.Compose) and (step.lazy is not False or any(map(_is_lazy_within, step.transforms)))


def _eager(step: Any) -> Any:
    """The step as a Compose with lazy=False runs it. That argument overrules those of the Composes inside."""
    if not _is_lazy_within(step):
        return step
    eager = copy.copy(step)
    eager.lazy, eager.transforms = False, tuple(map(_eager, step.transforms))
    return eager


def in_runs(compose: Any, cut: int | None = None) -> tuple[Any, ...]:
    """Its steps, with each run of lazy ones as a LazyRun. A dataset's cache ends a run before the step `cut`."""
    if compose.lazy is False:
        return tuple(map(_eager, compose.transforms))
    entries: list[Any] = []
    for index, step in enumerate(compose.transforms):
        if not isinstance(step, LazyTrait) or not (step.lazy if compose.lazy is None else compose.lazy):
            entries.append(step)
        elif entries and isinstance(entries[-1], LazyRun) and not step.requires_current_data and index != cut:
            entries[-1] = LazyRun(compose, [*entries[-1].transforms, step])
        else:
            entries.append(LazyRun(compose, [step]))
    return tuple(entries)


def _held(key: Key) -> Hidden:
    return Hidden((), f"{key!r} before a lazy run")


class _Part(ArrayTransform):
    """One of the three steps around a run. The cache must hold all of the run or none, so they share `repeats`."""

    keys: tuple[Key, ...] | None  # None for transforms in array form
    repeats: bool

    @property
    def is_cacheable(self) -> bool:
        return self.repeats

    @property
    def takes_mask(self) -> bool:
        return False

    def written_keys(self) -> frozenset[Key] | None:
        return frozenset()

    def present(self, trace: Trace) -> list[Key]:
        return trace.image_keys() if self.keys is None else [key for key in self.keys if key in trace]


class KeepInput(_Part):
    """Keeps the images for the resample. A crop's start must reach the host, since it is a part of the matrix."""

    def lower(self, trace: Trace) -> None:
        scope = trace.scope
        for key in self.present(trace):
            trace[_held(key)] = trace[key]
        trace[_SCOPE] = column([(scope.program, scope.setting)] * scope.count)
        scope.setting = replace(scope.setting, keeps_geometry=True)


class DeferResampling(_Part):
    """From here on only the grids matter, so launches go to a program that never runs."""

    def lower(self, trace: Trace) -> None:
        scope = trace.scope
        scope.program = Program(scope.program.device, scope.program.batches, immediate=False)
        scope.setting = replace(scope.setting, is_dry_run=True)
        for key in self.present(trace):
            trace[key] = trace[key].but(may_have_nan=False)


def _copies(matrix: Array) -> Mask:
    """Whether each of (ndim, ndim + 1, rows) only shifts by whole voxels, flips and permutes."""
    whole = np.round(matrix)
    is_whole, linear = (np.abs(matrix - whole) <= _WHOLE).all(axis=(0, 1)), np.abs(whole[:, :-1])
    return np.asarray(is_whole & (linear.sum(axis=0) == 1).all(axis=0) & (linear.sum(axis=1) == 1).all(axis=0))


class ApplyPending(_Part):
    """Resamples each image that was kept onto the grid that the run has led to."""

    samplers: tuple[tuple[Sampler, Sampler], ...]  # for each key, one that blends and one that copies

    def written_keys(self) -> frozenset[Key] | None:
        return None if self.keys is None else frozenset(self.keys)

    def lower(self, trace: Trace) -> None:
        scope, kept = trace.scope, trace.values.pop(_SCOPE)
        scope.program, scope.setting = np.asarray(kept)[0]
        for key in self.present(trace):
            held = replace(trace[_held(key)], key=key)
            del trace.values[_held(key)]
            samplers = self.samplers[0 if self.keys is None else self.keys.index(key)]
            trace[key] = _resampled(held, trace[key], *samplers)


def _resampled(volume: Volume, target: Volume, blending: Sampler, copying: Sampler) -> Volume:
    matrix = np.linalg.solve(own_affines(volume), own_affines(target))[:, :-1].transpose(1, 2, 0)
    copies = _copies(matrix)
    if not copies.all() and blending.interpolation != "Nearest":
        volume = assert_finite(volume)
    if source_below(volume.node) is None:  # once for both warps
        volume = volume.stored()
    result = warp(volume, np.round(matrix), target.shape, copying) if copies.any() else None
    if result is None or not copies.all():
        copied, result = result, warp(volume, matrix, target.shape, blending)
        if copied is not None:
            result = result.changed(node=Struct("Choice", on=i32(copies), chosen=copied.node, otherwise=result.node))
    return replace(result, history=target.history, steps=result.steps | target.steps)


def _samplers(overrides: Mapping[str, Any] | None) -> tuple[Sampler, Sampler]:
    given = dict(overrides or {})
    try:
        interpolation = _INTERPOLATIONS[option("mode", given.pop("mode", None) or "bilinear", _INTERPOLATIONS)]
        blending, copying = _PADDINGS[option("padding_mode", given.pop("padding_mode", None), _PADDINGS)]
        dtype = as_dtype(given.pop("dtype", torch.float64))
    except (TypeError, ValueError) as error:
        raise Unsupported(f"in its overrides, {error}") from None
    if unknown := [name for name, value in given.items() if value or name not in ("align_corners", "device")]:
        raise Unsupported(f"it overrides {unknown[0]}")
    if dtype not in (torch.float32, torch.float64):
        raise Unsupported(f"it resamples in {dtype}")
    return Sampler(interpolation, blending, dtype == torch.float64), Sampler("Nearest", copying)


def translated_run(run: LazyRun, translate: Callable[[Any], Transform]) -> Compose:
    """`translate` gives gpuload's form of one of MONAI's steps, or raises Unsupported."""
    if any(isinstance(step, M.Compose) for step in run.transforms):
        raise Unsupported("a lazy Compose holds another")
    steps = [translate(step) for step in run.transforms]
    forms = [list(step.steps.values()) if isinstance(step, DictForm) else [step] for step in steps]
    if any(form.arguments.get(name) for each in forms for form in each for name in ("align_corners", "normalized")):
        raise Unsupported("a lazy step has align_corners or normalized")
    if not all(getattr(form, "image_only", True) and not getattr(form, "return_coords", False) for form, *_ in forms):
        raise Unsupported("a lazy step gives more than its image")
    first_reads, *later_read = (isinstance(form, GuidedCrop | CropForeground) for form, *_ in forms)
    if any(later_read):
        raise Unsupported("a lazy crop reads voxels that are not resampled yet")
    named = [step.keys for step in steps if isinstance(step, DictForm)]
    keys = tuple(dict.fromkeys(key for of_step in named for key in of_step)) or None
    overrides = run.overrides or {}
    samplers = tuple(map(_samplers, [overrides] if keys is None else map(overrides.get, keys)))
    repeats = all(step.is_cacheable for step in steps)
    steps.insert(int(first_reads), DeferResampling(keys, repeats))
    return Compose([KeepInput(keys, repeats), *steps, ApplyPending(keys, repeats, samplers)])
