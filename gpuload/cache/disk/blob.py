"""One stored sample: a checked JSON header, then each image with the checksums of its pieces."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from gpuload.cache.disk.checksums import Pieces
from gpuload.cache.disk.codec import decoded, encoded
from gpuload.cache.disk.format_1 import Bricks
from gpuload.core.dtypes import as_dtype, dtype_name
from gpuload.primitives.bricks import BRICK_VOXELS
from gpuload.primitives.history import Meta, Record
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Traits

# The traits that have another name on disk.
_STORED_AS = {"may_have_nan": "suspect"}
_READ_AS = {stored: name for name, stored in _STORED_AS.items()}

_MAGIC, _MAGIC_OF_FORMAT_1 = b"GPULOAD2", b"GPULOAD1"
_PREFIX = struct.Struct("<8sQQ")  # the magic, the header's length and its checksum
_ALIGNMENT = 64
_PIECE_BYTES = 1 << 13


class Damaged(Exception):
    """A stored entry cannot be trusted."""

    def __init__(self, key: str, cause: str) -> None:
        super().__init__(cause)
        self.key = key


class Picture(NamedTuple):
    """An image of an entry, which is stored as `format`. In format 1 it is plain, and has no `packed_bytes`."""

    traits: Traits
    format: torch.dtype
    extent: tuple[int, ...]
    meta: Meta
    packed_bytes: int = 0
    palette: int = 0

    @property
    def nbytes(self) -> int:
        """What it takes in memory."""
        return self.packed_bytes or self.traits.channels * math.prod(self.extent) * self.format.itemsize

    def bricks(self) -> Bricks:
        return Bricks(self.traits.channels, self.extent, self.format.itemsize)

    def pieces(self) -> Pieces:
        if self.packed_bytes:
            return Pieces(self.packed_bytes, _PIECE_BYTES)
        bricks = self.bricks()
        return Pieces(bricks.count * bricks.brick_bytes, bricks.brick_bytes)


# In place of a value that is taken from the data list.
PASSED: Any = object()


@dataclass
class Header:
    """`about` says what the entry was made from, for the `cache` command. `offsets` are where the images start."""

    about: dict[str, Any]
    form: str | None
    values: dict[Key, Any]
    offsets: dict[Key, int]
    nbytes: int


def _matrix(values: Any) -> Array:
    return np.array(values, np.float64).reshape(4, 4)


def _describe(value: Any) -> dict[str, Any]:
    if value is PASSED:
        return {"passed": True}
    if not isinstance(value, Picture):
        return {"value": encoded(value)}
    meta = value.meta
    return {
        "image": {_STORED_AS.get(name, name): trait for name, trait in value.traits._asdict().items()}
        | {"dtype": dtype_name(value.traits.dtype)},
        "format": dtype_name(value.format),
        "extent": value.extent,
        "packed": [value.packed_bytes, value.palette],
        "source": meta.source,
        "original_shape": meta.original_shape,
        "original_affine": None if meta.original_affine is None else meta.original_affine.tolist(),
        "affine": meta.affine.tolist(),
        "records": [[*record[:4], record.voxel_map.tolist(), encoded(record.details)] for record in meta.records],
    }


def _value(described: dict[str, Any], place: torch.device) -> Any:
    if "image" not in described:
        return PASSED if "passed" in described else decoded(described["value"], place)
    stored = described["image"] | {"dtype": as_dtype(described["image"]["dtype"])}
    traits = Traits(**{_READ_AS.get(name, name): trait for name, trait in stored.items()})
    extent = tuple(described["extent"])
    counted = all(type(n) is int and n > 0 for n in (*extent, traits.channels)) and len(extent) == 3
    if not counted or traits.ndim not in (1, 2, 3) or set(extent[: 3 - traits.ndim]) - {1}:
        raise ValueError("an image has an impossible shape")
    if traits.layout not in ("first", "last", "none") or (traits.layout == "none" and traits.channels > 1):
        raise ValueError("an image has an impossible layout")
    records = tuple(
        Record(tuple(position), applied, tuple(before), tuple(after), _matrix(voxel_map), decoded(details, place))
        for position, applied, before, after, voxel_map, details in described["records"]
    )
    original = None if described["original_affine"] is None else _matrix(described["original_affine"])
    meta = Meta(
        described["source"], tuple(described["original_shape"]), original, _matrix(described["affine"]), records
    )
    size, palette = described.get("packed", (0, 0))
    fits = type(size) is type(palette) is int and 0 <= palette <= size
    if not fits or 0 < size * BRICK_VOXELS < traits.channels * math.prod(extent):
        raise ValueError("an image has an impossible size")
    return Picture(traits, as_dtype(described["format"]), extent, meta, size, palette)


def write(
    key: str, about: dict[str, Any], form: str | None, values: dict[Key, Any], images: Sequence[Array]
) -> list[Any]:
    """The entry's bytes, in pieces. `images` holds the packed image of each Picture among `values`."""
    fields = [[encoded(name), _describe(value)] for name, value in values.items()]
    text = json.dumps({"key": key, "about": about, "form": form, "fields": fields}, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + _PREFIX.size) % _ALIGNMENT)
    pictures = [value for value in values.values() if isinstance(value, Picture)]
    parts: list[Any] = [_PREFIX.pack(_MAGIC, len(text), xxhash.xxh3_64_intdigest(text)), text]
    for picture, image in zip(pictures, images, strict=True):
        parts += picture.pieces().table(image), image.data
    return parts


def read_header(key: str, data: Array, place: torch.device) -> Header:
    try:
        magic, length, checksum = _PREFIX.unpack_from(data.data)
        text = data[_PREFIX.size : _PREFIX.size + length].data
        if (
            magic not in (_MAGIC, _MAGIC_OF_FORMAT_1)
            or len(text) != length
            or xxhash.xxh3_64_intdigest(text) != checksum
        ):
            raise ValueError("its header does not match its checksum")
        described = json.loads(bytes(text))
        if described["key"] != key:
            raise ValueError("it is another sample's")
        values = {decoded(name, place): _value(value, place) for name, value in described["fields"]}
        offsets, end = {}, _PREFIX.size + length
        for name, value in values.items():
            if isinstance(value, Picture):
                offsets[name], end = end, end + value.pieces().nbytes
        if end != len(data):
            raise ValueError(f"it has {len(data)} bytes in place of {end}")
        return Header(dict(described["about"]), described["form"], values, offsets, end)
    except (struct.error, ValueError, TypeError, LookupError, RuntimeError) as error:
        raise Damaged(key, "it is cut short" if isinstance(error, struct.error) else str(error)) from None


def verify(key: str, data: Array) -> Header:
    header = read_header(key, data, torch.device("cpu"))
    for name, offset in header.offsets.items():
        pieces = header.values[name].pieces()
        if not pieces.are_sound(data[offset : offset + pieces.nbytes], np.arange(pieces.pieces)):
            raise Damaged(key, "its voxels do not match their checksum")
    return header
