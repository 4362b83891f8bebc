"""The readers of a script's LoadImage: which of them gpuload takes over, and how it then reads in their place."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import monai.data
import numpy as np
import torch

from gpuload.core.dtypes import as_dtype
from gpuload.core.errors import DamagedFileError, DataError, SetupError
from gpuload.core.image import StoredImage
from gpuload.interop.monai import decoding
from gpuload.interop.refusals import Unsupported
from gpuload.io import nifti, pictures
from gpuload.io.faults import faults_of
from gpuload.io.formats import format_of, image_suffix, is_dicom_file
from gpuload.io.geometry import is_invertible
from gpuload.io.reading import joined_channels
from gpuload.transforms.arguments import as_tuple
from gpuload.transforms.utility.loading import Decoder


def _decode_dicom(reader: Any, path: str) -> list[StoredImage]:
    from gpuload.interop.monai.dicom_decoding import as_itk_reader, as_pydicom_reader  # they need pydicom

    return (as_itk_reader if type(reader) is monai.data.ITKReader else as_pydicom_reader)(reader, path)


# For each of MONAI's readers and each kind of file, the function that gives what the reader would.
_DECODERS: dict[tuple[type, str], Callable[[Any, str], list[StoredImage]]] = {
    (monai.data.NibabelReader, ".nii"): decoding.as_nibabel_reader,
    (monai.data.PILReader, "pictures"): decoding.as_pil_reader,
    (monai.data.NumpyReader, "arrays"): decoding.as_numpy_reader,
    (monai.data.NrrdReader, "nrrd"): decoding.as_nrrd_reader,
    (monai.data.PydicomReader, "dicom"): _decode_dicom,
    (monai.data.ITKReader, "dicom"): _decode_dicom,
    (monai.data.ITKReader, "metaimage"): decoding.metaimage_as_itk_reader,
    (monai.data.ITKReader, "nrrd"): decoding.nrrd_as_itk_reader,
    (monai.data.ITKReader, ".nii"): decoding.nifti_as_itk_reader,
}
# These choose a type by rules of their own, and put the file's tags in the metadata, which gpuload does not carry.
_WITH_TAGS = (monai.data.ITKReader, monai.data.PydicomReader, monai.data.NrrdReader)
_SETTINGS_OBEYED = ("npz_keys", "allow_pickle")
# MONAI gives these in a signed type that holds them.
_WIDENED = {torch.uint16: np.int32, torch.uint32: np.int64, torch.uint64: np.int64}
# ITK loads its modules on first use, which two threads must not do at once.
_ONE_AT_A_TIME = threading.Lock()


def _kind_of(path: str) -> str:
    if name := format_of(path):
        return ".nii" if image_suffix(path).startswith(".nii") else name
    return "unknown" if os.path.isfile(path) and not is_dicom_file(path) else "dicom"


@functools.cache
def _usual_settings(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind()).items() if name not in _SETTINGS_OBEYED}


def _chosen(loader: Any, paths: Sequence[str]) -> Any:
    """The reader that `loader` tries first."""
    return next((r for r in loader.readers[::-1] if not loader.auto_select or r.verify_suffix(paths)), None)


def _objection(reader: Any, path: str) -> str | None:
    """Why gpuload does not read this kind of file in the place of `reader`."""
    kind: type = type(reader)
    if (kind, _kind_of(path)) not in _DECODERS:
        return f"MONAI's own reader, {kind.__name__}, is kept for {path[-60:]}"
    changed = [name for name, value in _usual_settings(kind).items() if getattr(reader, name) != value]
    return f"its {kind.__name__} is given {', '.join(changed)}" if changed else None


def require_same_reading(loader: Any, values: Iterable[Any] | None, has_own_steps: bool = True) -> None:
    """`values` are what `loader` will be given, or None if that is not known. Own steps may read any metadata."""
    if values is None:
        raise Unsupported("its files are not named in the data list")
    if loader.dtype is not None and as_dtype(loader.dtype) in _WIDENED:
        raise Unsupported("MONAI widens the unsigned dtype that it is given")
    paths = [path for value in values for path in as_tuple(value)]
    if odd := [path for path in paths if not isinstance(path, str | os.PathLike)]:
        raise Unsupported(f"it is given a {type(odd[0]).__name__} for a path")
    for path in {image_suffix(path): path for path in map(os.fspath, paths)}.values():
        reader = _chosen(loader, [path])
        if objection := _objection(reader, path):
            raise Unsupported(objection)
        if not loader.image_only and type(reader) not in (monai.data.NibabelReader, monai.data.PILReader):
            raise Unsupported(f"only {type(reader).__name__} itself can fill its meta dict")
        if has_own_steps and type(reader) in _WITH_TAGS:
            raise Unsupported(f"MONAI's own reader, {type(reader).__name__}, keeps the tags for your own steps")


class ScriptReaders(Decoder):
    """Gives the axes, affine, type and values that MONAI's `loader` would, or else raises a DataError.

    gpuload decodes the files of which it is sure, and the script's own reader decodes the odd ones.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __repr__(self) -> str:
        return "MONAI's"

    def decode(self, paths: Sequence[Any]) -> StoredImage:
        if not paths or not all(isinstance(path, str) for path in paths):
            raise DataError(f"expected the paths of images, got {paths!r:.60}")
        reader = _chosen(self._loader, paths)
        try:
            image = self._by_gpuload(reader, paths)
        except DamagedFileError:
            raise
        except (DataError, SetupError):  # the script's reader needs none of gpuload's extras
            image = _by_script(reader, paths)
        with faults_of(paths[0]):
            return self._finished(image)

    def _by_gpuload(self, reader: Any, paths: Sequence[str]) -> StoredImage:
        images: list[StoredImage] = []
        for path in paths:
            with faults_of(path):
                os.stat(path)
                if objection := _objection(reader, path):
                    raise DataError(objection)
                decoding.require_plain(type(reader) not in _WITH_TAGS or self._dtype() == torch.float32)
                images += _DECODERS[type(reader), _kind_of(path)](copy.copy(reader), path)
        first, *others = images
        if not others:
            return first
        for image in others:
            if image.unmarked or (image.channel_axis, image.voxels.shape[1:]) != (
                first.channel_axis,
                first.voxels.shape[1:],
            ):
                raise DataError("the files have different axes")
            if not np.allclose(image.affine, first.affine):
                raise DataError("the files have different affines")
            # Unequal scalings are applied in float32 before the channels are joined.
            if (image.slope, image.intercept) != (first.slope, first.intercept) and self._dtype() != torch.float32:
                raise DataError("the files have different scalings")
        joined = joined_channels(images)
        return dataclasses.replace(joined, channel_axis="last") if first.channel_axis == "last" else joined

    def _dtype(self) -> torch.dtype | None:
        return None if self._loader.dtype is None else as_dtype(self._loader.dtype)

    def _finished(self, image: StoredImage) -> StoredImage:
        if not is_invertible(image.affine):
            raise DataError("its affine is singular, or holds NaN or infinity")
        if image.unmarked and self._loader.ensure_channel_first:
            raise DataError("the script's reader gives it four spatial axes, and gpuload holds three")
        dtype = image.voxels.dtype.newbyteorder("=")
        if dtype.kind not in "biuf" or dtype.itemsize > 8:
            raise DataError(f"its voxels have the type {dtype}, which is not a plain integer or float")
        if self._loader.dtype is None and (image.slope, image.intercept) == (1, 0):
            dtype = np.dtype(_WIDENED.get(as_dtype(dtype), dtype))
        return dataclasses.replace(image, voxels=image.voxels.astype(dtype, copy=False))

    def revision(self, paths: Sequence[str]) -> str:
        reader = _chosen(self._loader, paths)
        try:
            is_as_before = self._loader.dtype is not None and all(_reads_as_before(reader, p, paths) for p in paths)
        except Exception:  # decoding the file names the cause
            is_as_before = False
        if is_as_before:
            return ""
        settings = {name: getattr(reader, name, None) for name in _SETTINGS_OBEYED}
        return f"{type(reader).__name__} {settings}"


def _reads_as_before(reader: Any, path: str, listed: Sequence[str]) -> bool:
    """Release 0.1.0 read NIfTI files and pictures by gpuload's own rules, which agree with MONAI's for most."""
    if type(reader) is monai.data.PILReader:
        return (
            len(listed) == 1
            and image_suffix(path) in (".png", ".jpg", ".jpeg", ".bmp")
            and (image_suffix(path) != ".png" or not pictures.has_deep_colour(path))
        )
    if type(reader) is not monai.data.NibabelReader:
        return False
    header = nifti.header_of(path)
    affine = decoding.nibabel_affine(copy.copy(reader), path, header)
    return (
        len(header.get_data_shape()) <= (4 if len(listed) == 1 else 3)
        and all(number.is_integer() for number in nifti.scaling(header))  # or else a mask's values were rounded
        and np.array_equal(affine, header.get_best_affine())
        and is_invertible(affine)
    )


def _by_script(reader: Any, paths: Sequence[str]) -> StoredImage:
    try:
        with _ONE_AT_A_TIME:
            reader = copy.copy(reader)  # it keeps the names of the files between its two calls
            array, meta = reader.get_data(reader.read(tuple(paths)))
    except Exception as error:
        raise DataError(f"the script's {type(reader).__name__} cannot read it ({error!s:.300})", paths[0]) from error
    given, channel_dim = np.asarray(meta.get("affine", np.eye(4)), np.float64), meta.get("original_channel_dim")
    with faults_of(paths[0]):
        if meta.get("space") == "LPS" or not np.array_equal(given, meta.get("original_affine", given), True):
            raise DataError("the script's reader places it by conventions of its own")
        if channel_dim is None or not (np.isnan(channel_dim) or channel_dim in (0, -1)):
            raise DataError(f"the script's reader puts its channels on the axis {channel_dim}")
        rank, affine = len(given) - 1, np.eye(4)
        affine[:rank, :rank], affine[:rank, 3] = given[:rank, :rank], given[:rank, -1]
        return decoding.laid_out(np.asarray(array), None if np.isnan(channel_dim) else channel_dim, affine)


def reads_predictably(loader: Any) -> bool:
    """Whether no code of the user's has a hand in it."""
    return all(
        type(reader).__module__.startswith("monai.") and getattr(reader, "converter", None) is None
        for reader in loader.readers
    )


def gives_spacing(loader: Any, path: str) -> bool:
    """Whether the reader of a file puts its voxel sizes in the metadata, as `spacing`."""
    return type(_chosen(loader, [path])) in (monai.data.ITKReader, monai.data.PydicomReader)


def gives_2d_affine(loader: Any, path: str) -> bool:
    """Whether the reader of a file gives a 3x3 affine where the image has two axes. The others always give a 4x4."""
    return type(_chosen(loader, [path])) in (monai.data.ITKReader, monai.data.NrrdReader)


def has_own_conventions(loader: Any) -> bool:
    """Whether its images may be in LPS space, or have their channels in the middle."""
    return any(
        not getattr(reader, "affine_lps_to_ras", True) or getattr(reader, "channel_dim", None) in (1, 2)
        for reader in loader.readers
    )
