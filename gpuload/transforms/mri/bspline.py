"""A smooth deformation from a coarse grid of control points."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuload.core.draws import Draws
from gpuload.primitives import pointwise
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Scope, Volume
from gpuload.transforms.arguments import as_tuple, is_number, per_axis, require, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.mri import warps
from gpuload.transforms.spatial.sampling import require_plane_or_volume

_MOST_POINTS = 64  # along an axis


def control_points(scope: Scope, counts: Sequence[int], largest: Array, locked: Sequence[int]) -> Array:
    """Displacements (*counts, axes, rows of the mask), up to `largest` along each axis.

    So many layers as `locked` gives for an axis do not move at either of its ends.
    """
    draws, shape = Draws(scope.rows.seeds[warps.drawn_rows(scope)], scope.position), (*counts, len(largest))
    points = draws.uniform("control points", -1, 1, int(np.prod(shape))).reshape(*shape, len(draws.seeds))
    for axis, layers in enumerate(locked):
        along = np.moveaxis(points, axis, 0)
        along[:layers] = along[len(along) - layers :] = 0
    return np.asarray(points * np.reshape(largest, (-1, 1)))


class RandBSplineDeformation(RandomTransform):
    """Bends the image smoothly, by a cubic B-spline on `num_control_points` along each axis. All keys bend alike.

    Each point moves up to `max_displacement` millimetres along each axis, apart from the `locked_borders` outer layers.
    What comes in from outside has the image's least value, or 0 in a label.
    """

    prob: float = 0.1
    num_control_points: Sequence[int] | int = 7
    max_displacement: Sequence[float] | float = 7.5
    locked_borders: int = 2
    mode: str | None = None

    def check(self) -> None:
        whole_numbers("locked_borders", [self.locked_borders], least=0)
        whole_numbers("num_control_points", self.num_control_points, least=max(4, 2 * self.locked_borders + 1))
        counts, largest = as_tuple(self.num_control_points), as_tuple(self.max_displacement)
        require(max(counts) <= _MOST_POINTS, f"num_control_points must be at most {_MOST_POINTS}, got {counts!r}")
        fits = all(is_number(distance) and distance >= 0 for distance in largest)
        require(fits, f"max_displacement takes numbers from 0 up, got {self.max_displacement!r}")
        warps.check_mode(self.mode)

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        scope, ndim, rows = volume.scope, volume.ndim, warps.drawn_rows(volume.scope)
        counts = per_axis(volume, "num_control_points", self.num_control_points)[:, 0].astype(int).tolist()
        largest = per_axis(volume, "max_displacement", self.max_displacement)[:, 0]
        points = control_points(scope, counts, largest, [int(self.locked_borders)] * ndim)
        # A plane is a volume whose leading axis has four equal layers of points, none of which moves along it.
        in_voxels = np.zeros((len(rows), *[4] * (3 - ndim), *counts, 3))
        np.moveaxis(in_voxels, 0, -1)[..., 3 - ndim :, :] = points / warps.spacing_of(volume)[:, rows]
        volume, fill = (volume, pointwise.per_channel(0)) if volume.is_label else warps.with_lowest(volume)
        result = warps.spline_warp(volume, list(in_voxels), 0.5, warps.blends(volume, self.mode), fill)
        return result.noted(deformed=True)


class RandBSplineDeformationd(DictForm, form=RandBSplineDeformation, per_key="mode"): ...
