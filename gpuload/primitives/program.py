"""The launches that evaluate lazy volumes, for one batch at once or for many batches ahead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gpuload.backend import Device, Kernel, Variant
from gpuload.core.sizes import aligned
from gpuload.primitives.source import Source
from gpuload.primitives.structs import Array, Buffer, Flattened, Mask, Pointer, Struct, i64, spread

Position = tuple[int, ...]
Tensors = dict[Buffer, torch.Tensor]


class NeedsReadBack(Exception):
    """A step must see computed values, so its batch cannot be planned ahead."""


class Note(NamedTuple):
    """What the printed plan says of a launch or a read-back."""

    action: str
    steps: frozenset[Position]


@dataclass
class _Pass:
    variant: Variant | None  # None where the pass is a `call`
    table: Array
    buffers: list[Buffer]
    starts: list[int]  # of each batch in the table, in bytes
    extents: list[list[int]]
    call: Callable[..., None] | None = None
    fresh: list[Buffer] = field(default_factory=list)
    spent: list[Buffer] = field(default_factory=list)


class Program:
    """An immediate program launches each pass as it is added. Any other records them, to `run` batch by batch."""

    def __init__(self, device: Device, batches: int = 1, *, immediate: bool, notes: list[Note] | None = None) -> None:
        self.device, self.batches, self.immediate = device, batches, immediate
        self.notes = notes
        self.launches = self.window_bytes = 0  # the latter read from disk
        self.staged: dict[Any, Any] = {}
        self._passes: list[_Pass] = []
        self._owners: dict[int, torch.Tensor] = {}
        self._kept: list[Buffer] = []
        self._bound: tuple[Any, list[tuple[_Pass, Kernel, int]], list[torch.Tensor]] | None = None
        self._staging: Program | None = None
        self._ahead: dict[int, tuple[Tensors, Any]] = {}

    @property
    def staging(self) -> Program:
        """Takes the copies out of host memory, which can run a batch ahead on a side stream."""
        if self.immediate:
            return self
        if self._staging is None:
            self._staging = Program(self.device, self.batches, immediate=False)
        return self._staging

    def note(self, action: str, steps: frozenset[Position]) -> None:
        if self.notes is not None:
            self.notes.append(Note(action, steps))

    def starts(self, batch: Array) -> Array:
        """Where each batch begins among rows that are sorted by batch, and where the last one ends."""
        return batch.searchsorted(np.arange(self.batches + 1))

    def allocate(self, batch: Array, sizes: Array, dtype: torch.dtype = torch.uint8, shapes: Any = None) -> Pointer:
        """`sizes` elements for each row. With `shapes`, a result: rows lie back to back, and `run` returns it."""
        if shapes is None:
            sizes = aligned(sizes)
        ends = np.zeros(len(batch) + 1, np.int64)
        spread(sizes, batch.shape).cumsum(out=ends[1:])
        bounds = ends[self.starts(batch)]
        buffer = Buffer((bounds[1:] - bounds[:-1]).tolist() if shapes is None else shapes, dtype)
        if self.immediate:
            buffer.tensor = self.device.empty(buffer.shapes[0], dtype)
        elif shapes is not None:
            self.keep(buffer)
        return Pointer(buffer, (ends[:-1] - bounds[batch]) * dtype.itemsize, i64(1))

    def keep(self, buffer: Buffer) -> None:
        self._kept.append(buffer)

    def add(
        self,
        entry: Literal["sweep", "gather"],
        sink: Struct,
        batch: Array,
        extent: Array,
        voxels: Array,
        where: Mask | None,
        resolve: Any = Source.struct,
    ) -> None:
        """A launch over the rows in `where`. `extent` (3, rows) spans its grid; `voxels` is the work in each row."""
        self.launches += 1
        rows = None if where is None else np.flatnonzero(where)
        if rows is not None:
            if not len(rows):
                return
            batch, extent, voxels = batch[rows], extent[:, rows], voxels[rows]
        owners: list[torch.Tensor] = []

        def resolved(source: Source) -> Struct:
            owners.extend(source.owners)
            return resolve(source)  # type: ignore[no-any-return]

        flat = Flattened(sink, resolved)
        variant = Variant(entry, flat.type, flat.layout.itemsize, len(flat.buffers), flat.checks, sink.costly)
        table = flat.table(len(batch), rows)
        if self.immediate:
            self.device.record_stream(owners)
            addresses = [buffer.tensor.data_ptr() for buffer in flat.buffers]  # type: ignore[union-attr]
            size = [len(batch), *extent.max(axis=1).tolist(), int(voxels.sum())]
            uploaded = self.device.upload_table(table)
            self.device.kernel(variant)(uploaded.data_ptr(), size, addresses, self.device.stream())
            return
        self._owners.update((id(owner), owner) for owner in owners)
        starts = self.starts(batch)
        extents = np.zeros((5, self.batches), np.int64)
        extents[0] = np.diff(starts)
        used = extents[0] > 0
        extents[1:4, used] = np.maximum.reduceat(extent, starts[:-1][used], axis=1)
        extents[4, used] = np.add.reduceat(voxels, starts[:-1][used])
        self._passes.append(_Pass(variant, table, flat.buffers, (starts * table.itemsize).tolist(), extents.T.tolist()))

    def call(self, function: Callable[..., None], buffers: list[Buffer]) -> None:
        """A pass that torch runs in place of a kernel: `function(batch, *tensors)`, with a tensor for each buffer."""
        self.launches += 1
        if self.immediate:
            function(0, *(buffer.tensor for buffer in buffers))
        else:
            self._passes.append(_Pass(None, np.empty(0), buffers, [], [[0]] * self.batches, function))

    def hold(self, tensor: torch.Tensor) -> None:
        """Keeps memory that passes know only by its address."""
        self._owners[id(tensor)] = tensor

    def result(self, pointer: Pointer) -> torch.Tensor:
        """The tensor behind `pointer`, now."""
        if pointer.buffer is None or pointer.buffer.tensor is None:
            raise NeedsReadBack
        return pointer.buffer.tensor

    def read(self, pointer: Pointer, dtype: type, count: int) -> Array:
        """`count` numbers of each row, on the host, as (count, rows). Waits for the device."""
        memory = self.result(pointer).view(torch.uint8).cpu().numpy()
        positions = pointer.offset[:, None] + np.arange(count * np.dtype(dtype).itemsize)
        if not memory.size:
            return np.zeros((count, len(positions)), dtype)
        return memory.take(positions, mode="clip").view(dtype).T  # rows that a mask left out have no memory

    def reads(self, buffer: Buffer) -> bool:
        return any(buffer in step.buffers for step in self._passes)

    def _bind(self, stream: Any) -> list[tuple[_Pass, Kernel, int]]:
        """Uploads the tables on `stream`, and works out when each buffer is needed."""
        if self._bound is None:
            staged = self._staging._kept if self._staging else []
            first = {buffer: step for step in reversed(self._passes) for buffer in step.buffers}
            last = {buffer: step for step in self._passes for buffer in step.buffers}
            for step in self._passes:
                step.fresh = [b for b in step.buffers if first[b] is step and b.shapes and b not in staged]
                step.spent = [b for b in step.buffers if last[b] is step and b not in self._kept]
        passes: list[tuple[_Pass, Any, int]] = []
        tables = []
        for step in self._passes:
            if step.variant is None:
                passes.append((step, None, 0))
            else:
                tables.append(self.device.upload_table(step.table))
                passes.append((step, self.device.kernel(step.variant), tables[-1].data_ptr()))
        self.device.record_stream(self._owners.values())
        self._bound = stream, passes, tables
        return self._bound[1]

    def _stage(self, staging: Program, batch: int) -> tuple[Tensors, Any]:
        with self.device.side_stream("upload"):
            return staging.run(batch), self.device.record_event()

    def run(self, batch: int, given: Tensors | None = None) -> Tensors:
        """Launches one batch on the caller's stream and returns its results. `given` has the buffers with no shapes."""
        device, bound, staging = self.device, self._bound, self._staging
        stream = device.stream()
        passes = bound[1] if bound is not None and bound[0] is stream else self._bind(stream)
        tensors = dict(given or ())
        if staging is not None:
            tensors, ready = ahead if (ahead := self._ahead.pop(batch, None)) else self._stage(staging, batch)
            device.wait_event(ready)
            device.record_stream(tensors.values())
        for step, kernel, table in passes:
            for buffer in step.fresh:
                tensors[buffer] = device.empty(buffer.shapes[batch], buffer.dtype)
            extent = step.extents[batch]
            if extent[0]:
                kernel(table + step.starts[batch], extent, [tensors[b].data_ptr() for b in step.buffers], stream)
            elif step.call is not None:
                step.call(batch, *(tensors[b] for b in step.buffers))
            for buffer in step.spent:
                del tensors[buffer]
        if staging is not None and batch + 1 < self.batches:
            self._ahead = {batch + 1: self._stage(staging, batch + 1)}
        return tensors
