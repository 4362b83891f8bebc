"""One pool of threads that lend a hand with work that releases the GIL."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpuload-helper")


os.register_at_fork(after_in_child=_helpers.cache_clear)


def share(work: Callable[[], object], threads: int) -> None:
    """Runs `work`, which takes tasks until none are left, here and on helpers. Never waits for a busy helper."""
    helpers = [_helpers().submit(work) for _ in range(threads - 1)]
    try:
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        try:
            wait(started)
        finally:  # after Ctrl-C too, since they write into memory that the caller is about to drop
            wait(started)
    for helper in started:
        helper.result()


def shared_map(function: Callable[[T], R], values: Sequence[T], threads: int) -> list[R]:
    results: dict[int, R] = {}
    tasks = iter(list(enumerate(values)))

    def work() -> None:
        for index, value in tasks:
            results[index] = function(value)

    share(work, min(threads, len(values)))
    return [results[index] for index in range(len(values))]
