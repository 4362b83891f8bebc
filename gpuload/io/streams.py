"""Raw voxels out of a plain or gzipped file, straight into one array."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size, too_short

_GZIP_MAGIC = b"\x1f\x8b"
_INPUT_BLOCK = 128 * 1024
# A header is believed up to this size. Past it, the gzip trailer has to agree, or the buffer grows with the data.
_TRUSTED_SIZE = 16 * 1024**2
_MOST_SURPLUS = 256 * 1024**2


class VoxelStream:
    """A file that is read once, front to back. Its first bytes say whether it is gzipped, since names lie."""

    def __init__(self, path: str, *, start: int = 0, gzipped: bool | None = None) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        self._stored_size = os.fstat(self._file.fileno()).st_size - start
        self._file.seek(start)
        self._position = 0
        self.gzipped = self._file.peek(2)[:2] == _GZIP_MAGIC if gzipped is None else gzipped
        # isal's public file class inflates into a temporary and copies. The reader under it fills our array.
        self._reader: Any = isal_zlib._GzipReader(self._file, _INPUT_BLOCK) if self.gzipped else self._file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def read(self, size: int) -> bytes:
        data: bytes = self._reader.read(size)
        self._position += len(data)
        return data

    def read_voxels(self, offset: int, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """The array that starts `offset` bytes into the stream, first axis fastest, in native byte order."""
        if not shape or min(shape) < 1:
            raise DataError(f"the header gives the shape {tuple(shape)}, which holds no voxels")
        size = math.prod(shape) * dtype.itemsize
        check_size(size)
        room = self._stored_size * (BEST_DEFLATE_RATIO if self.gzipped else 1) - offset
        if size > room:
            raise too_short(size, room, at_most=self.gzipped)
        if not 0 <= offset - self._position <= _MOST_SURPLUS:
            raise DataError(f"the header puts the voxels at byte {offset:,}, which cannot be right")
        self._skip(offset - self._position)
        voxels = self._read_exactly(size).view(dtype)
        if not dtype.isnative:
            voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
        return voxels.reshape(shape, order="F")

    def verify_checksum(self) -> None:
        """gzip's checksum is compared only at the end of the stream, so a flipped byte shows only there."""
        if self.gzipped and self._skip(_MOST_SURPLUS) == _MOST_SURPLUS:
            raise DataError("the file holds far more data than its header describes")

    def _skip(self, size: int) -> int:
        skipped = 0
        while skipped < size and (block := self.read(min(size - skipped, _INPUT_BLOCK))):
            skipped += len(block)
        return skipped

    def _read_exactly(self, size: int) -> NDArray[np.uint8]:
        believed = size <= _TRUSTED_SIZE or not self.gzipped or self._trailer_gives(self._position + size)
        buffer = np.empty(size if believed else _TRUSTED_SIZE, np.uint8)
        filled = 0
        while filled < size:
            if filled == len(buffer):
                buffer.resize(min(size, 2 * filled), refcheck=False)
            if not (count := self._reader.readinto(buffer[filled:])):
                raise too_short(size, filled)
            filled += count
        self._position += size
        return buffer

    def _trailer_gives(self, inflated_size: int) -> bool:
        position = self._file.tell()
        self._file.seek(-4, os.SEEK_END)
        trailer = int.from_bytes(self._file.read(4), "little")
        self._file.seek(position)
        return trailer == inflated_size % 2**32
