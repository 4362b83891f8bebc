"""Reductions of a volume: statistics for later kernels, or for the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from gpuload.core.dtypes import WIDE
from gpuload.primitives.structs import Array, Pointer, Struct, i32
from gpuload.primitives.volume import Scope, Volume

# One patch makes a few blocks for each of a large GPU's multiprocessors, and a thread still reads several runs.
_VOXELS_PER_PART, _MOST_PARTS = 1 << 13, 512
_STATE_BYTES = 32  # no reducer's State or Result is larger


def cut_into_parts(extent: Array, wanted: Array) -> tuple[Array, Array]:
    """Returns the number of parts, which is `wanted` at most, and the number of lines in each but the last."""
    lines = extent[0] * extent[1]
    each = np.maximum(-(-lines // np.maximum(wanted, 1)), 1)
    return -(-lines // each), each


def gather(scope: Scope, row: Struct, groups: int, parts: Array, work: Array) -> None:
    """Launches a block of workers for each part of each group."""
    extent = np.ones((3, len(parts)), np.int64)
    extent[0], extent[1] = groups, parts
    scope.launch(row, extent, work, "gather")


def _reduce(volume: Volume, reducer: Struct, groups: int, result_bytes: int) -> Pointer:
    scope, voxels = volume.scope, volume.voxels
    node, extent, _ = volume.in_memory_order()
    parts, lines = cut_into_parts(extent, np.minimum(voxels // _VOXELS_PER_PART, _MOST_PARTS) // groups)
    states, out = scope.allocate(groups * parts * _STATE_BYTES), scope.allocate(groups * result_bytes)
    value = "double" if volume.dtype in WIDE and reducer.name in ("Audit", "Summary") else "float"
    counts = {"channels_per_group": i32(volume.channels // groups), "parts": i32(parts), "lines_per_part": i32(lines)}
    first = Struct("Reduce", value, shape=i32(extent), **counts, reducer=reducer, out=states, inner=node)
    gather(scope, first, groups, parts, voxels)
    gather(scope, Struct("Finish", reducer.name, count=i32(parts), states=states, out=out), groups, i32(1), parts)
    return out


@dataclass(frozen=True)
class Statistics:
    """Mean, deviation, least and greatest value, on the device. `found` is what a kernel function takes."""

    found: Struct
    groups: int

    @property
    def mean(self) -> Struct:
        return Struct("Mean", statistics=self.found)

    @property
    def deviation(self) -> Struct:
        return Struct("Deviation", statistics=self.found)

    @property
    def low(self) -> Struct:
        return Struct("Lowest", statistics=self.found)

    @property
    def high(self) -> Struct:
        return Struct("Highest", statistics=self.found)

    def read(self, volume: Volume) -> Array:
        """(4, groups, rows)."""
        values = volume.scope.program.read(self.found["data"], np.float32, 4 * self.groups)
        return values.reshape(self.groups, 4, -1).swapaxes(0, 1)


def statistics(volume: Volume, channel_wise: bool = False, nonzero: bool = False) -> tuple[Volume, Statistics]:
    """Go on with the volume that is returned, so that nothing costly is computed twice."""
    volume = assert_finite(volume).cheap()
    groups = volume.channels if channel_wise else 1
    out = _reduce(volume, Struct("Moments", nonzero=i32(nonzero)), groups, 16)
    volume.scope.program.note("statistics", volume.steps | {volume.scope.position})
    return volume, Statistics(Struct("Found", "Moments::Result", data=out, step=i32(channel_wise)), groups)


def summary(volume: Volume, groups: int) -> Pointer:
    """Four doubles for each group of channels: the sum, the sum of squares, the least and the greatest value."""
    out = _reduce(volume, Struct("Summary"), groups, 32)
    volume.scope.program.note("statistics", volume.steps | {volume.scope.position})
    return out


class Audit(NamedTuple):
    not_finite: Array
    fractional: Array
    low: Array
    high: Array


def audit(volume: Volume) -> Audit:
    out = _reduce(volume, Struct("Audit"), 1, 32)
    return Audit(*volume.scope.program.read(out, np.float64, 4))


def require_finite(volume: Volume, not_finite: Array) -> None:
    remedy = "SignalFillEmpty() (SignalFillEmptyd for dicts)"
    if volume.key is not None:
        remedy = f"SignalFillEmptyd(keys={volume.key!r})"
    advice = f"Put {remedy} right after loading, or repair the file."
    if volume.dtype == torch.float16:
        advice += " Values beyond 65504 become infinite in float16, so scale them before the cast."
    volume.require(not_finite == 0, lambda row: f"{not_finite[row]:.0f} of its voxels are NaN or infinite. {advice}")


def assert_finite(volume: Volume) -> Volume:
    """Called before a voxel can spread to others. A volume that was loaded with NaN must be rid of it by now."""
    if not volume.traits.may_have_nan:
        return volume
    require_finite(volume, audit(volume).not_finite)
    return volume if volume.scope.mask is not None else volume.but(may_have_nan=False)


def bounding_box(volume: Volume) -> tuple[Array, Array]:
    """Start and end (ndim, rows) of the values above zero in any channel. The end is 0 where there are none."""
    _, _, order = volume.in_memory_order()
    out = _reduce(volume, Struct("Box"), 1, 24)
    volume.scope.program.note("find the box, read back", volume.steps | {volume.scope.position})
    box = volume.scope.program.read(out, np.int32, 6).astype(np.int64).reshape(2, 3, -1)
    if order is not None:
        box = np.take_along_axis(box, order.argsort(axis=0)[None], axis=1)
    return box[0, 3 - volume.ndim :], box[1, 3 - volume.ndim :] + 1
