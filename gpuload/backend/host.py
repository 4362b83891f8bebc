"""The CPU as a device: the same kernels, shared among torch's number of threads."""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from gpuload.backend.compiler import build
from gpuload.backend.device import Device, Kernel, Memory
from gpuload.backend.variant import Extent, Variant
from gpuload.core.memory import ram
from gpuload.core.sizes import rounded_up
from gpuload.core.threads import share

# Below this, waking another thread costs more than it saves.
_VOXELS_PER_THREAD = 1 << 17
_HUGE_PAGE = 2 << 20
_MOST_SPARES, _LARGEST_SPARE = 6, 128 << 20


def anonymous_memory(size: int) -> mmap.mmap:
    """Exactly `size` bytes that go back to the system when dropped, which malloc does not promise."""
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError(f"could not map {size} bytes") from error
    if size >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):  # far fewer faults
        with suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class _Spares:
    """Hands out again the memory of the last few tensors that were dropped. New pages cost more than filling them."""

    def __init__(self) -> None:
        self._free: deque[mmap.mmap] = deque(maxlen=_MOST_SPARES)

    def clear(self) -> None:
        self._free.clear()

    def take(self, size: int) -> torch.UntypedStorage:
        for memory in sorted(self._free.copy(), key=len):
            if size <= len(memory) <= 4 * size:
                with suppress(ValueError, IndexError):  # another thread was quicker
                    self._free.remove(memory)
                    break
        else:
            memory = anonymous_memory(size)
        if (kept := rounded_up(size + size // 8, mmap.PAGESIZE)) < len(memory):  # the caller may keep it for good
            memory.madvise(mmap.MADV_DONTNEED, kept)
        array = np.frombuffer(memory, np.uint8, size)
        if len(memory) <= _LARGEST_SPARE:
            weakref.finalize(array, self._free.append, memory).atexit = False
        return torch.from_numpy(array).untyped_storage()


class HostDevice(Device):
    granularity = mmap.PAGESIZE

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._spares = _Spares()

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
        sizes = (shape,) if isinstance(shape, int) else shape
        size = math.prod(sizes) * dtype.itemsize
        if size < 2 * _HUGE_PAGE:
            return torch.empty(shape, dtype=dtype, device=self.place)
        return torch.empty(0, dtype=dtype, device=self.place).set_(self._spares.take(size)).resize_(sizes)

    def synchronize_and_trim(self) -> None:
        self._spares.clear()

    def allocate_pinned(self, size: int) -> torch.Tensor:
        return torch.frombuffer(anonymous_memory(size), dtype=torch.uint8)

    allocate_cache = allocate_pinned

    def memory(self) -> Memory:
        total, available = ram()
        return Memory(total, available, 0, 0)
