"""What decoding one image may use: a size, which stops a wrong header from taking all the memory, and threads."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading

import psutil

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.memory import cores
from gpuload.core.sizes import Budget, format_size

SETTING = "GPULOAD_MAX_IMAGE_SIZE"
# Deflate cannot shrink data by more than this factor, so a claim beyond it is false whatever the limit is.
BEST_DEFLATE_RATIO = 1032


def decoding_threads() -> int:
    """How many threads may share the slices of one image.

    A worker, whether a thread or a process, decodes alone, so that `num_workers` of them keep to that many cores.
    """
    is_worker = threading.current_thread() is not threading.main_thread() or multiprocessing.parent_process()
    return 1 if is_worker else cores()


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
