"""The images under a folder, and the error for files that lack their partners."""

from __future__ import annotations

import os

from gpuload.core.errors import DataError
from gpuload.io.formats import format_of, image_suffix, is_dicom_file
from gpuload.io.paths import Sample, first_few, visible_entries


class IncompleteSamples(DataError):
    """Some files lack their label, their image or a channel. Keeps each fault, and the samples that are whole."""

    samples: list[Sample]
    faults: list[DataError]
    advice: str


def whole_or_raise(samples: list[Sample], faults: list[DataError], folder: str, advice: str = "") -> list[Sample]:
    if not faults:
        return samples
    shown = [f"{os.path.relpath(str(fault.source), folder)} ({fault.cause})" for fault in faults]
    cause = f"{len(faults)} of the files cannot be matched by name: {first_few(shown)}"
    skipping = f". skip_unmatched=True lists the {len(samples)} samples that are whole" if samples else ""
    error = IncompleteSamples(cause + skipping + (advice and f". {advice}"), folder)
    error.samples, error.faults, error.advice = samples, faults, advice
    raise error


def images_in(folder: str) -> list[str]:
    """The images at any depth. A pair of files counts once, and so does a folder that holds one DICOM series."""
    entries = visible_entries(folder)
    names = {entry.name.lower() for entry in entries}
    found, slices = [], []
    for entry in entries:
        suffix = image_suffix(entry.name)
        if entry.is_dir():
            found += images_in(entry.path)
        elif format_of(entry.name) == "dicom" or (not suffix and is_dicom_file(entry.path)):
            slices.append(entry.path)
        elif suffix and not (
            suffix[:4] == ".img" and {stem_of(entry.name).lower() + end for end in (".hdr", ".hdr.gz")} & names
        ):
            found.append(entry.path)
    if slices:
        from gpuload.io.dicom_series import images_among

        images = images_among(slices, folder)
        if images == [folder]:  # other files beside a series are previews and the like
            found = [path for path in found if os.path.dirname(path) != folder or os.path.isdir(path)]
        found += images
    return found


def stem_of(path: str) -> str:
    return path[: len(path) - len(image_suffix(path))].rpartition(os.sep)[2]
