"""Repeatable runs."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from gpuload.transforms.arguments import as_tuple


@cache
def _cudnn_flags_at_first_call() -> tuple[bool, bool]:
    return torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark


def set_determinism(
    seed: int | None = 2**32 - 1,
    use_deterministic_algorithms: bool | None = None,
    additional_settings: Sequence[Callable[[int], Any]] | Callable[[int], Any] | None = None,
) -> None:
    """Seeds torch, NumPy and `random`, and with them every loader that has no seed of its own. None undoes it."""
    flags = _cudnn_flags_at_first_call()
    if seed is None:
        torch.seed()
    else:
        seed, flags = int(seed) % 2**32, (True, False)
        torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
    for setting in () if additional_settings is None else as_tuple(additional_settings):
        setting(seed)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = flags
    if use_deterministic_algorithms is not None:
        torch.use_deterministic_algorithms(use_deterministic_algorithms)


@contextmanager
def generators_seeded(seed: int) -> Iterator[None]:
    """Seeds the global generators, which the user's own steps draw from, and puts them back afterwards."""
    states = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []  # type: ignore[no-untyped-call]
    try:
        with torch.random.fork_rng(gpus):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
