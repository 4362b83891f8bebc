"""Reading a volume at positions between its voxels."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.source import EYE, Box, gathered, product, reach_of_warp, source_below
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


def once_if_alike(values: Array) -> Array:
    """Per-row values with a row axis of length 1 where all rows agree, which makes all work on them free."""
    first = values[..., :1]
    return first if not values.strides[-1] or (values == first).all() else values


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
    full = np.empty((3, 4, matrix.shape[-1]), matrix.dtype)
    full[:missing], full[missing:, :missing], full[missing:, missing:] = UNMOVED[:missing], 0, matrix
    return full


def gatherable(volume: Volume, box: Callable[[], Box] | None = None) -> tuple[Volume, str]:
    """A volume whose voxels can be fetched in any order, and the C++ type that holds an offset into it.

    If it must be staged first, and `box` says which part will be read, only that part is.
    """
    if source_below(volume.active) is None:
        volume = volume.stored()
    source = source_below(volume.active)
    assert source is not None
    if not source.is_direct:
        volume = volume.becomes(gathered(volume.active, volume.scope.mask, box() if box else None))
    longest = int(source.extent.max())
    reach = longest * max(3 * int(np.abs(source.strides[1:]).max()), longest**2)  # a quick bound, which mostly will do
    if reach >= 2**31:  # a staged copy is dense, so its size counts too
        spans = (np.abs(source.folded()[1][1:]) * source.extent).sum(axis=0)
        reach = max(spans.max(), source.extent.prod(axis=0).max())
    return volume, "int" if reach < 2**31 else "i64"


def located(volume: Volume, locator: Struct, sampler: Sampler, box: Callable[[], Box] | None = None) -> Volume:
    """Reads the volume where `locator` says. The caller sets the extent, the type and the record."""
    volume, index = gatherable(volume, box)
    static = volume.ndim, sampler.interpolation, sampler.padding, index
    node = Struct(
        "Warp", *static, costly=True, size=i32(once_if_alike(volume.extent)), locator=locator, inner=volume.active
    )
    return volume.becomes(node)


def _affine_map(matrix: Array, sampler: Sampler) -> Struct:
    coordinate, typed = ("double", f64) if sampler.precise else ("float", f32)
    return Struct("AffineMap", coordinate, matrix=on_all_axes(typed(matrix)))


def _gather(volume: Volume, matrix: Array, shape: Array, sampler: Sampler) -> Volume:
    """The node alone, for a matrix on all three axes or the volume's own. The caller sets the extent and the record."""
    locator = _affine_map(matrix, sampler)
    reach = (
        locator["matrix"],
        volume.on_all_axes(shape, 1),
        volume.extent,
        sampler.padding in ("Zeros", "Border", "Bounded"),
    )
    return located(volume, locator, sampler, partial(reach_of_warp, *reach))


def _unblended_or_sound(volume: Volume, sampler: Sampler) -> Volume:
    return volume if sampler.interpolation in ("Nearest", "Floor", "HalfUp") else assert_finite(volume)


def _as_float(volume: Volume) -> Volume:
    keeps_type = volume.scope.mask is not None and volume.dtype == torch.float64  # for the rows that were left out
    return volume if keeps_type else volume.but(dtype=torch.float32)


def warp(volume: Volume, matrix: Array, shape: Array, sampler: Sampler, recorded: Array | None = None) -> Volume:
    """Output position p reads matrix @ (p, 1), with `matrix` (ndim, ndim + 1, rows). Gives float32.

    `recorded` stands for the matrix in the history, and so in the affine.
    """
    scope = volume.scope
    volume = _unblended_or_sound(volume, sampler)
    if scope.lazy:
        earlier = volume.unwarped or Unwarped(volume, UNMOVED)
        if scope.mask is None:  # stored once for all warps that follow
            earlier = earlier._replace(volume=gatherable(earlier.volume)[0])
        merged = earlier.then(on_all_axes(matrix), scope.mask)
        result = volume.becomes(_gather(merged.volume, merged.matrix, shape, sampler).active, unwarped=merged)
    else:
        result = _gather(volume, matrix, shape, sampler)
    voxel_map = matrix if recorded is None else recorded
    return _as_float(result.moved(volume.on_all_axes(shape, 1), lambda: on_all_axes(voxel_map)))


def displace(volume: Volume, locator: Struct, extent: Array, sampler: Sampler) -> Volume:
    """Reads where `locator` says, onto a grid of `extent`. No matrix describes that, so the affine stays as it is."""
    return _as_float(located(_unblended_or_sound(volume, sampler), locator, sampler).moved(extent, None, deformed=True))


def deform(volume: Volume, matrix: Array, field: Volume, sampler: Sampler) -> Volume:
    """Output position p reads matrix @ (p + field[p], 1)."""
    locator = Struct("DisplacedMap", volume.ndim, affine=_affine_map(matrix, sampler), field=field.active)
    return displace(volume, locator, field.extent, sampler)


class Resizing(NamedTuple):
    """From the lengths `old` to `new`, of which a box of `shape` at `start` is kept. All are (ndim, rows)."""

    old: Array
    new: Array
    start: Array
    shape: Array
    align_corners: bool = False

    @classmethod
    def whole(cls, volume: Volume, new: Array, align_corners: bool = False) -> Resizing:
        return cls(once_if_alike(volume.shape), new, np.zeros((volume.ndim, 1), np.int64), new, align_corners)

    def scale(self) -> Array:
        ends = self.new > 1 if self.align_corners else 0
        return np.asarray((self.old - ends) / (self.new - ends))

    def matrix(self) -> Array:
        """The map from output indices to input positions, (ndim, ndim + 1, rows)."""
        scale = self.scale()
        shift = scale * self.start + (0 if self.align_corners else (scale - 1) / 2)
        return np.concatenate([np.eye(len(scale))[..., None] * np.broadcast_to(scale, shift.shape), shift[:, None]], 1)


def resize(volume: Volume, how: Resizing, sampler: Sampler) -> Volume:
    """As torch's interpolate, whose nearest is "Floor" and nearest-exact "Nearest"; there is also "Area".

    The sampler's padding fills what the box holds beyond the resized volume. Gives float32.
    """
    volume = _unblended_or_sound(volume, sampler)
    length, start = i32(volume.on_all_axes(how.new, 1)), i32(volume.on_all_axes(how.start, 0))
    frame = Struct("ResizedFrame", sampler.padding, length=length, start=start)
    if sampler.interpolation == "Area":
        volume, index = gatherable(volume)
        node = Struct(
            "AreaMean", index, costly=True, size=i32(once_if_alike(volume.extent)), frame=frame, inner=volume.active
        )
        result = volume.becomes(node)
    else:
        blending = (0, 0) if how.align_corners else (0.5, 0.5)
        lead, lag = {"Floor": (0, 0), "Nearest": (0.5, 0)}.get(sampler.interpolation, blending)
        coordinate, typed = ("double", f64) if sampler.precise else ("float", f32)
        scale = typed(volume.on_all_axes(how.scale(), 1))
        locator = Struct("ScaledMap", coordinate, scale=scale, lead=typed(lead), lag=typed(lag), frame=frame)
        taps = "Floor" if sampler.interpolation == "Nearest" else sampler.interpolation
        result = located(volume, locator, Sampler(taps, "Border"))
    return _as_float(result.moved(volume.on_all_axes(how.shape, 1), lambda: on_all_axes(how.matrix())))
