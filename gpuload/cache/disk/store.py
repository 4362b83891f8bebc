"""A cache folder, and the two ways of keeping entries in it."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import re
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuload.core.errors import DataError
from gpuload.primitives.structs import Array

FORMAT = 1
_MARKER = "gpuload-format-"
_ENTRY = re.compile(r"[0-9a-f]{32}\.entry")
_UNFINISHED = re.compile(r"([0-9a-f]{32})\.[0-9a-f]{32}\.part")
_SMALL = 1 << 18  # read whole; a map would cost more
_OPEN_MAPS = 128


class Reading(NamedTuple):
    """An entry's bytes. `version` changes whenever they might have; `expect` asks the disk for a range ahead of use."""

    data: Array
    version: Any
    expect: Callable[[int, int], None] | None = None


class Listed(NamedTuple):
    key: str
    nbytes: int


def format_of(folder: Path) -> int | None:
    """The version is in a file's name, where no damaged byte can reach it."""
    versions = [path.name.removeprefix(_MARKER) for path in folder.glob(f"{_MARKER}*")]
    version = max((int(text) for text in versions if text.isdecimal()), default=None)
    if version is not None and version > FORMAT:
        cause = f"this cache has format {version}, and this gpuload reads up to {FORMAT}. Upgrade it."
        raise DataError(cause, folder)
    return version


class Claims:
    """Says who is building which entry, by locking a byte of one file. A process that dies drops its locks."""

    _by_folder: dict[tuple[int, Path], Claims] = {}  # noqa: RUF012

    def __init__(self, folder: Path) -> None:
        self._path = folder / "claims.lock"
        self._file: int | None = None
        self._held: set[str] = set()
        self._guard = threading.Lock()

    @classmethod
    def of(cls, folder: Path) -> Claims:
        """One for each process, since closing any descriptor of a file drops all of the process's locks on it."""
        return cls._by_folder.setdefault((os.getpid(), folder), cls(folder))

    def _lock(self, key: str, operation: int) -> bool:
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            fcntl.lockf(self._file, operation, 1, int(key[:15], 16))
        except OSError as error:  # where locks do not work, an entry is at worst built twice
            return self._file is None or error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def take(self, key: str) -> bool:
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


class Store(ABC):
    """Entries by key. Writing raises OSError where the disk refuses."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if format_of(self.folder) is None:
            (self.folder / f"{_MARKER}{FORMAT}").touch()

    @abstractmethod
    def reading(self, key: str) -> AbstractContextManager[Reading | None]: ...

    @abstractmethod
    def put(self, entries: Sequence[tuple[str, Sequence[Any]]]) -> None:
        """Each entry appears whole or not at all."""

    @abstractmethod
    def remove(self, key: str) -> None: ...

    @abstractmethod
    def listed(self) -> Iterator[Listed]: ...


@lru_cache(_OPEN_MAPS)
def _mapped(path: str, _version: tuple[int, ...]) -> tuple[Array, Callable[[int, int], None]]:
    with open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.madvise(mmap.MADV_RANDOM)  # the kernel's read-ahead would fetch many times what a crop needs

    def expect(start: int, size: int) -> None:
        for piece in range(start - start % mmap.PAGESIZE, start + size, 1 << 17):  # it ignores the rest of a longer one
            memory.madvise(mmap.MADV_WILLNEED, piece, min(1 << 17, start + size - piece))

    return np.frombuffer(memory, np.uint8), expect


class FileStore(Store):
    """A file for each entry."""

    def path(self, key: str) -> str:
        return f"{self.folder}/entries/{key[:2]}/{key}.entry"

    @contextmanager
    def reading(self, key: str) -> Iterator[Reading | None]:
        path, reading = self.path(key), None
        with suppress(OSError, ValueError):  # absent or unreadable: it is built again
            status = os.stat(path)
            version = status.st_ino, status.st_size, status.st_ctime_ns
            if status.st_size < _SMALL:
                with open(path, "rb", buffering=0) as file:
                    reading = Reading(np.frombuffer(file.read(), np.uint8), version)
            else:
                data, expect = _mapped(path, version)
                reading = Reading(data, version, expect)
        yield reading

    def put(self, entries: Sequence[tuple[str, Sequence[Any]]]) -> None:
        """Without fsync: what a power cut leaves behind fails its checksums."""
        for key, pieces in entries:
            path = Path(self.path(key))
            if not path.parent.is_dir():
                self.prepare()  # the folder may have been deleted during the run
                path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_name(f"{key}.{uuid.uuid4().hex}.part")
            try:
                with unfinished.open("xb") as file:
                    file.writelines(pieces)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def remove(self, key: str) -> None:
        Path(self.path(key)).unlink(missing_ok=True)

    def _files(self) -> Iterator[os.DirEntry[str]]:
        """Never through a link, so that pruning stays inside the folder."""
        top = self.folder / "entries"
        for shelf in sorted(top.glob("[0-9a-f][0-9a-f]")) if not top.is_symlink() else ():
            if shelf.is_dir() and not shelf.is_symlink():
                with os.scandir(shelf) as found:
                    yield from [f for f in found if f.name.startswith(shelf.name) and f.is_file(follow_symlinks=False)]

    def listed(self) -> Iterator[Listed]:
        for file in self._files():
            if _ENTRY.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    yield Listed(file.name[:32], file.stat().st_size)

    def abandoned(self) -> Iterator[Path]:
        """What killed writers left behind."""
        claims = Claims.of(self.folder)
        for file in self._files():
            if (match := _UNFINISHED.fullmatch(file.name)) and claims.take(match[1]):
                claims.release(match[1])
                yield Path(file.path)
