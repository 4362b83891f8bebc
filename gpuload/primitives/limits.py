"""The cap on the size that a step may give an image, which is the one that a file has."""

from __future__ import annotations

import numpy as np

from gpuload.core.sizes import format_size
from gpuload.io.limits import SETTING, size_limit
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Volume

_LONGEST_AXIS = 1 << 30  # kernels count along an axis in an int


def require_size_fits(volume: Volume, shape: Array, hint: str, item_size: int = 4) -> None:
    """Refuses a result of `shape` (ndim, rows) that is empty, or that has grown beyond the cap."""
    each, longest = item_size * volume.channels, int(shape.max())
    if shape.min() > 0 and longest <= _LONGEST_AXIS and each * longest ** len(shape) <= size_limit():
        return
    shape = np.broadcast_to(shape, volume.shape.shape)
    sizes = each * shape.prod(axis=0, dtype=float)
    fits = (sizes <= size_limit()) & (shape <= _LONGEST_AXIS).all(axis=0) | (shape <= volume.shape).all(axis=0)
    volume.require(
        fits & (shape > 0).all(axis=0),
        lambda row: (
            f"it would get the shape {tuple(shape[:, row].tolist())} ({format_size(max(sizes[row], 0))}), which must "
            f"be neither empty nor above {format_size(size_limit())} ({SETTING}), nor longer than 2^30. {hint}"
        ),
    )
