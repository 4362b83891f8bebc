"""The user's own steps, which run as they are."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING
from itertools import chain
from typing import Any, TypeVar, overload

import numpy as np

from gpuload.core.draws import Draws, derive
from gpuload.core.memory import cores
from gpuload.core.stages import stage
from gpuload.core.threads import shared_map
from gpuload.primitives.collate import collate, decollate
from gpuload.primitives.items import Key, Known, Sample, image_keys, is_image, packed, unpacked
from gpuload.primitives.steps import Placed, Step, blamed
from gpuload.primitives.tags import tagged, tags_in
from gpuload.primitives.volume import Setting
from gpuload.transforms.bodies import Body, Call

Function = TypeVar("Function", bound=Callable[..., Any])
Version = int | str | None

_MARKS = "__gpuload_marks__"
# An ordinary attribute of a marked class, so it is part of the disk cache's key as the others are.
_VERSION = "_gpuload_version"


class Marked:
    """Wraps a callable, since the same one may serve elsewhere without the mark."""

    def __init__(self, function: Callable[..., Any], marks: frozenset[str], version: Version = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function: Callable[..., Any] = unmarked(function)
        self.version: Version = function.version if version is None and isinstance(function, Marked) else version
        setattr(self, _MARKS, marks)

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        return self.function(*arguments, **named)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # used as a decorator
            return name
        return Marked, (self.function, marks_of(self), self.version)


def unmarked(function: Any) -> Any:
    return function.function if isinstance(function, Marked) else function


def marks_of(function: object) -> frozenset[str]:
    """Any of "deterministic", "threads" and "batched". A subclass inherits none, since it may add randomness."""
    return vars(function if isinstance(function, Marked) else type(function)).get(_MARKS, frozenset())  # type: ignore[no-any-return]


def _mark(function: Function, marks: Sequence[str], version: Version = None) -> Function:
    if not callable(function):
        raise TypeError(f"gpuload.{marks[0]} takes a function, a callable object or a class of them, got {function!r}")
    if not isinstance(function, type):
        return Marked(function, marks_of(function).union(marks), version)  # type: ignore[return-value]
    setattr(function, _MARKS, vars(function).get(_MARKS, frozenset()).union(marks))
    if version is not None:
        setattr(function, _VERSION, version)
    return function


@overload
def deterministic(function: Function, *, threads: bool = False, version: Version = None) -> Function: ...
@overload
def deterministic(*, threads: bool = False, version: Version = None) -> Callable[[Function], Function]: ...
def deterministic(function: Any = MISSING, *, threads: bool = False, version: Version = None) -> Any:
    """Marks a step of your own as giving the same result every time, so that the result may be cached.

    With `threads`, several threads may be inside it at once. Change `version` when its results change for a reason
    that the disk cache cannot see, such as a file that it reads, and its entries are built again.
    """
    if not isinstance(version, int | str | None):
        raise TypeError(f"version must be a whole number or a text, got {version!r}")
    if function is MISSING:
        return functools.partial(deterministic, threads=threads, version=version)
    return _mark(function, ["deterministic", "threads"] if threads else ["deterministic"], version)


def batched(function: Function) -> Function:
    """Marks a step of your own as taking the whole collated batch, on the device, in place of one sample."""
    return _mark(function, ["batched"])


def name_of(function: object) -> str:
    function = unmarked(function)
    return str(getattr(function, "__name__", type(function).__name__))


def with_refusal(fallback: str, step: Step) -> str:
    return fallback if step.refusal is None else f"{fallback}: {step.refusal}"


def run_where(
    samples: list[Sample], drawn: Sequence[bool], run: Callable[[list[Sample]], list[Sample]]
) -> list[Sample]:
    """Passes the samples that are `drawn` through `run` together, and puts the results back in their places."""
    if all(drawn) or not any(drawn):
        return run(samples) if any(drawn) else samples
    # Crops share their sample's slot, so for the while each takes its place in the list as one.
    numbered = [sample._replace(slot=place) for place, sample in enumerate(samples)]
    results = run([sample for sample, hit in zip(numbered, drawn, strict=True) if hit])
    results += [sample for sample, hit in zip(numbered, drawn, strict=True) if not hit]
    return [sample._replace(slot=samples[sample.slot].slot) for sample in sorted(results, key=lambda s: s.slot)]


class OwnStep(Step):
    """Calls `function` on each sample. An image keeps its geometry by its key, and a new one gets it by its size."""

    _name: str | None = None

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self.function, self._name = function, name

    @property
    def name(self) -> str:
        return self._name or name_of(self.function)

    @property
    def is_batched(self) -> bool:
        return "batched" in marks_of(self.function)

    @property
    def is_cacheable(self) -> bool:
        return "deterministic" in marks_of(self.function) and not self.is_batched

    @property
    def lowers(self) -> bool:
        return False

    @property
    def fallback(self) -> str | None:
        return with_refusal(f"your own step, called once for each {'batch' if self.is_batched else 'sample'}", self)

    def body(self) -> Body | None:
        function = unmarked(self.function)
        if type(self) is not OwnStep or self.is_batched or isinstance(function, Step):
            return None
        return Body((Call(function, on_item=True),), self, self.is_cacheable)

    @property
    def is_thread_safe(self) -> bool:
        return "threads" in marks_of(self.function)

    def call(self, sample: Sample) -> Any:
        return self.on_part(self.function, tagged(sample))

    def on_part(self, function: Callable[[Any], Any], item: Any) -> Any:
        """As in MONAI, each image of a tuple goes through by itself."""
        form, values = unpacked(item)
        if form in (dict, None):
            return function(item)
        images = image_keys(values)
        return packed(form, {key: function(value) if key in images else value for key, value in values.items()})

    def call_on_batch(self, batch: Any, names: Callable[[], str], setting: Setting) -> Any:
        with (
            setting.own_code.held(self.is_thread_safe),
            blamed(self, names),
            stage("own step", self.name),
        ):
            return self._checked(self.function(batch))

    def _checked(self, result: Any) -> Any:
        if result is None:
            raise TypeError("the step returned None, and must return what it was given, changed or not")
        return result

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        if self.is_batched:
            batch = collate([sample.item for sample in samples], lambda row, _: setting.describe(samples[row].sample))
            batch = self.call_on_batch(batch, lambda: f"the batch with {setting.describe(samples[0].sample)}", setting)
            items = decollate(batch, len(samples))
            return [self.continued(sample, item) for sample, item in zip(samples, items, strict=True)]

        def results_of(sample: Sample) -> list[Sample]:
            name = functools.partial(setting.describe, sample.sample)
            with setting.own_code.held(self.is_thread_safe), blamed(self, name), stage("own step", self.name):
                return self.samples_from(self._checked(self.call(sample)), sample, placed, setting)

        return list(chain.from_iterable(shared_map(results_of, samples, self._threads_for(samples))))

    def _threads_for(self, samples: list[Sample]) -> int:
        """Tensors on a GPU stay with this thread, whose stream is the one that they are ready on."""
        if not self.is_thread_safe or len(samples) < 2:
            return 1
        return 1 if any(getattr(v, "is_cuda", False) for v in unpacked(samples[0].item)[1].values()) else cores()

    def samples_from(self, result: Any, sample: Sample, placed: Placed, setting: Setting) -> list[Sample]:
        """A list in return for one item is several crops of it, each of which draws on its own from here on."""
        if not isinstance(result, list) or isinstance(sample.item, list):
            return [self.continued(sample, result)]
        base = Draws(derive(sample.seed), placed.position).bits("crops")[0]
        keys = derive(base, range(len(result))).tolist()
        return [
            self.continued(sample, item)._replace(seed=key, is_crop=True)
            for item, key in zip(result, keys, strict=True)
        ]

    def continued(self, sample: Sample, item: Any) -> Sample:
        values = unpacked(item)[1]
        before: Mapping[Any, Any] = sample.known
        if None in before and None not in values:  # a bare image became the first of a tuple
            before = {0: before[None]}
        known = {key: of_image for key, of_image in before.items() if key in values} | tags_in(item)
        for key, value in values.items():
            if key not in known and is_image(value) and not hasattr(value, "affine"):
                known |= _geometry_for(key, value, sample)
        return sample._replace(item=item, known=known)


def _grid_of(image: Any, known: Known) -> tuple[int, ...]:
    """The lengths of the spatial axes, if `image` is laid out as `known` says."""
    shape = tuple(image.shape)
    return {"first": shape[1:], "last": shape[:-1], "none": shape}[known.traits.layout]


def _geometry_for(key: Key, image: Any, sample: Sample) -> dict[Key, Known]:
    """A new image lies where the sample's images of its size do, or a later Orientation would part it from them."""
    given = unpacked(sample.item)[1]
    alike = [
        known
        for name, known in sample.known.items()
        if is_image(given.get(name)) and _grid_of(given[name], known) == _grid_of(image, known)
    ]
    if not alike or not all(np.allclose(known.meta.affine, alike[0].meta.affine, atol=1e-3) for known in alike[1:]):
        return {}
    deliver = "numpy" if isinstance(image, np.ndarray) else None
    may_have_nan = any(known.traits.may_have_nan for known in alike)
    return {key: Known(alike[0].meta, alike[0].traits._replace(deliver=deliver, may_have_nan=may_have_nan))}
