"""Reads parts of a stored image. Nothing reaches a kernel before it has been checked."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpuload.backend import Device
from gpuload.cache.disk.blob import Damaged, Picture
from gpuload.cache.disk.store import Store
from gpuload.cache.entries import ADDRESS, PACKED_BYTES, Entries, Slab, Tier
from gpuload.core.stages import stage
from gpuload.primitives.bricks import ENTRY, OFFSET_SHIFT, Packing, offsets_of, widths_of
from gpuload.primitives.staging import Excerpt, read_excerpts
from gpuload.primitives.structs import Array

# Checks the pieces with the given numbers, in rising order.
_Check = Callable[[Array], None]


class Changed(Damaged):
    """An entry was replaced or removed after it was opened. It may well be sound."""


class StoredImage:
    """The image at `offset` in one `version` of an entry. Each piece is checked the first time that it is read."""

    def __init__(self, store: Store, key: str, version: Any, offset: int, picture: Picture) -> None:
        self._store, self._key, self._version, self._offset = store, key, version, offset
        self._picture, self._pieces = picture, picture.pieces()
        self._unchecked = np.ones(self._pieces.pieces, bool)

    @staticmethod
    def of(store: Store, key: str, version: Any, offset: int, picture: Picture) -> StoredImage:
        return (_PackedImage if picture.packed_bytes else _PlainImage)(store, key, version, offset, picture)

    def excerpt(self, first: Array, end: Array) -> Excerpt:
        """As `staging.Stored` describes it."""
        raise NotImplementedError

    @contextmanager
    def _reading(self) -> Iterator[tuple[Array, _Check]]:
        pieces = self._pieces
        with stage("disk read"), self._store.reading(self._key) as reading:
            if reading is None or reading.version != self._version:
                raise Changed(self._key, "it has changed")
            block = reading.data[self._offset : self._offset + pieces.nbytes]

            def check(numbers: Array) -> None:
                if not len(numbers := numbers[self._unchecked[numbers]]):
                    return
                if reading.expect:
                    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
                        start = pieces.table_bytes + int(run[0]) * pieces.piece_bytes
                        reading.expect(self._offset + start, min(len(run) * pieces.piece_bytes, len(block) - start))
                if not pieces.are_sound(block, numbers):
                    raise Damaged(self._key, "its voxels do not match their checksum")
                self._unchecked[numbers] = False

            yield block[pieces.table_bytes :], check


class _PlainImage(StoredImage):
    """An image of format 1."""

    def excerpt(self, first: Array, end: Array) -> Excerpt:
        bricks, start, size = self._picture.bricks(), first[:, 0].tolist(), (end - first)[:, 0].tolist()

        def read(into: Array) -> None:
            with self._reading() as (image, check):
                check(bricks.under(start, size))
                bricks.read(image, start, into.reshape(bricks.channels, *size, -1))

        return Excerpt(bricks.channels * math.prod(size) * bricks.item_size, read)


@lru_cache(8)
def _bricks_of(extent: tuple[int, ...], channels: int, item_size: int) -> tuple[Packing, Array]:
    """The packing with no palette, and the voxels in each brick of a plane. Small images often share them."""
    packing = Packing.of(np.array(extent), channels, np.array(item_size), np.array(0))
    return packing, packing.voxels()


class _PackedImage(StoredImage):
    """An image of format 2. It keeps nothing for each brick, because hundreds of entries stay open."""

    def _layout(self) -> tuple[Packing, Array]:
        picture = self._picture
        packing, voxels = _bricks_of(picture.extent, picture.traits.channels, picture.format.itemsize)
        return packing._replace(palette=np.array(picture.palette)), voxels

    def whole(self) -> Excerpt:
        return Excerpt(self._picture.packed_bytes, self._read_whole)

    def _read_whole(self, into: Array) -> None:
        packing, voxels = self._layout()
        with self._reading() as (image, check):
            check(np.arange(self._pieces.pieces))
            into[:] = image
        self._spans(packing, self._directory(packing, voxels, into).reshape(-1, voxels.size), voxels.ravel())

    def _directory(self, packing: Packing, voxels: Array, image: Array) -> Array:
        start = int(packing.directory)
        end = start + int(packing.planes) * voxels.size * ENTRY.itemsize
        if end >= len(image) or len(image) % int(packing.unit):
            raise Damaged(self._key, "an image is too short for its directory")
        return image[start:end].view(ENTRY)

    def _spans(self, packing: Packing, entries: Array, voxels: Array) -> tuple[Array, Array]:
        """Where the codes of bricks start and how long they are, in units. A checksum cannot vouch for a stranger."""
        widths, starts, unit = widths_of(entries), offsets_of(entries), int(packing.unit)
        lengths, units = -(widths * voxels // (-8 * unit)), self._picture.packed_bytes // unit
        if widths.max() > packing.key_bits or (starts + lengths).max() >= units or lengths.sum() >= units:
            raise Damaged(self._key, "its directory points outside the image")
        return starts.ravel(), lengths.ravel()

    def _pieces_at(self, positions: Array) -> Array:
        """The numbers of the pieces that hold these bytes."""
        return np.flatnonzero(np.bincount(positions // self._pieces.piece_bytes))

    def excerpt(self, first: Array, end: Array) -> Excerpt:
        packing, voxels = self._layout()
        if (end[:, 0] - first[:, 0]).tolist() == list(voxels.shape):
            return self.whole()
        low, high = first.min(axis=1), end.max(axis=1)
        wanted = np.zeros(high - low, bool)
        for x, y, z, end_x, end_y, end_z in np.concatenate([first - low[:, None], end - low[:, None]]).T.tolist():
            wanted[x:end_x, y:end_y, z:end_z] = True
        chosen = np.flatnonzero(wanted)
        numbers = packing.numbers(low, high).reshape(-1, wanted.size).take(chosen, axis=1)
        with self._reading() as (image, check):
            directory = self._directory(packing, voxels, image)
            check(self._pieces_at(packing.directory + numbers.ravel() * ENTRY.itemsize))
            entries = directory[numbers]
        starts, lengths = self._spans(packing, entries, voxels.take(numbers[0]))

        # The bricks close ranks behind the excerpt's own directory.
        codes, ends = int(packing.part(low, high).codes), lengths.cumsum()
        offsets = ends - lengths + codes // packing.unit
        directory = np.zeros((len(entries), wanted.size), ENTRY)
        directory[:, chosen] = entries & ((1 << OFFSET_SHIFT) - 1) | offsets.reshape(entries.shape) << OFFSET_SHIFT
        read = partial(self._read_part, packing, directory.ravel(), codes, starts - ends + lengths, lengths)
        return Excerpt(int(codes + (ends[-1] + 1) * packing.unit), read)

    def _read_part(
        self, packing: Packing, directory: Array, codes: int, moves: Array, lengths: Array, into: Array
    ) -> None:
        """`moves` are how many units later each brick's codes lie in the image than among the excerpt's codes."""
        palette_bytes, unit = int(packing.directory), int(packing.unit)
        units = moves.repeat(lengths)
        units += np.arange(len(units))
        with self._reading() as (image, check):
            if self._unchecked.any():
                check(self._pieces_at(np.append(np.arange(0, palette_bytes, unit), units * unit)))
            into[:palette_bytes] = image[:palette_bytes]
            image.reshape(-1, unit).take(units, axis=0, out=into[codes:-unit].reshape(-1, unit), mode="clip")
        into[palette_bytes : palette_bytes + directory.nbytes] = directory.view(np.uint8)


def is_all_packed(entries: Entries) -> bool:
    """Whether every image on disk is packed. A sample of format 1 is not, though its crop index may be."""
    is_packed = entries.cells[entries.stored.astype(bool), PACKED_BYTES] > 0
    return bool(len(is_packed) and is_packed.all())


def read_slab(entries: Entries, samples: Array, device: Device) -> Entries:
    """Brings packed samples of one structure from disk into one slab on the device, as they are."""
    is_image = entries.cells[:, :, PACKED_BYTES] > 0
    memory, starts = read_excerpts([image.whole() for image in entries.stored[is_image]], device)
    read = entries.take(np.arange(len(entries)))
    read.cells[is_image, ADDRESS], read.stored[:] = memory.data_ptr() + starts[:-1], None
    read.tiers[:], read.slabs[:] = Tier.READ, Slab(memory, samples, starts[:: is_image[0].sum()])
    return read
