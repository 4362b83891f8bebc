"""DICOM: one file or a folder of slices, with axes (column, row, slice) as in MONAI."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.core.threads import shared_map
from gpuload.io.dicom_gaps import resampled
from gpuload.io.dicom_header import DicomFile, Frame, frames_of, read_header
from gpuload.io.dicom_pixels import FrameDecoder, frame_decoders
from gpuload.io.dicom_series import is_segmentation, series_files
from gpuload.io.dicom_stack import Stack, stack
from gpuload.io.dicom_values import as_displayed, modality_values
from gpuload.io.faults import faults_of
from gpuload.io.limits import check_size, decoding_threads
from gpuload.io.options import ReadOptions
from gpuload.io.paths import files_under
from gpuload.io.scaling import scales_to_whole_numbers


def decode(path: str, options: ReadOptions) -> StoredImage:
    chosen = series_files(path, options.series)
    if is_segmentation(chosen[0]):
        from gpuload.io.dicom_seg import decode_segmentation

        if len(chosen) > 1:
            raise DataError(f"it holds {len(chosen)} segmentation objects. Name the file of one")
        with faults_of(chosen[0].path):
            return decode_segmentation(chosen[0].path, options.segments)
    return _image_of(stack(frames_in(chosen)), options.window)


def files(path: str) -> list[str]:
    return files_under(path) if os.path.isdir(path) else [path]


def size_hint(path: str) -> int:
    paths = files(path)
    middle = read_header(paths[len(paths) // 2])
    return middle.frame_count * middle.format.frame_size * len(paths) if middle else sum(map(os.path.getsize, paths))


def revision(path: str) -> str:
    """The first image of a folder speaks for it, unless it is a localizer."""
    for member in files(path):
        if (file := read_header(member)) and (member == path or "LOCALIZER" not in file.image_type):
            return "inverted" if file.format.photometric == "MONOCHROME1" else ""
    return ""


def frames_in(chosen: list[DicomFile]) -> list[Frame]:
    frames: list[Frame] = []
    for file in chosen:
        with faults_of(file.path):
            if "MOSAIC" in file.image_type:
                raise DataError(
                    "it is a Siemens mosaic, with many slices tiled into one picture. Convert it with dcm2niix"
                )
            frames += frames_of(file)
    return frames


def _image_of(stacked: Stack, window: bool) -> StoredImage:
    frames = [frame for volume in stacked.volumes for frame in volume]
    pixels, slope, intercept = modality_values(read_pixels(frames), frames, inverts=not window)
    if window:
        check_size(4 * pixels.size)
        values = np.multiply(pixels, slope, dtype=np.float32) + np.float32(intercept)
        # One window serves the whole volume, so that a value means the same in every slice.
        pixels, slope, intercept = as_displayed(values, frames[len(stacked.volumes[0]) // 2]), 1.0, 0.0
    grid, warning = pixels.reshape(len(stacked.volumes), -1, *pixels.shape[1:3], pixels[0, 0, 0].size), None
    if stacked.finest_gap is not None:
        grid, gaps = resampled(grid, stacked.heights, stacked.finest_gap), np.diff(stacked.heights)
        warning = (
            f"its slices are {gaps.min():.4g} to {gaps.max():.4g} mm apart, so they are resampled to "
            f"{grid.shape[1]} slices that are {stacked.finest_gap:.4g} mm apart"
        )
    whole = warning is None and scales_to_whole_numbers(pixels, slope, intercept)
    # (time, slice, row, column, colour) becomes (time and colour, column, row, slice).
    grid = grid.transpose(0, 4, 3, 2, 1)
    voxels = grid.reshape(-1, *grid.shape[2:])
    return StoredImage(
        voxels, stacked.affine, "last" if len(voxels) > 1 else "none", slope, intercept, whole, warning=warning
    )


def read_pixels(frames: list[Frame]) -> NDArray[Any]:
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

    shared_map(fill, range(len(frames)), decoding_threads())
    return pixels
