"""Raw voxels out of a plain or compressed file, straight into one array."""

from __future__ import annotations

import bz2
import io
import math
import os
from collections.abc import Sequence
from typing import Any, BinaryIO, Literal, Self

import numpy as np
from isal import igzip_lib, isal_zlib
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size, too_short

Encoding = Literal["raw", "gzip", "zlib", "bzip2"]

_GZIP_MAGIC = b"\x1f\x8b"
_BEST_RATIO = {"raw": 1, "gzip": BEST_DEFLATE_RATIO, "zlib": BEST_DEFLATE_RATIO, "bzip2": 10**8}
_BLOCK = 128 * 1024
# A header is believed up to this size. Past it, the file has to agree, or the buffer grows as data arrives.
_TRUSTED_SIZE = 16 * 1024**2
_PLAUSIBLE_RATIO = 4
_MOST_SURPLUS = 256 * 1024**2


class VoxelStream:
    """A file that is read once, from `start` to its end. With no `encoding`, its first bytes tell gzip from raw."""

    def __init__(self, path: str, *, start: int = 0, encoding: Encoding | None = None) -> None:
        self._file = open(path, "rb")  # noqa: SIM115
        self._stored_size = os.fstat(self._file.fileno()).st_size - start
        self._file.seek(start)
        self._position = 0
        self._encoding = encoding or ("gzip" if self._file.peek(2)[:2] == _GZIP_MAGIC else "raw")
        self._reader = _decompressing(self._file, self._encoding)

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
        room = self._stored_size * _BEST_RATIO[self._encoding] - offset
        if size > room:
            raise too_short(size, room, at_most=self._encoding != "raw")
        check_size(size)
        if not 0 <= offset - self._position <= _MOST_SURPLUS:
            raise DataError(f"the header puts the voxels at byte {offset:,}, which cannot be right")
        self._skip(offset - self._position)
        voxels = self._read_exactly(size).view(dtype)
        if not dtype.isnative:
            voxels = voxels.byteswap(inplace=True).view(dtype.newbyteorder("="))
        return voxels.reshape(shape, order="F")

    def verify_checksum(self) -> None:
        """A checksum is compared only at the end of the stream, so a flipped byte shows only there."""
        if self._encoding != "raw" and self._skip(_MOST_SURPLUS) == _MOST_SURPLUS:
            raise DataError("the file holds far more data than its header describes")

    def _skip(self, size: int) -> int:
        skipped = 0
        while skipped < size and (block := self.read(min(size - skipped, _BLOCK))):
            skipped += len(block)
        return skipped

    def _read_exactly(self, size: int) -> NDArray[np.uint8]:
        believed = size <= max(_TRUSTED_SIZE, _PLAUSIBLE_RATIO * self._stored_size) or self._trailer_agrees(size)
        buffer = np.empty(size if believed else _TRUSTED_SIZE, np.uint8)
        filled = 0
        while filled < size:
            if filled == len(buffer):
                buffer.resize(min(size, 2 * filled), refcheck=False)
            if not (count := self._reader.readinto(buffer[filled:].data)):
                raise too_short(size, filled)
            filled += count
        self._position += size
        return buffer

    def _trailer_agrees(self, size: int) -> bool:
        """Whether gzip's record of the inflated length says that `size` more bytes follow."""
        position = self._file.tell()
        self._file.seek(-4, os.SEEK_END)
        recorded = int.from_bytes(self._file.read(4), "little")
        self._file.seek(position)
        return self._encoding == "gzip" and (recorded - self._position - size) % 2**32 < _BLOCK


def _decompressing(file: BinaryIO, encoding: Encoding) -> Any:
    if encoding == "gzip":
        # isal's public file class inflates into a temporary and copies. The reader under it fills our array.
        return isal_zlib._GzipReader(file, _BLOCK)
    if encoding == "zlib":
        return _ZlibReader(file)
    return bz2.BZ2File(file) if encoding == "bzip2" else file


class _ZlibReader(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_ZLIB)

    def readinto(self, buffer: Any) -> int:
        while not self._inflater.eof:
            starved = self._inflater.needs_input
            block = self._file.read(_BLOCK) if starved else b""
            if data := self._inflater.decompress(block, min(len(buffer), 8 * _BLOCK)):
                buffer[: len(data)] = data
                return len(data)
            if starved and not block and not self._inflater.eof:
                raise EOFError("the compressed data ends early")
        return 0
