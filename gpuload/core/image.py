"""Images as they come out of files."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    """Voxels (channel first, the file's scaling applied) and the 4x4 map from voxel indices to RAS+ millimetres."""

    array: NDArray[Any]
    affine: NDArray[np.float64]


@dataclass(frozen=True)
class StoredImage:
    """A decoded file before any arithmetic, so that it can be uploaded small and converted on the device.

    `voxels` is (channels, *spatial) with one to three spatial axes, in the file's dtype and native byte order. It is a
    view of the decoder's buffer with any non-negative strides. A voxel's value is `stored * slope + intercept`, rounded
    to a whole number where `whole` is set. `channel_axis` says where MONAI's LoadImage leaves the channels.
    `unmarked` says that they come first although the file's metadata names no channel axis, as when MONAI reads an
    array of four axes. `omits_background` marks a label whose file leaves out the empty slices of its image's grid.
    `warning` tells the user of something that was done to the voxels.
    """

    voxels: NDArray[Any]
    affine: NDArray[np.float64]
    channel_axis: Literal["first", "last", "none"]
    slope: float = 1.0
    intercept: float = 0.0
    whole: bool = False
    unmarked: bool = False
    omits_background: bool = False
    warning: str | None = None
