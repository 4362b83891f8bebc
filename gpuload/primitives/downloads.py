"""Brings a batch to the CPU for the user's Python with one copy for each key, since every copy waits for the GPU."""

from __future__ import annotations

from typing import Any

import torch

from gpuload.primitives.items import Sample, packed, unpacked
from gpuload.primitives.output import Output
from gpuload.primitives.program import Tensors

_ON_CPU = (None, "cpu", "numpy")


class Download:
    """Call it on each row. The first row of a batch copies the whole batch, and the others become views of that."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, row: torch.Tensor) -> torch.Tensor:
        batch = row._base
        if not row.is_cuda or batch is None or batch.dtype != row.dtype or not batch.is_contiguous():
            return row.cpu()
        if id(batch) not in self._copies:
            self._copies[id(batch)] = batch, batch.cpu()
        offset = row.storage_offset() - batch.storage_offset()
        return self._copies[id(batch)][1].as_strided(row.shape, row.stride(), offset)


def where_the_script_had_them(samples: list[Sample]) -> list[Sample]:
    """Moves to the CPU each image that is on the GPU only because gpuload's kernels run there."""
    download = Download()

    def on_cpu(sample: Sample) -> Sample:
        form, values = unpacked(sample.item)
        ours = (key for key, known in sample.known.items() if known.traits.deliver is None)
        moved = {key: download(values[key]) for key in ours if isinstance(values.get(key), torch.Tensor)}
        return sample._replace(item=packed(form, {**values, **moved}))

    return [on_cpu(sample) for sample in samples]


class BatchesForCpu:
    """The samples of each batch of `output`, with their images where `where_the_script_had_them` would put them.

    A batch is launched and copied on a side stream while the one before it is in use, so that asking for it waits
    neither for its kernels nor for the training step.
    """

    def __init__(self, output: Output) -> None:
        self._output, self._device = output, output.program.device
        self._wanted = [image.buffer for image in output.images.values() if image.traits.deliver in _ON_CPU]
        self._ahead: dict[int, tuple[Tensors, Any]] = {}

    def _start(self, batch: int) -> tuple[Tensors, Any]:
        device = self._device
        with device.side_stream("upload"):
            tensors = self._output.run(batch)
            for buffer in self._wanted:
                made = tensors[buffer]
                pinned = device.allocate_staging(made.nbytes).view(made.dtype).view(made.shape)
                tensors[buffer] = pinned.copy_(made, non_blocking=True)
            return tensors, device.record_event()

    def __call__(self, batch: int) -> list[Sample]:
        output = self._output
        if not self._device.is_gpu:
            return output.samples(output.run(batch), batch)
        tensors, copied = self._ahead.get(batch) or self._start(batch)
        self._ahead = {batch + 1: self._start(batch + 1)} if batch + 1 < output.program.batches else {}
        copied.synchronize()
        self._device.record_stream(tensors.values())
        return output.samples(tensors, batch)
