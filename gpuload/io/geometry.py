"""Affines as readers hand them on: voxel indices to RAS+ millimetres, always invertible."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuload.core.conventions import SAME_GRID
from gpuload.core.errors import DataError

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def checked_affine(matrix: ArrayLike, spatial_shape: Sequence[int]) -> NDArray[np.float64]:
    affine = np.array(matrix, np.float64)
    if not np.isfinite(affine).all():
        raise DataError("the header's voxel-to-world matrix holds NaN or infinity")
    axes = affine[:3, :3]
    for axis in range(3):
        # Writers of single slices often leave the step to the next slice at zero.
        if (axis >= len(spatial_shape) or spatial_shape[axis] == 1) and not axes[:, axis].any():
            normal = np.cross(axes[:, axis - 2], axes[:, axis - 1])
            axes[:, axis] = normal / np.linalg.norm(normal) if normal.any() else np.eye(3)[axis]
    if not is_invertible(affine):
        raise DataError("the header's voxel-to-world matrix is singular: a spacing is zero, or two axes are parallel")
    return affine


def is_invertible(affine: NDArray[np.float64]) -> bool:
    """In plain Python, which for one small matrix is several times quicker than NumPy."""
    (a, b, c, x), (d, e, f, y), (g, h, i, z), _ = affine.tolist()
    volume = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    steps = math.hypot(a, d, g) * math.hypot(b, e, h) * math.hypot(c, f, i)
    return math.isfinite(x + y + z) and bool(abs(volume) > 1e-6 * steps)


def grid_mismatch(
    affine: NDArray[np.float64], other: NDArray[np.float64], spatial_shape: Sequence[int], other_name: str
) -> str | None:
    """Words for how far an image lies off another of its shape; None if they share a grid."""
    if (distance := _grid_distance(other, affine, spatial_shape)) < SAME_GRID:
        return None
    return (
        f"it lies up to {distance:.3g} voxels off the grid of {other_name}. Its affine is "
        f"{affine[:3].round(4).tolist()}, against {other[:3].round(4).tolist()}"
    )


def _grid_distance(first: NDArray[np.float64], second: NDArray[np.float64], spatial_shape: Sequence[int]) -> float:
    """How far apart two affines put any voxel, in voxels of the first."""
    lengths = (*spatial_shape, 1, 1)[:3]
    corners = np.array(list(itertools.product(*[(0, length - 1) for length in lengths], [1]))).T
    return float(np.abs(np.linalg.solve(first, second @ corners) - corners).max())
