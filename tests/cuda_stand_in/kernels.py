"""Builds the CUDA side of a kernel for the CPU, and runs it thread by thread with each load and store checked."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from gpuload.backend.compiler import build

Triple = tuple[int, int, int]

_HERE = Path(__file__).parent
_FLAGS = ("-std=c++17", "-ffp-contract=off", "-fno-strict-aliasing", "-w")
# GCC then calls a function of runtime.cpp before each load and store, and links no library for that. Hidden symbols
# keep two kernels from sharing their shared memory.
_CHECKING = (
    *(
        "-O1",
        "-fno-plt",
        "-fvisibility=hidden",
        "-fsanitize=kernel-address",
        "--param=asan-instrumentation-with-call-threshold=0",
    ),
    *("--param=asan-stack=0", "--param=asan-globals=0"),
)
_STRAYS = {1: "reads {:#x}, outside any allocation", 2: "writes {:#x}, outside any allocation", 3: "misaligns {:#x}"}

# The text of every kernel that has been built, for the check with NVRTC.
SOURCES: set[str] = set()


class Touch(NamedTuple):
    """The addresses that a launch read, or wrote, in the allocation that starts at `first`."""

    first: int
    writes: bool
    start: int
    end: int


@cache
def _runtime() -> ctypes.PyDLL:
    """Its calls keep the GIL, so they run one at a time. Kernels find its symbols when they are loaded."""
    library = build((_HERE / "runtime.cpp").read_text(), (*_FLAGS, "-O2"))
    runtime = ctypes.PyDLL(library._name, ctypes.RTLD_GLOBAL)
    runtime.allow.argtypes, runtime.forbid.argtypes = [ctypes.c_uint64] * 2, [ctypes.c_uint64]
    runtime.launch.restype = ctypes.POINTER(ctypes.c_uint64)
    return runtime


def allow(start: int, end: int) -> None:
    _runtime().allow(start, end)


def forbid(start: int) -> None:
    _runtime().forbid(start)


class Compiled:
    def __init__(self, code: str, name: str) -> None:
        self._runtime = _runtime()
        entry = f"\nSTAND_IN_EXPORT({name})\n"
        self._library = build((_HERE / "prelude.h").read_text() + code + entry, (*_FLAGS, *_CHECKING))
        self._entry = ctypes.c_int64.in_dll(self._library, "entry")  # its first field counts the parameters
        SOURCES.add(code)

    def launch(self, grid: Triple, block: Triple, arguments: tuple[int, ...]) -> tuple[list[Touch], str | None]:
        """What it touched, and how it strayed if it did. One thread may call this at a time."""
        assert len(arguments) == self._entry.value, "CuPy would not notice that the kernel takes other arguments"
        numbers = (ctypes.c_int64 * (6 + len(arguments)))(*grid, *block, *arguments)
        torch.set_flush_denormal(True)  # CuPy compiles with -ftz=true
        try:
            log = self._runtime.launch(ctypes.byref(self._entry), numbers)
        finally:
            torch.set_flush_denormal(False)
        stray, address, count = log[:3]
        touches = [Touch(log[at], bool(log[at + 1]), log[at + 2], log[at + 3]) for at in range(3, 3 + 4 * count, 4)]
        return touches, _STRAYS[stray].format(address) if stray else None


compiled = cache(Compiled)
