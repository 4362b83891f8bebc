"""Lets threads and processes agree on who builds which sample."""

from __future__ import annotations

import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable

from gpuload.core.own_code import inside_own_code

# How long to wait for a sample that someone else is building, before building it too.
_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.01


class Claims:
    """A claim on a key is a lock on one byte of a file, so a process that dies gives up its claims.

    A process needs exactly one for each file, since closing any descriptor of a file drops all of its locks there.
    Without a file, claims hold only among the threads of this process.
    """

    def __init__(self, open_file: Callable[[], int] | None = None) -> None:
        self._open_file = open_file
        self._file: int | None = None
        self._held: set[str] = set()
        self._guard = threading.Lock()

    def _lock(self, key: str, operation: int) -> bool:
        if self._open_file is None:
            return True
        try:
            if self._file is None:
                self._file = self._open_file()
            fcntl.lockf(self._file, operation, 1, int(key[:15], 16))
        except OSError as error:  # where locks do not work, a sample is at worst built twice
            return self._file is None or error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def take(self, key: str) -> bool:
        """Returns False while someone else has the claim. `key` is a digest in hex."""
        with self._guard:
            taken = key not in self._held and self._lock(key, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if taken:
                self._held.add(key)
            self._close_if_idle()
            return taken

    def release(self, key: str) -> None:
        with self._guard:
            if key in self._held:
                self._held.remove(key)
                self._lock(key, fcntl.LOCK_UN)
                self._close_if_idle()

    def _close_if_idle(self) -> None:
        if not self._held and self._file is not None:
            os.close(self._file)
            self._file = None


def share_work(
    samples: list[int],
    missing: Callable[[list[int]], list[int]],
    claim: Callable[[int], bool],
    release: Callable[[int], None],
    build: Callable[[list[int], set[int]], None],
    is_patient: bool,
) -> list[int]:
    """Builds those of `samples` that are `missing` and that it can claim, and waits for others to build the rest.

    `build` gets the claims too, and removes those that it will release itself. Unless `is_patient`, the samples that
    others are building are returned and not waited for.
    """
    # Inside a step of the user's, the other threads may be waiting for that step to end.
    deadline = time.monotonic() + (0 if inside_own_code() else _PATIENCE_SECONDS)
    while samples := missing(samples):
        claims = set(filter(claim, samples))
        mine = samples if time.monotonic() > deadline else [sample for sample in samples if sample in claims]
        samples = sorted(set(samples) - set(mine))
        try:
            build(missing(mine), claims)  # someone may have just finished one
        finally:
            for sample in claims:
                release(sample)
        if not is_patient:
            break
        if not mine:
            time.sleep(_POLL_SECONDS)
    return samples
