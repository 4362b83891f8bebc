"""What the rest of gpuload asks of a device."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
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
    def host_memory(self, size: int) -> torch.Tensor:
        """Bytes of RAM that kernels can read. Raises MemoryError if they are refused."""

    def lasting_memory(self, size: int) -> torch.Tensor:
        """Bytes on the device that a cache may come to keep."""
        return self.empty(size, torch.uint8)

    def empty(self, shape: tuple[int, ...] | int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.place)

    def transfer_memory(self, size: int) -> torch.Tensor:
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

    def aside(self, purpose: Literal["fill", "stage"]) -> AbstractContextManager[Any]:
        """Makes a side stream current, so that work does not queue behind the training step."""
        return nullcontext()

    def mark(self) -> Any:
        """The present point of the current stream."""
        return None

    def use(self, tensors: Iterable[torch.Tensor], after: Any = None) -> None:  # noqa: B027
        """Lets the current stream use tensors of another one, once that has reached the mark `after`."""

    def wait(self) -> None:  # noqa: B027
        """Blocks until the current stream is idle."""

    def settle(self) -> None:  # noqa: B027
        """Blocks until the whole device is idle, and hands unused memory back to the driver."""
