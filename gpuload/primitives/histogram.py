"""What needs a volume's histogram: exact percentiles, and equalising. Nothing is read back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpuload.primitives.reduce import assert_finite, cut_into_parts, gather, statistics
from gpuload.primitives.structs import Array, Pointer, Struct, f32, f64, i32, i64, u32
from gpuload.primitives.volume import Volume

MOST_BINS = 4096  # their running sums must fit in a GPU block's shared memory

_SOUGHT_KEY = np.dtype([("rank", np.uint64), ("bits", np.uint32), ("fraction", np.float32)])  # kernels/histogram.h
_MOST_COUNTERS = 8192  # of all ranks together, which must fit in a GPU block's shared memory too
_VOXELS_PER_PART, _MOST_PARTS = 1 << 16, 128


def _tally(volume: Volume, binner: Struct, bins: int, groups: int) -> tuple[Pointer, Array]:
    """A histogram for each part of each group, and the number of parts."""
    node, extent, _ = volume.in_memory_order()
    parts, lines = cut_into_parts(extent, np.minimum(volume.voxels // (groups * _VOXELS_PER_PART), _MOST_PARTS))
    counts = volume.scope.allocate(groups * parts * bins * 4)
    sizes = {"shape": i32(extent), "channels_per_group": i32(volume.channels // groups), "parts": i32(parts)}
    tally = Struct("Tally", bins, **sizes, lines_per_part=i32(lines), binner=binner, out=counts, inner=node)
    gather(volume.scope, tally, groups, parts, volume.voxels)
    return counts, parts


@dataclass(frozen=True)
class Percentiles:
    """`count` percentiles on the device, for each channel or for all. `found` gives a kernel function all of them."""

    found: Struct
    count: int
    groups: int

    @property
    def low(self) -> Struct:
        return Struct("Percentile", which=i32(0), found=self.found)

    @property
    def high(self) -> Struct:
        return Struct("Percentile", which=i32(self.count - 1), found=self.found)

    def read(self, volume: Volume) -> Array:
        """(groups, count, rows)."""
        words = volume.scope.program.read(self.found["keys"], np.uint64, self.groups * self.count * 4)
        keys = np.ascontiguousarray(words.T).view(_SOUGHT_KEY).T.reshape(self.groups, self.count, 2, -1)
        values = np.where(keys["bits"] >> 31, keys["bits"] ^ 0x80000000, ~keys["bits"]).view(np.float32)
        return np.asarray(values[:, :, 0] + keys["fraction"][:, :, 0] * (values[:, :, 1] - values[:, :, 0]))


def percentiles_of(counted: Volume, percents: Sequence[float], channel_wise: bool = False) -> Percentiles:
    """Up to 16 percentiles of the voxels that are not NaN, interpolated between ranks as NumPy's are.

    The volume is read three or four times, so it should be cheap.
    """
    scope, groups, ranks = counted.scope, counted.channels if channel_wise else 1, 2 * len(percents)
    width = 11 if ranks << 11 <= _MOST_COUNTERS else 8  # the bits of a digit
    shares, size = f64(percents)[:, None] / 100, groups * ranks * _SOUGHT_KEY.itemsize
    keys = scope.allocate(size)  # the first round ignores them, and so shares the later kernels
    for unknown in range(32, 0, -width):
        known, shift = u32(0xFFFFFFFF >> unknown << unknown), i32(max(unknown - width, 0))
        digit = Struct("NextDigit", ranks, 1 << width, known=known, shift=shift, sought=keys)
        counts, parts = _tally(counted, digit, ranks << width, groups)
        keys = scope.allocate(size)
        sizes = {"shares": shares, "parts": i32(ranks), "counted_parts": i32(parts)}
        find = Struct("FindDigit", **sizes, digit=digit, counts=counts, out=keys)
        gather(scope, find, groups, i64(ranks), parts * groups << width)
    scope.program.note("percentiles", counted.steps | {scope.position})
    return Percentiles(Struct("FoundPercentiles", step=i32(ranks * channel_wise), keys=keys), len(percents), groups)


def percentiles(volume: Volume, lower: float, upper: float, channel_wise: bool) -> tuple[Volume, Percentiles]:
    """Two percentiles of all voxels. Go on with the volume that is returned."""
    volume = assert_finite(volume).cheap()
    return volume, percentiles_of(volume, (lower, upper), channel_wise)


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
    gather(scope, cumulate, 1, i64(1), parts * bins)
    scope.program.note("histogram", counted.steps | {scope.position})
    return Struct("Equalize", costly=True, bins=binner, levels=levels)
