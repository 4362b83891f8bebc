"""A crop whose centre stands in the sample's row of the data list."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives import geometry
from gpuload.primitives.history import IDENTITY
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Sizes, numbers, option, per_axis, size_or_own, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform

__all__ = ["CropAroundd"]

_SPACES = ("file", "ras", "lps", "image")


def _coordinates(value: Any) -> Array:
    """A table may give a point as text, such as "12, 40, 7" or "[12 40 7]"."""
    if isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    return np.array(value.cpu() if isinstance(value, torch.Tensor) else value, np.float64).ravel()


class _CropAround(RandomTransform):
    center_key: Key
    spatial_size: Sizes
    space: str = "file"
    max_shift: Sizes = 0
    mode: str = "constant"
    value: float = 0

    def check(self) -> None:
        whole_numbers("spatial_size", self.spatial_size, optional=True)
        whole_numbers("max_shift", self.max_shift, least=0)
        option("space", self.space, _SPACES)
        option("mode", self.mode, geometry.PADDINGS)
        numbers(value=self.value)

    @property
    def takes_mask(self) -> bool:
        return False

    def _given_points(self, trace: Trace, lengths: Sequence[int]) -> Array:
        """The rows' points as (rows, coordinates). They must all have one of `lengths`."""
        trace.require(self.center_key)
        column, points = trace.values[self.center_key], list[Array]()
        if isinstance(column, Volume):
            raise trace.error("a centre must be a flat list of numbers, and this is an image", self.center_key)
        with suppress(TypeError, ValueError):  # plain numbers need no loop over the rows
            table = np.array(column.tolist(), np.float64).reshape(len(column), -1)
            if table.shape[1] in lengths and np.isfinite(table).all():
                return table
        for row, value in enumerate(column):
            try:
                point = _coordinates(value)
            except (TypeError, ValueError):
                point = np.zeros(0)
            if len(point) not in ([len(points[0])] if points else lengths) or not np.isfinite(point).all():
                counts = " or ".join(map(str, lengths))
                cause = f"a centre needs {counts} finite numbers, the same count in each row, got {reprlib.repr(value)}"
                raise trace.error(cause, self.center_key, row)
            points.append(point)
        return np.array(points)

    def _centres(self, trace: Trace, volume: Volume) -> Array:
        """The voxel of `volume` that each row's point lies in, as (axes, rows)."""
        space, history = option("space", self.space, _SPACES), volume.history
        if space != "image" and trace.is_cropped:
            raise trace.error(f"CropAroundd with space={space!r} must come before any step that cuts several crops")
        if space == "file":
            origins = [history.origin(row) for row in range(volume.scope.count)]
            shapes = np.array([origin.original_shape for origin in origins])
            indices = _completed(self._given_points(trace, sorted({1, shapes.shape[1]})), shapes)
            affines = np.array([IDENTITY if o.original_affine is None else o.original_affine for o in origins])
            points = (affines[:, :3, : shapes.shape[1]] @ indices[..., None])[..., 0] + affines[:, :3, 3]
        elif space == "image":
            points = _completed(self._given_points(trace, sorted({1, volume.ndim})), volume.shape.T)
        else:
            points = self._given_points(trace, [3]) * ((-1, -1, 1) if space == "lps" else 1)
        if space != "image":
            steps, offsets = history.affines[:, :3, : volume.ndim], history.affines[:, :3, 3]
            points = (np.linalg.pinv(steps) @ (points - offsets)[..., None])[..., 0]
        return np.asarray(np.floor(points.T.round(6) + 0.5), np.int64)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        volumes = [trace[key] for key in steps]
        geometry.require_one_grid(volumes)
        first = volumes[0]
        centres, size = self._centres(trace, first), size_or_own(first, "spatial_size", self.spatial_size)
        is_cut = per_axis(first, "spatial_size", self.spatial_size) > 0
        first.require(
            (~is_cut | ((centres >= 0) & (centres < first.shape))).all(axis=0),
            lambda row: (
                f"the centre {reprlib.repr(trace.values[self.center_key][row])} is the voxel "  # type: ignore[index]
                f"{centres[:, row].tolist()}, outside its size {first.shape[:, row].tolist()}. "
                f"Is space={self.space!r} right? It may be {', '.join(map(repr, _SPACES))}."
            ),
        )
        shift = per_axis(first, "max_shift", self.max_shift).astype(np.int64)
        centres = np.clip(centres + trace.draws.integers("shift", -shift, shift, first.ndim), 0, first.shape - 1)
        for key, step in steps.items():
            mode = option("mode", step.mode, geometry.PADDINGS)
            trace[key] = geometry.window(trace[key], (centres - size // 2) * is_cut, size, mode, step.value)


def _completed(points: Array, shapes: Array) -> Array:
    """A single number is a slice along the last axis, and stands for that slice's middle."""
    return points if points.shape[1] == shapes.shape[1] else np.hstack([shapes[:, :-1] // 2, points])


class CropAroundd(DictForm, form=_CropAround, per_key="mode value"):
    """Cuts a box of `spatial_size` around the point in `center_key`, after the cache, so that rows share one volume.

    With `space="file"` the point is a voxel of the file as it was loaded, whatever has been resampled or cropped since.
    "ras" and "lps" are millimetres, and "image" is a voxel of the image as it is now. One number is a slice along the
    last axis. An axis whose size is -1 is kept whole. The box moves at random by up to `max_shift` voxels on each axis,
    and is padded by `mode` and `value` where it reaches past the image.
    """
