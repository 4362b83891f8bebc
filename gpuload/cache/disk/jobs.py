"""Each dataset that uses a cache folder lists its entries there. The lists say what is in use, and what was last."""

from __future__ import annotations

import fcntl
import os
import re
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"[0-9a-f]{32}\.([0-9a-f]{32})\.keys")
_KEY_BYTES = 16
_END = "0" * 2 * _KEY_BYTES
_MOST_FINISHED = 256


class Job(NamedTuple):
    """A running job that is not yet `complete` may need any entry of its `recipe`. `used` is when it last ran."""

    path: Path
    recipe: str
    used: float
    nbytes: int
    is_running: bool

    def keys(self) -> set[str]:
        text = ""
        with suppress(OSError):
            text = self.path.read_bytes().hex()
        return {text[start : start + len(_END)] for start in range(0, len(text), len(_END))}


def is_complete(keys: set[str]) -> bool:
    """Whether a job's keys are all that its data list needs."""
    return _END in keys


def _is_locked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # also where locks do not work, since no job can then be known to have ended
        return True
    return False


def jobs_in(folder: Path) -> Iterator[Job]:
    for path in () if (folder / "jobs").is_symlink() else folder.glob("jobs/*.keys"):
        if match := _NAME.fullmatch(path.name):
            with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                status = os.fstat(file.fileno())
                yield Job(path, match[1], status.st_mtime, status.st_size, _is_locked(file.fileno()))


def last_uses(jobs: Iterable[Job]) -> dict[str, float]:
    """When each entry was last listed by a job."""
    return {key: job.used for job in sorted(jobs, key=lambda job: job.used) for key in job.keys()}  # noqa: SIM118


def _close(file: int) -> None:
    with suppress(OSError):
        os.utime(file)
    os.close(file)


class OwnJob:
    """This dataset's list. It is locked until the dataset is dropped or its process ends, however that happens."""

    def __init__(self, folder: Path, recipe: str) -> None:
        self._file: int | None = None
        with suppress(OSError):  # nothing is evicted from a folder that cannot be written
            (folder / "jobs").mkdir(parents=True, exist_ok=True)
            finished = sorted((job for job in jobs_in(folder) if not job.is_running), key=lambda job: job.used)
            path = folder / "jobs" / f"{uuid.uuid4().hex}.{recipe}.keys"
            self._file = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o666)
            weakref.finalize(self, _close, self._file)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            for job in finished[:-_MOST_FINISHED]:
                job.path.unlink(missing_ok=True)

    def add(self, *keys: str) -> None:
        if self._file is not None:
            with suppress(OSError):
                os.write(self._file, bytes.fromhex("".join(keys)))

    def complete(self) -> None:
        self.add(_END)
