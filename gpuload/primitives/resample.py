"""Reading a volume at positions between its voxels."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from gpuload.primitives.reduce import sound
from gpuload.primitives.source import EYE, product, source_below
from gpuload.primitives.structs import Array, Mask, Struct, f32, f64, i32
from gpuload.primitives.volume import Volume

UNMOVED = np.concatenate([EYE, np.zeros((3, 1, 1))], axis=1)


class Sampler(NamedTuple):
    """An interpolation and a padding of kernels/resample.h. `precise` works out positions in float64."""

    interpolation: str
    padding: str
    precise: bool = False


class Unwarped(NamedTuple):
    """A volume from before a lazy warp, and the map (3, 4, rows) into it."""

    volume: Volume
    matrix: Array

    def then(self, matrix: Array, mask: Mask | None) -> Unwarped:
        return Unwarped(self.volume, compose(self.matrix, matrix if mask is None else np.where(mask, matrix, UNMOVED)))


def compose(first: Array, second: Array) -> Array:
    """The map that applies `second` and then `first`, each (n, n + 1, rows)."""
    result = product(first[:, :-1], second)
    result[:, -1] += first[:, -1]
    return result


def on_all_axes(matrix: Array) -> Array:
    """(ndim, ndim + 1, rows) as (3, 4, rows)."""
    missing = 3 - len(matrix)
    if not missing:
        return matrix
    full = np.repeat(UNMOVED, matrix.shape[-1], axis=-1)
    full[missing:, missing:] = matrix
    return full


def gatherable(volume: Volume) -> tuple[Volume, str]:
    """A volume whose voxels can be fetched in any order, and the C++ type that holds an offset into it."""
    if source_below(volume.active) is None:
        volume = volume.stored()
    source = source_below(volume.active)
    assert source is not None
    reach = max((np.abs(source.folded()[1][1:]) * source.extent).sum(axis=0).max(), source.extent.prod(axis=0).max())
    return volume, "int" if reach < 2**31 else "i64"


def gather(volume: Volume, matrix: Array, sampler: Sampler, field: Volume | None = None) -> Volume:
    """The node alone: the extent and the record are the caller's to set."""
    volume, index = gatherable(volume)
    coordinate, typed = ("double", f64) if sampler.precise else ("float", f32)
    locator = Struct("AffineMap", coordinate, matrix=typed(matrix))
    if field is not None:
        locator = Struct("DisplacedMap", volume.ndim, affine=locator, field=field.active)
    static = volume.ndim, sampler.interpolation, sampler.padding, index
    node = Struct("Warp", *static, costly=True, size=i32(volume.extent), locator=locator, inner=volume.active)
    return volume.becomes(node)


def warp(volume: Volume, matrix: Array, shape: Array, sampler: Sampler, field: Volume | None = None) -> Volume:
    """Output position p reads matrix @ (p + field[p], 1), with `matrix` (ndim, ndim + 1, rows). Gives float32."""
    scope = volume.scope
    full, extent = on_all_axes(matrix), volume.on_all_axes(shape, 1)
    if sampler.interpolation not in ("Nearest", "Floor"):
        volume = sound(volume)
    if scope.lazy and field is None:
        merged = (volume.unwarped or Unwarped(volume, UNMOVED)).then(full, scope.mask)
        result = volume.becomes(gather(merged.volume, merged.matrix, sampler).active, unwarped=merged)
    else:
        result = gather(volume, full, sampler, field)
    keeps_type = scope.mask is not None and volume.dtype == torch.float64
    return result.moved(extent, lambda: full).but(dtype=volume.dtype if keeps_type else torch.float32)
