"""Brings the windows that a launch reads to the device, out of host memory or off the disk."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch

from gpuload.core.dtypes import DTYPES
from gpuload.core.sizes import aligned
from gpuload.core.threads import shared_map
from gpuload.primitives.program import Program
from gpuload.primitives.source import ITEM_SIZES, Source, View, row_major, store
from gpuload.primitives.structs import Array, Mask, Pointer, i64


def staged(program: Program, batch: Array, source: Source) -> Source:
    """A source with the same voxels that is all on the device. It is read by the same code, so tiers cannot differ."""
    if source.in_host is None and source.stored is None:
        return source
    start, size = source.view.box(source.extent)
    window = id(source.data.offset), start.tobytes(), size.tobytes()
    if window not in program.staged:
        program.staged[window] = source, _copy_windows(program, batch, source, start, size)
    copy: Source = program.staged[window][1]
    return replace(copy, view=View(source.view.origin + copy.view.origin, source.view.matrix), extent=source.extent)


def _copy_windows(program: Program, batch: Array, source: Source, start: Array, size: Array) -> Source:
    """The view of the result shifts the source's coordinates to those of the copies."""
    rows = len(batch)
    formats, address = np.broadcast_to(source.formats, rows), np.broadcast_to(source.data.offset, rows)
    stored = np.broadcast_to(np.empty(1, object) if source.stored is None else source.stored, rows)
    on_disk = stored.astype(bool)
    in_host = np.zeros(rows, bool) if source.in_host is None else np.broadcast_to(source.in_host, rows)
    sizes = source.channels * size.prod(axis=0) * ITEM_SIZES[formats]

    # Crops of one volume that are cut after a warp all read the whole of it: one copy serves them.
    identity = np.concatenate([start, size, [batch, address]])
    leads = np.append(True, (identity[:, 1:] != identity[:, :-1]).any(axis=0) | (stored[1:] != stored[:-1]))
    leader = np.maximum.accumulate(np.arange(rows) * leads)

    data = source.data
    if in_host.any():
        out = program.staging.allocate(batch, sizes * (in_host & leads))
        program.staging.keep(out.buffer)  # type: ignore[arg-type]
        for index in np.unique(formats[in_host]):
            window = replace(source, view=View(start), extent=size, formats=i64(index))
            sink = store(window, DTYPES[index], source.channels, size, out, row_major(size))
            program.staging.add("sweep", sink, batch, size, sizes, in_host & leads & (formats == index))
        data = Pointer(out.buffer, np.where(in_host, out.offset[leader], address), i64(in_host))
    if on_disk.any():
        memory, offsets = _read_windows(program, source, start, size, formats, on_disk & leads)
        data = replace(data, offset=np.where(on_disk, memory.data_ptr() + offsets[leader], data.offset))
        program.hold(memory)
        program.window_bytes += len(memory)
    moved = in_host | on_disk
    strides = np.where(moved, row_major(size), source.strides)
    return replace(source, data=data, strides=strides, view=View(-start * moved), in_host=None, stored=None)


def _read_windows(
    program: Program, source: Source, start: Array, size: Array, formats: Array, wanted: Mask
) -> tuple[torch.Tensor, Array]:
    assert source.stored is not None
    stored = np.broadcast_to(source.stored, len(wanted))
    sizes = source.channels * size.prod(axis=0) * ITEM_SIZES[formats] * wanted
    padded = aligned(sizes)
    offsets = np.cumsum(padded) - padded
    memory = program.device.allocate_staging(int(padded.sum()))
    flat = memory.numpy()

    def read(row: int) -> None:
        into = flat[offsets[row] : offsets[row] + sizes[row]].reshape(source.channels, *size[:, row], -1)
        stored[row].read(tuple(start[:, row].tolist()), into)

    shared_map(read, np.flatnonzero(wanted).tolist(), 1 + min(torch.get_num_threads() - 1, len(flat) >> 20))
    return memory.to(program.device.place, non_blocking=True), offsets
