"""DICOM: one file or a folder of slices, with axes (column, row, slice) as in MONAI."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.core.memory import cores
from gpuload.core.threads import shared_map
from gpuload.io.dicom_header import DicomFile, Frame, frames_of, pydicom, raw_text, read_header
from gpuload.io.dicom_pixels import FrameDecoder, frame_decoders
from gpuload.io.dicom_stack import stack
from gpuload.io.faults import faults_of
from gpuload.io.formats import format_of
from gpuload.io.limits import check_size
from gpuload.io.paths import files_under, first_few
from gpuload.io.scaling import scales_to_whole_numbers

_FILES_SAMPLED = 16


def decode(path: str, series: str | None = None) -> StoredImage:
    frames: list[Frame] = []
    for file in _choose_series(_image_files(path), series):
        with faults_of(file.path):
            _refuse_unplaceable(file)
            frames += frames_of(file)
    volumes, affine = stack(frames)
    ordered = [frame for volume in volumes for frame in volume]
    pixels, slope, intercept = _rescaled(_looked_up(_read_pixels(ordered), ordered), ordered)
    # (time, slice, row, column, colour) becomes (time and colour, column, row, slice).
    grid = pixels.reshape(len(volumes), len(volumes[0]), *pixels.shape[1:3], -1).transpose(0, 4, 3, 2, 1)
    voxels = grid.reshape(-1, *grid.shape[2:])
    whole = scales_to_whole_numbers(pixels, slope, intercept)
    return StoredImage(voxels, affine, "last" if len(voxels) > 1 else "none", slope, intercept, whole)


def files(path: str) -> list[str]:
    return files_under(path) if os.path.isdir(path) else [path]


def size_hint(path: str) -> int:
    paths = files(path)
    middle = read_header(paths[len(paths) // 2])
    return middle.frame_count * middle.format.frame_size * len(paths) if middle else sum(map(os.path.getsize, paths))


def images_among(paths: list[str], folder: str) -> list[str]:
    """`[folder]` if these files of it are slices of a volume, otherwise the files: each is an image of its own."""
    sampled: list[DicomFile] = []
    for path in paths[:: max(1, len(paths) // _FILES_SAMPLED)]:
        try:
            with faults_of(path):
                sampled += filter(None, [read_header(path)])
        except DataError:
            continue  # reported when the sample is read
    slices = [file for file in sampled if file.frame_count == 1 and "ImagePositionPatient" in file.dataset]
    is_volume = 0 < 2 * len({file.series_uid for file in slices}) <= len(slices)
    return [folder] if is_volume else [path for path in paths if os.path.basename(path).upper() != "DICOMDIR"]


def _image_files(path: str) -> list[DicomFile]:
    found: list[DicomFile] = []
    for member in files(path):
        if member == path or format_of(member) in (None, "dicom"):
            with faults_of(member):
                found += filter(None, [read_header(member)])
    if not found:
        raise DataError("the folder holds no DICOM images" if os.path.isdir(path) else "it has no pixel data")
    return found


def _choose_series(found: list[DicomFile], wanted: str | None) -> list[DicomFile]:
    if wanted is None:
        found = _without_localizers(found)
    by_uid: dict[str, list[DicomFile]] = defaultdict(list)
    for file in found:
        by_uid[file.series_uid].append(file)
    matches = list(by_uid.values())
    if wanted is not None:
        named = [members for members in matches if _description(members[0]).casefold() == wanted.strip().casefold()]
        matches = [by_uid[wanted]] if wanted in by_uid else named
    if len(matches) == 1:
        return _without_localizers(matches[0])
    listed = [f"{uid} ({_description(members[0])!r}, {len(members)} files)" for uid, members in by_uid.items()]
    problem = f"it holds {len(matches) or 'no'} series" + ("" if wanted is None else f" named {wanted!r}")
    raise DataError(f"{problem}. Choose one with series=, by its UID or description: {first_few(listed, 20)}")


def _without_localizers(found: list[DicomFile]) -> list[DicomFile]:
    return [file for file in found if "LOCALIZER" not in file.image_type] or found


def _description(file: DicomFile) -> str:
    return str(file.dataset.get("SeriesDescription") or "").strip()


def _refuse_unplaceable(file: DicomFile) -> None:
    if "MOSAIC" in file.image_type:
        raise DataError("it is a Siemens mosaic, with many slices tiled into one picture. Convert it with dcm2niix")
    if raw_text(file.dataset, "Modality") == "SEG":
        raise DataError("it is a DICOM segmentation object, whose frames do not form one grid. Convert it to NIfTI")


def _read_pixels(frames: list[Frame]) -> NDArray[Any]:
    """The stored pixels, frame by frame in the order given."""
    shape = frames[0].file.format.frame_shape
    dtype = np.result_type(*{frame.file.format.dtype for frame in frames})
    check_size(len(frames) * int(np.prod(shape)) * dtype.itemsize)
    decoders: dict[DicomFile, list[FrameDecoder]] = {}
    for file in dict.fromkeys(frame.file for frame in frames):
        with faults_of(file.path):
            decoders[file] = frame_decoders(file)
    pixels = np.empty((len(frames), *shape), dtype)

    def fill(slot: int) -> None:
        frame = frames[slot]
        own_dtype = frame.file.format.dtype
        out = pixels[slot] if own_dtype == dtype else np.empty(shape, own_dtype)
        with faults_of(frame.file.path):
            decoders[frame.file][frame.index](out)
        if own_dtype != dtype:
            pixels[slot] = out

    shared_map(fill, range(len(frames)), cores())
    return pixels


def _looked_up(pixels: NDArray[Any], frames: list[Frame]) -> NDArray[Any]:
    """Applies the tables that some files give in place of colours, or of a slope."""
    first = frames[0].file
    if first.format.photometric == "PALETTE COLOR":
        look_up = pydicom.pixels.apply_color_lut
    elif first.dataset.get("ModalityLUTSequence"):
        look_up = pydicom.pixels.apply_modality_lut
    else:
        return pixels
    return np.stack([look_up(picture, frame.file.dataset) for picture, frame in zip(pixels, frames, strict=True)])


def _rescaled(pixels: NDArray[Any], frames: list[Frame]) -> tuple[NDArray[Any], float, float]:
    """One slope and intercept are left to the caller. Where they vary by slice they are applied here."""
    if frames[0].file.dataset.get("ModalityLUTSequence"):
        return pixels, 1.0, 0.0
    if len({(frame.slope, frame.intercept) for frame in frames}) == 1:
        return pixels, frames[0].slope, frames[0].intercept
    check_size(4 * pixels.size)
    values = np.empty(pixels.shape, np.float32)
    for out, picture, frame in zip(values, pixels, frames, strict=True):
        np.multiply(picture, frame.slope, out=out, dtype=np.float32)
        out += frame.intercept
    return values, 1.0, 0.0
