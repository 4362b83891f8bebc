"""The user's own function on an image or on some keys. It runs, or is fused, as any step of their own is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, replace
from typing import Any

import numpy as np
import torch

from gpuload.core.draws import Draws
from gpuload.core.errors import DataError
from gpuload.primitives.items import Key, Sample, is_image, unpacked
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting
from gpuload.transforms.arguments import require
from gpuload.transforms.base import ArrayTransform, DictForm
from gpuload.transforms.bodies import Body, Call
from gpuload.transforms.own import Marked, OwnStep, marks_of, name_of, run_where, unmarked, with_refusal

Function = Callable[[Any], Any]


class _Calls(ArrayTransform):
    """What Lambda and RandLambda share. They list their arguments themselves, since the order differs."""

    call_order = ("func",)

    def check(self) -> None:
        given = self.arguments
        require(given["func"] is None or callable(given["func"]), f"func must be callable, got {given['func']!r}")
        require(given["inv_func"] is None, "gpuload inverts only geometry, so only inv_func=None is supported")

    @property
    def lowers(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    @property
    def is_cacheable(self) -> bool:
        return "prob" not in self.arguments and OwnStep(self.arguments["func"]).is_cacheable

    @property
    def fallback(self) -> str:
        function = self.arguments["func"]
        each = "batch" if "batched" in marks_of(function) else "sample"
        return with_refusal(f"your own function {name_of(function)}, called once for each {each}", self)

    def body(self) -> Body | None:
        function = self.arguments["func"]
        if function is None or "batched" in marks_of(function):
            return None
        prob = self.arguments.get("prob")
        surely = self if prob is None else replace(self, prob=1.0)  # type: ignore[call-arg]
        return Body((Call(unmarked(function), on_item=True),), surely, self.is_cacheable, prob)

    def called_on(self, value: Any) -> Any:
        given = self.arguments
        require(given["func"] is not None, "func must be given, when the transform is built or when it is called")
        result = given["func"](value)
        if result is None and given.get("overwrite", True):
            raise TypeError("func returned None, and must return the new value")
        is_array = isinstance(result, np.ndarray) and is_image(result, 1)
        return torch.from_numpy(np.ascontiguousarray(result)) if is_array and given["track_meta"] else result

    def as_own_step(self, call: Function, name: str) -> OwnStep:
        """Returns a step that runs `call`, and has the marks of `func`."""
        return OwnStep(Marked(call, marks_of(self.arguments["func"])), name)

    def drawn(self, samples: list[Sample], placed: Placed) -> list[bool]:
        keys = np.array([sample.seed for sample in samples], np.uint64)
        bernoulli = Draws(keys, placed.position).bernoulli(getattr(self, "prob", 1))
        return [True] * len(samples) if bernoulli is None else list(bernoulli.tolist())

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        step = self.as_own_step(self.called_on, self.name)
        return run_where(samples, self.drawn(samples, placed), lambda chosen: step.run(chosen, placed, setting))


class Lambda(_Calls):
    """Calls your `func`, or runs it as a kernel if it is only arithmetic. `track_meta` makes arrays tensors."""

    func: Function | None = None
    inv_func: None = None
    track_meta: bool = True


class RandLambda(_Calls):
    """Calls your `func` with the chance `prob`."""

    func: Function | None = None
    prob: float = 1.0
    inv_func: None = None
    track_meta: bool = True


class _LambdaKey(Lambda):
    _: KW_ONLY
    overwrite: bool | str = True


class _RandLambdaKey(RandLambda):
    _: KW_ONLY
    overwrite: bool | str = True


class _CallsOnKeys(DictForm):
    """`overwrite` says where the result goes: to the key itself, nowhere, or to the key of that name."""

    steps: dict[Key, _Calls]  # type: ignore[assignment]

    def __init__(self, keys: Any, *arguments: Any, **named: Any) -> None:
        super().__init__(keys, *arguments, **named)
        require(all(step.arguments["func"] is not None for step in self.steps.values()), "func must be given")

    @property
    def lowers(self) -> bool:
        return False

    @property
    def fallback(self) -> str:
        return with_refusal(self.steps[self.keys[0]].fallback, self)

    def body(self) -> Body | None:
        given = {key: step.arguments for key, step in self.steps.items()}
        if any("batched" in marks_of(of_key["func"]) for of_key in given.values()):
            return None
        calls = tuple(Call.on_key(unmarked(own["func"]), key, own["overwrite"]) for key, own in given.items())
        prob = self.arguments.get("prob")
        surely = self if prob is None else RandLambdad(**self.arguments | {"prob": 1.0})
        return Body(calls, surely, self.is_cacheable, prob, self.arguments["allow_missing_keys"])

    def written_keys(self) -> frozenset[Key]:
        targets = (step.arguments["overwrite"] for step in self.steps.values())
        return frozenset(self.keys).union(target for target in targets if isinstance(target, str))

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        for sample in samples:
            form, values = unpacked(sample.item)
            missing = [key for key in self.keys if key not in values and not self.arguments["allow_missing_keys"]]
            if form is not dict or missing:
                cause = f"{self.name} needs a dict with the keys {list(self.keys)}, but the sample has {list(values)}"
                raise DataError(cause, setting.describe(sample.sample), missing[0] if missing else None)

        def run_keys(chosen: list[Sample]) -> list[Sample]:
            for key, step in self.steps.items():
                chosen = step.as_own_step(functools.partial(_on_key, step, key), self.name).run(chosen, placed, setting)
                if isinstance(name := step.arguments["overwrite"], str):  # the new image takes the old one's geometry
                    chosen = [
                        s._replace(known={name: s.known[key], **s.known}) if key in s.known else s for s in chosen
                    ]
            return chosen

        return run_where(samples, self.steps[self.keys[0]].drawn(samples, placed), run_keys)


def _on_key(step: _Calls, key: Key, item: Mapping[Key, Any]) -> Mapping[Key, Any]:
    if key not in item:
        return item
    result, overwrite = step.called_on(item[key]), step.arguments["overwrite"]
    return {**item, overwrite if isinstance(overwrite, str) else key: result} if overwrite else item


_PER_KEY = "func inv_func overwrite"


class Lambdad(_CallsOnKeys, form=_LambdaKey, per_key=_PER_KEY, order="func inv_func track_meta overwrite"): ...


class RandLambdad(
    _CallsOnKeys, form=_RandLambdaKey, per_key=_PER_KEY, order="func inv_func track_meta overwrite prob"
): ...
