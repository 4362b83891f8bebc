"""Padding with NumPy's modes that work out new values: a statistic of each line, or a ramp down to zero."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from gpuload.primitives import geometry
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.source import EYE, Source
from gpuload.primitives.structs import Array, Struct, i32
from gpuload.primitives.volume import Volume

_STATISTICS = {
    "minimum": "LineExtreme<false>",
    "maximum": "LineExtreme<true>",
    "mean": "LineMean<{whole}>",
    "median": "LineMedian<{whole}>",
}
MODES = (*_STATISTICS, "linear_ramp")


def _over_axis(volume: Volume, axis: int, statistic: str) -> Source:
    """Stores the statistic of each line along one of the kernels' axes, and returns it repeated along that axis."""
    order = [axis, *(other for other in range(3) if other != axis)]
    turned = geometry.permute(volume.but(ndim=3), np.array(order)[:, None])
    node = Struct("OverPlanes", statistic, costly=True, length=i32(turned.extent[0]), inner=turned.active)
    plane = np.concatenate([np.ones_like(turned.extent[:1]), turned.extent[1:]])
    stored = replace(turned, node=node, extent=plane, fastest=None).stored().active
    assert isinstance(stored, Source)
    strides = np.zeros_like(stored.strides)
    strides[[0, 1 + order[1], 1 + order[2]]] = stored.strides[[0, 2, 3]]
    return replace(stored, strides=strides)


def _pad_axis(volume: Volume, axis: int, before: Array, size: Array, mode: str) -> Volume:
    """`before` and `size` are (ndim, rows), and change only the kernels' axis `axis`."""
    whole = str(not volume.dtype.is_floating_point).lower()
    box = {"along": i32(EYE[axis]), "before": i32(before.sum(axis=0)), "size": i32(volume.extent[axis])}
    if mode == "linear_ramp":
        padded = geometry.pad(volume, before, size, "edge")
        return padded.wrapped("Paint", painter=Struct("Ramps", whole, **box, length=i32(padded.extent[axis])))
    volume = volume.cheap()
    lines, padded = _over_axis(volume, axis, _STATISTICS[mode].format(whole=whole)), geometry.pad(volume, before, size)
    if volume.scope.mask is not None:  # the other rows have no lines to read
        box["size"] = i32(np.where(volume.scope.mask, box["size"], padded.extent[axis]))
    margins = Struct("Margins", **box, inner=padded.node, other=replace(lines, extent=padded.extent))
    return padded.changed(node=margins)


def pad(volume: Volume, before: Array, size: Array, mode: str) -> Volume:
    """As `geometry.pad`, for one of MODES. As in NumPy, each axis is padded from what the earlier ones have given."""
    scope, size = volume.scope, np.broadcast_to(size, volume.shape.shape)
    volume = assert_finite(volume)
    for own in range(volume.ndim):
        grows, is_own = size[own] != volume.shape[own], np.arange(volume.ndim)[:, None] == own
        if grows.any() or not scope.may_specialise:
            with scope.only(grows):
                ahead = before * is_own * (1 if scope.mask is None else scope.mask)
                volume = _pad_axis(volume, own + 3 - volume.ndim, ahead, np.where(is_own, size, volume.shape), mode)
    return volume.changed().noted()
