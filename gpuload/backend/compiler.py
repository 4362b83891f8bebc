"""Builds kernels for the host with the system's C++ compiler, once, into a cache keyed by a hash."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import platformdirs

from gpuload.core.errors import SetupError

_NATIVE = ("-march=native", "-mprefer-vector-width=512") if platform.machine() == "x86_64" else ("-mcpu=native",)
# Without contraction, a value does not depend on what it was fused with, nor on its lane.
FLAGS = ("-O3", *_NATIVE, "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd", "-std=c++17")


def compiler() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or "c++"))


def _compile(command: tuple[str, ...], source: str, *options: str) -> str:
    try:
        done = subprocess.run([*command, *options, "-xc++", "-"], input=source, capture_output=True, text=True)
    except OSError as error:
        raise SetupError(
            f"Without a GPU, gpuload builds its kernels with a C++ compiler, and {command[0]!r} could not be run. "
            "Install one with `sudo apt-get install g++` (Debian, Ubuntu), `sudo dnf install gcc-c++` (Fedora) or "
            "`xcode-select --install` (macOS), or name yours in the CXX variable."
        ) from error
    if done.returncode:
        raise SetupError(
            f"{command[0]!r} could not build a kernel; GCC 11 or Clang 14 is needed:\n{done.stderr[:4000]}"
        )
    return done.stdout


@cache
def _toolchain(command: tuple[str, ...]) -> str:
    """The predefined macros name the compiler's version and this CPU's features; a home folder may serve many CPUs."""
    return "".join(sorted(_compile(command, "", *FLAGS, "-dM", "-E").splitlines()))


def build(source: str, flags: tuple[str, ...] = FLAGS) -> ctypes.CDLL:
    command = compiler()
    digest = hashlib.sha256("\0".join([source, *flags, _toolchain(command)]).encode()).hexdigest()[:32]
    folder = Path(os.environ.get("GPULOAD_KERNEL_CACHE") or platformdirs.user_cache_path("gpuload") / "kernels")
    library = folder / f"{digest}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:  # not built yet, or cut short by a crash
        pass
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch, keep = tempfile.TemporaryDirectory(dir=folder), True
    except OSError:  # a read-only home only costs the next run a build
        scratch, keep = tempfile.TemporaryDirectory(), False
    with scratch:
        built = Path(scratch.name) / library.name
        _compile(command, source, *flags, "-shared", "-fPIC", "-o", str(built))
        return ctypes.CDLL(str(built.replace(library) if keep else built))
