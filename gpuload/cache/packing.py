"""Turns a slab of plain samples into a slab of packed ones (see primitives/bricks.py), in two launches."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.cache.entries import ADDRESS, EXTENT, FORMAT, PACKED_BYTES, PALETTE, Entries, Slab
from gpuload.core.dtypes import DTYPES
from gpuload.primitives.bricks import ENTRY, KEY_BYTES, OFFSET_SHIFT, PALETTE_SHIFT, WIDTH_SHIFT, Packing, bit_length
from gpuload.primitives.program import Program
from gpuload.primitives.source import ITEM_SIZES
from gpuload.primitives.structs import Array, Buffer, Pointer, Struct, i32, i64, u32

_LONGEST_PALETTE = 1 << 16  # for each plane: any function of 16-bit numbers fits
_IS_SIGNED = np.array([dtype.is_signed for dtype in DTYPES])
_IS_NARROW_FLOAT = np.array([dtype.is_floating_point and dtype.itemsize <= KEY_BYTES for dtype in DTYPES])
_MOST_BRICKS_PER_LINE = 1 << 14  # so that the largest image makes few enough lines for a grid
_SIGN = 1 << 31


def _starts(sizes: Array) -> Array:
    """Where each of `sizes` starts if they lie back to back, and where the last one ends."""
    return np.append(0, np.cumsum(sizes))


def _into(memory: torch.Tensor, offsets: Array) -> Pointer:
    return Pointer(Buffer([len(memory)], memory.dtype, memory), offsets, i64(1))


class _Directories(NamedTuple):
    """All images' entries and palettes, back to back. `places` lies like the hash tables."""

    packing: Packing
    nbytes: Array
    entries: Array
    palettes: Array
    places: Array


class _Images:
    """Every image of a slab, as the rows of a launch that has a run for each brick."""

    def __init__(self, cells: Array, channels: Array, device: Device) -> None:
        self._device, formats, extent = device, cells[FORMAT], cells[EXTENT]
        self._packing = packing = Packing.of(extent, channels, ITEM_SIZES[formats], np.zeros_like(formats))
        self._bricks = _starts(packing.bricks)
        is_float, spare_bits = _IS_NARROW_FLOAT[formats], (32 - packing.key_bits) * _IS_SIGNED[formats]
        self._plain = Struct(
            "PlainBricks",
            data=Pointer(None, cells[ADDRESS], i64(0)),
            item_size=i32(ITEM_SIZES[formats]),
            spare_bits=i32(spare_bits),
            turned_bits=i32((_SIGN - 1 >> spare_bits) * is_float),
            grid=packing.grid(),
        )

        # Each plane has a hash table of its keys that is at most half full. A longer palette would not pay.
        self._limit = np.minimum(_LONGEST_PALETTE, extent.prod(axis=0) // 4) * is_float
        self._shift = bit_length(np.maximum(self._limit, 1) - 1) + 1
        self._image_of_plane = np.repeat(np.arange(len(formats)), packing.planes)
        self._planes = _starts(packing.planes)
        self._tables = _starts((1 << self._shift)[self._image_of_plane] + 1)
        self._slots = device.empty(int(self._tables[-1]), torch.int32).zero_()

    def _key_tables(self, memory: torch.Tensor) -> Struct:
        data = _into(memory, KEY_BYTES * self._tables[self._planes[:-1]])
        return Struct("KeyTables", shift=u32(self._shift), limit=u32(self._limit), data=data)

    def _launch(self, name: str, **fields: Array | Struct | Pointer) -> None:
        count = self._packing.bricks
        shape = np.stack([-(-count // _MOST_BRICKS_PER_LINE), np.minimum(count, _MOST_BRICKS_PER_LINE), count * 0 + 1])
        sink = Struct(name, shape=i32(shape), count=i32(count), **fields)
        voxels = self._packing.planes * self._packing.size.prod(axis=0)
        Program(self._device, immediate=True).add("sweep", sink, np.zeros_like(count), shape, voxels, None)

    def measure(self) -> _Directories:
        """Finds the range of each brick and the keys of each plane, and lays the packed images out by them."""
        found = self._device.empty(3 * int(self._bricks[-1]), torch.int32)
        out = _into(found, 3 * found.itemsize * self._bricks[:-1])
        self._launch("MeasureBricks", inner=self._plain, tables=self._key_tables(self._slots), out=out)
        low, high, voxels = found.cpu().numpy().reshape(-1, 3).T
        return self._lay_out(low, high, voxels, self._slots.cpu().numpy().view(np.uint32))

    def _distinct_keys(self, slots: Array) -> tuple[Array, Array]:
        """Returns the sorted keys of the planes that have few, as plane << 32 | key + 2^31, and their slots."""
        ends = self._tables[1:] - 1
        is_key = np.repeat(slots[ends] <= self._limit[self._image_of_plane], np.diff(self._tables)) & (slots != 0)
        is_key[ends] = False
        used = np.flatnonzero(is_key)
        keys = (ends.searchsorted(used) << 32) + slots[used]
        order = keys.argsort()
        return keys[order], used[order]

    def _lay_out(self, low: Array, high: Array, voxels: Array, slots: Array) -> _Directories:
        packing, planes = self._packing, len(self._image_of_plane)
        entries = low.view(np.uint32).astype(ENTRY)
        varied = np.flatnonzero(low != high)  # the other bricks are done
        plane = _starts(packing.counts.prod(axis=0)[self._image_of_plane])[1:].searchsorted(varied, side="right")
        image, ends, voxels = (
            self._image_of_plane[plane],
            np.array([low[varied], high[varied]], np.int64),
            voxels[varied],
        )
        width = bit_length(ends[1] - ends[0])

        # A plane gets a palette where that saves more than it takes.
        keys, used = self._distinct_keys(slots)
        lengths = np.bincount(keys >> 32, minlength=planes)
        ranks = keys.searchsorted((plane << 32) + _SIGN + ends) if len(keys) else ends
        narrow = bit_length(ranks[1] - ranks[0])
        pays = (lengths > 0) & (np.bincount(plane, (width - narrow) * voxels, planes) > 8 * KEY_BYTES * lengths)
        packing = packing._replace(palette=np.add.reduceat(lengths * pays, self._planes[:-1]))
        kept, coded = pays[keys >> 32], pays[plane]
        place = kept.cumsum() - 1 - _starts(packing.palette)[self._image_of_plane[keys >> 32]]
        places = np.zeros(len(slots), np.int32)
        places[used] = place
        entries[varied[coded]] = place[ranks[0, coded]]
        width[coded] = narrow[coded]

        before = _starts(-(-width * voxels // (8 * packing.unit[image])))  # in units
        firsts = before[varied.searchsorted(self._bricks)]
        offsets = before[:-1] + (packing.codes // packing.unit - firsts[:-1])[image]
        entries[varied] |= width << WIDTH_SHIFT | coded * (1 << PALETTE_SHIFT) | offsets << OFFSET_SHIFT
        nbytes = packing.codes + (np.diff(firsts) + 1) * packing.unit
        return _Directories(packing, nbytes, entries, (keys[kept] - _SIGN).astype(np.int32), places)

    def write(self, laid_out: _Directories, out: Pointer) -> None:
        packing = laid_out.packing
        arrays = laid_out.places, laid_out.entries, np.append(laid_out.palettes, np.int32(0))
        places, entries, palettes = (self._device.upload(torch.from_numpy(array)) for array in arrays)
        self._launch(
            "WriteBricks",
            palette_length=i32(packing.palette),
            directory=u32(packing.directory),
            unit=u32(packing.unit),
            inner=self._plain,
            tables=self._key_tables(self._slots),
            places=self._key_tables(places),
            entries=_into(entries, ENTRY.itemsize * self._bricks[:-1]),
            palette=_into(palettes, KEY_BYTES * _starts(packing.palette)[:-1]),
            out=out,
        )


def pack_slab(entries: Entries, device: Device) -> Entries:
    """The samples of one slab in memory, packed into a new slab on the device. It waits for the current stream."""
    traits = entries.structures[0].traits
    columns = [column for column, image in enumerate(traits) if image is not None]
    if not columns or entries.is_packed.all():
        return entries
    cells = entries.cells[:, columns].reshape(len(entries) * len(columns), -1).T.copy()
    images = _Images(cells, np.tile([image.channels for image in traits if image is not None], len(entries)), device)
    laid_out = images.measure()
    bounds = _starts(laid_out.nbytes)
    memory = device.allocate_cache(int(bounds[-1])).zero_()  # the gaps go to disk too
    images.write(laid_out, _into(memory, bounds[:-1]))
    device.synchronize_stream()

    cells[ADDRESS], cells[PALETTE] = memory.data_ptr() + bounds[:-1], laid_out.packing.palette
    cells[PACKED_BYTES] = laid_out.nbytes
    packed = entries.take(np.arange(len(entries)))
    packed.cells[:, columns] = cells.T.reshape(len(entries), len(columns), -1)
    packed.slabs[:] = Slab(memory, entries.slabs[0].samples, bounds[:: len(columns)])
    return packed
