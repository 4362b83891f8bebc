"""The translations of one step's functions: which sample each serves, and whether they still hold."""

from __future__ import annotations

import threading
import types
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import numpy as np

from gpuload.primitives.items import Key, Sample
from gpuload.primitives.program import Program
from gpuload.primitives.steps import Placed
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Setting
from gpuload.transforms.bodies import Body, Written
from gpuload.transforms.fusing import checking, translation
from gpuload.transforms.fusing.dynamo import Example, Match, Reader, Reading
from gpuload.transforms.fusing.given import Given
from gpuload.transforms.fusing.outcome import Outcome
from gpuload.transforms.fusing.terms import Refused
from gpuload.transforms.fusing.translation import Sketch, Translation
from gpuload.transforms.own import name_of

# Each costs a few tenths of a second and a sample built twice. A function that keeps needing more stays Python.
MOST_TRANSLATIONS = 16
_LIBRARIES = ("math", "numpy", "torch")

Served = tuple[Outcome, list[float]]
# What one comparison with the function vouches for: a reading, a kind of sample, and the translation for those.
_Case = tuple[Reading, Hashable, Translation]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _may_read_variables(function: Any) -> bool:
    """False for a plain function that names nothing outside itself but torch, NumPy and math."""
    if not isinstance(function, types.FunctionType):
        return not isinstance(function, types.BuiltinFunctionType | np.ufunc)
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__:
        return True
    named = (function.__globals__[name] for name in _names_in(function.__code__) if name in function.__globals__)
    return not all(isinstance(v, types.ModuleType) and v.__name__.partition(".")[0] in _LIBRARIES for v in named)


class Translations:
    """They use the variables last seen, until `look_again` finds others. `changes` counts how often it has.

    Once there is a `refusal`, the step must run as Python. Only `study` runs Dynamo or the user's code.
    """

    # It takes a sample's index and seed, and the setting in which it was met, and brings that sample to `study`.
    rehearse: Callable[[int, int, Setting], object]

    def __init__(self, body: Body, name: str) -> None:
        self.body, self._name = body, name
        self.reads_variables = any(_may_read_variables(call.function) for call in body.calls)
        self.changes = 0
        self.refusal: str | None = None
        self.looked_at: set[Key] = set()
        self.written: dict[Key, Written] | None = None
        self.described: Any = None
        self.lock = threading.RLock()
        self._reader: Reader | None = None
        # An example for each reading, and the numbers that the functions then found outside the sample.
        self._watched: dict[Reading, tuple[Example, list[object]]] = {}
        self._checked: dict[_Case, Outcome] = {}
        self._served: dict[Hashable, Served] = {}

    @property
    def is_decided(self) -> bool:
        return bool(self._checked or self.refusal)

    @property
    def shares_memory(self) -> bool:
        return any(outcome.shares_memory for outcome in self._checked.values())

    @property
    def may_write_in_place(self) -> bool:
        return bool(self.refusal) or any(reading.writes_in_place for reading, *_ in self._checked)

    def use(self, body: Body) -> None:
        """Goes on for the same functions in a step that was translated anew."""
        self.body = body
        if body.notify is not None:
            body.notify(None if self.refusal else self.written)

    def give_up(self, reason: object) -> None:
        """`reason` completes a sentence about the function."""
        names = " or ".join(dict.fromkeys(name_of(call.function) for call in self.body.calls))
        with self.lock:
            self.refusal = self.refusal or f"{'it' if names == self._name else names} {reason}"
            self._watched, self._served = {}, {}
        self.use(self.body)

    def look_again(self) -> None:
        with self.lock:
            if self._variables_have_changed():
                self.changes += 1
                self._watched, self._served = {}, {}

    def _variables_have_changed(self) -> bool:
        for reading, (example, found) in self._watched.items() if self.reads_variables else ():
            if (match := self._match_of(reading, example)) is None or translation.other_inputs(match, example) != found:
                return True
        return False

    def serving(self, given: Given, sketch: Sketch, check: Callable[..., Outcome] | None = None) -> Served | None:
        """The outcome and its numbers, or None if that takes a new reading, or a `check` that was not given."""
        if (given.kind, sketch) in self._served:
            return self._served[given.kind, sketch]
        if self._reader is None:
            return None
        example = translation.example_for(given.calls, sketch)
        # Until `look_again` has counted a change, the new numbers must not get in beside the old ones.
        if (match := self._reader.match(example)) is None or self._variables_have_changed():
            return None
        found, numbers = translation.translated(match, example, sketch)
        if (key := (match.reading, given.kind, found)) not in self._checked:
            if check is None:
                return None
            self._admit(key, check(found, numbers), given)
            self.described = self.described or translation.described(match, example)
        self._watched.setdefault(match.reading, (example, translation.other_inputs(match, example)))
        self._served[given.kind, sketch] = self._checked[key], numbers
        return self._checked[key], numbers

    def _admit(self, key: _Case, checked: Outcome, given: Given) -> None:
        if len(self._checked) == MOST_TRANSLATIONS:
            raise Refused(f"needs more than {MOST_TRANSLATIONS} translations, for its kinds of sample or its variables")
        self._checked[key] = next((other for other in self._checked.values() if other == checked), checked)
        if self.body.notify is not None:  # MONAI's metadata is worked out for the recipe, and not for each sample
            returned = {call.target for call in given.calls if call.is_kept and not call.on_item}
            written = {key: Written(look.source, look.traits.tracked, key in returned) for key, look in checked.looks}
            if self.written not in (None, written):
                raise Refused("writes other keys or types for some samples than for others")
            self.written = written
            self.body.notify(written)

    def study(self, sample: Sample, placed: Placed, setting: Setting) -> None:
        """Makes sure that a checked translation serves `sample`, or gives up."""
        trace = Trace.of([sample], np.arange(1), setting, Program(setting.device, immediate=True))
        try:
            with self.lock:
                self.look_again()
                given = Given.of(trace, self.body, self.looked_at)
                check = partial(checking.checked, given.keys, self.body, sample, placed, setting)
                if self.serving(given, given.sketch(0), check):
                    return
                self._reader = self._reader or Reader()
                match = self._reader.read(translation.example_for(given.calls, given.sketch(0, shows_all=True)))
                self.looked_at.update(given.keys[place] for place in match.reading.looked_at)
                # Where the guards of two readings overlap, the new one is chosen, which is no change in a variable.
                self._watched = {old: (e, found) for old, (e, found) in self._watched.items() if self._match_of(old, e)}
                if not self.serving(given, given.sketch(0), check):
                    raise Refused("does not do the same twice")
        except Refused as reason:
            self.give_up(reason)

    def _match_of(self, reading: Reading, example: Example) -> Match | None:
        """None unless the guards still choose `reading` for the example."""
        match = None if self._reader is None else self._reader.match(example)
        return match if match is not None and match.reading is reading else None
