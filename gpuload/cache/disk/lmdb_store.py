"""All entries in one LMDB file, for samples so small and many that files of their own would be wasteful."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gpuload.cache.disk.store import Listed, Reading, Store
from gpuload.core.errors import SetupError

log = logging.getLogger("gpuload")

SUFFIX = ".gpuload.lmdb"
_FIRST_MAP = 64 << 20


def import_lmdb() -> Any:
    try:
        import lmdb
    except ImportError as error:
        raise SetupError("LMDBDataset needs the lmdb package. Run: pip install lmdb") from error
    return lmdb


class _Database:
    """LMDB allows one handle for each file in a process, and a new map size only while no transaction is open."""

    _open: weakref.WeakValueDictionary[Path, _Database] = weakref.WeakValueDictionary()  # noqa: RUF012
    _opening = threading.Lock()

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        self._lmdb, self.process = import_lmdb(), os.getpid()
        self._idle, self._transactions, self._resizing = threading.Condition(), 0, False
        writable = os.access(path if path.exists() else path.parent, os.W_OK)
        usual = {"map_size": _FIRST_MAP, "readahead": False, "max_readers": 1024, "max_spare_txns": 0, "mode": 0o666}
        arguments = usual | options | {"subdir": False, "readonly": not writable, "lock": writable}
        try:
            self.environment = self._checked(self._lmdb.open(str(path), **arguments), path)
        except (self._lmdb.InvalidError, self._lmdb.CorruptedError, self._lmdb.VersionMismatchError) as error:
            log.warning("Rebuilding the damaged cache %s: %s", path, error)
            path.unlink()
            self.environment = self._lmdb.open(str(path), **arguments)
        self.inode = path.stat().st_ino

    def _checked(self, environment: Any, path: Path) -> Any:
        """Reading past the end of a file that was cut short would crash the process."""
        if path.stat().st_size < (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]:
            environment.close()
            raise self._lmdb.CorruptedError("it is cut short")
        return environment

    @classmethod
    def at(cls, path: Path, options: dict[str, Any]) -> _Database:
        with cls._opening:
            found = cls._open.get(path)
            if found is None or found.process != os.getpid() or not path.exists() or path.stat().st_ino != found.inode:
                if found is not None:
                    found.environment.close()
                cls._open[path] = found = cls(path, options)
            return found

    def resize(self, size: int) -> None:
        """0 takes the size that another process has set."""
        with self._idle:
            self._idle.wait_for(lambda: not self._resizing)
            self._resizing = True
            try:
                self._idle.wait_for(lambda: not self._transactions)
                self.environment.set_mapsize(size)
            finally:
                self._resizing = False
                self._idle.notify_all()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._idle:
            self._idle.wait_for(lambda: not self._resizing)
            self._transactions += 1
        try:
            yield
        finally:
            with self._idle:
                self._transactions -= 1
                self._idle.notify_all()

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[Any]:
        while True:
            with self._counted():
                try:
                    transaction = self.environment.begin(write=write, buffers=True)
                except self._lmdb.MapResizedError:
                    pass
                else:
                    with transaction:
                        yield transaction
                    return
            self.resize(0)


class LmdbStore(Store):
    def __init__(self, folder: Path, name: str, options: dict[str, Any] | None = None) -> None:
        super().__init__(folder)
        self._lmdb, self._options = import_lmdb(), options or {}
        self.file = folder / f"{name}{SUFFIX}"
        self._handle: _Database | None = None

    def _database(self) -> _Database:
        if self._handle is None or self._handle.process != os.getpid():
            self._handle = _Database.at(self.file, self._options)
        return self._handle

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except self._lmdb.Error as error:
            raise OSError(f"{self.file}: {error}") from error

    @contextmanager
    def reading(self, key: str) -> Iterator[Reading | None]:
        started = False
        try:
            with self._database().transaction() as transaction:
                value = transaction.get(key.encode())
                started = True
                yield None if value is None else Reading(np.frombuffer(value, np.uint8), bytes(value[:24]))
        except (self._lmdb.Error, OSError):
            if started:
                raise
            yield None

    def put(self, entries: Sequence[tuple[str, Sequence[Any]]]) -> None:
        values = [(key.encode(), b"".join(pieces)) for key, pieces in entries]
        with self._as_os_errors():
            database = self._database()
            while True:
                try:
                    with database.transaction(write=True) as transaction:
                        transaction.cursor().putmulti(values)
                    return
                except self._lmdb.MapFullError:
                    database.resize(2 * database.environment.info()["map_size"])

    def remove(self, key: str) -> None:
        with self._as_os_errors(), self._database().transaction(write=True) as transaction:
            transaction.delete(key.encode())

    def listed(self) -> Iterator[Listed]:
        with self._as_os_errors(), self._database().transaction() as transaction:
            found = [Listed(bytes(key).decode(errors="replace"), len(value)) for key, value in transaction.cursor()]
        yield from found
