"""Which reader takes which file. Readers are imported on first use, because their libraries are slow to import."""

from __future__ import annotations

import functools
import importlib
import os
from typing import Protocol, cast

from gpuload.core.image import StoredImage
from gpuload.io.options import ReadOptions

_SUFFIXES = {
    "nifti": (".nii", ".nii.gz", ".hdr", ".hdr.gz", ".img", ".img.gz", ".mgz", ".mgh", ".mgh.gz"),
    "pictures": (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif"),
    "dicom": (".dcm", ".dicom", ".ima"),
    "nrrd": (".nrrd", ".nhdr"),
    "metaimage": (".mha", ".mhd"),
    "arrays": (".npy", ".npz"),
    "hdf5": (".h5", ".hdf5"),
}
_READER_BY_SUFFIX = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes}
KNOWN_SUFFIXES = tuple(_READER_BY_SUFFIX)
# A DICOM file without the preamble starts with one of the lowest tags, in little-endian.
_FIRST_DICOM_TAGS = {b"\x02\0\0\0", b"\x02\0\x01\0", b"\x08\0\0\0", b"\x08\0\x05\0", b"\x08\0\x08\0", b"\x08\0\x16\0"}


class Reader(Protocol):
    """What each format's module provides. Its errors need not name the file: the caller adds that.

    A module may also have `revision(path)` and `doubts(path)`, which reading.py describes.
    """

    def decode(self, path: str, options: ReadOptions) -> StoredImage: ...

    def files(self, path: str) -> list[str]: ...

    def size_hint(self, path: str) -> int: ...


def image_suffix(path: str) -> str:
    """The known suffix that `path` ends with, in lower case, or ''."""
    tail = path[-16:].lower()
    suffix = tail[tail.rfind(".", 0, -3 if tail.endswith(".gz") else None) :]
    return suffix if suffix in _READER_BY_SUFFIX else ""


def is_image_path(value: object) -> bool:
    """Whether `value` is a path with the suffix of a format that gpuload reads. The disk is not consulted."""
    return isinstance(value, str | os.PathLike) and bool(image_suffix(os.fsdecode(value)))


def format_of(path: str) -> str | None:
    return _READER_BY_SUFFIX.get(image_suffix(path))


@functools.cache
def reader(name: str) -> Reader:
    return cast(Reader, importlib.import_module(f"gpuload.io.{name}"))


def is_dicom_file(path: str) -> bool:
    """By content, since DICOM files often have no suffix."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return starts_like_dicom(file.read(132))


def starts_like_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM" or start[:4] in _FIRST_DICOM_TAGS
