"""The user's functions in one recipe, and the steps that stand for them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuload.primitives.items import Sample
from gpuload.primitives.program import Position
from gpuload.primitives.steps import Placed, Step, borrowed, run_samples
from gpuload.primitives.tags import tags_in
from gpuload.primitives.volume import Setting
from gpuload.transforms.bodies import Body, body_of
from gpuload.transforms.fusing.given import AsVolumes
from gpuload.transforms.fusing.step import Fused
from gpuload.transforms.fusing.translations import Translations

# A data list may begin with a file that is missing or damaged.
_MOST_TRIES = 3


def _does_the_same(body: Body, other: Body) -> bool:
    """A chance may change freely, unless it was 1: then nobody has checked that the step can leave rows out."""
    chances = [one.prob if one.prob in (None, 1) else 0 for one in (body, other)]
    return (body.calls, body.allow_missing_keys, chances[0]) == (other.calls, other.allow_missing_keys, chances[1])


class Functions:
    """Finds the functions among the `original` steps. What an `earlier` recipe has learnt of the same ones is kept.

    `data` is the list that the recipe runs on, from which a sample is built again when a function must see it.
    With a `fixed_head`, that many steps stay as they are, and no later one is cached.
    """

    data: Sequence[Any]
    _setting: Setting

    def __init__(
        self, original: Sequence[Placed], earlier: Functions | None = None, fixed_head: int | None = None
    ) -> None:
        self.original, self.fixed_head = list(original), fixed_head
        self._functions: dict[Position, Translations] = {}
        self._bodies: dict[Position, Body] = {}
        self._frozen: set[Position] = set()
        self._steps: dict[Position, Step] = {}
        is_head = True
        for position, step, _ in original:
            is_head &= step.is_cacheable
            # A function that is marked, and so cached, runs once for each sample. Reading it would gain little.
            if (body := body_of(step)) is None or (is_head and (body.is_marked or fixed_head is not None)):
                continue
            known = earlier._functions.get(position) if earlier else None
            self._functions[position] = (
                known if known and _does_the_same(known.body, body) else Translations(body, step.name)
            )
            self._bodies[position] = body
            self._frozen |= {position} if is_head else set()

    def __bool__(self) -> bool:
        return bool(self._functions)

    def read(self, data: Sequence[Any], setting: Setting) -> None:
        """Decides which functions become kernels, by building a sample. Call it on the training loop's thread."""
        self.data, self._setting = data, replace(setting, keeps_geometry=True, keeps_details=False)
        for position, function in self._functions.items():
            function.use(self._bodies[position])
            function.rehearse = self._rehearse
            loads_later = any(at > position and step.preparation() is not None for at, step, _ in self.original)
            if loads_later and self._bodies[position].calls[0].on_item:
                function.give_up("may choose the files that a later step loads, whose changes the cache would not see")
        fault = "the list is empty"
        for index in range(min(len(data), _MOST_TRIES)):
            if not all(function.is_decided for function in self._functions.values()):
                fault = self._rehearse(index, 0, setting) or fault
        for function in self._functions.values():
            if not function.is_decided:
                function.give_up(f"could not be tried on a sample ({fault})")

    def _step(self, placed: Placed) -> Step:
        position, original, _ = placed
        step, function = self._steps.get(position), self._functions.get(position)
        if function is None:
            return original
        if step is None or (isinstance(step, Fused) and step.is_outdated):
            if function.refusal is None:
                step = Fused(original, function, position in self._frozen)
            else:
                step = copy.copy(original)  # the original may serve other datasets too
                object.__setattr__(step, "refusal", function.refusal)
            self._steps[position] = step
        return step

    def steps(self) -> list[Placed]:
        """The recipe as it stands. Each step stays the same object for as long as it is good."""
        return [placed._replace(step=self._step(placed)) for placed in self.original]

    def _rehearse(self, index: int, seed: int, met_in: Setting) -> str | None:
        """Returns any fault in words. It is raised when the sample is really built."""
        try:
            self._run(index, seed, replace(self._setting, device=met_in.device, own_code=met_in.own_code))
        except Exception as error:
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        finally:
            self._keep_shared_memory()
        return None

    def _keep_shared_memory(self) -> None:
        """Kernels give each key an image of its own, so only Python can show a write into one key in another."""
        for position, function in self._functions.items():
            later = [self._functions.get(at) for at, step, _ in self.original if at > position and step.fallback]
            if function.shares_memory and any(other is None or other.may_write_in_place for other in later):
                function.give_up("lets two keys share memory, which a later step may write into")
                for other in filter(None, later):
                    other.give_up("may write into memory that two keys share")

    def _run(self, index: int, seed: int, setting: Setting) -> None:
        item, waiting = self.data[index], list[Placed]()
        samples = [Sample(item, 0, index, seed, seed, tags_in(item))]
        for placed in self.original:
            if (function := self._functions.get(placed.position)) is not None and function.refusal is None:
                if python := next((step for _, step, _ in waiting if step.fallback and not step.is_cacheable), None):
                    function.give_up(f"comes after {python.name}, which runs in Python")  # which may not run twice
                else:
                    steps = [*waiting, placed._replace(step=AsVolumes())]
                    samples, waiting = run_samples(borrowed(samples, steps), steps, setting), []
                    for sample in samples:
                        if function.refusal is None:
                            function.study(sample, placed, setting)
            waiting.append(placed._replace(step=self._step(placed)))
