"""Affine matrices for many rows at once, as (ndim, ndim + 1, rows), in voxels about the image's centre."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from gpuload.primitives.structs import Array
from gpuload.transforms.arguments import require

_PLANES = {"x": (1, 2), "y": (2, 0), "z": (0, 1)}


def check_rotate_order(order: str, angles: int) -> None:
    require(
        isinstance(order, str) and re.fullmatch("[XYZ]{1,3}|[xyz]{1,3}", order) and len(order) >= min(angles, 3),
        "rotate_order takes a letter for each angle: XYZ for axes that turn along or xyz for fixed ones, "
        f"got {order!r}",
    )


def affine_matrix(
    ndim: int,
    rows: int,
    rotate: Sequence[Array] = (),
    shear: Sequence[Array] = (),
    translate: Sequence[Array] = (),
    scale: Sequence[Array] = (),
    order: str = "XYZ",
) -> Array:
    """Rotate * shear * translate * scale. Each factor changes only a few columns of the product so far."""
    matrix = np.zeros((ndim, ndim + 1, rows))
    matrix[range(ndim), range(ndim)] = 1
    turns = list(zip([_PLANES[axis] for axis in order.lower()] if ndim == 3 else [(0, 1)], rotate, strict=False))
    for (a, b), angle in turns if order.isupper() else reversed(turns):
        cos, sin = np.cos(angle), np.sin(angle)
        matrix[:, a], matrix[:, b] = matrix[:, a] * cos + matrix[:, b] * sin, matrix[:, b] * cos - matrix[:, a] * sin
    entries = [(a, b) for a in range(ndim) for b in range(ndim) if a != b]
    for (a, b), amount in reversed(list(zip(entries, shear, strict=False))):
        matrix[:, b] += matrix[:, a] * amount
    for axis, distance in zip(range(ndim), translate, strict=False):
        matrix[:, ndim] += matrix[:, axis] * distance
    for axis, factor in zip(range(ndim), scale, strict=False):
        matrix[:, axis] *= factor
    return matrix


def between_centres(matrix: Array, input_shape: Array, output_shape: Array) -> Array:
    """The same map from output indices to input indices."""
    rows = max(part.shape[-1] for part in (matrix, input_shape, output_shape))
    result = np.array(np.broadcast_to(matrix, (*matrix.shape[:2], rows)))
    shift = result[:, -1]
    shift += (input_shape - 1) / 2
    for axis, middle in enumerate((output_shape - 1) / 2):
        shift -= result[:, axis] * middle
    return result
