"""Brings the rows of a batch to the CPU with one copy, since each copy waits for the GPU."""

from __future__ import annotations

import torch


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
