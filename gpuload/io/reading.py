"""The way in for every format: a path, or a list of paths, becomes an image or a DataError."""

from __future__ import annotations

import dataclasses
import os
import stat
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuload.core.errors import DataError, SetupError
from gpuload.core.image import Image, StoredImage
from gpuload.io.faults import faults_of
from gpuload.io.formats import KNOWN_SUFFIXES, format_of, is_dicom_file, reader
from gpuload.io.geometry import grid_mismatch
from gpuload.io.limits import check_size, size_limit
from gpuload.io.options import DEFAULTS, ReadOptions
from gpuload.io.paths import FilePath
from gpuload.io.placing import on_grid
from gpuload.io.scaling import scaled_values

Source = FilePath | Sequence[FilePath]

# These change every value or choose the image, so a file that cannot obey them must not pass unnoticed.
_OPTIONS_OF_ONE_FORMAT = (
    ("series", "dicom", "only DICOM has series"),
    ("window", "dicom", "only DICOM has a window"),
    ("picture_mode", "pictures", "it is no picture"),
)


def read(
    source: Source,
    *,
    series: str | None = None,
    window: bool = False,
    segments: Sequence[int | str] | int | str | None = None,
    like: Image | None = None,
    npz_keys: Sequence[str] | str | None = None,
    picture_mode: str | None = None,
) -> Image:
    """Reads an image: `array` is channel first with the file's scaling applied, `affine` maps voxels to RAS+ mm.

    `source` is a file, a folder of DICOM slices, or a list of those, which become channels.

    `series` picks one series of a DICOM folder by its UID or its description. `window` applies a DICOM file's own
    window or VOI LUT, which gives values from 0 to 1. `segments` makes a channel of each of these segments of a DICOM
    segmentation object, by number or label, and `like` is the image on whose grid that object is put. `npz_keys` picks
    the arrays of an .npz or HDF5 file. `picture_mode` reads any picture as grey ("L") or as "RGB".
    """
    lists: dict[str, Any] = {"segments": segments, "npz_keys": npz_keys}
    stored = decode(source, ReadOptions(series=series, window=window, picture_mode=picture_mode, **lists))
    name = _paths(source)[0]
    if like is not None:
        with faults_of(name):
            stored = on_grid(stored, like.affine, like.array.shape[1:])
            if stored.voxels.shape[1:] != like.array.shape[1:]:
                raise DataError(f"its shape is {stored.voxels.shape[1:]}, and it is not on the grid of `like`")
            if mismatch := grid_mismatch(stored.affine, like.affine, like.array.shape[1:], "`like`"):
                raise DataError(mismatch)
    if stored.warning:
        warnings.warn(f"{name}: {stored.warning}", stacklevel=2)
    return Image(np.require(scaled_values(stored), requirements="W"), stored.affine)


def decode(source: Source, options: ReadOptions = DEFAULTS) -> StoredImage:
    """As `read`, but leaves the voxels as the file stores them. Safe to call from many threads."""
    paths = _paths(source)
    if len(paths) == 1:
        return _decode_one(paths[0], options)
    return _as_channels([_decode_one(path, options) for path in paths], paths)


def source_files(source: Source) -> list[Path]:
    """Every file whose bytes the image depends on. A source too broken to tell is listed as itself."""
    found: list[str] = []
    for path in _paths(source):
        try:
            found += reader(_format(path)).files(path)
        except SetupError:
            raise
        except Exception:  # decoding it will name the cause
            found.append(path)
    return [Path(path) for path in found]


def decoded_size_hint(source: Source) -> int:
    """About how many bytes `decode` will return; 0 for a source that it will refuse. Never raises."""
    try:
        return max(0, min(sum(reader(_format(path)).size_hint(path) for path in _paths(source)), size_limit()))
    except Exception:
        return 0


def revision(source: Source) -> str:
    """Names the rules by which `source` reads otherwise than in release 0.1.0, for cache keys. Most files have none."""
    return " ".join(filter(None, (_optional("revision", path, "") for path in _paths(source))))


def doubts(source: Source) -> list[DataError]:
    """What a user should know about files that were read without an error."""
    return [DataError(cause, path) for path in _paths(source) for cause in _optional("doubts", path, [])]


def _optional(name: str, path: str, default: Any) -> Any:
    """The answer of a function that only some formats have."""
    try:
        function = getattr(reader(_format(path)), name, None)
        return default if function is None else function(path)
    except Exception:  # decoding the file names the cause
        return default


def _paths(source: Source) -> list[str]:
    entries: Sequence[Any] = source if isinstance(source, list | tuple) else [source]
    if not entries:
        raise DataError("the list of files is empty")
    for entry in entries:
        if not isinstance(entry, str | os.PathLike):
            raise DataError(f"expected the path of an image, got {type(entry).__name__} {entry!r:.60}")
    return [os.path.expanduser(entry) for entry in entries]


def _format(path: str) -> str:
    if name := format_of(path):
        return name
    if stat.S_ISDIR(os.stat(path).st_mode) or is_dicom_file(path):
        return "dicom"
    raise DataError(f"unknown format. gpuload reads DICOM and {', '.join(KNOWN_SUFFIXES)}")


def _decode_one(path: str, options: ReadOptions) -> StoredImage:
    size_limit()  # a mistyped setting is not the file's fault, so it raises outside the block
    with faults_of(path):
        name = _format(path)
        for option, format_name, reason in _OPTIONS_OF_ONE_FORMAT:
            if (value := getattr(options, option)) not in (None, False) and name != format_name:
                raise DataError(f"{option}={value!r} was given, but {reason}. LoadImaged takes one value for each key")
        return _as_real_native_numbers(reader(name).decode(path, options))


def _as_real_native_numbers(image: StoredImage) -> StoredImage:
    dtype = image.voxels.dtype
    if dtype.kind == "c":
        raise DataError("its voxels are complex numbers. Save the magnitude, or the two parts as channels")
    if dtype.kind not in "iuf" or dtype.itemsize > 8:
        raise DataError(f"its voxels have the type {dtype}, which is not a plain integer or float")
    if dtype.isnative:
        return image
    return dataclasses.replace(image, voxels=image.voxels.astype(dtype.newbyteorder("=")))


def _as_channels(images: list[StoredImage], paths: list[str]) -> StoredImage:
    first = images[0]
    for image, path in zip(images[1:], paths[1:], strict=True):
        shape = image.voxels.shape[1:]
        if shape != first.voxels.shape[1:]:
            raise DataError(
                f"its shape is {shape}, but the first channel {paths[0]} has {first.voxels.shape[1:]}", path
            )
        if mismatch := grid_mismatch(image.affine, first.affine, shape, f"the first channel {paths[0]}"):
            if _format(path) == "dicom" and shape[-1] == 1:
                raise DataError("a list of files becomes channels. To read slices as a volume, give their folder", path)
            raise DataError(mismatch, path)
    return joined_channels(images)


def joined_channels(images: list[StoredImage]) -> StoredImage:
    """One image with the channels of all, which have one shape."""
    if len({(image.slope, image.intercept, image.whole) for image in images}) > 1:
        images = [
            dataclasses.replace(i, voxels=scaled_values(i), slope=1.0, intercept=0.0, whole=False) for i in images
        ]
    parts = [image.voxels for image in images]
    dtype = np.result_type(*parts)
    check_size(sum(part.size for part in parts) * dtype.itemsize)
    # Each channel keeps its memory order, so that joining is a plain copy and not a transposition.
    order = np.argsort(parts[0].strides[1:], kind="stable")[::-1] + 1
    joined = np.empty((sum(map(len, parts)), *(parts[0].shape[axis] for axis in order)), dtype)
    voxels = joined.transpose(0, *np.argsort(order) + 1)
    np.concatenate(parts, out=voxels)
    return dataclasses.replace(images[0], voxels=voxels, channel_axis="first")
