"""A cache folder, and the two ways of keeping entries in it."""

from __future__ import annotations

import mmap
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuload.cache.claims import Claims
from gpuload.core.errors import DataError
from gpuload.primitives.structs import Array

FORMAT = 2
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
    """An entry as a store lists it. `written` is 0 where the store keeps no times."""

    key: str
    nbytes: int
    written: float = 0


def formats_in(folder: Path) -> set[int]:
    """The formats that were written into a folder. Each is in a file's name, where no damaged byte can reach it."""
    names = [path.name.removeprefix(_MARKER) for path in folder.glob(f"{_MARKER}*")]
    formats = {int(name) for name in names if name.isdecimal()}
    if max(formats, default=0) > FORMAT:
        cause = f"this cache has format {max(formats)}, and this gpuload reads up to {FORMAT}. Upgrade it."
        raise DataError(cause, folder)
    return formats


_claims: dict[tuple[int, Path], Claims] = {}


def claims_in(folder: Path) -> Claims:
    """This process's claims on the entries of a folder."""
    open_file = partial(os.open, folder / "claims.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    return _claims.setdefault((os.getpid(), folder), Claims(open_file))


class Store(ABC):
    """Entries by key. Writing raises OSError where the disk refuses."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def prepare(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if FORMAT not in formats_in(self.folder):
            (self.folder / f"{_MARKER}{FORMAT}").touch()

    @abstractmethod
    def reading(self, key: str) -> AbstractContextManager[Reading | None]: ...

    def has(self, key: str) -> bool:
        with self.reading(key) as reading:
            return reading is not None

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

    def has(self, key: str) -> bool:
        return os.path.exists(self.path(key))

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
        """There is no fsync, since what a power cut leaves behind fails its checksums."""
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
        """No link is followed, so that pruning stays inside the folder."""
        top = self.folder / "entries"
        for shelf in sorted(top.glob("[0-9a-f][0-9a-f]")) if not top.is_symlink() else ():
            if shelf.is_dir() and not shelf.is_symlink():
                with os.scandir(shelf) as found:
                    yield from [f for f in found if f.name.startswith(shelf.name) and f.is_file(follow_symlinks=False)]

    def listed(self) -> Iterator[Listed]:
        for file in self._files():
            if _ENTRY.fullmatch(file.name):
                with suppress(FileNotFoundError):
                    yield Listed(file.name[:32], file.stat().st_size, file.stat().st_mtime)

    def abandoned(self) -> Iterator[Path]:
        """The files that killed writers left behind."""
        claims = claims_in(self.folder)
        for file in self._files():
            if (match := _UNFINISHED.fullmatch(file.name)) and claims.take(match[1]):
                claims.release(match[1])
                yield Path(file.path)
