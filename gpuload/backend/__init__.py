"""Compiles and launches kernels, on a GPU or on the host. The only place that imports CuPy."""

from __future__ import annotations

from functools import cache

import torch

from gpuload.backend.cuda import CudaDevice
from gpuload.backend.device import Device, Kernel
from gpuload.backend.host import HostDevice
from gpuload.backend.variant import Extent, Variant
from gpuload.core.errors import SetupError

__all__ = ["Device", "DeviceLike", "Extent", "Kernel", "Variant", "check_device", "get_device"]

DeviceLike = Device | torch.device | str | int | None


def _place(device: torch.device | str | int) -> torch.device:
    return torch.device(device) if isinstance(device, str | torch.device) else torch.device("cuda", device)


def check_device(device: DeviceLike) -> None:
    """Refuses a misspelt or unsupported device without starting CUDA."""
    if device is None or isinstance(device, Device):
        return
    try:
        kind = _place(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}")


def get_device(device: DeviceLike = None) -> Device:
    """With None, torch's current GPU, or the CPU where there is none."""
    if isinstance(device, Device):
        return device
    check_device(device)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    place = _place(device)
    if place.type == "cpu":
        return _host()
    if not torch.cuda.is_available():
        raise SetupError(f"device={device!r} was asked for, but torch {torch.__version__} sees no GPU.")
    return _cuda(torch.cuda.current_device() if place.index is None else place.index)


_host = cache(HostDevice)
_cuda = cache(CudaDevice)
