"""TorchIO's random spatial steps. They move the voxels, and leave the affine as it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import nibabel
import numpy as np

from gpuload.interop.torchio.base import SubjectStep, require_known_interpolation
from gpuload.interop.torchio.grids import to_grid, to_spacing
from gpuload.interop.torchio.subjects import image_names, is_label
from gpuload.primitives import geometry, pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import is_number, require
from gpuload.transforms.mri import warps
from gpuload.transforms.mri.bspline import control_points
from gpuload.transforms.spatial.matrices import affine_matrix

# ITK's world has its first two axes the other way round.
TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
# ITK's grid of control points reaches an eighth of a voxel beyond the image's faces.
_SPLINE_MARGIN = 0.5 + 1 / 8
_REMEMBERED_GRIDS = 1 << 14


def three_ranges(ends: Sequence[float]) -> tuple[Array, Array]:
    """TorchIO's six numbers as the lower and the upper ends, each (3, 1)."""
    return np.array(ends[::2])[:, None], np.array(ends[1::2])[:, None]


def rigid(degrees: Array, translation: Array) -> Array:
    """ITK's Euler transform about the origin, as (rows, 4, 4). It turns about y first, then x, then z."""
    matrices = np.tile(np.eye(4), (degrees.shape[1], 1, 1))
    turned = affine_matrix(3, degrees.shape[1], rotate=list(np.radians(degrees[[2, 0, 1]])), order="ZXY")
    matrices[:, :3, :3], matrices[:, :3, 3] = turned[:, :3].transpose(2, 0, 1), translation.T
    return matrices


def in_voxels(in_world: Array, affines: Array) -> Array:
    """A map (rows, 4, 4) of world positions as one of voxel positions, (3, 4, rows)."""
    return np.asarray(np.linalg.solve(affines, in_world @ affines)[:, :3].transpose(1, 2, 0))


def is_flat(volume: Volume) -> Array:
    """The rows that TorchIO takes for 2D images."""
    return np.asarray(volume.shape[2] == 1)


def one_of_axes(volume: Volume, name: str, axes: Sequence[int]) -> Array:
    """One of `axes` for each row. The third is left out of a 2D image."""
    listed = np.array(axes)
    weights = np.where(is_flat(volume) & (listed[:, None] == 2), 0.0, 1.0)
    volume.require(weights.any(axis=0), lambda _: f"it is 2D, so none of the axes {list(axes)} can be drawn")
    return np.asarray(listed[volume.scope.draws.choice(name, weights)])


def _require_one_shape(trace: Trace) -> None:
    """TorchIO refuses to warp a subject whose images differ in shape, even those that the step leaves alone."""
    first, *others = (trace[name] for name in image_names(trace))
    for other in others:
        other.require((other.shape == first.shape).all(axis=0), lambda _: f"its shape is not that of {first.key!r}")


@lru_cache(_REMEMBERED_GRIDS)
def _world_axes(affine: bytes) -> Array:
    """The world axis that each voxel axis lies nearest to."""
    return np.asarray(nibabel.io_orientation(np.frombuffer(affine).reshape(4, 4))[:, 0])  # type: ignore[no-untyped-call]


class RandomFlip(SubjectStep):
    is_random = keeps_type = True

    axes: Sequence[Any]
    flip_probability: float

    def check(self) -> None:
        by_name = all(isinstance(axis, str) and axis[:1].upper() in tuple("LRPAISTB") for axis in self.axes)
        require(by_name or all(isinstance(axis, int) for axis in self.axes), f"its axes {self.axes} are unknown")

    def _may_flip(self, first: Volume) -> Array:
        """(3, rows)."""
        if all(isinstance(axis, int) for axis in self.axes):
            return np.isin(np.arange(3), self.axes)[:, None]
        named = ["LRPAISTB".index(axis[0].upper()) // 2 for axis in self.axes]
        may_flip = np.isin([_world_axes(affine.tobytes()) for affine in first.history.affines], named).T
        may_flip[1] |= 3 in named  # top and bottom are those of a picture
        return may_flip

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        drawn = trace.draws.uniform("flips", count=3) < self.flip_probability
        flipped = drawn & self._may_flip(trace[image_names(trace)[0]])
        for name in names:
            trace[name] = replace(geometry.flip(trace[name], flipped), history=trace[name].history).noted(axes=flipped)


class RandomAffine(SubjectStep):
    is_random = True

    scales: Sequence[float]
    degrees: Sequence[float]
    translation: Sequence[float]
    isotropic: bool
    center: str
    default_pad_value: Any
    default_pad_label: float
    check_shape: bool
    image_interpolation: str
    label_interpolation: str

    def check(self) -> None:
        require_known_interpolation(self.image_interpolation, self.label_interpolation)
        fill = self.default_pad_value
        require(is_number(fill) or fill == "minimum", f"gpuload has no default_pad_value={fill!r}")

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        if self.check_shape:
            _require_one_shape(trace)
        super().lower_images(trace, names)

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        draws, affines = trace.draws, volume.history.affines
        scales, degrees, translation = (
            draws.uniform(name, *three_ranges(getattr(self, name)), 3) for name in ("scales", "degrees", "translation")
        )
        scales = scales[[0, 0, 0]] if self.isotropic else scales
        volume = volume.noted(scales=scales, degrees=degrees, translation=translation)
        in_plane = np.array([[True], [True], [False]])
        forwards = rigid(np.where(is_flat(volume) & in_plane, 0, degrees), translation)
        forwards[:, :3] *= np.where(is_flat(volume) & ~in_plane, 1, scales).T[..., None]
        if self.center == "image":
            centre = np.einsum("rij,jr->ri", affines[:, :3, :3], (volume.shape - 1) / 2) + affines[:, :3, 3]
            forwards[:, :3, 3] += centre - np.einsum("rij,rj->ri", forwards[:, :3, :3], centre)

        if is_label(trace, volume.key):
            mode, fill = self.label_interpolation, pointwise.per_channel(self.default_pad_label)
        elif self.default_pad_value == "minimum":
            mode, (volume, fill) = self.image_interpolation, warps.with_lowest(volume)
        else:
            mode, fill = self.image_interpolation, pointwise.per_channel(self.default_pad_value)
        return warps.affine_warp(volume, in_voxels(np.linalg.inv(forwards), affines), mode == "linear", fill)


@lru_cache(_REMEMBERED_GRIDS)
def _control_grid(affine: bytes, shape: tuple[int, ...]) -> tuple[list[int], tuple[slice, ...], Array]:
    """How ITK lays its control points onto an image.

    The grid starts at the corner nearest to the low corner of the image's bounding box in LPS. Each world axis in turn
    then takes the edge from there that lies nearest to it. Returns the grid's axis for each voxel axis, the slices that
    turn the grid round where it runs backwards, and the matrix that takes a displacement in LPS to voxels.
    """
    to_world = (TO_LPS @ np.frombuffer(affine).reshape(4, 4))[:3, :3]
    corners = np.array(list(product((0, 1), repeat=3)))[:, ::-1]
    points = corners * (np.array(shape) - 1 + 2 * _SPLINE_MARGIN) @ to_world.T
    signs = 1 - 2 * corners[np.linalg.norm(points - points.min(axis=0), axis=1).argmin()]
    cosines = to_world * signs / np.linalg.norm(to_world, axis=0)
    grid_axes = [-1, -1, -1]
    for world_axis in range(3):
        grid_axes[np.where(np.less(grid_axes, 0), cosines[world_axis], -np.inf).argmax()] = world_axis
    return grid_axes, tuple(slice(None, None, sign) for sign in signs.tolist()), np.linalg.inv(to_world)


class RandomElasticDeformation(SubjectStep):
    is_random = True

    num_control_points: Sequence[int]
    max_displacement: Sequence[float]
    num_locked_borders: int
    image_interpolation: str
    label_interpolation: str

    def check(self) -> None:
        require_known_interpolation(self.image_interpolation, self.label_interpolation)

    def names(self, trace: Trace) -> list[Key]:
        return super().names(trace) if any(self.max_displacement) else []

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        _require_one_shape(trace)
        locked = [self.num_locked_borders] * 2  # TorchIO leaves the borders of the third axis free
        drawn = control_points(trace.scope, self.num_control_points, np.array(self.max_displacement), locked)
        for name in names:
            volume, points = trace[name], []
            for row, in_world in zip(warps.drawn_rows(trace.scope).tolist(), np.moveaxis(drawn, -1, 0), strict=True):
                shape = tuple(volume.shape[:, row].tolist())
                axes, directions, to_voxels = _control_grid(volume.history.affines[row].tobytes(), shape)
                points.append(in_world.transpose(*axes, 3)[directions] @ (to_voxels * (1, 1, shape[2] > 1)).T)
            mode = self.label_interpolation if is_label(trace, name) else self.image_interpolation
            volume, lowest = warps.with_lowest(volume)
            trace[name] = warps.spline_warp(volume, points, _SPLINE_MARGIN, mode == "linear", lowest).noted(bent=True)


class RandomAnisotropy(SubjectStep):
    is_random = keeps_type = True

    axes: Sequence[int]
    downsampling_range: tuple[float, float]
    image_interpolation: str
    scalars_only: bool

    def check(self) -> None:
        require_known_interpolation(self.image_interpolation)

    def names(self, trace: Trace) -> list[Key]:
        return [name for name in super().names(trace) if not (self.scalars_only and is_label(trace, name))]

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        first = trace[image_names(trace)[0]]
        axis, factor = one_of_axes(first, "axis", self.axes), trace.draws.uniform("factor", *self.downsampling_range)[0]
        spacing = warps.spacing_of(first) * np.where(np.arange(3)[:, None] == axis, factor, 1)
        for name in names:
            thin = to_spacing(trace[name], trace, spacing, "nearest")
            mode = "nearest" if is_label(trace, name) else self.image_interpolation
            result = to_grid(thin, trace, first.shape, first.history.affines, mode)
            trace[name] = result.noted(axis=axis, downsampling=factor)
