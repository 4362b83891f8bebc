"""An image on disk is checked in pieces, so that a crop reads and checks little more than itself."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import xxhash

from gpuload.primitives.structs import Array

_CHECKSUM = np.dtype("<u8")


class Pieces(NamedTuple):
    """A table with a checksum for every `piece_bytes` of an image, and then the image. The last piece may be short."""

    image_bytes: int
    piece_bytes: int

    @property
    def pieces(self) -> int:
        return -(-self.image_bytes // self.piece_bytes)

    @property
    def table_bytes(self) -> int:
        return self.pieces * _CHECKSUM.itemsize

    @property
    def nbytes(self) -> int:
        return self.table_bytes + self.image_bytes

    def _checksums(self, image: Array, numbers: Array) -> list[int]:
        data, size = image.data, self.piece_bytes
        return [xxhash.xxh3_64_intdigest(data[start : start + size]) for start in (numbers * size).tolist()]

    def table(self, image: Array) -> bytes:
        return np.array(self._checksums(image, np.arange(self.pieces)), _CHECKSUM).tobytes()

    def are_sound(self, block: Array, numbers: Array) -> bool:
        """Whether the pieces with these `numbers` match their checksums. `block` holds the table and the image."""
        stored: list[int] = block[: self.table_bytes].view(_CHECKSUM)[numbers].tolist()
        return stored == self._checksums(block[self.table_bytes :], numbers)
