"""Puts a label that leaves out its empty slices, as a DICOM segmentation object does, on the grid of its image."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gpuload.core.conventions import SAME_GRID
from gpuload.core.errors import DataError
from gpuload.core.image import StoredImage


def on_grid(label: StoredImage, affine: NDArray[np.float64], shape: Sequence[int]) -> StoredImage:
    """`label` among zeros on the given grid. It stays as it is if its voxels are not voxels of that grid."""
    if not label.omits_background or len(shape) != 3:
        return label
    lengths = np.array(label.voxels.shape[1:])
    to_image = np.linalg.solve(affine, label.affine)[:3]
    whole = np.rint(to_image).astype(np.int64)
    drift = np.abs(to_image - whole) @ [*(lengths - 1), 1]
    # An axis of length 1 has no step that could disagree, so it takes whichever axis of the image is left.
    axes = {own: np.flatnonzero(whole[:, own]).tolist() for own in range(3) if lengths[own] > 1}
    free = [axis for axis in range(3) if [axis] not in axes.values()]
    if drift.max() >= SAME_GRID or len(free) != 3 - len(axes):
        return label
    targets = [axes[own][0] if own in axes else free.pop() for own in range(3)]
    places = [whole[axis, 3] + whole[axis, own] * np.arange(lengths[own]) for own, axis in enumerate(targets)]
    inside = [(place >= 0) & (place < shape[axis]) for place, axis in zip(places, targets, strict=True)]
    kept = label.voxels if all(map(np.all, inside)) else label.voxels[:, *np.ix_(*inside)]
    if kept is not label.voxels and np.count_nonzero(kept) < np.count_nonzero(label.voxels):
        raise DataError("some of its segments lie outside its image. Is it the label of another scan?")
    voxels = np.zeros((len(kept), *shape[::-1]), kept.dtype).transpose(0, 3, 2, 1)
    if kept.size:
        window = [_as_slice(place[is_inside]) for place, is_inside in zip(places, inside, strict=True)]
        voxels.transpose(0, *np.add(targets, 1))[:, *window] = kept
    return dataclasses.replace(label, voxels=voxels, affine=affine.copy(), omits_background=False)


def _as_slice(indices: NDArray[np.int64]) -> slice:
    step = int(indices[1] - indices[0]) if len(indices) > 1 else 1
    stop = int(indices[-1]) + step
    return slice(int(indices[0]), stop if stop >= 0 else None, step)
