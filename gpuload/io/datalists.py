"""`datalist`: the samples of a dataset, in whichever common form it is described."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpuload.core.errors import DataError
from gpuload.io.decathlon import read_json, samples_in
from gpuload.io.faults import describe_os_error
from gpuload.io.formats import is_dicom_file, is_image_path
from gpuload.io.layouts import paired_samples, samples_in_folder
from gpuload.io.listing import IncompleteSamples
from gpuload.io.paths import FilePath, Sample
from gpuload.io.patterns import Paths, checked_patterns, samples_matching
from gpuload.io.tables import is_data_frame, samples_in_csv, samples_in_frame


def datalist(
    source: FilePath | Any,
    labels: FilePath | None = None,
    *,
    section: str = "training",
    paths: Paths | None = None,
    col_groups: Mapping[str, Sequence[str]] | None = None,
    skip_unmatched: bool = False,
) -> list[Sample]:
    """Lists a dataset as dicts such as `{"image": path, "label": path}`, with absolute paths.

    `source` is a folder, a Decathlon or nnU-Net dataset.json, a CSV or a pandas DataFrame. `labels` is a folder whose
    files are matched by name with those of `source`. `section` picks "training", "validation" or "test" where the
    source is divided so.

    `paths` gives each key a pattern, such as "train/{id}.dcm", or a list of them for channels. In a table, the names in
    braces are columns. In a folder, they are matched and become keys. `col_groups` joins columns of a table into one
    vector. With `skip_unmatched`, a file of a folder that lacks its partner is left out, and is no error.
    Files that a list names are not opened, and need not exist yet.
    """
    patterns = {} if paths is None else checked_patterns(paths)
    path = "the DataFrame" if is_data_frame(source) else os.path.abspath(os.path.expanduser(source))
    try:
        if is_data_frame(source) or (not os.path.isdir(path) and path.lower().endswith((".csv", ".tsv", ".txt"))):
            _refuse_section(section, path)
            if labels is not None:
                raise DataError("a table takes no folder of labels. Give paths= a pattern for the key 'label'", path)
            if is_data_frame(source):
                samples = samples_in_frame(source, patterns, col_groups or {})
            else:
                samples = samples_in_csv(path, patterns, col_groups or {})
        elif col_groups:
            raise DataError("col_groups joins the columns of a table, and this is none", path)
        else:
            samples = _samples(path, labels, section, patterns)
    except IncompleteSamples as error:
        if not (skip_unmatched and error.samples):
            raise
        samples = error.samples
    except OSError as error:
        raise DataError(describe_os_error(error), error.filename or path) from None
    if not samples:
        raise DataError("it holds no samples" + ("" if section == "training" else f" for {section!r}"), path)
    return samples


def _samples(path: str, labels: FilePath | None, section: str, patterns: dict[str, list[str]]) -> list[Sample]:
    os.stat(path)
    if patterns:
        if labels is not None or section != "training" or not os.path.isdir(path):
            raise DataError("paths= takes a table or one folder. Write the labels and the section into it", path)
        return samples_matching(path, patterns)
    if labels is not None:
        _refuse_section(section, path)
        return paired_samples(path, os.path.abspath(os.path.expanduser(labels)))
    if os.path.isdir(path):
        description = os.path.join(path, "dataset.json")
        if os.path.isfile(description):
            return _described_samples(description, section)
        return samples_in_folder(path, section)
    if path.lower().endswith(".json"):
        return _described_samples(path, section)
    _refuse_section(section, path)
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
