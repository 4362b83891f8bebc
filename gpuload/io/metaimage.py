"""MetaImage (.mha, .mhd). The header is `key = value` lines, which configparser reads.

ITK's own reader is not used: a damaged header can crash the process that calls it.
"""

from __future__ import annotations

import configparser
import math
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.geometry import LPS_TO_RAS, checked_affine
from gpuload.io.options import ReadOptions
from gpuload.io.paths import data_file_beside
from gpuload.io.streams import VoxelStream

_LONGEST_HEADER = 256 * 1024
_LAST_FIELD = re.compile(rb"^[ \t]*ElementDataFile[ \t]*=([^\r\n]*)\r?\n?", re.MULTILINE)
_TYPES = {
    "MET_CHAR": "i1",
    "MET_UCHAR": "u1",
    "MET_SHORT": "i2",
    "MET_USHORT": "u2",
    "MET_INT": "i4",
    "MET_UINT": "u4",
    "MET_LONG": "i4",
    "MET_ULONG": "u4",
    "MET_LONG_LONG": "i8",
    "MET_ULONG_LONG": "u8",
    "MET_FLOAT": "f4",
    "MET_DOUBLE": "f8",
}


@dataclass(frozen=True)
class _Header:
    fields: configparser.SectionProxy
    size: int
    data_path: str

    def text(self, *names: str) -> str:
        """Several fields go by more than one name."""
        return next((self.fields[name] for name in names if self.fields.get(name)), "")

    def is_set(self, *names: str) -> bool:
        return self.text(*names)[:1] in ("T", "t", "1")

    def numbers(self, *names: str, default: NDArray[np.float64]) -> NDArray[np.float64]:
        values = np.array(self.text(*names).split() or default, np.float64)
        if values.size != default.size:
            raise DataError(f"its {names[0]} has {values.size} numbers, where {default.size} are needed")
        return values.reshape(default.shape)

    def layout(self) -> tuple[list[int], np.dtype[Any]]:
        """The stored shape, with a voxel's components first, and the type of one component."""
        sizes = [int(size) for size in self.text("DimSize").split()]
        if not 1 <= len(sizes) <= 10 or self.text("NDims") != str(len(sizes)):
            raise DataError("its header lacks DimSize or NDims, or they disagree")
        if (name := self.text("ElementType").removesuffix("_ARRAY")) not in _TYPES:
            raise DataError(f"its ElementType {name!r:.40} is unknown")
        order = ">" if self.is_set("BinaryDataByteOrderMSB", "ElementByteOrderMSB") else "<"
        return [int(self.text("ElementNumberOfChannels") or 1), *sizes], np.dtype(order + _TYPES[name])


def decode(path: str, options: ReadOptions) -> StoredImage:
    header = _read_header(path)
    shape, dtype = header.layout()
    if header.text("BinaryData") and not header.is_set("BinaryData"):
        raise DataError("its voxels are written out as text. Save it again with binary data")
    start = int(header.text("HeaderSize") or 0) or (header.size if header.data_path == path else 0)
    if start == -1:  # the voxels are the last bytes of the file
        start = max(0, os.path.getsize(header.data_path) - math.prod(shape) * dtype.itemsize)
    compressed = header.is_set("CompressedData")
    with VoxelStream(header.data_path, start=start, encoding="zlib" if compressed else "raw") as stream:
        stored = stream.read_voxels(0, shape, dtype)
        stream.verify_checksum()

    spatial_shape = shape[1:4]
    voxels = np.moveaxis(stored.reshape((*shape[:4], -1), order="F"), -1, 0).reshape(-1, *spatial_shape)
    affine = checked_affine(_affine(header, len(shape) - 1), spatial_shape)
    return StoredImage(voxels, affine, "last" if shape[0] > 1 or len(shape) > 4 else "none")


def files(path: str) -> list[str]:
    return list(dict.fromkeys([path, _read_header(path).data_path]))


def size_hint(path: str) -> int:
    shape, dtype = _read_header(path).layout()
    return math.prod(shape) * dtype.itemsize


def _read_header(path: str) -> _Header:
    with open(path, "rb") as file:
        start = file.read(_LONGEST_HEADER)
    if not (last_field := _LAST_FIELD.search(start)):
        raise DataError("it does not start with a whole MetaImage header")
    parser = configparser.ConfigParser(delimiters="=", allow_no_value=True, strict=False, interpolation=None)
    parser.read_file(
        ["[image]", *(line.strip().decode("latin-1") for line in start[: last_field.start()].splitlines())]
    )
    name = os.fsdecode(last_field[1]).strip()
    return _Header(parser["image"], last_field.end(), path if name.upper() == "LOCAL" else data_file_beside(path, name))


def _affine(header: _Header, axes: int) -> NDArray[np.float64]:
    directions = header.numbers("TransformMatrix", "Rotation", "Orientation", default=np.eye(axes)).T
    spacing = header.numbers("ElementSpacing", "ElementSize", default=np.ones(axes))
    rank, affine = min(axes, 3), np.eye(4)
    affine[:rank, :rank] = (directions * spacing)[:rank, :rank]
    affine[:rank, 3] = header.numbers("Offset", "Origin", "Position", default=np.zeros(axes))[:rank]
    return LPS_TO_RAS @ affine
