"""One file, decoded by gpuload's code but with the axes, affine and values that one of MONAI's readers gives.

Each function raises a plain DataError for a file of which it cannot be sure. The script's own reader then takes it.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io import arrays, nifti, pictures


def laid_out(array: NDArray[Any], channel_dim: int | None, affine: Any, *scaling: float) -> StoredImage:
    """`array` has the axes that MONAI's reader gives, and `channel_dim` is what its metadata says of them."""
    if not array.size or not 1 <= array.ndim - (channel_dim is not None) <= 3:
        if array.size and array.ndim == 4:
            return StoredImage(array, affine, "first", unmarked=True)
        raise DataError(f"the script's reader gives the shape {array.shape}, and gpuload holds three spatial axes")
    slope, intercept = scaling or (1.0, 0.0)
    if channel_dim is None:
        return StoredImage(array[None], affine, "none", slope, intercept)
    if channel_dim == 0:
        return StoredImage(array, affine, "first", slope, intercept)
    return StoredImage(np.moveaxis(array, -1, 0), affine, "last", slope, intercept)


def nibabel_affine(reader: Any, path: str, header: Any) -> NDArray[np.float64]:
    """MONAI rewrites a header whose affine does not have the steps of pixdim. That is left to its own code."""
    affine: NDArray[np.float64] = header.get_best_affine()
    rank = len(spacing := header.get_zooms())
    if rank <= 3 and np.allclose(spacing, np.linalg.norm(affine[:rank, :rank], axis=0)):
        return affine
    return np.array(reader.read(path).affine, np.float64)  # nibabel reads the header only


def as_nibabel_reader(reader: Any, path: str) -> list[StoredImage]:
    header, stored = nifti.read_stored(path)
    affine = nibabel_affine(reader, path, header)
    return [laid_out(stored, -1 if stored.ndim > 3 else None, affine, *nifti.scaling(header))]


def as_pil_reader(reader: Any, path: str) -> list[StoredImage]:
    pixels = pictures.as_pillow_reads(path)
    if pixels.dtype == bool:
        pixels = pixels.view(np.uint8) != 0  # Pillow's true is the byte 255
    return [laid_out(pixels.swapaxes(0, 1), -1 if pixels.ndim > 2 else None, np.eye(4))]


def as_numpy_reader(reader: Any, path: str) -> list[StoredImage]:
    return [laid_out(array, None, np.eye(4)) for array in arrays.read_arrays(path, reader.npz_keys)]
