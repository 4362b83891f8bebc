"""What needs a volume's histogram: exact percentiles, and equalising. Nothing is read back."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from gpuload.primitives.reduce import assert_finite, statistics
from gpuload.primitives.structs import Array, Pointer, Struct, f32, i32, i64, u32
from gpuload.primitives.volume import Scope, Volume

MOST_BINS = 4096  # their running sums must fit in a GPU block's shared memory

_RANKS, _DIGITS, _KEY_BYTES = 4, 2048, 16  # as in kernels/histogram.h
_ROUNDS = ((0, 21), (0xFFE00000, 10), (0xFFFFFC00, 0))  # the bits known before each, and where its digit lies
_VOXELS_PER_PART, _MOST_PARTS = 1 << 16, 128


def _gather(scope: Scope, row: Struct, groups: int, parts: Array, work: Array) -> None:
    scope.launch(row, np.stack([np.full_like(parts, groups), parts, np.ones_like(parts)]), work, "gather")


def _tally(volume: Volume, binner: Struct, bins: int, groups: int) -> tuple[Pointer, Array]:
    """A histogram for each part of each group, and the number of parts."""
    node, extent, _ = volume.in_memory_order()
    parts = np.clip(volume.voxels // (groups * _VOXELS_PER_PART), 1, np.minimum(_MOST_PARTS, extent[0] * extent[1]))
    counts = volume.scope.allocate(groups * parts * bins * 4)
    sizes = {"shape": i32(extent), "channels_per_group": i32(volume.channels // groups), "parts": i32(parts)}
    tally = Struct("Tally", bins, **sizes, binner=binner, out=counts, inner=node)
    _gather(volume.scope, tally, groups, parts, volume.voxels)
    return counts, parts


@dataclass(frozen=True)
class Percentiles:
    """Two percentiles on the device, for each channel or for all."""

    low: Struct
    high: Struct
    groups: int

    def read(self, volume: Volume) -> Array:
        """(groups, 2, rows)."""
        words = volume.scope.program.read(self.low["keys"], np.uint64, self.groups * _RANKS * 2)
        keys = words[1::2].astype(np.uint32)
        values = np.where(keys >> 31, keys ^ 0x80000000, ~keys).view(np.float32).reshape(self.groups, 2, 2, -1)
        fractions = np.stack([self.low["fraction"], self.high["fraction"]])
        return np.asarray(values[:, :, 0] + fractions * (values[:, :, 1] - values[:, :, 0]))


def percentiles(volume: Volume, lower: float, upper: float, channel_wise: bool) -> tuple[Volume, Percentiles]:
    """Interpolated between ranks, as NumPy's are. Go on with the volume that is returned."""
    volume = assert_finite(volume).cheap()
    scope, groups = volume.scope, volume.channels if channel_wise else 1
    last = volume.voxels // groups - 1
    fraction, below = np.modf(np.array([[lower], [upper]]) / 100 * last)
    ranks = i64(np.stack([below, np.minimum(below + 1, last)], axis=1).reshape(_RANKS, -1))
    keys = scope.allocate(groups * _RANKS * _KEY_BYTES)  # the first round ignores them, and so shares the later kernels
    for known, shift in _ROUNDS:
        digit = Struct("NextDigit", known=u32(known), shift=i32(shift), sought=keys)
        counts, parts = _tally(volume, digit, _RANKS * _DIGITS, groups)
        keys = scope.allocate(groups * _RANKS * _KEY_BYTES)
        sizes = {"ranks": ranks, "parts": i32(_RANKS), "counted_parts": i32(parts)}
        find = Struct("FindDigit", **sizes, digit=digit, counts=counts, out=keys)
        _gather(scope, find, groups, i64(_RANKS), parts * groups * _DIGITS)
    scope.program.note("percentiles", volume.steps | {scope.position})
    low, high = (
        Struct("Percentile", first=i32(2 * which), step=i32(channel_wise), fraction=f32(fraction[which]), keys=keys)
        for which in range(2)
    )
    return volume, Percentiles(low, high, groups)


def equalizer(counted: Volume, count: int, low: float, high: float) -> Struct:
    """The function that spreads the values of `counted`, its NaN aside, evenly over `low` to `high`."""
    counted, found = statistics(counted)
    scope, bins = counted.scope, max(256, 1 << (count - 1).bit_length())
    edge = "float" if counted.dtype == torch.float32 else "double"
    binner = Struct("EvenBins", edge, count=i32(count), statistics=found.found)
    counts, parts = _tally(counted, binner, bins, 1)
    levels = scope.allocate(count * 4)
    fields = {"parts": i32(1), "counted_parts": i32(parts), "count": i32(count), "to": f32(low)}
    cumulate = Struct("CumulativeLevels", bins, **fields, to_span=f32(high - low), counts=counts, out=levels)
    _gather(scope, cumulate, 1, i64(1), parts * bins)
    scope.program.note("histogram", counted.steps | {scope.position})
    return Struct("Equalize", costly=True, bins=binner, levels=levels)
