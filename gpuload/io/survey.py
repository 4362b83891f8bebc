"""Reads one sample and measures it: what `gpuload check` learns about each."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DataError
from gpuload.io.formats import format_of, is_image_path
from gpuload.io.geometry import grid_mismatch
from gpuload.io.options import ReadOptions
from gpuload.io.paths import Sample
from gpuload.io.placing import on_grid
from gpuload.io.reading import decode, doubts
from gpuload.io.scaling import scaled_values

_CHUNK = 1 << 20
_MOST_CLASSES = 1000


@dataclass(frozen=True)
class Measured:
    """One image of a sample. The statistics leave out NaN and infinite voxels."""

    file: str
    channels: int
    shape: tuple[int, ...]
    affine: NDArray[np.float64]
    dtype: str
    finite_voxels: int
    low: float
    high: float
    mean: float
    digest: str
    classes: dict[int, int] | None  # voxels per class, for a label of whole numbers


@dataclass
class SampleSurvey:
    images: dict[str, Measured] = field(default_factory=dict)
    faults: list[DataError] = field(default_factory=list)
    warnings: list[DataError] = field(default_factory=list)


def image_keys(sample: Sample) -> list[str]:
    return [key for key, value in sample.items() if key == "image" or _names_images(key, value)]


def has_folder(sample: Sample) -> bool:
    return any(os.path.isdir(_first(sample[key])) for key in image_keys(sample))


def survey_sample(sample: Sample, options: dict[str, ReadOptions]) -> SampleSurvey:
    """Faults are collected, not raised, so that one pass finds them all. `options` are by key, and "" is any other."""
    survey = SampleSurvey()
    reference: Measured | None = None
    for key in sorted(image_keys(sample), key=is_label_name):
        source = sample[key]
        file = _first(source)
        try:
            image = decode(source, _applicable(options.get(key, options[""]), key, file))
            if reference is not None:
                image = on_grid(image, reference.affine, reference.shape)
        except DataError as error:
            survey.faults.append(DataError(error.cause, error.source or file, key))
            continue
        survey.images[key] = measured = _measure(scaled_values(image), image.affine, file, is_label_name(key))
        survey.warnings += [DataError(doubt.cause, doubt.source, key) for doubt in doubts(source)]
        if image.warning:
            survey.warnings.append(DataError(image.warning, file, key))
        if broken := image.voxels.size - measured.finite_voxels:
            cause = f"{broken:,} voxels are NaN or infinite. Replace them with SignalFillEmptyd"
            survey.faults.append(DataError(cause, file, key))
        if doubt := _doubt(measured, is_label_name(key)):
            survey.warnings.append(DataError(doubt, file, key))
        if not is_label_name(key):
            reference = reference or measured
        elif reference is not None and (mismatch := _misfit(reference, measured)):
            survey.faults.append(DataError(mismatch, file, key))
    return survey


def _applicable(options: ReadOptions, key: str, file: str) -> ReadOptions:
    """One command line serves all keys: a series is looked for in folders, and a mode is for images, not labels."""
    is_picture = format_of(file) == "pictures" and not is_label_name(key)
    return replace(
        options,
        series=options.series if os.path.isdir(file) else None,
        picture_mode=options.picture_mode if is_picture else None,
    )


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list) and value else value


def _names_images(key: str, value: Any) -> bool:
    first = _first(value)
    if not (isinstance(first, str) and os.path.isabs(first)):  # `datalist` has made every path absolute
        return False
    return is_label_name(key) or is_image_path(first) or os.path.isdir(first)


def _measure(array: NDArray[Any], affine: NDArray[np.float64], file: str, is_label: bool) -> Measured:
    flat = array.ravel(order="K")
    count, low, high, total = 0, np.inf, -np.inf, 0.0
    classes: dict[int, int] | None = {} if is_label else None
    for start in range(0, len(flat), _CHUNK):  # in pieces, so that no temporary is as large as the scan
        chunk = flat[start : start + _CHUNK]
        if chunk.dtype.kind == "f" and not len(chunk := chunk[np.isfinite(chunk)]):
            continue
        count, total = count + len(chunk), total + float(chunk.sum(dtype=np.float64))
        low, high = min(low, float(chunk.min())), max(high, float(chunk.max()))
        if classes is not None:
            classes = _with_classes_of(chunk, classes)
    digest = xxhash.xxh3_128_hexdigest(flat.data)
    mean = total / count if count else 0.0
    return Measured(
        file, len(array), array.shape[1:], affine, array.dtype.name, count, low, high, mean, digest, classes
    )


def _with_classes_of(chunk: NDArray[Any], classes: dict[int, int]) -> dict[int, int] | None:
    starts = np.flatnonzero(np.concatenate([[True], chunk[1:] != chunk[:-1]]))  # a label is long runs
    values, which = np.unique(chunk[starts], return_inverse=True)
    if len(values) > _MOST_CLASSES or (values != np.rint(values)).any():
        return None
    for value, count in zip(values, np.bincount(which, np.diff(starts, append=len(chunk))), strict=True):
        classes[int(value)] = classes.get(int(value), 0) + int(count)
    return classes


def _doubt(image: Measured, is_label: bool) -> str | None:
    if not is_label:
        return f"every voxel is {image.low:g}" if image.low == image.high else None
    if image.classes is None:
        return "the label's values are not class numbers. Was it resampled with interpolation, or is it an image?"
    return "the label has no foreground" if image.low == image.high == 0 else None


def _misfit(image: Measured, label: Measured) -> str | None:
    if label.shape != image.shape:
        return f"its shape is {label.shape}, but the image {image.file} has {image.shape}"
    mismatch = grid_mismatch(label.affine, image.affine, image.shape, f"the image {image.file}")
    return mismatch and f"{mismatch}. If only its header is off, use CopyAffined, and otherwise ResampleToMatchd"
