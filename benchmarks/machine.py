"""The hardware of this run. Every contender gets the same device and cores."""

import os

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def synchronize() -> None:
    torch.get_device_module(DEVICE).synchronize()


def describe() -> str:
    return f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU'}, {CORES} cores, torch {torch.__version__}"
