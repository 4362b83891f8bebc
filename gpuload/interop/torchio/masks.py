"""TorchIO's `masking_method`, as a volume that is not 0 inside the mask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch
import torchio as tio

from gpuload.interop.torchio.subjects import MASK_PREFIX, image_names, is_label
from gpuload.primitives import geometry, pointwise
from gpuload.primitives.items import Key, Sample
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Array, Struct, f64, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require
from gpuload.transforms.bodies import Body, Call
from gpuload.transforms.own import OwnStep, unmarked

# Each half by its axis, and whether it is the upper one. TorchIO takes the image to be in RAS for these.
_HALVES = {
    name: (number // 2, number % 2)
    for number, name in enumerate(("left", "right", "posterior", "anterior", "inferior", "superior"))
}


class Made(Enum):
    """Stands for a function of the user's, whose masks the step before has made."""

    BY_FUNCTION = "by the function before"


def is_own_function(method: Any) -> bool:
    return callable(method) and method not in (tio.Transform.mean, tio.Transform.ones)


def check_masking_method(method: Any) -> None:
    require(not is_own_function(method), "its masking_method is a function of your own")
    require(callable(method) or isinstance(method, str | int | list | tuple | Made | None), "its mask is unknown")


def _mask_key(name: Key) -> str:
    return f"{MASK_PREFIX}{name}"


class MaskFunction(OwnStep):
    """Calls the user's `masking_method` on each of the images `names`. As a step of its own, it can be fused."""

    def __init__(self, function: Callable[..., Any], names: Sequence[str], step: str) -> None:
        super().__init__(function, f"{step}'s masking_method")
        self._names = names

    def body(self) -> Body:
        calls = tuple(Call(unmarked(self.function), name, _mask_key(name)) for name in self._names)
        return Body(calls, self, self.is_cacheable, allow_missing_keys=True)

    def call(self, sample: Sample) -> Any:
        names = (name for name in self._names if name in sample.item)
        return {**sample.item, **{_mask_key(name): self.function(sample.item[name].cpu()) for name in names}}


def relabel(old: Sequence[float], new: Sequence[float], keeps_others: bool) -> Struct:
    values = {"keeps_others": i32(keeps_others), "from": f64(old)[:, None], "to": f64(new)[:, None]}
    return Struct("Relabel", len(old), **values)


def _box(volume: Volume, start: Array, end: Array) -> Volume:
    with volume.scope.everywhere():
        ones = pointwise.apply(pointwise.compare(volume, "==", 0), pointwise.scale(0, 1))
        size = np.maximum(end - start, 0)
        return geometry.pad(geometry.crop(ones, 0 * start, size), start, volume.shape)


def mask_of(volume: Volume, method: Any, trace: Trace) -> Volume | None:
    """None stands for all voxels. The volume should be cheap to read, and the mask is."""
    if method is None or method is tio.Transform.ones:
        return None
    if method is Made.BY_FUNCTION:
        made = trace[_mask_key(volume.key)]
        del trace.values[made.key]
        volume.require(made.dtype == torch.bool, lambda _: f"its masking_method gave {made.dtype}, and not booleans")
        return made.cheap()
    if method is tio.Transform.mean:
        mean, one = statistics(volume)[1].mean, pointwise.per_channel(1)
        with volume.scope.everywhere():
            less_mean = pointwise.apply(volume, Struct("Normalize", nonzero=i32(0), subtrahend=mean, divisor=one))
            return pointwise.compare(less_mean, ">", 0)
    if not isinstance(method, str):
        bounds = np.reshape(tio.Transform.parse_bounds(method), (3, 2))
        return _box(volume, bounds[:, :1], volume.shape - bounds[:, 1:])
    if method in image_names(trace) and is_label(trace, method):
        trace[method] = trace[method].cheap()
        with volume.scope.everywhere():
            return pointwise.cast(trace[method], torch.bool)
    volume.require(method.lower() in _HALVES, lambda _: f"its subject has no LabelMap {method!r} to mask it with")
    axis, is_upper = _HALVES[method.lower()]
    start, end = np.zeros_like(volume.shape), np.array(volume.shape)
    (start if is_upper else end)[axis] = volume.shape[axis] // 2
    return _box(volume, start, end)
