"""What a step that calls the user's functions tells `fusing` about itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload.primitives.items import Key
from gpuload.primitives.steps import Step


class Call(NamedTuple):
    """`function` gets the value at `key`, and its result goes to `target` if it `is_kept`.

    A call `on_item` has no key: its function gets a whole dict, and each image of any other item by itself.
    """

    function: Callable[[Any], Any]
    key: Key = None
    target: Key = None
    is_kept: bool = True
    on_item: bool = False

    @classmethod
    def on_key(cls, function: Callable[[Any], Any], key: Key, overwrite: bool | str) -> Call:
        """`overwrite` is Lambdad's: the result goes to the key itself, nowhere, or to the key of that name."""
        return cls(function, key, overwrite if isinstance(overwrite, str) else key, bool(overwrite))


class Written(NamedTuple):
    """An image that a fused step writes. Any geometry that it has is that of the image that was at `source`.

    One that `is_returned` is itself the result of a function, and not an entry of a dict that one returned.
    """

    source: Key
    is_tracked: bool
    is_returned: bool


class Body(NamedTuple):
    """All that a step does is its `calls`, in turn, for the share `prob` of the samples if it has one.

    `surely` is the same step with the chance 1. It `is_marked` if the user has called its functions deterministic.
    If it `makes_tensors`, NumPy arrays become tensors before the calls.
    `notify` hears what the step writes once it is fused, and None if it goes back to running as Python.
    """

    calls: tuple[Call, ...]
    surely: Step
    is_marked: bool
    prob: float | None = None
    allow_missing_keys: bool = False
    makes_tensors: bool = False
    notify: Callable[[Mapping[Key, Written] | None], None] | None = None


def body_of(step: Step) -> Body | None:
    """Asks a step that has a `body` method. It answers None if it is known to do more than call its functions."""
    return step.body() if hasattr(step, "body") else None
