"""The CPU as a device: the same kernels, shared among torch's number of threads."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

import torch

from gpuload.backend.compiler import build
from gpuload.backend.device import Device, Kernel, Memory
from gpuload.backend.variant import Extent, Variant
from gpuload.core.memory import ram
from gpuload.core.threads import share

# Below this, waking another thread costs more than it saves.
_VOXELS_PER_THREAD = 1 << 17
_HUGE_PAGE = 2 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def anonymous_memory(size: int) -> mmap.mmap:
    """Exactly `size` bytes that go back to the system when dropped, which malloc does not promise."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"could not map {size} bytes") from error
    _prefer_huge_pages(ctypes.addressof(ctypes.c_char.from_buffer(memory)), size)
    return memory


def _prefer_huge_pages(address: int, size: int) -> None:
    """Faulting in a fresh batch 4 KiB at a time takes longer than computing it."""
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise(address + skipped, size - skipped, mmap.MADV_HUGEPAGE)


class HostDevice(Device):
    granularity = mmap.PAGESIZE

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))

    def _build(self, variant: Variant) -> Kernel:
        function = build(variant.source()).kernel
        function.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
        function.argtypes += (ctypes.c_int64,) * (3 + variant.buffers)
        function.restype = None

        def launch(table: int, extent: Extent, buffers: list[int], _: Any) -> None:
            rows, x, y, z, voxels = extent
            next_task = ctypes.c_int64()
            if voxels < 2 * _VOXELS_PER_THREAD:
                function(table, rows, next_task, x, y, z, *buffers)
            else:
                threads = min(torch.get_num_threads(), voxels // _VOXELS_PER_THREAD)
                share(lambda: function(table, rows, next_task, x, y, z, *buffers), threads)

        return launch

    def empty(self, shape: tuple[int, ...] | int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.place)
        if tensor.nbytes > _HUGE_PAGE:
            _prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
        return tensor

    def host_memory(self, size: int) -> torch.Tensor:
        return torch.frombuffer(anonymous_memory(size), dtype=torch.uint8)

    lasting_memory = host_memory

    def memory(self) -> Memory:
        total, available = ram()
        return Memory(total, available, 0, 0)
