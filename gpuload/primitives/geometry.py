"""Index maps: crops, pads, flips and turns. They move voxels and never blend them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product as corners_of

import numpy as np
import torch

from gpuload.core.conventions import SAME_GRID
from gpuload.primitives.history import IDENTITY, Meta
from gpuload.primitives.resample import once_if_alike
from gpuload.primitives.source import EYE, View, viewed
from gpuload.primitives.structs import Array, Mask, Pointer, Struct, f64, i32
from gpuload.primitives.volume import Volume

PADDINGS = {
    "constant": None,
    "edge": "Border",
    "replicate": "Border",
    "reflect": "Mirror<0>",
    "symmetric": "Mirror<1>",
    "wrap": "Wrap",
    "circular": "Wrap",
}


def _view(volume: Volume, view: View, extent: Array) -> Volume:
    scope = volume.scope
    moved, masked = volume.moved(extent, view.as_affine), view.only(scope.mask)
    fastest = volume.fastest
    if fastest is not None and masked.matrix is not None:
        matrix = np.broadcast_to(masked.matrix, (3, 3, scope.count))
        fastest = np.abs(matrix[fastest, :, np.arange(scope.count)]).argmax(axis=1)
    unwarped = volume.unwarped.then(view.as_affine(), scope.mask) if volume.unwarped and scope.lazy else None
    if volume.active is not volume.node:  # the rows of the mask have a branch of their own already
        return moved.becomes(viewed(volume.active, masked, moved.extent), fastest=fastest, unwarped=unwarped)
    return moved.changed(node=viewed(volume.node, masked, moved.extent), fastest=fastest, unwarped=unwarped)


def crop(volume: Volume, start: Array, size: Array) -> Volume:
    """`start` and `size` are (ndim, rows), and lie inside the volume."""
    return _view(volume, View(volume.on_all_axes(start, 0)), volume.on_all_axes(size, 1))


def crop_at(volume: Volume, start: Pointer, size: Array) -> Volume:
    """A crop whose start only the device knows."""
    shifted = volume.becomes(Struct("Shift", start=start, inner=volume.active))
    return shifted.moved(volume.on_all_axes(size, 1), None)


def flip(volume: Volume, flipped: Mask) -> Volume:
    """`flipped` is (ndim, rows)."""
    full = volume.on_all_axes(flipped, False)
    return _view(volume, View((once_if_alike(volume.extent) - 1) * full, EYE * (1 - 2 * full)), volume.extent)


def permute(volume: Volume, order: Array) -> Volume:
    """Axis d of the result is axis order[d], with `order` (ndim, rows)."""
    missing = 3 - volume.ndim
    full = np.concatenate([np.broadcast_to(np.arange(missing)[:, None], (missing, order.shape[1])), order + missing])
    extent = np.take_along_axis(volume.extent, np.broadcast_to(full, volume.extent.shape), axis=0)
    return _view(volume, View(matrix=EYE[:, :, 0][:, full]), extent)


def pad(volume: Volume, before: Array, size: Array, mode: str = "constant", value: float = 0) -> Volume:
    """Grows the volume to `size`, with `before` new voxels in front on each axis. `mode` is one of PADDINGS."""
    scope = volume.scope
    before, extent = volume.on_all_axes(before, 0), volume.on_all_axes(size, 1)
    shift = View(-before)
    moved = volume.moved(extent, shift.as_affine)
    if scope.may_specialise and (moved.extent == volume.extent).all():
        return moved.changed()
    box = {"before": i32(before if scope.mask is None else before * scope.mask), "size": i32(volume.extent)}
    if (padding := PADDINGS[mode]) is not None:
        return moved.changed(node=Struct("Folded", padding, **box, inner=volume.node))
    # In the volume's type already, since a later step that is fused with this one would not see it rounded.
    given = torch.from_numpy(np.array(float(value) if volume.dtype.is_floating_point else int(value)))
    return moved.changed(node=Struct("Window", **box, fill=f64(given.to(volume.dtype).item()), inner=volume.node))


def clipped(volume: Volume, start: Array, size: Array) -> tuple[Volume, Array]:
    """Returns what the volume has of the box at `start`, and how far into the box that begins."""
    inside = np.maximum(start, 0)
    return crop(volume, inside, np.minimum(start + size, volume.shape) - inside), inside - start


def window(volume: Volume, start: Array, size: Array, mode: str = "constant", value: float = 0) -> Volume:
    """The box at `start`, padded where it reaches past the volume."""
    return pad(*clipped(volume, start, size), size, mode, value)


def require_one_grid(volumes: Sequence[Volume]) -> None:
    """Images that share a window must share a grid, or their voxels would not belong together."""
    first, setting = volumes[0], volumes[0].scope.setting
    for other in volumes[1:]:

        def both(row: int, other: Volume = other) -> str:
            return (
                f"it is cropped together with {first.key!r} ({first.history.origin(row).source}), but their grids "
                f"differ:\n{_grid(first, row)}\n{_grid(other, row)}\n"
                "If the voxels match and only the header is off, copy the affine with CopyAffined(keys, source_key). "
                "Otherwise resample with ResampleToMatchd."
            )

        other.require((first.extent == other.extent).all(axis=0) & (first.ndim == other.ndim), both)
        if setting.guards_grids and not (aligned := _aligned(first, other)).all():
            if setting.is_strict:
                other.require(aligned, both)
            else:
                row = int(aligned.argmin())
                setting.warn_once(f"{other.history.origin(row).source}: {both(row)}", "grids")


def require_label_fits(volumes: Sequence[Volume]) -> None:
    """A fixed window may serve images of different sizes, but not a label that would then miss its image."""
    if any(volume.is_label for volume in volumes):
        require_one_grid(volumes)


def _aligned(first: Volume, other: Volume) -> Mask:
    apart = other.history.affines - first.history.affines
    if not apart.any():
        return np.ones(len(apart), bool)
    last = np.zeros((first.scope.count, 3, 1))
    last[:, : first.ndim, 0] = first.shape.T - 1
    corners = last * np.array(list(corners_of((0, 1), repeat=3))).T
    voxels = np.linalg.pinv(first.history.affines[:, :3, :3]) @ (apart[:, :3, :3] @ corners + apart[:, :3, 3:])
    # An axis that was dropped, or never there, has no voxels to misplace.
    aligned: Mask = np.abs(voxels[:, : first.ndim]).max(axis=(1, 2)) < SAME_GRID
    for row in np.flatnonzero(~aligned).tolist():
        aligned[row] = _cannot_be_compared(first.history.origin(row), other.history.origin(row))
    return aligned


def _cannot_be_compared(first: Meta, other: Meta) -> bool:
    """A bare array has no grid to disagree with. Nor have two pictures that were resized from different sizes."""
    if first.original_affine is None or other.original_affine is None:
        return True
    unplaced = all(np.array_equal(affine, IDENTITY) for affine in (first.original_affine, other.original_affine))
    return unplaced and first.original_shape != other.original_shape


def _grid(volume: Volume, row: int) -> str:
    affine = np.round(volume.history.affines[row, :3], 4).tolist()
    return f"  {volume.key!r}: shape {tuple(volume.shape[:, row].tolist())}, affine {affine}"
