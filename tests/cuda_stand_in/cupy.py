"""The part of CuPy that gpuload calls, under CuPy's names. `.ci/check-cupy` compares them with the real ones."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any

from tests.cuda_stand_in import kernels, streams
from tests.cuda_stand_in.gpu import GPU, call_site
from tests.cuda_stand_in.memory import REACHABLE, REGISTERED, DeviceMemory, Memory

__version__ = "14.0.0"

_OUT_OF_MEMORY, _NOT_INITIALISED, _ALREADY_REGISTERED, _NOT_REGISTERED = 2, 3, 712, 713
_CAN_USE_HOST_POINTERS = 91
_PORTABLE_AND_MAPPED = 3


class ndarray:
    """MONAI looks for this wherever there is a CuPy."""


class CUDARuntimeError(RuntimeError):
    def __init__(self, status: int) -> None:
        super().__init__(f"cudaError {status}")
        self.status = status


def getDevice() -> int:
    if GPU.is_forked:
        raise CUDARuntimeError(_NOT_INITIALISED)
    return GPU.current.card


def deviceGetAttribute(attrib: int, device: int) -> int:
    return {_CAN_USE_HOST_POINTERS: GPU.reads_host_addresses}[attrib]


def hostRegister(ptr: int, size: int, flags: int) -> None:
    assert flags == _PORTABLE_AND_MAPPED, "the stand-in knows no other kind of pinned memory"
    GPU.use(getDevice())
    if GPU.refuses_pinning:
        raise CUDARuntimeError(_OUT_OF_MEMORY)
    if any(memory.start < ptr + size and ptr < memory.end for memory in list(REGISTERED.values())):
        raise CUDARuntimeError(_ALREADY_REGISTERED)
    REGISTERED[ptr] = Memory(ptr, size)


def deviceSynchronize() -> None:
    """Only the caller gains by this. It runs in the background, and would otherwise hide races at random."""
    streams.note_wait("the whole card", streams.streams_of(getDevice()))
    GPU.current.finished.update(streams.everything_on(getDevice()))


def hostUnregister(ptr: int) -> None:
    if ptr not in REGISTERED:
        raise CUDARuntimeError(_NOT_REGISTERED)
    streams.note_wait("cudaHostUnregister", streams.streams_of(getDevice()))
    memory = REGISTERED.pop(ptr)
    with GPU.lock:
        for access in memory.unfinished():
            if GPU.current.finished.get(access.stream.stream_id, 0) < access.number:
                GPU.report(f"early free: pinned memory from {memory.site} is unpinned during {access}")


class Stream:
    def __init__(self, ptr: int) -> None:
        self.ptr = ptr

    @classmethod
    def from_external(cls, obj: Any) -> Stream:
        return cls(obj.__cuda_stream__()[1])


class RawKernel:
    def __init__(self, code: str, name: str) -> None:
        self._compiled, self._card = kernels.compiled(code, name), getDevice()

    def __call__(
        self, grid: kernels.Triple, block: kernels.Triple, args: tuple[int, ...], *, stream: Stream | None = None
    ) -> None:
        assert 0 < grid[0] < 2**31 and 0 < min(grid[1:]) <= max(grid[1:]) <= 65535, "CUDA refuses this grid"
        assert min(block) > 0 and math.prod(block) <= 1024 and block[2] <= 64, "CUDA refuses this block"
        assert all(type(argument) is int for argument in args), "CuPy would not pass these as 64 bits"
        queue = streams.Stream.every[stream.ptr] if stream and stream.ptr else streams.default_stream()
        if not self._card == queue.device_index == getDevice():
            raise RuntimeError("CUDA_ERROR_INVALID_HANDLE: the kernel or the stream is not of the current card")
        site = call_site(7)
        with GPU.lock:
            touches, stray = self._compiled.launch(grid, block, args)
            queue.enqueue()
            GPU.launches += 1
            for first, writes, start, end in touches:
                if (memory := REACHABLE.get(first)) is None:
                    stray = "touches memory that is being freed"
                elif isinstance(memory, DeviceMemory) and memory.device != queue.device:
                    GPU.report(f"mixed devices: a kernel on {queue.device} touches {memory.device} at {site}")
                else:
                    memory.touch(queue, writes, start, end, site)
        if stray:
            GPU.report(f"stray address: the kernel at {site} {stray}")


class RawModule:
    def __init__(self, *, code: str, options: tuple[str, ...] = ()) -> None:
        self._code = code

    def get_function(self, name: str) -> RawKernel:
        GPU.use(getDevice())
        return RawKernel(self._code, name)


cuda = SimpleNamespace(
    Stream=Stream,
    nvrtc=SimpleNamespace(getVersion=lambda: (13, 0)),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        deviceGetAttribute=deviceGetAttribute,
        deviceSynchronize=deviceSynchronize,
        getDevice=getDevice,
        hostRegister=hostRegister,
        hostUnregister=hostUnregister,
        runtimeGetVersion=lambda: 13000,
    ),
)
