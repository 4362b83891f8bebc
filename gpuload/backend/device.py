"""What the rest of gpuload asks of a device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpuload.backend.variant import Extent, Variant
from gpuload.core.stages import stage

# Takes the address of the first row, the extent, the buffers' addresses and the stream.
Kernel = Callable[[int, Extent, list[int], Any], None]


class Memory(NamedTuple):
    """Bytes of a device: `usable` is free or held by this process, `peak` the most that it has held."""

    total: int
    usable: int
    held: int
    peak: int


class Device(ABC):
    """Streams and staging default to doing nothing, which is right wherever a launch returns only when it is done."""

    is_gpu = False
    # Allocations on the device are rounded up to this.
    granularity = 512

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._kernels: dict[Variant, Kernel] = {}
        self._building: dict[Variant, threading.Lock] = {}

    def __str__(self) -> str:
        return str(self.place)

    def kernel(self, variant: Variant) -> Kernel:
        if variant not in self._kernels:
            with self._building.setdefault(variant, threading.Lock()):
                if variant not in self._kernels:
                    with stage("compile"):
                        self._kernels[variant] = self._build(variant)
        return self._kernels[variant]

    @abstractmethod
    def _build(self, variant: Variant) -> Kernel: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def allocate_pinned(self, size: int) -> torch.Tensor:
        """Bytes of RAM that kernels can read. Raises MemoryError if they are refused."""

    def pin(self, memory: NDArray[np.uint8]) -> torch.Tensor:
        """Lets kernels read writable, page-aligned RAM in place, for as long as the result or a view of it lives.

        Raises MemoryError if that is refused. Dropping the result never blocks, and `memory` is held until no kernel
        can read it any more.
        """
        return torch.from_numpy(memory)

    def allocate_cache(self, size: int) -> torch.Tensor:
        """Bytes on the device for samples that were just built."""
        return self.empty(size, torch.uint8)

    def allocate_segment(self, size: int) -> torch.Tensor:
        """Bytes on the device that a cache keeps, apart from working memory. They are ready for the current stream."""
        return self.allocate_cache(size)

    def empty(self, shape: tuple[int, ...] | int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def allocate_staging(self, size: int) -> torch.Tensor:
        """Short-lived bytes of RAM that move to the device without a wait."""
        return self.empty(size, torch.uint8)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        """A small host tensor on the device, without waiting for the stream."""
        return values

    def upload_table(self, table: NDArray[Any]) -> torch.Tensor:
        return self.upload(torch.from_numpy(table.view(np.uint8)))

    def stream(self) -> Any:
        """The caller's current stream, as kernels take it."""
        return None

    def side_stream(self, purpose: Literal["fill", "upload"]) -> AbstractContextManager[Any]:
        """Makes a side stream current, so that work does not queue behind the training step."""
        return nullcontext()

    def record_event(self) -> Any:
        """The present point of the current stream."""
        return None

    def wait_event(self, event: Any) -> None:  # noqa: B027
        """Makes later work on the current stream wait for `event`."""

    def record_stream(self, tensors: Iterable[torch.Tensor]) -> None:  # noqa: B027
        """Keeps the memory of `tensors` from being reused until the current stream has done its present work."""

    def synchronize_stream(self) -> None:  # noqa: B027
        """Blocks until the current stream is idle."""

    def synchronize_and_trim(self) -> None:  # noqa: B027
        """Blocks until the whole device is idle, and hands unused memory back to the driver."""

    def trim_later(self) -> Future[None]:
        """Hands unused memory back to the driver soon, without blocking the caller."""
        self.synchronize_and_trim()
        done: Future[None] = Future()
        done.set_result(None)
        return done
