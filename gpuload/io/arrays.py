"""NumPy's .npy and .npz, with their axes as stored. Nothing is ever unpickled."""

from __future__ import annotations

import math
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.image import StoredImage
from gpuload.io.limits import BEST_DEFLATE_RATIO, check_size, too_short
from gpuload.io.options import ReadOptions
from gpuload.io.paths import first_few


def read_arrays(path: str, names: Sequence[str] | None = None) -> list[NDArray[Any]]:
    """The one array of a .npy, or those of an .npz that `names` lists, which by default are all."""
    if path.lower().endswith(".npz"):
        return _read_archive(path, names)
    with open(path, "rb") as file:
        return [_read_array(file, os.fstat(file.fileno()).st_size)]


def decode(path: str, options: ReadOptions) -> StoredImage:
    return as_image(read_arrays(path, options.npz_keys))


def check_shape(shape: tuple[int, ...]) -> None:
    if not 1 <= len(shape) <= 4 or min(shape) < 1:
        raise DataError(f"its shape is {shape}, but an image has one to three axes, or channels and three axes")


def chosen(shapes: Mapping[str, object], names: Sequence[str] | None) -> Sequence[str]:
    """The names of the arrays to read from a file that holds several."""
    if not shapes:
        raise DataError("it holds no arrays")
    listed = first_few([f"{name} {shape}" for name, shape in shapes.items()], 20)
    if missing := [name for name in names or () if name not in shapes]:
        raise DataError(f"it has no array named {missing[0]!r}, only {listed}")
    if len({shapes[name] for name in names or shapes}) > 1:
        raise DataError(
            f"its arrays become channels, so they need one shape, but they are {listed}. Choose with npz_keys="
        )
    return names or list(shapes)


def as_image(arrays: list[NDArray[Any]]) -> StoredImage:
    """Arrays of one shape become channels. Of four axes, the first already holds channels."""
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


def _read_archive(path: str, names: Sequence[str] | None) -> list[NDArray[Any]]:
    most_held = os.path.getsize(path) * BEST_DEFLATE_RATIO
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        shapes = {}
        for name, member in members.items():
            with archive.open(member) as file:
                shapes[name] = _read_header(file)[0]
        wanted = [members[name] for name in chosen(shapes, names)]
        check_size(sum(member.file_size for member in wanted))
        arrays = []
        for member in wanted:
            with archive.open(member) as file:
                arrays.append(_read_array(file, min(member.file_size, most_held)))
                if file.read(1):  # the checksum is compared at the member's end
                    raise DataError(f"{member.filename} holds more data than its header describes")
    return arrays


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    try:
        version = npy.read_magic(file)
    except ValueError:
        raise DataError("it does not start with a NumPy array header") from None
    try:
        shape, _, dtype = npy.read_array_header_1_0(file) if version == (1, 0) else npy.read_array_header_2_0(file)
    except ValueError as error:
        raise DamagedFileError(f"its header is damaged or truncated ({error!s:.100})") from None
    return shape, dtype


def _read_array(file: IO[bytes], held: int) -> NDArray[Any]:
    """Checks the header first, because NumPy allocates whatever it claims."""
    shape, dtype = _read_header(file)
    if dtype.hasobject:
        raise DataError("it holds pickled Python objects, which could run code when loaded. Save a plain array")
    check_shape(shape)
    size = math.prod(shape) * dtype.itemsize
    if size > held - file.tell():
        raise too_short(size, held - file.tell())
    check_size(size)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
