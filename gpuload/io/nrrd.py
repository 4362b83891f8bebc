"""NRRD, with the voxels in the same file or beside it. pynrrd parses the header."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io.extras import import_extra
from gpuload.io.geometry import checked_affine
from gpuload.io.limits import check_size
from gpuload.io.options import ReadOptions
from gpuload.io.paths import data_file_beside
from gpuload.io.streams import Encoding, VoxelStream

pynrrd = import_extra("nrrd", "NRRD files", "pynrrd")

_ENCODINGS: dict[str, Encoding] = {"raw": "raw", "gz": "gzip", "gzip": "gzip", "bz2": "bzip2", "bzip2": "bzip2"}
_SPATIAL_KINDS = {"domain", "space", "???", "none"}


def read_stored(path: str) -> tuple[dict[str, Any], NDArray[Any]]:
    """pynrrd's header, and the voxels with all of the file's axes."""
    header, header_size = _read_header(path)
    return header, _voxels(header, header_size, path)


def decode(path: str, options: ReadOptions) -> StoredImage:
    return as_image(*read_stored(path))


def as_image(header: dict[str, Any], stored: NDArray[Any]) -> StoredImage:
    spatial = _spatial_axes(header)
    others = [axis for axis in range(stored.ndim) if axis not in spatial]
    shape = [stored.shape[axis] for axis in spatial]
    voxels = stored.transpose(others[::-1] + spatial).reshape(-1, *shape)
    affine = checked_affine(_affine(header, spatial), shape)
    return StoredImage(voxels, affine, "none" if not others else "first" if others[0] == 0 else "last")


def files(path: str) -> list[str]:
    return list(dict.fromkeys([path, _data_file(_read_header(path)[0], path)]))


def size_hint(path: str) -> int:
    shape, dtype = _layout(_read_header(path)[0])
    return math.prod(shape) * dtype.itemsize


def _read_header(path: str) -> tuple[dict[str, Any], int]:
    with open(path, "rb") as file:
        if file.peek(4)[:4] != b"NRRD":
            raise DataError("it does not start with a NRRD header")
        header = pynrrd.read_header(file)
        if missing := [field for field in ("type", "sizes", "encoding") if field not in header]:
            raise DataError(f"its header lacks the field {missing[0]!r}")
        return header, file.tell()


def _layout(header: dict[str, Any]) -> tuple[list[int], np.dtype[Any]]:
    return [int(length) for length in header["sizes"]], pynrrd.reader._determine_datatype(header)


def _field(header: dict[str, Any], name: str) -> Any:
    return header.get(name, header.get(name.replace(" ", "")))


def _data_file(header: dict[str, Any], path: str) -> str:
    return data_file_beside(path, name) if (name := _field(header, "data file")) else path


def _voxels(header: dict[str, Any], header_size: int, path: str) -> NDArray[Any]:
    shape, dtype = _layout(header)
    size = math.prod(shape) * dtype.itemsize
    data_path, skipped = _data_file(header, path), _field(header, "byte skip") or 0
    encoding = _ENCODINGS.get(header["encoding"].lower())
    with open(data_path, "rb") as file:
        file.seek(header_size if data_path == path else 0)
        if encoding is None:  # numbers written out as text
            check_size(size)
            return np.asarray(pynrrd.read_data(header, file, path))
        for _ in range(_field(header, "line skip") or 0):
            if not file.readline():
                break
        start = file.tell()
    if skipped == -1 and encoding == "raw":  # the voxels are the last bytes of the file
        start, skipped = max(start, os.path.getsize(data_path) - size), 0
    with VoxelStream(data_path, start=start, encoding=encoding) as stream:
        voxels = stream.read_voxels(skipped, shape, dtype)
        stream.verify_checksum()
    return voxels


def _spatial_axes(header: dict[str, Any]) -> list[int]:
    axes = range(len(header["sizes"]))
    if "space directions" in header:
        spatial = [axis for axis in axes if _direction(header, axis) is not None]
    else:
        spatial = [axis for axis in axes if "kinds" not in header or header["kinds"][axis].lower() in _SPATIAL_KINDS]
    if not spatial:
        raise DataError("none of its axes is spatial")
    return spatial[:3]


def _direction(header: dict[str, Any], axis: int) -> NDArray[np.float64] | None:
    direction = header["space directions"][axis]
    return None if direction is None or np.isnan(direction).all() else np.asarray(direction[:3], np.float64)


def _affine(header: dict[str, Any], spatial: list[int]) -> NDArray[np.float64]:
    affine = np.diag([0.0, 0.0, 0.0, 1.0])  # axes left at zero get the unit normal later
    for column, axis in enumerate(spatial):
        if "space directions" in header and (direction := _direction(header, axis)) is not None:
            affine[: len(direction), column] = direction
        else:
            affine[column, column] = np.nan_to_num(header["spacings"][axis], nan=1) if "spacings" in header else 1
    origin = header.get("space origin", [])[:3]
    affine[: len(origin), 3] = origin
    # A file that names no anatomical space is LPS, as in ITK.
    space = header.get("space", "").lower()
    if not space.startswith(("right-", "ras")):
        affine[0] *= -1
    if not space.startswith(("right-anterior", "ras", "left-anterior", "las")):
        affine[1] *= -1
    return affine
