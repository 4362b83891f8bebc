"""A file's slope and intercept: applying them, and noticing when they only blur whole numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.image import StoredImage

_SAMPLE = 1024
_CHUNK = 1 << 20
_MOST_CLASSES = 1 << 16


def scaled_values(image: StoredImage) -> NDArray[Any]:
    """The voxels as they are when the file has no scaling; otherwise float32 (float64 stays float64)."""
    if image.slope == 1 and image.intercept == 0:
        return image.voxels
    dtype = np.float64 if image.voxels.dtype == np.float64 else np.float32
    values: NDArray[Any] = np.multiply(image.voxels, image.slope, dtype=dtype)
    if image.intercept:
        values += image.intercept
    return np.rint(values, out=values) if image.whole else values


def scales_to_whole_numbers(stored: NDArray[Any], slope: float, intercept: float) -> bool:
    """Whether these are class numbers that scaling has moved by a hair, such as a mask of 0 and 0.99998."""
    if slope.is_integer() and intercept.is_integer():
        return False
    flat = stored.ravel(order="K")
    # An odd step keeps the sample off the image's edge rows. Ordinary images fail here.
    codes = np.unique(flat[:: len(flat) // _SAMPLE | 1])
    for start in range(0, len(flat), _CHUNK):
        if not _are_classes(codes, slope, intercept, _requantising_error(flat.dtype, slope)):
            return False
        chunk = flat[start : start + _CHUNK]
        run_starts = chunk[1:][chunk[1:] != chunk[:-1]]  # masks are long runs, so little is left to sort
        codes = np.unique(np.concatenate([codes, chunk[:1], run_starts]))
    # A writer that requantises stretches the classes over the whole integer range. Nothing else earns that allowance.
    stretched = flat.dtype.kind in "iu" and codes[-1] == np.iinfo(flat.dtype).max
    allowance = _requantising_error(flat.dtype, slope) if stretched else 0.0
    reaches_a_class = np.abs(codes.astype(np.float64) * slope + intercept).max() > 0.5
    return bool(reaches_a_class) and _are_classes(codes, slope, intercept, allowance)


def _requantising_error(dtype: np.dtype[Any], slope: float) -> float:
    return abs(slope) / 2 if dtype.kind in "iu" and abs(slope) < 0.5 else 0.0


def _are_classes(codes: NDArray[Any], slope: float, intercept: float, allowance: float) -> bool:
    if len(codes) > _MOST_CLASSES or not np.isfinite(codes).all():
        return False
    values = codes.astype(np.float64) * slope + intercept
    classes = np.rint(values)
    hair = np.clip(1e-4 * np.abs(classes), 1e-4, 1e-2) + allowance
    # Rounding may not merge two stored values: that would flatten a map of very small numbers.
    return bool((np.abs(values - classes) <= hair).all() and np.diff(classes).all())
