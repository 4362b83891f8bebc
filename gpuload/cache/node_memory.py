"""Memory that the ranks of one job share on one node.

It is a file with no name (a memfd), so the size of /dev/shm does not limit it, no other user can open it, and the
system frees it when the last rank has gone, however that happens. The first rank hands it to the others over a Unix
socket, which has no file either. Each rank appends records to a region of its own, so none ever waits for another.
"""

from __future__ import annotations

import itertools
import mmap
import os
import socket
import struct
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil

from gpuload.cache.claims import Claims
from gpuload.core.sizes import rounded_up
from gpuload.primitives.structs import Array

# The file takes memory only where it has been written. Region 0 holds the number of members.
_REGION, _MOST_MEMBERS = 1 << 42, 255
_JOIN_SECONDS, _RETRY_SECONDS = 10, 0.01
# A record starts with its state, and the lengths of its header and its data. The data starts on a page of its own.
# The state is one byte and is written last, so that a reader never sees half of what it stands for.
_PREFIX = struct.Struct("<cQQ")
_ABSENT, _STARTED, _COMMITTED = b"\0", b"\1", b"\2"
_CREDENTIALS = struct.Struct("3i")


class Record(NamedTuple):
    """Where a record lies in the region of the `member` that wrote it."""

    member: int
    start: int
    header_bytes: int
    data_bytes: int

    @property
    def data_start(self) -> int:
        return self.start + int(rounded_up(_PREFIX.size + self.header_bytes, mmap.PAGESIZE))

    @property
    def end(self) -> int:
        return self.data_start + int(rounded_up(self.data_bytes, mmap.PAGESIZE))


def record_bytes(header_bytes: int, data_bytes: int) -> int:
    return Record(0, 0, header_bytes, data_bytes).end


def _is_own_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _serve(listener: socket.socket, files: list[int]) -> None:
    """Gives each rank that connects its number and the files, until the listener is shut down."""
    members = itertools.count(2)
    with listener, suppress(OSError):
        while True:
            with listener.accept()[0] as link, suppress(OSError):
                if _is_own_user(link) and (member := next(members)) <= _MOST_MEMBERS:
                    os.pwrite(files[0], bytes([member]), 0)
                    socket.send_fds(link, [bytes([member])], files)


def _leave(files: list[int], listener: socket.socket | None, server: threading.Thread | None, process: int) -> None:
    if listener is not None and server is not None and process == os.getpid():
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)
        if server is not threading.current_thread():
            server.join(_JOIN_SECONDS)  # it must not hand out a number that has become another file's
    for file in files:
        os.close(file)


class NodeMemory:
    """One rank's membership. `claims` hold among all members."""

    def __init__(self, member: int, files: list[int], listener: socket.socket | None = None) -> None:
        self.member, self.process, self._file = member, os.getpid(), files[0]
        # The locks have a file of their own, since unmapping the other one would drop them.
        self.claims = Claims(partial(os.dup, files[1]))
        self._maps: dict[int, Array] = {}
        self._read_up_to: dict[int, int] = {}
        self._written_up_to = 0
        self._guard = threading.Lock()
        server = None
        if listener is not None:
            server = threading.Thread(target=_serve, args=(listener, files), name="gpuload-node", daemon=True)
            server.start()
        weakref.finalize(self, _leave, files, listener, server, self.process).atexit = False

    @classmethod
    def join(cls, name: str) -> NodeMemory:
        """Joins the ranks that gave the same name, or is the first of them. Raises OSError if it can do neither."""
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        address, deadline = f"\0gpuload-{os.geteuid()}-{name}", time.monotonic() + _JOIN_SECONDS
        while time.monotonic() < deadline:
            if (joined := cls._first(address) or cls._later(address)) is not None:
                return joined
            time.sleep(_RETRY_SECONDS)  # the first rank is just starting, or has just ended
        raise TimeoutError("the first rank does not answer")

    @classmethod
    def _first(cls, address: str) -> NodeMemory | None:
        listener, files = socket.socket(socket.AF_UNIX), list[int]()
        try:
            listener.bind(address)
        except OSError:
            listener.close()
            return None
        try:
            files += (os.memfd_create(f"gpuload-{part}") for part in ("samples", "claims"))
            os.ftruncate(files[0], (_MOST_MEMBERS + 1) * _REGION)
            os.pwrite(files[0], b"\1", 0)
            listener.listen(_MOST_MEMBERS)
        except OSError:
            listener.close()
            _leave(files, None, None, 0)
            raise
        return cls(1, files, listener)

    @classmethod
    def _later(cls, address: str) -> NodeMemory | None:
        with socket.socket(socket.AF_UNIX) as link, suppress(ConnectionError):
            link.settimeout(_JOIN_SECONDS)
            link.connect(address)
            if not _is_own_user(link):
                raise PermissionError("another user holds the name of its socket")
            number, files, _, _ = socket.recv_fds(link, 1, 2)
            for file in files:
                os.set_inheritable(file, False)
            if number and len(files) == 2:
                return cls(number[0], files)
            _leave(files, None, None, 0)
        return None

    def data(self, record: Record) -> Array:
        """A record's bytes in whole pages, which stay mapped for as long as the result lives."""
        with self._guard:
            if record.member not in self._maps:
                size = min(_REGION, psutil.virtual_memory().total)
                memory = mmap.mmap(self._file, size, offset=record.member * _REGION)
                self._maps[record.member] = np.frombuffer(memory, np.uint8)
        return self._maps[record.member][record.data_start : record.end]

    def header(self, record: Record) -> bytes:
        return os.pread(self._file, record.header_bytes, record.member * _REGION + record.start + _PREFIX.size)

    def append(self, header: bytes, data_bytes: int) -> Record:
        """Starts a record. The others see it only once its data is written and it is committed."""
        with self._guard:
            record = Record(self.member, self._written_up_to, len(header), data_bytes)
            start = self.member * _REGION + record.start
            os.posix_fallocate(self._file, start, record.end - record.start)  # an error now, and no SIGBUS later
            os.pwrite(self._file, _PREFIX.pack(_ABSENT, len(header), data_bytes) + header, start)
            os.pwrite(self._file, _STARTED, start)
            self._written_up_to = record.end
        return record

    def commit(self, record: Record) -> None:
        os.pwrite(self._file, _COMMITTED, self.member * _REGION + record.start)

    def is_committed(self, record: Record) -> bool:
        return os.pread(self._file, 1, record.member * _REGION + record.start) == _COMMITTED

    def new_records(self) -> Iterator[Record]:
        """The records that other members have started since the last call. One thread at a time may call it."""
        for member in set(range(1, os.pread(self._file, 1, 0)[0] + 1)) - {self.member}:
            while True:
                start = self._read_up_to.get(member, 0)
                state, *sizes = _PREFIX.unpack(os.pread(self._file, _PREFIX.size, member * _REGION + start))
                if state == _ABSENT:
                    break
                record = Record(member, start, *sizes)
                self._read_up_to[member] = record.end
                yield record
