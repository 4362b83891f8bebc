"""A step of a MONAI recipe that runs as it is."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import monai.transforms as M

from gpuload.core.draws import Draws, derive
from gpuload.core.errors import DataError
from gpuload.interop.array_recipes import KeyedStep
from gpuload.interop.monai.arguments import is_monai_class
from gpuload.interop.monai.meta_tensors import MetaTensors, from_meta_tensors
from gpuload.interop.monai.operations import LAMBDAS
from gpuload.interop.protocol import leaves_of
from gpuload.primitives.downloads import where_the_script_had_them
from gpuload.primitives.items import Key, Sample
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting
from gpuload.transforms.bodies import Body, Call, Written
from gpuload.transforms.own import marks_of, unmarked, with_refusal


@contextmanager
def _seeded(transform: Any, seed: int) -> Iterator[None]:
    """Puts the generators back afterwards, since the loader takes a new one for a sign that the user has seeded it."""
    before = [(leaf, leaf.R) for leaf in leaves_of(transform) if isinstance(leaf, M.Randomizable)]
    transform.set_random_state(seed)
    try:
        yield
    finally:
        for leaf, generator in before:
            leaf.R = generator


class Fallback(KeyedStep):
    """A step that gets what it got under MONAI: MetaTensors on the CPU, unless the script had made them otherwise.

    With `is_seeded`, the loader seeds it for each sample, as a worker process would have seeded it for each epoch.
    While a kernel runs in its place, `fused` says what that writes.
    """

    context: MetaTensors
    fused: Mapping[Key, Written] | None = None
    precedes_crops = False
    wants_cpu = True
    _was_fused = False

    def __init__(
        self, function: Callable[..., Any], reason: str, is_cacheable: bool, is_thread_safe: bool = False
    ) -> None:
        super().__init__(function)
        self._reason, self._is_cacheable, self._is_thread_safe = reason, is_cacheable, is_thread_safe
        self.is_seeded = is_monai_class(type(function))
        self.context = MetaTensors([])

    @property
    def is_cacheable(self) -> bool:
        return self._is_cacheable

    @property
    def is_thread_safe(self) -> bool:
        return self._is_thread_safe

    @property
    def fallback(self) -> str:
        return with_refusal(self._reason, self)

    def body(self) -> Body | None:
        theirs = unmarked(self.function)
        if type(theirs) not in LAMBDAS:
            is_monais = type(theirs).__module__.startswith("monai.")
            if is_monais or isinstance(theirs, M.RandomizableTrait | M.MultiSampleTrait):
                return None
            return Body((self._on_item(theirs),), self, "deterministic" in marks_of(self.function), notify=self._notice)
        is_keyed, prob = isinstance(theirs, M.Lambdad), getattr(theirs, "prob", None)
        functions = theirs.func if is_keyed else [theirs.func]
        if None in functions or (is_keyed and self.key is not None):
            return None
        calls = (self._on_item(unmarked(theirs.func)),)
        if is_keyed:  # RandLambdad takes the name of a key for True
            targets = theirs.overwrite if prob is None else map(bool, theirs.overwrite)
            calls = tuple(map(Call.on_key, map(unmarked, functions), theirs.keys, targets))  # type: ignore[assignment]
        is_marked = any("deterministic" in marks_of(marked) for marked in (self.function, *functions))
        allows_missing = is_keyed and theirs.allow_missing_keys
        surely = self if prob is None else self._surely(theirs)
        return Body(calls, surely, is_marked, prob, allows_missing, type(theirs) is M.RandLambdad, self._notice)

    def _on_item(self, function: Callable[[Any], Any]) -> Call:
        return Call(function, self.key, self.key, on_item=self.key is None)

    def _surely(self, theirs: Any) -> Fallback:
        """It is seeded, so that it takes no number from the user's generator."""
        step, certain = copy.copy(self), copy.copy(theirs)
        step.function, step.is_seeded, certain.prob = certain, True, 1.0
        return step

    def _notice(self, written: Mapping[Key, Written] | None) -> None:
        self.fused = written
        self._was_fused |= written is not None

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        given, crop, samples = [], 0, where_the_script_had_them(samples)
        for before, sample in zip([None, *samples], samples, strict=False):
            crop = crop + 1 if before is not None and before.slot == sample.slot else 0
            # The position is mixed in here, because `call` does not know it.
            seed = int(Draws(derive(sample.seed), placed.position).bits("own")[0][0])
            given.append(sample._replace(item=self.context.item(sample, crop, placed.position), seed=seed))
        results = []
        for sample in super().run(given, placed, setting):
            name = setting.describe(sample.sample)
            item, known = from_meta_tensors(sample.item, sample.known, placed.position, self.is_cacheable, name)
            results.append(sample._replace(item=item, known=known))
        if self._was_fused and len(results) == len(samples):  # later steps go on drawing as they did after the kernel
            return [result._replace(seed=sample.seed) for result, sample in zip(results, samples, strict=True)]
        return results

    def call(self, sample: Sample) -> Any:
        function = unmarked(self.function)
        is_seeded = self.is_seeded and isinstance(function, M.Randomizable)
        with _seeded(function, sample.seed % 2**32) if is_seeded else nullcontext():
            if isinstance(function, M.LazyTrait) and not hasattr(function, "transforms"):
                function = partial(function, lazy=False)  # as the Compose around it would call it
            return self.on_part(function, sample.item)

    def samples_from(self, result: Any, sample: Sample, placed: Placed, setting: Setting) -> list[Sample]:
        gives_crops = isinstance(result, list) and not isinstance(sample.item, list)
        if gives_crops and not setting.is_strict and (sample.is_crop or self.precedes_crops):
            cause = f"{self.name} gives a list beside another step that does, which MONAI keeps as lists of lists"
            raise DataError(cause, setting.describe(sample.sample))
        return super().samples_from(result, sample, placed, setting)
