"""The step that stands in a recipe for a function of the user's, for as long as its translations hold."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuload.primitives.channels import Diverges
from gpuload.primitives.items import Key
from gpuload.primitives.steps import Step, StepChanged
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.transforms.fusing import outcome
from gpuload.transforms.fusing.given import Given
from gpuload.transforms.fusing.terms import Refused
from gpuload.transforms.fusing.translations import Served, Translations


class Fused(Step):
    """Runs `original` as part of a kernel. Rows that no checked translation serves raise StepChanged.

    An original that `is_frozen` was in the cache's head already, so no change in its variables would have reached it.
    """

    # Part of the disk cache's key. Raise it when a change alters what a formula gives.
    version = 1

    def __init__(self, original: Step, translations: Translations, is_frozen: bool) -> None:
        self.original, self.translations, self._is_frozen = original, translations, is_frozen
        self._is_cacheable = self._may_be_cached()

    def _may_be_cached(self) -> bool:
        """A function whose variables have changed once may be on a schedule, so it leaves the cache for good."""
        return self.translations.body.prob is None and (self._is_frozen or not self.translations.changes)

    @property
    def is_outdated(self) -> bool:
        """Whether the recipe must be cut again, with another step in this one's place."""
        return self.translations.refusal is not None or self._is_cacheable != self._may_be_cached()

    @property
    def name(self) -> str:
        return self.original.name

    @property
    def arguments(self) -> dict[str, Any]:
        return {"original": self.original, "read_as": self.translations.described}

    @property
    def is_cacheable(self) -> bool:
        return self._is_cacheable

    @property
    def may_change(self) -> bool:
        return self.translations.reads_variables and not self._is_frozen

    def state(self) -> object:
        self.translations.look_again()
        return self.translations.changes

    def written_keys(self) -> frozenset[Key] | None:
        calls = self.translations.body.calls
        return None if calls[0].on_item else frozenset(key for call in calls for key in (call.key, call.target))

    def may_remove_nan(self) -> bool:
        return True

    def _settle(self, given: Given, row: int, rehearse: Callable[[], object]) -> None:
        translations = self.translations
        if translations.refusal is None:
            rehearse()
        try:
            with translations.lock:
                if translations.refusal is None and not translations.serving(given, given.sketch(row)):
                    raise Refused("met a sample that could not be built again, to compare it")
        except Refused as reason:
            translations.give_up(reason)

    def _served(self, trace: Trace) -> tuple[Given, list[Served], Array]:
        translations, scope, served = self.translations, trace.scope, []
        if self._is_frozen:  # nobody asks for its state, and Python would use the variables as they are now
            translations.look_again()
        if self.is_outdated:
            raise StepChanged(lambda: None)
        given = Given.of(trace, translations.body, translations.looked_at)
        rows, places = given.distinct_rows()
        for row in rows:
            if (found := translations.serving(given, given.sketch(row))) is None:
                sample, seed = int(scope.rows.sample[row]), int(scope.rows.sample_seeds[row])
                rehearse = partial(translations.rehearse, sample, seed, scope.setting)
                raise StepChanged(partial(self._settle, given, row, rehearse))
            served.append(found)
        return given, served, places

    def lower(self, trace: Trace) -> None:
        try:
            with self.translations.lock:
                given, served, places = self._served(trace)
        except Refused as reason:
            raise StepChanged(partial(self.translations.give_up, str(reason))) from None
        found, prob = served[0][0], self.translations.body.prob
        if any(other is not found for other, _ in served):
            raise Diverges([id(served[place][0]) for place in places])
        numbers = np.array([numbers for _, numbers in served], float).T[:, places]
        with trace.scope.only(None if prob is None else trace.draws.bernoulli(prob)):
            outcome.apply(trace, found, numbers, given.keys)
            for key, _ in found.looks if prob is not None else ():
                trace[key] = trace.raw(key).noted()
