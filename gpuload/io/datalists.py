"""`datalist`: the samples of a dataset, in whichever common form it is described."""

from __future__ import annotations

import os

from gpuload.core.errors import DataError
from gpuload.io.decathlon import read_json, samples_in
from gpuload.io.faults import describe_os_error
from gpuload.io.formats import is_dicom_file, is_image_path
from gpuload.io.layouts import paired_samples, samples_in_folder
from gpuload.io.paths import FilePath, Sample
from gpuload.io.tables import samples_in_table


def datalist(source: FilePath, labels: FilePath | None = None, *, section: str = "training") -> list[Sample]:
    """Lists a dataset as dicts such as `{"image": path, "label": path}`, with absolute paths.

    `source` is a Decathlon or nnU-Net folder or its dataset.json, a folder of class folders, a folder of images, or a
    CSV. `labels` is a folder whose files are matched by name with those of `source`. `section` picks "training",
    "validation" or "test" where the source is divided so. Files that a list names are not opened or looked for.
    """
    path = os.path.abspath(os.path.expanduser(source))
    try:
        os.stat(path)
        if labels is None:
            samples = _samples(path, section)
        else:
            _refuse_section(section, path)
            samples = paired_samples(path, os.path.abspath(os.path.expanduser(labels)))
    except OSError as error:
        raise DataError(describe_os_error(error), error.filename or path) from None
    if not samples:
        raise DataError("it holds no samples" + ("" if section == "training" else f" for {section!r}"), path)
    return samples


def _samples(path: str, section: str) -> list[Sample]:
    if os.path.isdir(path):
        description = os.path.join(path, "dataset.json")
        return (
            _described_samples(description, section)
            if os.path.isfile(description)
            else samples_in_folder(path, section)
        )
    if path.lower().endswith(".json"):
        return _described_samples(path, section)
    _refuse_section(section, path)
    if path.lower().endswith((".csv", ".tsv", ".txt")):
        return samples_in_table(path)
    if is_image_path(path) or is_dicom_file(path):
        return [{"image": path}]
    raise DataError("expected a folder, a .json or .csv list, or an image. Save a spreadsheet as CSV", path)


def _described_samples(path: str, section: str) -> list[Sample]:
    document, folder = read_json(path), os.path.dirname(path)
    if isinstance(document, dict) and "channel_names" in document and section not in document:  # nnU-Net 2
        if section != "training" or not isinstance(cases := document.get("dataset"), dict):
            return samples_in_folder(folder, section)
        document = [
            {"image": case.get("images"), "label": case.get("label")} if isinstance(case, dict) else case
            for case in cases.values()
        ]
    samples = samples_in(document, section, path, folder, {"image"})
    # nnU-Net 1 keeps the Decathlon's list, but adds a channel number to each file's name.
    first = samples[0].get("image") if samples else None
    if isinstance(first, str) and not os.path.exists(first) and os.path.exists(first[:-7] + "_0000.nii.gz"):
        return samples_in_folder(folder, section)
    return samples


def _refuse_section(section: str, path: str) -> None:
    if section != "training":
        raise DataError(f"it is one list, so it has no section {section!r}", path)
