"""The packed form of an image, which loses nothing and which kernels read in place (see kernels/bricks.h).

Each voxel has a *key*: its bits as an int32 that sorts as its value does. A channel's keys are a *plane*; 8-byte
voxels make two. A plane is cut into *bricks* of up to 512 voxels. A packed image has three parts:

1. The *palette*: the sorted distinct keys of the planes that have few. A window or a normalisation turns whole numbers
   into floats that are far apart, and their places in the palette are small whole numbers again.
2. The *directory*: an ENTRY for each brick, in row-major order of (plane, x, y, z).
3. The *codes* of each brick whose voxels differ, in row-major order with `width` bits each, from a multiple of the
   image's `unit`. The brick's `base` plus a code is a key, or a place in the palette. One spare unit follows the last,
   because kernels read up to 32 bytes ahead.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpuload.core.sizes import rounded_up
from gpuload.primitives.structs import Array, Struct, i32, take

# From its lowest bit: the base (32 bits), the width (6), whether the palette is used (1), and the offset in units (25).
ENTRY = np.dtype("<i8")
WIDTH_SHIFT, PALETTE_SHIFT, OFFSET_SHIFT = 32, 38, 39
KEY_BYTES = 4

_BRICK_BITS = 9
BRICK_VOXELS = 1 << _BRICK_BITS
_LEAST_UNIT = 64
_BYTES_FOR_LEAST_UNIT = 1 << 30  # of a plain image: half of what an offset can reach


def widths_of(entries: Array) -> Array:
    return entries >> WIDTH_SHIFT & (1 << PALETTE_SHIFT - WIDTH_SHIFT) - 1


def offsets_of(entries: Array) -> Array:
    return entries >> OFFSET_SHIFT & (1 << 64 - OFFSET_SHIFT) - 1


def bit_length(values: Any) -> Array:
    """As `int.bit_length`, for numbers from 0 to 2^53."""
    return np.frexp(values)[1].astype(np.int64)  # type: ignore[no-any-return]


class Packing(NamedTuple):
    """The layout of a packed image in each row. A brick's sides are 1 << `shifts`, and less at the far faces."""

    size: Array
    shifts: Array
    planes: Array
    key_bits: Array  # the greatest width that a brick can have
    unit: Array
    palette: Array  # its length

    @classmethod
    def of(cls, extent: Array, channels: Array | int, item_size: Array, palette: Array) -> Packing:
        """Bricks are cubes where the image has room for them. The unit grows with the image, so that offsets fit."""
        x, y, z = bit_length(extent - 1)
        along_x = np.minimum(x, np.maximum(_BRICK_BITS // 3, _BRICK_BITS - y - z))
        left = _BRICK_BITS - along_x
        along_y = np.minimum(y, np.maximum(left // 2, left - z))
        unit = _LEAST_UNIT << bit_length(extent.prod(axis=0) * channels * item_size // _BYTES_FOR_LEAST_UNIT)
        planes, key_bits = channels * (1 + (item_size > KEY_BYTES)), 8 * np.minimum(item_size, KEY_BYTES)
        return cls(extent, np.array([along_x, along_y, left - along_y]), planes, key_bits, unit, palette)

    def take(self, rows: Array) -> Packing:
        return Packing(*(take(values, rows) for values in self))

    @property
    def counts(self) -> Array:
        """The number of bricks along each axis."""
        return np.asarray(((self.size - 1) >> self.shifts) + 1)

    @property
    def bricks(self) -> Array:
        return np.asarray(self.planes * self.counts.prod(axis=0))

    @property
    def directory(self) -> Array:
        """Where the directory starts, in bytes."""
        return np.asarray(rounded_up(self.palette * KEY_BYTES, _LEAST_UNIT))

    @property
    def codes(self) -> Array:
        """Where the codes start, in bytes."""
        return np.asarray(-(-(self.directory + self.bricks * ENTRY.itemsize) // self.unit) * self.unit)

    def under(self, start: Array, size: Array) -> tuple[Array, Array]:
        """The first brick that a box of voxels touches, and the one after the last, along each axis."""
        return start >> self.shifts, ((start + size - 1) >> self.shifts) + 1

    def part(self, first: Array, end: Array) -> Packing:
        """The layout of a box of whole bricks, as an image of its own."""
        return self._replace(size=np.minimum(end << self.shifts, self.size) - (first << self.shifts))

    def numbers(self, first: Array, end: Array) -> Array:
        """For a single image, the places in the directory of a box of bricks, as (planes, x, y, z)."""
        numbers: Array = np.arange(int(self.planes))
        for count, start, stop in zip(self.counts.tolist(), first.tolist(), end.tolist(), strict=True):
            numbers = numbers[..., None] * count + np.arange(start, stop)
        return numbers

    def voxels(self) -> Array:
        """For a single image, the number of voxels in each brick of a plane, as (x, y, z)."""
        axes = zip(self.size.tolist(), (1 << self.shifts).tolist(), strict=True)
        x, y, z = (np.minimum(side, np.arange(size, 0, -side)).astype(np.int16) for size, side in axes)
        return np.asarray((x[:, None] * y)[..., None] * z)

    def grid(self) -> Struct:
        return Struct("BrickGrid", size=i32(self.size), shifts=i32(self.shifts), counts=i32(self.counts))
