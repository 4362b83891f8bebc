"""What a dataset asks of its engine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpuload.backend import DeviceLike
from gpuload.cache.disk.store import Store
from gpuload.core.sizes import Budget


@dataclass
class Options:
    """A budget of None is the shared default. Only the first `capacity` samples are kept in memory."""

    device: DeviceLike = None
    vram: Budget | None = None
    host: Budget | None = None
    capacity: int = 0
    fills_first: bool = False
    workers: int | None = None
    progress: bool = False
    as_float16: bool = False
    skips_errors: bool = False
    is_strict: bool = True
    store: Callable[[], Store] | None = None
    disk: Budget | None = None
