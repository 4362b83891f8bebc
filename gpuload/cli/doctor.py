"""`gpuload doctor`: checks what gpuload needs, and gives the command that mends what is missing."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch
import typer

import gpuload
from gpuload.backend import compiler, toolkit
from gpuload.cli.common import say
from gpuload.core.errors import SetupError
from gpuload.core.memory import cores, ram
from gpuload.core.sizes import format_size
from gpuload.core.text import format_seconds

_SMALL_SHARED_MEMORY = 1 << 30
# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
_EXTRAS = {
    "matplotlib": ("plots and previews", "matplotlib"),
    "pydicom": ("DICOM", "pydicom imagecodecs"),
    "nrrd": ("NRRD", "pynrrd"),
    "lmdb": ("LMDBDataset", "lmdb"),
}


class Check(NamedTuple):
    """Only what stops gpuload from loading, on the best device that the machine has, "fails"."""

    status: Literal["ok", "note", "FAIL"]
    name: str
    found: str
    cure: str = ""


class Driver(NamedTuple):
    version: str
    cuda_major: int
    gpus: int


def doctor() -> None:
    """Check the installation and run a kernel. Exits with 1 if something is broken."""
    failures = 0
    for check in checks():
        say(f"{check.status:<5} {check.name:<14} {check.found}")
        if check.cure:
            say(f"{'':20} -> {check.cure}")
        failures += check.status == "FAIL"
    if failures:
        say(f"\n{failures} of the checks failed.")
        raise typer.Exit(1)
    say(f"\ngpuload works here, on the {'GPU' if torch.cuda.is_available() else 'CPU'}.")


def checks() -> Iterator[Check]:
    has_gpu = torch.cuda.is_available()
    yield Check("ok", "gpuload", f"{_version('gpuload')}, Python {platform.python_version()}, {platform.system()}")
    driver, nvml = _nvml(has_gpu)
    yield _torch(driver, has_gpu)
    yield nvml
    yield _driver(driver, has_gpu)
    cards = [_card(index) for index in range(torch.cuda.device_count() if has_gpu else 0)]
    yield from cards
    is_too_old = has_gpu and cards[torch.cuda.current_device()].status != "ok"
    cupy, host_compiler = [] if is_too_old else _cupy(has_gpu), _compiler(has_gpu)
    yield from cupy
    yield host_compiler
    yield from _memory()
    if has_gpu and cupy and cupy[0].status == "ok":
        yield _self_test("cuda", "FAIL")
    if host_compiler.status == "ok":
        yield _self_test("cpu", "note" if has_gpu else "FAIL")
    for module, (purpose, packages) in _EXTRAS.items():
        if importlib.util.find_spec(module) is None:
            yield Check("note", module, f"not installed; needed only for {purpose}", f"pip install {packages}")


def require_a_usable_gpu() -> None:
    """Raises SetupError if the machine has a GPU that torch cannot use, so that nobody trains on the CPU unawares."""
    if not torch.cuda.is_available() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        check = _torch(_nvml(False)[0], False)
        if check.status == "FAIL":
            raise SetupError(
                f'torch is {check.found}. Run: {check.cure}\nTo use the CPU instead, set CUDA_VISIBLE_DEVICES="".'
            )


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _nvml(has_gpu: bool) -> tuple[Driver | None, Check]:
    loss = "profiles will lack the GPU's counters"
    try:
        import pynvml
    except ImportError:
        return None, Check("note", "NVML", f"not installed; {loss}", "pip install nvidia-ml-py")
    try:
        pynvml.nvmlInit()
        try:
            version, newest = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
            driver = Driver(version, newest // 1000, pynvml.nvmlDeviceGetCount())
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        cure = "in a container: docker run --gpus all -e NVIDIA_DRIVER_CAPABILITIES=compute,utility" * has_gpu
        return None, Check("note", "NVML", f"{error}; {loss}", cure)
    return driver, Check("ok", "NVML", f"nvidia-ml-py {_version('nvidia-ml-py')}")


def _torch(driver: Driver | None, has_gpu: bool) -> Check:
    built = f"{torch.__version__}, built {f'for CUDA {torch.version.cuda}' if torch.version.cuda else 'without CUDA'}"
    if has_gpu or driver is None or not driver.gpus:
        return Check("ok", "torch", built)
    if (torch_major := toolkit.torch_cuda_major()) is None or torch_major > driver.cuda_major:
        why = f"the driver is for CUDA up to {driver.cuda_major}.x" if torch_major else "there is a GPU"
        fits = driver.cuda_major >= min(_DRIVERS)
        cure = toolkit.torch_command(min(driver.cuda_major, 13)) if fits else _driver_command(torch_major or 13)
        return Check("FAIL", "torch", f"{built}, but {why}", cure)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found = f"{built}; it sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
        return Check("note", "torch", found, "unset CUDA_VISIBLE_DEVICES")
    asking = 'python -c "import torch; torch.cuda.init()"  # prints the reason'
    return Check("FAIL", "torch", f"{built}, but it cannot use the GPU that the driver reports", asking)


def _driver_command(cuda_major: int) -> str:
    known = cuda_major in _DRIVERS
    return f"sudo apt-get install nvidia-driver-{_DRIVERS[cuda_major]}" if known else "update the driver"


def _card(index: int) -> Check:
    if too_old := toolkit.check_card(index):
        return Check("FAIL" if index == torch.cuda.current_device() else "note", f"GPU {index}", *too_old)
    card = torch.cuda.get_device_properties(index)
    return Check("ok", f"GPU {index}", f"{card.name}, {format_size(card.total_memory)}")


def _driver(driver: Driver | None, has_gpu: bool) -> Check:
    if driver is None:
        if has_gpu:
            return Check("ok", "driver", "works; its version is unknown without NVML")
        cure = "if there is an NVIDIA GPU: sudo ubuntu-drivers install, or in a container docker run --gpus all"
        return Check("note", "driver", "none found, so the kernels run on the CPU", cure)
    found = f"{driver.version}, for CUDA up to {driver.cuda_major}.x"
    needed = toolkit.torch_cuda_major() or 0
    if has_gpu or needed <= driver.cuda_major:
        return Check("ok", "driver", found)
    return Check("FAIL", "driver", f"{found}, but torch needs CUDA {needed}", _driver_command(needed))


def _cupy(has_gpu: bool) -> list[Check]:
    installed = [name for name in ("cupy", "cupy-cuda12x", "cupy-cuda13x") if _version(name)]
    if not has_gpu:
        found = f"{', '.join(installed) or 'not installed'}; not used without a GPU"
        return [Check("ok", "CuPy", found), Check("ok", "NVRTC", "not used without a GPU")]
    try:
        if len(installed) > 1:
            raise SetupError(f"{' and '.join(installed)} overwrite each other's files")
        cupy = toolkit.import_cupy(torch.cuda.current_device())
    except SetupError as error:
        cause = " ".join(str(error.__cause__ or error).split())
        return [Check("FAIL", "CuPy", cause, toolkit.cupy_command()), Check("note", "NVRTC", "untested without CuPy")]
    return [Check("ok", "CuPy", cupy.__version__), Check("ok", "NVRTC", "{}.{}".format(*cupy.cuda.nvrtc.getVersion()))]


def _compiler(has_gpu: bool) -> Check:
    command = compiler.compiler()
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        managers = {"apt-get": "sudo apt-get install g++", "dnf": "sudo dnf install gcc-c++"}
        managers["xcode-select"] = "xcode-select --install"
        install = next((line for tool, line in managers.items() if shutil.which(tool)), "install GCC or Clang")
        found = f"{command[0]!r} cannot be run" + '; needed only for device="cpu"' * has_gpu
        return Check("note" if has_gpu else "FAIL", "C++ compiler", found, "unset CXX" if os.getenv("CXX") else install)
    return Check("ok", "C++ compiler", answer.stdout.partition("\n")[0])


def _memory() -> Iterator[Check]:
    total, available = ram()
    yield Check("ok", "memory", f"{format_size(available)} free of {format_size(total)} allowed; {cores()} cores")
    if os.path.isdir("/dev/shm"):
        size = shutil.disk_usage("/dev/shm").total
        if size < _SMALL_SHARED_MEMORY:
            found = f"{format_size(size)}: enough for gpuload, but little for torch's worker processes"
            yield Check("note", "shared memory", found, "in a container: docker run --shm-size=8g")
        else:
            yield Check("ok", "shared memory", format_size(size))


def _self_test(device: str, on_failure: Literal["note", "FAIL"]) -> Check:
    """A scan goes through the head, the host tier, which is pinned on a GPU, and the tail."""
    name, started = f"kernel on {device}", time.perf_counter()
    scan = np.arange(6 * 7 * 8, dtype=np.float32).reshape(1, 6, 7, 8)
    steps = [gpuload.transforms.ScaleIntensityRange(0, 1, 1, 3), gpuload.transforms.RandFlip(1.0, 0)]
    try:
        dataset = gpuload.CacheDataset([scan], steps, progress=False, vram_budget=0, device=device)
        [batch] = gpuload.DataLoader(dataset, seed=0)
        is_right = np.array_equal(batch[0].cpu().numpy(), 2 * scan[:, ::-1] + 1)
    except Exception as error:
        return Check(on_failure, name, f"{type(error).__name__}: {error}")
    if not is_right:
        return Check(on_failure, name, "ran, but gave wrong values")
    if not dataset.cache.stats().host_items:
        return Check("note", name, "right, but host memory was refused, so only VRAM and disk can cache")
    return Check("ok", name, f"right values in {format_seconds(time.perf_counter() - started)}")
