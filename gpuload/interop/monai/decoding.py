"""One file, decoded by gpuload's code but with the axes, affine and values that one of MONAI's readers gives.

Each function raises a plain DataError for a file of which it cannot be sure. The script's own reader then takes it.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage
from gpuload.io import arrays, metaimage, nifti, pictures
from gpuload.io.geometry import LPS_TO_RAS
from gpuload.io.options import DEFAULTS

_LPS = "left-posterior-superior"


def require_plain(condition: object) -> None:
    if not condition:
        raise DataError("gpuload is not sure what the script's reader makes of it")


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
    steps = map(math.hypot, *affine[:rank, :rank].tolist())
    if rank <= 3 and all(abs(step - length) <= 5e-6 * length for step, length in zip(steps, spacing, strict=True)):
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


def as_nrrd_reader(reader: Any, path: str) -> list[StoredImage]:
    header, stored = _nrrd_volume(path)
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.transpose(header["space directions"]), header["space origin"]])
    is_lps = header.get("space", _LPS) == _LPS  # MONAI takes any other space for RAS
    return [laid_out(stored, None, LPS_TO_RAS @ affine if is_lps else affine)]


def nrrd_as_itk_reader(reader: Any, path: str) -> list[StoredImage]:
    from gpuload.io import nrrd

    header, stored = _nrrd_volume(path)
    require_plain(header.get("space") in (_LPS, "right-anterior-superior") and min(stored.shape) > 1)
    return [nrrd.as_image(header, stored)]


def _nrrd_volume(path: str) -> tuple[dict[str, Any], NDArray[Any]]:
    from gpuload.io import nrrd

    header, stored = nrrd.read_stored(path)
    directions = np.asarray(header.get("space directions", ()), np.float64)
    require_plain(directions.shape == (3, 3) and np.isfinite(directions).all() and "space origin" in header)
    return header, stored


def metaimage_as_itk_reader(reader: Any, path: str) -> list[StoredImage]:
    image = metaimage.decode(path, DEFAULTS)
    require_plain(image.channel_axis == "none" and image.voxels.ndim > 2 and min(image.voxels.shape[1:]) > 1)
    return [image]


def nifti_as_itk_reader(reader: Any, path: str) -> list[StoredImage]:
    """Only where ITK has nothing to choose or mend: it squares up axes, converts units, and turns NaN into 0."""
    header = nifti.header_of(path)
    shape, spacing = header.get_data_shape(), header["pixdim"][1:4]
    require_plain(header["sizeof_hdr"] == 348 and len(shape) == 3 and min(shape) > 1 and not header["intent_code"])
    require_plain(header.get_xyzt_units()[0] in ("mm", "unknown") and (header["sform_code"] or header["qform_code"]))
    affine = header.get_best_affine()
    axes = affine[:3, :3] / spacing
    require_plain(np.abs(axes.T @ axes - np.eye(3)).max() < 1e-5)
    require_plain(not header["qform_code"] or np.allclose(header.get_qform(), affine, rtol=0, atol=1e-5))
    affine[:3, :3] = axes / np.linalg.norm(axes, axis=0) * spacing
    stored = nifti.read_stored(path)[1]
    require_plain(stored.dtype.kind in "iu" or (stored.dtype.kind == "f" and np.isfinite(stored).all()))
    return [laid_out(stored, None, affine, *nifti.scaling(header))]
