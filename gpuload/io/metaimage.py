"""MetaImage (.mha, .mhd). SimpleITK parses the header; the voxels bypass it, as it does not check compressed data."""

from __future__ import annotations

import math
import os
import re
from typing import Any

import numpy as np

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.geometry import LPS_TO_RAS, checked_affine
from gpuload.io.paths import data_file_beside
from gpuload.io.streams import VoxelStream

sitk = import_extra("SimpleITK", "MHA and MHD files", "SimpleITK")

_LONGEST_HEADER = 1024**2
# ElementDataFile ends the header. SimpleITK does not pass on this field, nor the others on how voxels are stored.
_LAST_FIELD = re.compile(rb"^[ \t]*ElementDataFile[ \t]*[=:][ \t]*([^\r\n]*)\r?\n?", re.MULTILINE)


def decode(path: str) -> StoredImage:
    text, data_path = _header_text(path)
    header = _read_header(path)
    shape, dtype = _layout(header)
    if _storage_field(text, "BinaryData")[:1] in (b"f", b"0"):
        raise DataError("its voxels are written out as text. Save it again with binary data")
    if _is_set(text, "(?:BinaryData|Element)ByteOrderMSB"):
        dtype = dtype.newbyteorder(">")
    start = int(_storage_field(text, "HeaderSize") or 0) or (len(text) if data_path == path else 0)
    if start == -1:  # the voxels are the last bytes of the file
        start = max(0, os.path.getsize(data_path) - math.prod(shape) * dtype.itemsize)
    with VoxelStream(data_path, start=start, encoding="zlib" if _is_set(text, "CompressedData") else "raw") as stream:
        stored = stream.read_voxels(0, shape, dtype)
        stream.verify_checksum()

    spatial_shape, rank = shape[1:4], min(header.GetDimension(), 3)
    voxels = np.moveaxis(stored.reshape((*shape[:4], -1), order="F"), -1, 0).reshape(-1, *spatial_shape)
    directions = np.reshape(header.GetDirection(), (header.GetDimension(), -1))
    affine = np.eye(4)
    affine[:rank, :rank] = (directions * header.GetSpacing())[:rank, :rank]
    affine[:rank, 3] = header.GetOrigin()[:rank]
    has_channels = shape[0] > 1 or len(shape) > 4
    return StoredImage(voxels, checked_affine(LPS_TO_RAS @ affine, spatial_shape), "last" if has_channels else "none")


def files(path: str) -> list[str]:
    return list(dict.fromkeys([path, _header_text(path)[1]]))


def size_hint(path: str) -> int:
    _header_text(path)
    shape, dtype = _layout(_read_header(path))
    return math.prod(shape) * dtype.itemsize


def _header_text(path: str) -> tuple[bytes, str]:
    """The header's bytes, and the file that holds the voxels."""
    with open(path, "rb") as file:
        start = file.read(_LONGEST_HEADER)
    if not (last_field := _LAST_FIELD.search(start)):
        raise DataError("it does not start with a whole MetaImage header")
    name = os.fsdecode(last_field[1]).strip()
    return start[: last_field.end()], path if name.upper() == "LOCAL" else data_file_beside(path, name)


def _storage_field(text: bytes, name: str) -> bytes:
    field = re.search(rf"^\s*{name}\s*[=:]\s*(\S+)".encode(), text, re.MULTILINE)
    return field[1].lower() if field else b""


def _is_set(text: bytes, name: str) -> bool:
    return _storage_field(text, name)[:1] in (b"t", b"1")


def _read_header(path: str) -> Any:
    header = sitk.ImageFileReader()
    header.SetImageIO("MetaImageIO")
    header.SetFileName(path)
    try:
        header.ReadImageInformation()
    except RuntimeError as error:
        raise DataError("its MetaImage header is damaged") from error
    return header


def _layout(header: Any) -> tuple[list[int], np.dtype[Any]]:
    """The stored shape, with a voxel's components first, and the type of one component."""
    dtype = sitk.GetArrayViewFromImage(sitk.Image([1, 1], header.GetPixelID())).dtype
    return [header.GetNumberOfComponents(), *header.GetSize()], dtype
