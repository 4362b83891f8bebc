"""Splitting an image into a grid of patches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from gpuload.primitives import geometry
from gpuload.primitives.items import Key
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, per_axis, require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm

Size = Sequence[int] | int | None


class GridSplit(ArrayTransform):
    """Cuts `grid` patches along each axis, of `size` or else of equal shares, spread evenly from the first voxel on.

    It gives a list of them in row-major order. As in MONAI, each keeps the image's affine. In the dict form, `size` may
    be a dict with one for each key.
    """

    grid: Sequence[int] = (2, 2)
    size: Size | Mapping[Key, Size] = None

    call_order = ("size",)

    def check(self) -> None:
        whole_numbers("grid", self.grid, least=1)
        for size in self.size.values() if isinstance(self.size, Mapping) else [self.size]:
            whole_numbers("size", size, least=1, optional=True)

    @property
    def is_cacheable(self) -> bool:
        """The cache holds one sample for each item, and cutting the patches from it costs nothing."""
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        grid = tuple(map(int, as_tuple(self.grid)))
        for key in steps:
            trace[key].require(trace[key].ndim == len(grid), lambda _: f"grid={grid} needs {len(grid)} spatial axes")
        places = np.tile(np.indices(grid).reshape(len(grid), -1), trace.scope.count)
        trace.repeat(int(np.prod(grid)))
        for key in steps:
            require(not isinstance(self.size, Mapping) or key in self.size, f"size has no entry for the key {key!r}")
            size = self.size[key] if isinstance(self.size, Mapping) else self.size
            trace[key] = _patches(trace[key], np.array(grid)[:, None], size, places)


def _patches(volume: Volume, grid: np.ndarray, given: Size, places: np.ndarray) -> Volume:
    size = volume.shape // grid if given is None else per_axis(volume, "size", given).astype(np.int64)
    volume.require(
        ((size > 0) & (size <= volume.shape)).all(axis=0),
        lambda row: (
            f"its size {volume.shape[:, row].tolist()} is too small for grid={grid[:, 0].tolist()}, size={given}"
        ),
    )
    patches = geometry.crop(volume, (volume.shape - size) // np.maximum(grid - 1, 1) * places, size)
    return replace(patches, history=volume.moved(patches.extent, None).history)


class GridSplitd(DictForm, form=GridSplit): ...
