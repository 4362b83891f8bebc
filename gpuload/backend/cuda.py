"""An NVIDIA GPU as a device. CuPy compiles and launches; torch owns memory and streams."""

from __future__ import annotations

import mmap
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from gpuload.backend.device import Device, Kernel, Memory
from gpuload.backend.grids import grid_launcher
from gpuload.backend.host import anonymous_memory
from gpuload.backend.releaser import Releaser
from gpuload.backend.toolkit import import_cupy
from gpuload.backend.variant import Extent, Variant

NVRTC_OPTIONS = ("--std=c++17", "--fmad=false")

_PORTABLE_AND_MAPPED = 3
_CAN_USE_HOST_POINTERS = 91  # cudaDevAttrCanUseHostPointerForRegisteredMem


class CudaDevice(Device):
    is_gpu = True

    def __init__(self, index: int) -> None:
        super().__init__(torch.device("cuda", index))
        self._index = index
        with self._current():
            self._cupy = import_cupy(index)
        self._side = {purpose: torch.cuda.Stream(index) for purpose in ("fill", "upload", "cache")}  # type: ignore[no-untyped-call]
        self._streams: dict[int, Any] = {}
        self._releaser = Releaser(self._current(), self._cupy.cuda.runtime.deviceSynchronize)

    def _current(self) -> AbstractContextManager[Any]:
        """A new thread starts on GPU 0. CuPy's guard and torch's for streams switch back to it on leaving, which
        would give every rank a context there. This one does not."""
        return torch.cuda.device(self._index)

    @contextmanager
    def _on_side(self, purpose: str) -> Iterator[None]:
        with self._current(), torch.cuda.stream(self._side[purpose]):
            yield

    def _build(self, variant: Variant) -> Kernel:
        cuda, index = self._cupy.cuda, self._index
        with self._current():
            module = self._cupy.RawModule(code=variant.source(), options=NVRTC_OPTIONS)
            launch = grid_launcher(variant, module.get_function("kernel"))

        def launch_here(table: int, extent: Extent, buffers: list[int], stream: Any) -> None:
            if cuda.runtime.getDevice() == index:
                return launch(table, extent, buffers, stream)
            with self._current():
                return launch(table, extent, buffers, stream)

        return launch_here

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info(self._index)
        held = torch.cuda.memory_reserved(self._index)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self._index))
        return Memory(total, min(free + held, allowed), held, torch.cuda.max_memory_reserved(self._index))

    def allocate_pinned(self, size: int) -> torch.Tensor:
        """The memory is pinned in place, because torch's pinned allocator rounds up to a power of two."""
        memory = anonymous_memory(size)
        if hasattr(mmap, "MADV_DONTFORK"):  # Linux would copy pinned pages for each worker process, as it starts
            memory.madvise(mmap.MADV_DONTFORK)
        return self.pin(np.frombuffer(memory, np.uint8))

    def pin(self, memory: NDArray[np.uint8]) -> torch.Tensor:
        runtime = self._cupy.cuda.runtime
        if not runtime.deviceGetAttribute(_CAN_USE_HOST_POINTERS, self._index):  # kernels would fault on the address
            raise MemoryError("this GPU cannot read pinned memory at its host address")
        try:
            with self._current():
                runtime.hostRegister(memory.ctypes.data, memory.nbytes, _PORTABLE_AND_MAPPED)
        except runtime.CUDARuntimeError as error:
            raise MemoryError(f"could not pin {memory.nbytes} bytes: {error}") from error
        view = memory.view()  # it goes with the tensor, while `memory` stays mapped until it is unpinned
        weakref.finalize(view, self._releaser.add, partial(self._unpin, memory)).atexit = False
        return torch.from_numpy(view)

    def _unpin(self, memory: NDArray[np.uint8]) -> None:
        self._cupy.cuda.runtime.hostUnregister(memory.ctypes.data)

    def allocate_segment(self, size: int) -> torch.Tensor:
        """torch has a pool for each stream. In the one for working memory, a slab would pin a far larger block."""
        with self._on_side("cache"):
            memory = self.empty(size, torch.uint8)
            filled = self.record_event()  # with deterministic algorithms, torch launches a fill of new memory
        self.wait_event(filled)
        self.record_stream([memory])
        return memory

    def allocate_staging(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        if values.layout == torch.strided and 0 in values.stride():  # torch cannot pin an expanded tensor
            values = values.contiguous()
        return values.pin_memory().to(self.place, non_blocking=True)

    def stream(self) -> Any:
        current = torch.cuda.current_stream(self._index)
        if current.cuda_stream not in self._streams:  # CuPy does not follow torch's current stream
            self._streams[current.cuda_stream] = self._cupy.cuda.Stream.from_external(current)
        return self._streams[current.cuda_stream]

    def side_stream(self, purpose: Literal["fill", "upload"]) -> AbstractContextManager[Any]:
        return self._on_side(purpose)

    def record_event(self) -> Any:
        return torch.cuda.current_stream(self._index).record_event()

    def wait_event(self, event: Any) -> None:
        torch.cuda.current_stream(self._index).wait_event(event)

    def record_stream(self, tensors: Iterable[torch.Tensor]) -> None:
        current = torch.cuda.current_stream(self._index)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(current)

    def synchronize_stream(self) -> None:
        torch.cuda.current_stream(self._index).synchronize()

    def synchronize_and_trim(self) -> None:
        with self._current():
            torch.cuda.synchronize(self._index)
            torch.cuda.empty_cache()
        self._releaser.catch_up()

    def trim_later(self) -> Future[None]:
        return self._releaser.submit(torch.cuda.empty_cache)
