"""NumPy's .npy and .npz, with their axes as stored. Nothing is ever unpickled."""

from __future__ import annotations

import math
import os
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.image import StoredImage
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size, too_short
from gpuload.io.paths import first_few


def decode(path: str) -> StoredImage:
    if path.lower().endswith(".npz"):
        arrays = _read_archive(path)
    else:
        with open(path, "rb") as file:
            arrays = [_read_array(file, os.fstat(file.fileno()).st_size)]
    channels = [array if array.ndim == 4 else array[None] for array in arrays]
    voxels = channels[0] if len(channels) == 1 else np.concatenate(channels)
    if voxels.dtype == bool:
        voxels = voxels.view(np.uint8)
    return StoredImage(voxels, np.eye(4), "first" if len(arrays) > 1 or arrays[0].ndim == 4 else "none")


def files(path: str) -> list[str]:
    return [path]


def size_hint(path: str) -> int:
    if not path.lower().endswith(".npz"):
        return os.path.getsize(path)
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _read_archive(path: str) -> list[NDArray[Any]]:
    arrays = {}
    most_held = os.path.getsize(path) * BEST_DEFLATE_RATIO
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy")] = _read_array(file, min(member.file_size, most_held))
                if file.read(1):  # the checksum is compared at the member's end
                    raise DataError(f"{member.filename} holds more data than its header describes")
    if not arrays:
        raise DataError("it holds no arrays")
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = [f"{name} {array.shape}" for name, array in arrays.items()]
        raise DataError(f"its arrays become channels, so they need one shape, but they are {first_few(shapes)}")
    return list(arrays.values())


def _read_array(file: IO[bytes], held: int) -> NDArray[Any]:
    """Checks the header first, because NumPy allocates whatever it claims."""
    try:
        version = npy.read_magic(file)
    except ValueError:
        raise DataError("it does not start with a NumPy array header") from None
    try:
        shape, _, dtype = npy.read_array_header_1_0(file) if version == (1, 0) else npy.read_array_header_2_0(file)
    except ValueError as error:
        raise DamagedFileError(f"its header is damaged or truncated ({error!s:.100})") from None
    if dtype.hasobject:
        raise DataError("it holds pickled Python objects, which could run code when loaded. Save a plain array")
    if not 1 <= len(shape) <= 4 or min(shape) < 1:
        raise DataError(f"its shape is {shape}, but an image has one to three axes, or channels and three axes")
    size = math.prod(shape) * dtype.itemsize
    if size > held - file.tell():
        raise too_short(size, held - file.tell())
    check_size(size)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
