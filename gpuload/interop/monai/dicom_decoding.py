"""Plain DICOM, decoded by gpuload's code but with the axes, affine and values of MONAI's ITK and pydicom readers.

As in decoding.py, a plain DataError hands the file to the script's own reader.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.image import StoredImage
from gpuload.interop.monai.decoding import laid_out, require_plain
from gpuload.io.dicom import frames_in, read_pixels
from gpuload.io.dicom_header import DicomFile, Frame, number, pydicom, raw_text, read_header, sop_class
from gpuload.io.dicom_values import modality_values
from gpuload.io.faults import faults_of
from gpuload.io.formats import is_dicom_file
from gpuload.io.geometry import LPS_TO_RAS

_uid = pydicom.uid
# Decoders of lossy data may differ in the last bit.
_LOSSLESS = (
    *(_uid.ImplicitVRLittleEndian, _uid.ExplicitVRLittleEndian, _uid.RLELossless),
    *(_uid.JPEGLossless, _uid.JPEGLosslessSV1, _uid.JPEGLSLossless, _uid.JPEG2000Lossless),
)
_NOT_PLAIN = (
    *("ModalityLUTSequence", "DoseGridScaling", "SegmentSequence"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
)
# ITK looks for the spacing in other tags for each class of image. These are the classes whose rule is followed here.
_SLICES = (_uid.CTImageStorage, _uid.MRImageStorage, _uid.PositronEmissionTomographyImageStorage)
_RADIOGRAPHS = (
    _uid.ComputedRadiographyImageStorage,
    _uid.DigitalXRayImageStorageForPresentation,
    _uid.DigitalMammographyXRayImageStorageForPresentation,
)
# ITK splits a folder into series by these, and sorts by position only if the orientation is one.
_ALIKE_FOR_ITK = (
    *("SOPClassUID", "SeriesInstanceUID", "SeriesNumber", "SeriesDate", "SequenceName", "SliceThickness"),
    *("ImageOrientationPatient", "PixelSpacing"),
)
_PHILIPS_RESCALE = 0x20051409  # ITK prefers it to the public tags


def as_itk_reader(reader: Any, path: str) -> list[StoredImage]:
    frames = _plain_frames(path)
    first, dataset = frames[0], frames[0].file.dataset
    kinds = {tuple(raw_text(frame.file.dataset, name) for name in _ALIKE_FOR_ITK) for frame in frames}
    require_plain(len(kinds) == 1 and _PHILIPS_RESCALE not in dataset and min(first.spacing) > 0)
    require_plain(all(("RescaleSlope" in f.file.dataset) == ("RescaleIntercept" in f.file.dataset) for f in frames))
    # ITK gives all slices the type of the first, which holds the values of the others only if it is a float.
    scalings = {(frame.slope, frame.intercept) for frame in frames}
    require_plain(len(scalings) == 1 or not any(slope.is_integer() for slope, _ in scalings))
    matrix = np.diag([*first.spacing[:2], 1, 1])
    if (kind := sop_class(dataset)) in _RADIOGRAPHS:
        require_plain(len(frames) == 1 and first.position is None and first.orientation is None)
        require_plain(raw_text(dataset, "PixelSpacing") == raw_text(dataset, "ImagerPixelSpacing"))
        require_plain("SpacingBetweenSlices" not in dataset)
    else:
        require_plain(kind in _SLICES and all(map(_is_placed, frames)))
        frames, matrix = _as_itk_stacks(frames)
    pixels, slope, intercept = modality_values(read_pixels(frames), frames, inverts=True)
    return [laid_out(pixels.T, None, LPS_TO_RAS @ matrix, slope, intercept)]


def _as_itk_stacks(frames: list[Frame]) -> tuple[list[Frame], NDArray[np.float64]]:
    """The slices rise along their normal, at their mean gap however uneven they are."""
    along_row, down_column = np.reshape(frames[0].orientation or (), (2, 3))
    normal = np.cross(along_row, down_column)
    axes = np.column_stack([along_row, np.cross(normal, along_row), normal])
    require_plain(np.abs(axes.T @ axes - np.eye(3)).max() < 1e-4)
    axes /= np.linalg.norm(axes, axis=0)
    positions = np.array([frame.position for frame in frames])
    order = np.argsort(heights := positions @ axes[:, 2])
    if len(frames) == 1:
        require_plain((gap := number(frames[0].file.dataset, "SpacingBetweenSlices")) is None or gap > 0)
    else:
        gap = float(np.linalg.norm(positions[order[-1]] - positions[order[0]])) / (len(frames) - 1)
        is_tilted = np.ptp(heights) / (len(frames) - 1) < (1 - 1e-6) * gap
        require_plain(np.diff(heights[order]).min() > 1e-3 and not is_tilted)
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([axes * [*frames[0].spacing[:2], gap or 1], positions[order[0]]])
    return [frames[index] for index in order], matrix


def as_pydicom_reader(reader: Any, path: str) -> list[StoredImage]:
    """Slices go by their instance numbers, one file gives two axes, and MONOCHROME1 stays as it is stored."""
    frames = _plain_frames(path)
    require_plain(all(frame.file.dataset.preamble is not None for frame in frames))
    if len(frames) > 1:
        numbered = {number(frame.file.dataset, "InstanceNumber"): frame for frame in frames}
        require_plain(len(numbered) == len(frames) and None not in numbered and all(map(_is_placed, frames)))
        frames = [numbered[key] for key in sorted(numbered, key=lambda key: key or 0)]
    first, matrix = frames[0], np.eye(4)
    if _is_placed(first):
        matrix[:3, :2] = np.reshape(first.orientation or (), (2, 3)).T * first.spacing[:2]
        matrix[:3, 3] = first.position
        if len(frames) > 1:
            matrix[:3, 2] = (np.array(frames[-1].position) - matrix[:3, 3]) / (len(frames) - 1)
        matrix = LPS_TO_RAS @ matrix
    else:
        require_plain(not ("ImagePositionPatient" in first.file.dataset and first.orientation))
        matrix = matrix[:, [1, 0, 2, 3]]  # MONAI swaps the axes of its identity too
    pixels, slope, intercept = modality_values(read_pixels(frames), frames, inverts=False)
    return [laid_out(pixels.T if len(frames) > 1 else pixels[0].T, None, matrix, slope, intercept)]


def _is_placed(frame: Frame) -> bool:
    spacing = raw_text(frame.file.dataset, "PixelSpacing").split("\\")
    return bool(frame.position and frame.orientation and len(spacing) == 2 and all(map(float, spacing)))


def _plain_frames(path: str) -> list[Frame]:
    """The file, or those directly in the folder, if each is one grey picture and all are stored alike."""
    files: list[DicomFile] = []
    for member in [entry.path for entry in os.scandir(path) if entry.is_file()] if os.path.isdir(path) else [path]:
        is_hidden = member != path and os.path.basename(member).startswith(".")
        with faults_of(member):
            file = None if is_hidden else read_header(member)
        if file is None:
            require_plain(not is_dicom_file(member))  # both readers pass over other files
        else:
            files.append(file)
    require_plain(len({file.format for file in files}) == 1 and all(map(_is_plain, files)))
    return frames_in(files)


def _is_plain(file: DicomFile) -> bool:
    layout = file.format
    is_grey = layout.samples == 1 and layout.photometric.startswith("MONOCHROME") and layout.bits_allocated in (8, 16)
    return (
        is_grey
        and file.frame_count == 1
        and file.syntax in _LOSSLESS
        and file.dataset.get("HighBit") == layout.bits_stored - 1
        and (layout.photometric == "MONOCHROME2" or not layout.signed)
        and number(file.dataset, "RescaleSlope") != 0
        and not any(name in file.dataset for name in _NOT_PLAIN)
    )
