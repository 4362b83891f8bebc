"""Affine matrices for many rows at once, as (ndim, ndim + 1, rows), in voxels about the image's centre."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuload.primitives.structs import Array

_PLANES = {2: ((0, 1),), 3: ((1, 2), (2, 0), (0, 1))}


def affine_matrix(
    ndim: int,
    rows: int,
    rotate: Sequence[Array] = (),
    shear: Sequence[Array] = (),
    translate: Sequence[Array] = (),
    scale: Sequence[Array] = (),
) -> Array:
    """Rotate (x, y, z) * shear * translate * scale. Each factor changes only a few columns of the product so far."""
    matrix = np.zeros((ndim, ndim + 1, rows))
    matrix[range(ndim), range(ndim)] = 1
    for (a, b), angle in zip(_PLANES.get(ndim, ()), rotate, strict=False):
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
    result = np.array(np.broadcast_to(matrix, (*matrix.shape[:2], input_shape.shape[-1])))
    result[:, -1] += (input_shape - 1) / 2 - (result[:, :-1] * ((output_shape - 1) / 2)).sum(axis=1)
    return result
