"""The options of a dataset or a loader, made once and handed to whatever needs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from gpuload.core.sizes import Budget

Shard = bool | Literal["exact"]


@dataclass(frozen=True)
class Options:
    """A budget of None is the shared default. Only the first `capacity` samples are kept in memory.

    Under `wrap`, `is_strict` is off: whatever the original lets through must not stop the run.
    """

    # These say where and how samples are cached.
    device: Any = None
    vram: Budget | None = None
    host: Budget | None = None
    disk: Budget | None = None
    store: Callable[[], Any] | None = None
    capacity: int = 0
    fills_first: bool = False
    workers: int | None = None
    progress: bool = False
    as_float16: bool = False
    skips_errors: bool = False
    is_strict: bool = True

    # These are the arguments of the same names that `wrap` and `DataLoader` share.
    cache_dir: Path | None = None
    cache: bool | None = None
    transform: Any = None
    meta: bool | None = None
    output_device: torch.device | None = None
    seed: int | None = None
    shard: Shard = False
