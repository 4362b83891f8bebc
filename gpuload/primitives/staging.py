"""Brings the windows that a launch reads into reach: out of host memory, off the disk, or out of the packed form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.core.dtypes import DTYPES
from gpuload.core.sizes import aligned
from gpuload.core.threads import shared_map
from gpuload.primitives.bricks import BRICK_VOXELS, Packing
from gpuload.primitives.program import Program
from gpuload.primitives.source import ITEM_SIZES, Box, Source, View, row_major, store
from gpuload.primitives.structs import Array, Mask, Pointer, Struct, i32, i64, spread, u32

# So many voxels stand for the threads that share a brick's copy. With 4 voxels each, they ask for 128 bytes at a time.
_LANES_PER_BRICK = 32
_BYTES_PER_THREAD = 1 << 20  # of reading from disk


class Excerpt(NamedTuple):
    """A part of an image on disk. `read` fills an array of `nbytes` bytes with it."""

    nbytes: int
    read: Callable[[Array], None]


class Stored(Protocol):
    """An image on disk."""

    def excerpt(self, first: Array, end: Array) -> Excerpt:
        """The smallest box around the windows from `first` to `end`, (3, windows), as an image in the same form.

        They count bricks if the image is packed, and then only their own voxels are there. A plain image takes one.
        """


def staged(program: Program, batch: Array, source: Source) -> Source:
    """A source with the same voxels that the launch can read. Every tier ends in the same code, so none can differ."""
    if source.in_host is not None or source.stored is not None:
        box = source.view.box(source.extent)
        # A copy of the whole view can also serve the rows that are not warped, so the reach must be far smaller.
        if source.reach is not None and 2 * source.reach.size.prod(axis=0).mean() < box.size.prod(axis=0).mean():
            box = source.reach
        window = id(source.data.offset), box.start.tobytes(), box.size.tobytes()
        if window not in program.staged:
            program.staged[window] = source, _Windows(program, batch, source, box).on_device()
        source = _seen_as(source, program.staged[window][1])
    if source.packed is not None and source.gathered is not None:
        box = source.reach or source.view.box(source.extent)
        source = _seen_as(source, _Windows(program, batch, source, box).unpacked(source.gathered))
    return source


def _seen_as(source: Source, copy: Source) -> Source:
    """The voxels of `source`, read from a `copy` whose view shifts the array's coordinates to its own."""
    shift = copy.view.origin
    reach = None if source.reach is None else Box(source.reach.start + shift, source.reach.size)
    view = View(source.view.origin + shift, source.view.matrix)
    return replace(copy, view=view, extent=source.extent, gathered=source.gathered, reach=reach)


class _Windows:
    """A box of a source's array in each row. The views of the copies shift the array's coordinates to their own."""

    def __init__(self, program: Program, batch: Array, source: Source, box: Box) -> None:
        self._program, self._batch, self._source, rows = program, batch, source, len(batch)
        self._start, self._size = (spread(values, (3, rows)) for values in box)
        self._formats, self._offsets = spread(source.formats, (rows,)), spread(source.data.offset, (rows,))
        self._stored = spread(np.empty(1, object) if source.stored is None else source.stored, (rows,))
        self._plain_bytes = source.channels * self._size.prod(axis=0) * ITEM_SIZES[self._formats]

    def _rows(self, mask: Mask | None) -> Mask:
        return spread(np.zeros(1, bool) if mask is None else mask, self._batch.shape)

    def _leaders(self, wanted: Mask) -> tuple[Mask, Array]:
        """Crops that are cut after a warp all read one box, and one copy serves them.

        Returns the rows that need a copy, and for each row the one whose copy it reads.
        """
        identity = np.concatenate([self._start, self._size, [self._batch, self._offsets, wanted]])
        differs = (identity[:, 1:] != identity[:, :-1]).any(axis=0) | (self._stored[1:] != self._stored[:-1])
        leads = np.append(True, differs)
        return leads & wanted, np.maximum.accumulate(np.arange(len(leads)) * leads)

    def _copy_plainly(self, program: Program, source: Source, out: Pointer, rows: Mask) -> None:
        size, voxels = self._size, source.channels * self._size.prod(axis=0)
        for index in np.unique(self._formats[rows]):
            window = replace(source, view=View(self._start), extent=size, formats=i64(index))
            sink = store(window, DTYPES[index], source.channels, size, out, row_major(size))
            program.add("sweep", sink, self._batch, size, voxels, rows & (self._formats == index))

    def unpacked(self, rows: Mask) -> Source:
        """Plain copies of the windows in `rows`. No other row may be read."""
        leads, leader = self._leaders(self._rows(rows))
        out = self._program.allocate(self._batch, self._plain_bytes * leads)
        self._copy_plainly(self._program, self._source, out, leads)
        data, channels = replace(out, offset=out.offset[leader]), self._source.channels
        return Source(data, row_major(self._size), self._formats, channels, self._size, View(-self._start))

    def on_device(self) -> Source:
        """Packed rows move as whole bricks, and stay packed."""
        source, packed = self._source, self._rows(self._source.packed)
        in_host, on_disk = self._rows(source.in_host), self._stored.astype(bool)
        first, end = self._start, self._start + self._size
        if (packing := source.packing) is not None:
            first, end = np.where(packed, packing.under(self._start, self._size), (first, end))
        data, corner = source.data, first
        if in_host.any():
            data, packing = self._copy_from_host(in_host, packed, first, end)
        if on_disk.any():
            addresses, corner, end = self._read_from_disk(on_disk, packed, first, end)
            data = replace(data, offset=np.where(on_disk, addresses, data.offset))
        moved = in_host | on_disk
        if packing is not None:
            packing = packing._replace(size=np.where(moved & packed, packing.part(corner, end).size, packing.size))
            corner = corner << packing.shifts * packed
        strides = np.where(moved, row_major(self._size), source.strides)
        return replace(
            source, data=data, strides=strides, view=View(-corner * moved), in_host=None, stored=None, packing=packing
        )

    def _copy_from_host(self, rows: Mask, packed: Mask, first: Array, end: Array) -> tuple[Pointer, Packing | None]:
        staging, source, (leads, leader) = self._program.staging, self._source, self._leaders(rows)
        sizes, packing = self._plain_bytes, source.packing
        if packing is not None:  # only the device will know the bricks' widths, so each gets room for the greatest
            slot = aligned(np.minimum(BRICK_VOXELS, packing.size.prod(axis=0)) * packing.key_bits // 8)
            part = packing.part(first, end)._replace(unit=slot)
            first_slot = part.codes // slot
            sizes = np.where(packed, (first_slot + part.bricks) * slot + packing.unit, sizes)
        out = staging.allocate(self._batch, sizes * leads)
        staging.keep(out.buffer)  # type: ignore[arg-type]
        self._copy_plainly(staging, replace(source, packed=None), out, leads & ~packed)
        if packing is not None and (leads & packed).any():
            x, y, z = counts = end - first
            shape = np.array([packing.planes * x, y * z, np.full_like(x, _LANES_PER_BRICK)])
            box = {"shape": i32(shape), "first": i32(first), "counts": i32(counts)}
            layout = {"directory": packing.directory, "unit": packing.unit, "first_slot": first_slot, "slot": slot}
            numbers = {name: u32(values) for name, values in layout.items()}
            sink = Struct("CopyBricks", **box, **numbers, grid=packing.grid(), data=source.data, out=out)
            staging.add("sweep", sink, self._batch, shape, self._plain_bytes, leads & packed)
            packing = packing._replace(unit=np.where(rows, slot, packing.unit))
        return Pointer(out.buffer, np.where(rows, out.offset[leader], self._offsets), i64(rows)), packing

    def _read_from_disk(self, rows: Mask, packed: Mask, first: Array, end: Array) -> tuple[Array, Array, Array]:
        """Returns the address of each row's excerpt, and where in the image that starts and ends.

        All windows of one packed image share an excerpt, so that no brick moves twice.
        """
        program, leader = self._program, self._leaders(rows)[1]
        sharing: dict[object, list[int]] = {}
        for row in np.flatnonzero(rows).tolist():
            sharing.setdefault(self._stored[row] if packed[row] else leader[row], []).append(row)
        groups = list(sharing.values())
        excerpts: list[Excerpt] = [self._stored[g[0]].excerpt(first[:, g], end[:, g]) for g in groups]
        memory, starts = read_excerpts(excerpts, program.device)
        program.hold(memory)
        program.window_bytes += len(memory)

        members, lengths = np.concatenate(groups), np.array([len(group) for group in groups])
        addresses, first, end = np.zeros(len(rows), np.int64), first.copy(), end.copy()
        addresses[members] = memory.data_ptr() + starts[:-1].repeat(lengths)
        for bound, widest in ((first, np.minimum), (end, np.maximum)):
            bound[:, members] = widest.reduceat(bound[:, members], lengths.cumsum() - lengths, 1).repeat(lengths, 1)
        return addresses, first, end


def read_excerpts(excerpts: list[Excerpt], device: Device) -> tuple[torch.Tensor, Array]:
    """Returns them in one tensor on the device, with where each starts and where the last one ends."""
    starts = np.cumsum([0, *(aligned(excerpt.nbytes) for excerpt in excerpts)])
    memory = device.allocate_staging(int(starts[-1]))
    flat = memory.numpy()

    def read(index: int) -> None:
        excerpts[index].read(flat[starts[index] : starts[index] + excerpts[index].nbytes])

    shared_map(read, range(len(excerpts)), min(torch.get_num_threads(), 1 + len(flat) // _BYTES_PER_THREAD))
    return memory.to(device.place, non_blocking=True), starts
