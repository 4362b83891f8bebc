"""Which of a folder's DICOM files are the image that is meant."""

from __future__ import annotations

import os
from collections import defaultdict

from gpuload.core.errors import DataError
from gpuload.io.dicom_header import DicomFile, modality_of, raw_text, read_header
from gpuload.io.faults import faults_of
from gpuload.io.formats import format_of
from gpuload.io.paths import files_under, first_few

_FILES_SAMPLED = 16
_CONTOURS = (
    "an RT structure set (RTSTRUCT), whose contours are no image. Convert it to a mask first, with dcmrtstruct2nii, "
    "rt-utils or plastimatch"
)


def series_files(path: str, wanted: str | None) -> list[DicomFile]:
    """The images of one series, from a file or a folder. `wanted` is its UID or its description."""
    found = _image_files(path)
    if wanted is None:
        found = _without_localizers([file for file in found if not is_segmentation(file)] or found)
        if _has_a_series_for_each_slice(found):
            return found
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


def is_segmentation(file: DicomFile) -> bool:
    return raw_text(file.dataset, "Modality") == "SEG"


def is_mask_file(path: str) -> bool:
    """Whether it is a segmentation object or a structure set."""
    return modality_of(path) in ("SEG", "RTSTRUCT")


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
    if 0 < 2 * len({file.series_uid for file in slices}) <= len(slices) or _has_a_series_for_each_slice(slices):
        return [folder]
    return [path for path in paths if os.path.basename(path).upper() != "DICOMDIR"]


def _image_files(path: str) -> list[DicomFile]:
    is_folder = os.path.isdir(path)
    members = [member for member in files_under(path) if format_of(member) in (None, "dicom")] if is_folder else [path]
    found: list[DicomFile] = []
    for member in members:
        with faults_of(member):
            found += filter(None, [read_header(member)])
    if found:
        return found
    if any(modality_of(member) == "RTSTRUCT" for member in members):
        raise DataError(f"it {'holds' if is_folder else 'is'} {_CONTOURS}")
    raise DataError("the folder holds no DICOM images" if is_folder else "it has no pixel data")


def _has_a_series_for_each_slice(found: list[DicomFile]) -> bool:
    """Some anonymisers give each file a new series UID. The slices still share a study and a plane, and no position."""
    if len(found) < 3 or len({file.series_uid for file in found}) < len(found):
        return False
    shared = ("StudyInstanceUID", "SeriesNumber", "SeriesDescription", "ImageOrientationPatient")
    kinds = {(file.format, file.frame_count, *(raw_text(file.dataset, name) for name in shared)) for file in found}
    positions = {raw_text(file.dataset, "ImagePositionPatient") for file in found}
    return len(kinds) == 1 and found[0].frame_count == 1 and len(positions - {""}) == len(found)


def _without_localizers(found: list[DicomFile]) -> list[DicomFile]:
    return [file for file in found if "LOCALIZER" not in file.image_type] or found


def _description(file: DicomFile) -> str:
    return str(file.dataset.get("SeriesDescription") or "").strip()
