"""The last launch of a trace, which writes every image into memory that the caller will own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from gpuload.primitives.collate import map_tensors
from gpuload.primitives.history import Provenance
from gpuload.primitives.items import Key, Known, Sample, detached, packed
from gpuload.primitives.program import Tensors
from gpuload.primitives.source import as_one_line, row_major
from gpuload.primitives.structs import Array, Pointer, Struct
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Scope, Traits, Volume

# In one launch. Groups of like keys then share a kernel, however many the keys are.
_MOST_KEYS = 4


def launch_together(scope: Scope, writes: Sequence[tuple[Struct, Array]], voxels: Array) -> None:
    """One launch for several sinks, each with its own extent."""
    sinks, extents = zip(*writes, strict=True)
    sink = sinks[-1]
    for earlier in reversed(sinks[:-1]):
        sink = Struct("Both", first=earlier, second=sink)
    scope.launch(sink, reduce(np.maximum, extents), voxels)


def class_indices(tensor: torch.Tensor, classes: int) -> Iterator[torch.Tensor]:
    """The flat indices of each of `classes` numbers, or with none, of each channel's voxels that are set."""
    masks = map(tensor.float().eq, range(classes)) if classes else tensor  # a narrow type would wrap the numbers
    return (mask.flatten().nonzero()[:, 0].cpu() for mask in masks)


def delivered(tensor: torch.Tensor, traits: Traits) -> Any:
    """One sample's image in the form that the recipe asked for."""
    if traits.deliver is None:
        return tensor
    if traits.deliver == "numpy":
        return tensor.cpu().numpy()
    if traits.deliver == "indices":
        return tensor.flatten().nonzero()[:, 0].cpu()
    if traits.deliver == "class indices":
        return list(class_indices(tensor, traits.classes))
    return tensor.to(traits.deliver)


class Written:
    """Where one key's rows were written. In a batch where they have one shape, the tensor is already collated."""

    def __init__(self, volume: Volume, starts: Array) -> None:
        self.traits, self.history, self.shapes = volume.traits, volume.history, volume.full_shape()
        firsts = starts[:-1]
        self.alike: list[bool] = (
            (np.minimum.reduceat(self.shapes, firsts, axis=1) == np.maximum.reduceat(self.shapes, firsts, axis=1))
            .all(axis=0)
            .tolist()
        )
        shapes = np.concatenate([(starts[1:] - firsts)[None], self.shapes[:, firsts]]).T.tolist()
        if not all(self.alike):
            totals = np.add.reduceat(volume.voxels, firsts).tolist()
            shapes = [shape if alike else total for shape, alike, total in zip(shapes, self.alike, totals, strict=True)]
        self.out: Pointer = volume.scope.program.allocate(volume.scope.rows.batch, volume.voxels, volume.dtype, shapes)
        assert self.out.buffer is not None
        self.buffer = self.out.buffer

    def rows(self, tensor: torch.Tensor, batch: int, first: int, end: int) -> Sequence[torch.Tensor]:
        if self.alike[batch]:
            return tensor.unbind()
        shapes = self.shapes[:, first:end]
        pieces = tensor.split(shapes.prod(axis=0).tolist())  # type: ignore[no-untyped-call]
        return [piece.view(shape) for piece, shape in zip(pieces, shapes.T.tolist(), strict=True)]


def _write(volumes: Sequence[Volume], starts: Array) -> list[Written]:
    written, writes = [Written(volume, starts) for volume in volumes], []
    lines = list(takewhile(bool, (as_one_line(volume.active) for volume in volumes)))
    if len(lines) == len(volumes):  # all or none, since they share a grid
        volumes = [replace(v, node=n, extent=e, fastest=None) for v, (n, e) in zip(volumes, lines, strict=True)]  # type: ignore[misc]
    for volume, place in zip(volumes, written, strict=True):
        strides = row_major(volume.extent)
        if volume.traits.layout == "last":
            strides *= volume.channels
            strides[0] = 1
        writes.append(volume.sink(place.out, strides))
    for first in range(0, len(volumes), _MOST_KEYS):
        group = slice(first, first + _MOST_KEYS)
        launch_together(volumes[0].scope, writes[group], reduce(np.add, (volume.voxels for volume in volumes[group])))
        volumes[0].scope.program.note("write", frozenset().union(*(volume.steps for volume in volumes[group])))
    return written


def tensors_of(volume: Volume) -> Sequence[torch.Tensor]:
    """Each row's image, now."""
    scope = volume.scope
    with scope.everywhere():
        [written] = _write([volume], np.array([0, scope.count]))
    return written.rows(scope.program.result(written.out), 0, 0, scope.count)


class Output:
    """Keeps no volume, so the memory that they were read from is the program's alone to hold."""

    def __init__(self, trace: Trace) -> None:
        self.program, self.rows = trace.scope.program, trace.scope.rows
        self.form, self.is_cropped, self.known = trace.form, trace.is_cropped, trace.known
        starts = self.program.starts(self.rows.batch)
        self.starts: list[int] = starts.tolist()
        values = {key: trace.values[key] for key in trace.visible_keys()}
        volumes = {key: value for key, value in values.items() if isinstance(value, Volume)}
        self.images = dict(zip(volumes, _write(list(volumes.values()), starts), strict=True))
        self.values: dict[Key, Any] = values | self.images

    def run(self, batch: int = 0) -> Tensors:
        if self.program.immediate:
            return {image.buffer: self.program.result(image.out) for image in self.images.values()}
        return self.program.run(batch)

    def plain(self, values: Array, batch: int) -> list[Any]:
        """A batch's values of a key that is no image, for reading on the current stream."""
        rows: list[Any] = values[self.starts[batch] : self.starts[batch + 1]].tolist()
        if (device := self.program.device).is_gpu:  # the head's stream could reuse a tensor before it has been read
            map_tensors(rows, lambda tensor: device.record_stream([tensor]))
        return rows

    def samples(self, tensors: Tensors, batch: int = 0) -> list[Sample]:
        first, end = self.starts[batch : batch + 2]
        columns: dict[Key, Sequence[Any]] = {}
        for key, value in self.values.items():
            if isinstance(value, Written):
                columns[key] = [
                    delivered(t, value.traits) for t in value.rows(tensors[value.buffer], batch, first, end)
                ]
            else:
                columns[key] = [detached(item) for item in self.plain(value, batch)]
        numbers = zip(*(values[first:end].tolist() for values in self.rows[2:]), strict=True)
        return [
            Sample(
                packed(self.form, {key: values[i] for key, values in columns.items()}),
                *row,
                self.known_of(first + i),
                self.is_cropped,
            )  # type: ignore[call-arg]
            for i, row in enumerate(numbers)
        ]

    def known_of(self, row: int) -> dict[Key, Known]:
        known = {key: of_rows[row] for key, of_rows in self.known.items() if of_rows[row] is not None}
        return known | {key: Known(Provenance(image.history, row), image.traits) for key, image in self.images.items()}


def samples_of(traces: Sequence[Trace]) -> list[Sample]:
    """Evaluates traces of one batch, and puts their rows back in order."""
    samples: list[Sample] = []
    for trace in traces:
        output = Output(trace)
        samples += output.samples(output.run())
    if len(traces) == 1:
        return samples
    order = np.concatenate([trace.scope.rows.order for trace in traces]).argsort(kind="stable")
    return [samples[i] for i in order]
