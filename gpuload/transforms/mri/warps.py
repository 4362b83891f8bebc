"""Warps by ITK's rules: the edge voxels reach to their outer faces, a fill lies beyond, and a tie rounds upwards."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.reduce import assert_finite, statistics
from gpuload.primitives.resample import Sampler, located, on_all_axes
from gpuload.primitives.structs import Array, Pointer, Struct, f32, f64, i32, i64
from gpuload.primitives.volume import Scope, Volume
from gpuload.transforms.arguments import option
from gpuload.transforms.spatial.sampling import mode_for

MODES = ("nearest", "linear", "bilinear", "trilinear")

# A position that should lie exactly between two voxels may be this far below, through rounding in float64.
_TIE = 1e-9


def check_mode(mode: Any) -> None:
    option("mode", "nearest" if mode is None else mode, MODES)


def blends(volume: Volume, mode: Any) -> bool:
    """Whether `mode` interpolates. With None, images are blended and labels are not."""
    return mode_for(volume, mode, "linear") != "nearest"


def spacing_of(volume: Volume) -> Array:
    """Millimetres between voxels, (ndim, rows)."""
    return np.asarray(np.sqrt((volume.history.affines[:, :3, : volume.ndim] ** 2).sum(axis=1)).T)


def with_lowest(volume: Volume) -> tuple[Volume, Struct]:
    """Each channel's least value, as a fill. Go on with the volume that is returned."""
    volume, found = statistics(volume, channel_wise=True)
    return volume, found.low


def _read(volume: Volume, locator: Struct, blend: bool, fill: Struct | None, dtype: torch.dtype) -> Volume:
    """Without `blend`, the locator must lead by half a voxel, so that rounding down finds the nearest one."""
    volume, size = assert_finite(volume) if blend else volume, i32(volume.extent)
    result = located(volume, locator, Sampler("Linear" if blend else "Floor", "Border"))
    if fill is None:
        return pointwise.typed(result, volume, dtype, exact=True)
    painter = Struct("FillBeyondFaces", size=size, lead=f32(0 if blend else 0.5), locator=locator, fill=fill)
    return pointwise.paint(result, painter, dtype, exact=True)


def affine_warp(
    volume: Volume,
    matrix: Array,
    blend: bool,
    fill: Struct | None,
    dtype: torch.dtype = torch.float32,
    precise: bool = False,
) -> Volume:
    """Position p reads matrix @ (p, 1), with `matrix` (ndim, ndim + 1, rows). With no `fill`, the edge goes on.

    `precise` works out positions in float64, for grids on which many are ties. The caller sets the extent and the
    record, and rounds blended values where `dtype` is not a float.
    """
    matrix = np.array(on_all_axes(matrix), np.float64)
    matrix[:, 3] += 0 if blend else 0.5 + _TIE
    locator = Struct("AffineMap", "double" if precise else "float", matrix=(f64 if precise else f32)(matrix))
    return _read(volume, locator, blend, fill, dtype)


def coarser_grid(shape: Array, new_shape: Array, ratio: Array) -> Array:
    """The map (ndim, ndim + 1, rows) from a grid with the same centre and `ratio` times the spacing."""
    ratio, shift = np.broadcast_arrays(ratio, (shape - 1) / 2 - (new_shape - 1) / 2 * ratio)
    return np.concatenate([np.eye(len(ratio))[..., None] * ratio, shift[:, None]], axis=1)


def drawn_rows(scope: Scope) -> Array:
    return np.arange(scope.count) if scope.mask is None else np.flatnonzero(scope.mask)


def spline_warp(volume: Volume, points: list[Array], margin: float, blend: bool, fill: Struct) -> Volume:
    """Each position reads itself plus a cubic B-spline of displacements in voxels. Gives float32.

    `points` has the control points (a, b, c, 3) of each row of the mask, on the kernels' three axes. All but the
    outermost lie evenly from `margin` voxels before the first voxel's centre to as far beyond the last one's.
    """
    scope, rows = volume.scope, drawn_rows(volume.scope)
    count = np.full((3, scope.count), 4)
    count[:, rows] = np.array([of_row.shape[:3] for of_row in points], int).reshape(-1, 3).T
    sizes = np.zeros(scope.count, np.int64)
    sizes[rows] = 3 * 4 * count[:, rows].prod(axis=0)
    flat = np.concatenate([np.zeros(0), *(of_row.ravel() for of_row in points)], dtype=np.float32)
    memory = scope.setting.device.upload(torch.from_numpy(flat))
    scope.program.hold(memory)
    scale = (count - 3) / (volume.extent - 1 + 2 * margin)
    grid = {"count": i32(count), "scale": f32(scale), "shift": f32(1 + margin * scale)}
    address = Pointer(None, memory.data_ptr() + np.cumsum(sizes) - sizes, i64(0))
    locator = Struct("SplineMap", **grid, lead=f32(0 if blend else 0.5), points=address)
    return _read(volume, locator, blend, fill, torch.float32)
