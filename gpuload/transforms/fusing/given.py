"""What a step's functions are given by the rows of a trace, as far as Dynamo's guards can see it."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuload.primitives.items import Key, is_image
from gpuload.primitives.steps import Step
from gpuload.primitives.structs import Array, compact
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.bodies import Body, Call
from gpuload.transforms.fusing.terms import Refused
from gpuload.transforms.fusing.translation import PLAIN, ImageSketch, Plain, Sketch


def _holds_images(values: Volume | Array) -> bool:
    return isinstance(values, Volume) or is_image(values[0])


class AsVolumes(Step):
    """Makes a volume of every image."""

    def lower(self, trace: Trace) -> None:
        for key in trace.visible_keys():
            if _holds_images(trace.values[key]):
                trace.raw(key)


@dataclass(frozen=True)
class Given:
    """The `calls` that the step makes on these rows, and the `values` that they can reach.

    `kind` is what all rows share. Of the values that are no image, the functions have so far `looked_at` only some.
    """

    calls: tuple[Call, ...]
    values: dict[Key, Volume | Array]
    kind: Hashable
    looked_at: set[Key]
    makes_tensors: bool

    @classmethod
    def of(cls, trace: Trace, body: Body, looked_at: set[Key]) -> Given:
        calls = body.calls
        if calls[0].on_item and trace.form is dict:
            AsVolumes().lower(trace)
            values = {key: trace.values[key] for key in trace.visible_keys()}
        else:
            if calls[0].on_item:
                calls = tuple(Call(calls[0].function, key, key) for key in trace.image_keys())
            elif trace.form is not dict:
                raise Refused("is given a sample that is no dict")
            calls = tuple(call for call in calls if call.key in trace or not body.allow_missing_keys)
            if not all(call.key in trace and _holds_images(trace.values[call.key]) for call in calls):
                raise Refused("is given a value that is no image")
            values = {call.key: trace.raw(call.key) for call in calls}
        traits = [value.traits._replace(may_have_nan=False) for value in values.values() if isinstance(value, Volume)]
        if any(of_image.is_listed for of_image in traits):
            raise Refused("is given lists of indices")
        return cls(calls, values, (trace.form is dict, *traits), looked_at, body.makes_tensors)

    @property
    def keys(self) -> list[Key]:
        return list(self.values)

    def sketch(self, row: int, shows_all: bool = False) -> Sketch:
        def sketched(key: Key, value: Any) -> ImageSketch | Plain | None:
            if isinstance(value, Volume):
                shape, traits = tuple(value.full_shape()[:, row].tolist()), value.traits
                return ImageSketch(shape, traits.dtype, traits.layout, not (traits.is_tensor or self.makes_tensors))
            is_plain = type(value[row]) in PLAIN
            if key in self.looked_at and not is_plain:
                raise Refused(f"looks at {key!r}, which is neither an image, a number nor a text")
            return Plain(type(value[row]), value[row]) if is_plain and (shows_all or key in self.looked_at) else None

        return tuple((key, sketched(key, value)) for key, value in self.values.items())

    def distinct_rows(self) -> tuple[list[int], Array]:
        """One row for each sketch, and for every row the place of its own among those. A single place serves all."""
        columns = []
        for key, values in self.values.items():
            if isinstance(values, Volume):
                columns.append(compact(values.extent))
            elif key in self.looked_at:
                seen: dict[Any, int] = {}
                shown = ((type(value), value if type(value) in PLAIN else None) for value in values)
                columns.append(np.array([[seen.setdefault(value, len(seen)) for value in shown]]))
        varying = [values for values in columns if (values != values[:, :1]).any()]
        if not varying:
            return [0], np.zeros(1, np.int64)
        _, firsts, places = np.unique(np.concatenate(varying), return_index=True, return_inverse=True, axis=1)
        return firsts.tolist(), places.ravel()
