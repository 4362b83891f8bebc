"""Checks that the card, torch and CuPy work together, and gives the commands that make them."""

from __future__ import annotations

import shlex
import sys
from typing import Any

import torch

from gpuload.core.errors import SetupError

# The oldest compute capability that each major version of NVRTC compiles for.
OLDEST_CARDS = {12: (5, 0), 13: (7, 5)}
_TORCH_FOR_CUDA_12 = "https://download.pytorch.org/whl/cu126"


def torch_cuda_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _pip() -> str:
    """This Python's own, since `make` does not activate its environment."""
    return f"{shlex.quote(sys.executable)} -m pip"


def cupy_command(major: int | None = None) -> str:
    major = major or torch_cuda_major() or 13
    return f'{_pip()} uninstall -y cupy-cuda12x cupy-cuda13x && {_pip()} install "cupy-cuda{major}x[ctk]"'


def torch_command(major: int) -> str:
    """Installs torch and CuPy for that major version of CUDA."""
    index = f" --index-url {_TORCH_FOR_CUDA_12}" if major == 12 else ""
    return f"{_pip()} uninstall -y torch && {_pip()} install torch{index} && {cupy_command(major)}"


def check_card(index: int) -> tuple[str, str] | None:
    """If the card is too old for torch's CUDA, says so, and what to do."""
    card, major = torch.cuda.get_device_properties(index), torch_cuda_major()
    capability, needed = (card.major, card.minor), OLDEST_CARDS.get(major or 0, (0, 0))
    if capability >= needed:
        return None
    problem = (
        f"{card.name} is too old for CUDA {major}: "
        f"its compute capability is {card.major}.{card.minor}, and {needed[0]}.{needed[1]} is needed"
    )
    return problem, torch_command(12) if capability >= OLDEST_CARDS[12] else 'export CUDA_VISIBLE_DEVICES=""'


def import_cupy(index: int) -> Any:
    """CuPy, once it has shown that it can compile for torch's version of CUDA and for this card, the current one."""
    on_cpu = 'To load on the CPU instead, pass device="cpu".'
    if too_old := check_card(index):
        raise SetupError(f"{too_old[0]}. Run: {too_old[1]}\n{on_cpu}")
    try:
        import cupy

        theirs = cupy.cuda.runtime.runtimeGetVersion() // 1000
        if theirs != torch_cuda_major():
            raise ImportError(f"it is built for CUDA {theirs}, and torch for CUDA {torch.version.cuda}")
        cupy.RawModule(code='extern "C" __global__ void probe() {}').get_function("probe")
    except Exception as error:  # a missing library surfaces as almost any type
        raise SetupError(
            f"gpuload needs CuPy to use the GPU, and it does not work here ({error}). Run: {cupy_command()}\n{on_cpu}"
        ) from error
    return cupy
