"""Hashes of the bytes of source files. A cache folder remembers them, so that an unchanged file is read only once."""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import xxhash

from gpuload.cache.identity import FileState

# Half of the digest of the files' states; its other half, XOR a checksum of the hash; and the hash of the bytes.
_RECORD = struct.Struct("<QQ16s")
_MOST_RECORDS = 1 << 21
_CHUNK = 1 << 20


def hash_files(paths: Sequence[str]) -> str:
    """One hash for the bytes of all files, in their order. Raises OSError if one cannot be read."""
    together = xxhash.xxh3_128()
    for path in paths:
        one = xxhash.xxh3_128()
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(_CHUNK):
                one.update(chunk)
        together.update(one.digest())
    return together.hexdigest()


class KnownHashes:
    """Processes append to one file with no lock. A record that is lost or damaged only costs another read."""

    def __init__(self, folder: Path, samples: int) -> None:
        self._path, self._most = folder / "source.hashes", max(_MOST_RECORDS, 4 * samples)
        self._guard = threading.Lock()
        self._bytes_read = 0
        records = np.frombuffer(self._read_on(), "<u8").reshape(-1, 4)
        if len(records) > self._most:  # every copy of a dataset adds its records, so the oldest have to go
            records, self._bytes_read = records[-self._most // 2 :], 0
            with suppress(OSError):
                self._path.unlink()
                self._append(records.tobytes())
                self._bytes_read = records.nbytes
        self._earlier = records[records[:, 0].argsort(kind="stable")]
        self._earlier_states = np.ascontiguousarray(self._earlier[:, 0])
        self._later: dict[int, bytes] = {}

    def _read_on(self) -> bytes:
        """The whole records that were appended since the last call."""
        data = b""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._bytes_read)
            data = file.read()
        data = data[: len(data) - len(data) % _RECORD.size]
        self._bytes_read += len(data)
        return data

    def _append(self, data: bytes) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with suppress(OSError), open(os.open(self._path, flags, 0o666), "ab", buffering=0) as file:
            file.write(bytes(-file.tell() % _RECORD.size) + data)  # the file may have been cut within a record

    def _recalled(self, state: int, check: int) -> str | None:
        last = int(self._earlier_states.searchsorted(np.uint64(state), side="right")) - 1
        record = self._later.get(state) or (self._earlier[last].tobytes() if last >= 0 else bytes(_RECORD.size))
        its_state, its_check, digest = _RECORD.unpack(record)
        return digest.hex() if (its_state, its_check) == (state, check ^ xxhash.xxh3_64_intdigest(digest)) else None

    def of(self, files: Sequence[FileState]) -> str:
        """The hash of the files' bytes. They are read only if they are new, or their size or times have changed."""
        state, check = divmod(xxhash.xxh3_128_intdigest(ascii(files).encode()), 1 << 64)
        if (known := self._recalled(state, check)) is not None:
            return known
        with self._guard:  # another rank may have read them
            self._later |= {fields[0]: _RECORD.pack(*fields) for fields in _RECORD.iter_unpack(self._read_on())}
        if (known := self._recalled(state, check)) is not None:
            return known
        digest = bytes.fromhex(hash_files([path for path, *_ in files]))
        self._later[state] = _RECORD.pack(state, check ^ xxhash.xxh3_64_intdigest(digest), digest)
        self._append(self._later[state])
        return digest.hex()
