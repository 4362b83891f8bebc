"""TorchIO's `masking_method`, as a volume that is not 0 inside the mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchio as tio

from gpuload.interop.torchio.subjects import image_names, is_label
from gpuload.primitives import geometry, pointwise
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Array, Struct, f64, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require

# Each half by its axis, and whether it is the upper one. TorchIO takes the image to be in RAS for these.
_HALVES = {
    name: (number // 2, number % 2)
    for number, name in enumerate(("left", "right", "posterior", "anterior", "inferior", "superior"))
}


def check_masking_method(method: Any) -> None:
    is_known = method in (tio.Transform.mean, tio.Transform.ones) if callable(method) else True
    require(is_known, "its masking_method is a function of your own")
    require(method is None or callable(method) or isinstance(method, str | int | list | tuple), "its mask is unknown")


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
