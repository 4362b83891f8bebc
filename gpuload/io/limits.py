"""What decoding one image may use: a size, which stops a wrong header from taking all the memory, and threads."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.memory import cores
from gpuload.core.sizes import Budget, format_size

SETTING = "GPULOAD_MAX_IMAGE_SIZE"
# Deflate cannot shrink data by more than this factor, so a claim beyond it is false whatever the limit is.
BEST_DEFLATE_RATIO = 1032

_threads: ContextVar[int | None] = ContextVar("decoding threads", default=None)


def decoding_threads() -> int:
    """How many threads may share the slices of one image."""
    return _threads.get() or cores()


@contextmanager
def decoding_with(threads: int | None) -> Iterator[None]:
    """Sets `decoding_threads` for this thread. None stands for all cores."""
    token = _threads.set(threads)
    try:
        yield
    finally:
        _threads.reset(token)


def size_limit() -> int:
    return _parse_limit(os.environ.get(SETTING) or "8GiB")


@functools.cache
def _parse_limit(text: str) -> int:
    return Budget.parse(text, SETTING).of(psutil.virtual_memory().total)


def check_size(size: int) -> None:
    """Refuses an image of `size` decoded bytes. Readers call it before they allocate."""
    if size > (limit := size_limit()):
        raise DataError(
            f"the header describes {format_size(size)} of voxels, over the limit of {format_size(limit)}. "
            f"If the file is sound, raise the limit with the environment variable {SETTING}"
        )


def too_short(claimed: int, held: int, *, at_most: bool = False) -> DamagedFileError:
    return DamagedFileError(
        f"the header describes {claimed:,} bytes of voxels but the file holds {'at most ' if at_most else ''}"
        f"{max(held, 0):,}: it is truncated, or the header is wrong"
    )
