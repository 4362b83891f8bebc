"""Affine warps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from gpuload.backend import check_device
from gpuload.primitives import geometry
from gpuload.primitives.items import Key, column
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.resample import once_if_alike, warp
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    Interval,
    Sizes,
    as_tuple,
    interval,
    is_number,
    require,
    size_or_own,
    whole_numbers,
)
from gpuload.transforms.base import DictForm, DType, RandomTransform
from gpuload.transforms.spatial.matrices import affine_matrix, between_centres, check_rotate_order
from gpuload.transforms.spatial.sampling import (
    Mode,
    Resampling,
    check_modes,
    is_spline,
    prepare_to_resample,
    require_plane_or_volume,
    spline_shift,
)
from gpuload.transforms.utility.types import Place, sent_to

Ranges = Sequence[Interval | None] | float | None
Amounts = Sequence[float] | float | None

_PARTS = ("rotate", "shear", "translate", "scale")


def affine_ranges(step: object) -> dict[str, list[tuple[float, float]]]:
    """From its `rotate_range` and so on. As in MONAI, a lone number is for the first axis, and None is skipped over."""
    given = {part: as_tuple(getattr(step, f"{part}_range")) for part in _PARTS}
    return {part: [interval(f"{part}_range", e) for e in entries if e is not None] for part, entries in given.items()}


def draw_affine(step: object, volume: Volume) -> Array:
    require_plane_or_volume(volume)
    drawn: dict[str, Any] = {}
    for part, ranges in affine_ranges(step).items():
        if ranges:
            low, high = np.array(ranges).T[..., None] + (part == "scale")
            drawn[part] = list(volume.scope.draws.uniform(part, low, high, len(ranges)))
    return affine_matrix(volume.ndim, volume.scope.count, **drawn)


def centred(matrix: Array, volume: Volume, shape: Array, mode: Mode) -> Array:
    """The map that is read. On an axis of one voxel, MONAI's grids move half as far, or for a spline lie off centre."""
    if is_spline(mode):
        return between_centres(matrix, volume.shape + 2 * spline_shift(volume, mode), shape)
    return between_centres(matrix * np.where(volume.shape == 1, 0.5, 1)[:, None], volume.shape, shape)


class GridWarp(Resampling):
    """For warps about the centre, onto a grid of `spatial_size`. `device` is where the result is sent."""

    def check(self) -> None:
        given = self.arguments
        stretches = given.get("align_corners") or given.get("normalized")
        require(
            not (stretches and is_spline(given["mode"])), "a spline order needs align_corners=False, normalized=False"
        )
        check_modes(given["mode"], given["padding_mode"], splines=True)
        check_device(given["device"])
        whole_numbers("spatial_size", given["spatial_size"], optional=True)

    def require_label_fits(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        """With a `spatial_size`, it is also a crop."""
        if self.arguments["spatial_size"] is not None:
            geometry.require_label_fits([trace[key] for key in steps])

    def output_shape(self, volume: Volume) -> Array:
        shape = size_or_own(volume, "spatial_size", self.arguments["spatial_size"])
        if self.arguments["spatial_size"] is not None:
            require_size_fits(volume, shape, "Is spatial_size right?")
        return shape

    def warped(self, volume: Volume, matrix: Array) -> Volume:
        shape = self.output_shape(volume)
        recorded = between_centres(matrix, volume.shape, shape)
        read = centred(matrix, volume, shape, self.arguments["mode"]) if (volume.shape == 1).any() else recorded
        return warp(volume, read, shape, self.sampler(volume), recorded).noted(matrix=matrix)


class Affine(GridWarp):
    """Rotates, shears, translates and scales about the centre, in voxels, or applies the matrix `affine` there.

    Unless `image_only`, it gives the image and the matrix from its indices to those of the input.
    """

    rotate_params: Amounts = None
    shear_params: Amounts = None
    translate_params: Amounts = None
    scale_params: Amounts = None
    affine: Any = None
    spatial_size: Sizes | None = None
    mode: Mode = None
    padding_mode: str = "reflection"
    normalized: bool = False
    device: Place = None
    dtype: DType = np.float32
    align_corners: bool = False
    image_only: bool = False
    lazy: bool = False
    rotate_order: str = "XYZ"

    call_order = ("spatial_size", "mode", "padding_mode")

    def _amounts(self) -> dict[str, Any]:
        return {part: as_tuple(value) for part in _PARTS if (value := getattr(self, f"{part}_params")) is not None}

    def check(self) -> None:
        super().check()
        amounts = self._amounts()
        for part, values in amounts.items():
            require(all(map(is_number, values)), f"{part}_params takes finite numbers, got {values!r}")
        check_rotate_order(self.rotate_order, len(amounts.get("rotate", ())))
        if self.affine is not None:
            require(not amounts, "give either affine or the parameters that would make one up")
            matrix = np.array(as_tuple(self.affine), float)
            require(
                matrix.shape in ((3, 3), (4, 4)) and np.isfinite(matrix).all(),
                f"affine must be a finite 3x3 or 4x4 matrix, got {self.affine!r}",
            )

    @property
    def takes_mask(self) -> bool:
        return self.image_only

    def _matrix(self, volume: Volume) -> Array:
        require_plane_or_volume(volume)
        # As in MONAI, a lone 0 stands for none, even as a scale.
        amounts = {part: values for part, values in self._amounts().items() if values != (0,)}
        matrix = affine_matrix(volume.ndim, 1, **amounts, order=self.rotate_order)
        if self.affine is not None:
            given = np.array(as_tuple(self.affine), float)
            axes = min(volume.ndim, len(given) - 1)
            matrix[:axes, :axes, 0], matrix[:axes, -1, 0] = given[:axes, :axes], given[:axes, -1]
        return matrix

    def _on_grids(self, matrix: Array, volume: Volume, lengths: Array) -> Array:
        """With the stretch that `align_corners` and `normalized` give a grid over an image of `lengths`."""
        shape = self.output_shape(volume)
        reach = (lengths - self.align_corners) / (2 if self.normalized else np.maximum(lengths, 2))
        matrix = matrix * reach[:, None]
        if self.align_corners:
            matrix[:, :-1] *= np.maximum(shape, 2) / (np.maximum(shape, 2) - 1)
        return between_centres(matrix, volume.shape, shape)

    def _voxel_map(self, volume: Volume) -> Array:
        return self._on_grids(self._matrix(volume), volume, np.maximum(volume.shape, 2))

    def apply(self, volume: Volume) -> Volume:
        matrix = self._matrix(volume)
        shape = self.output_shape(volume)
        read = (
            centred(matrix, volume, shape, self.mode)
            if is_spline(self.mode)
            else self._on_grids(matrix, volume, volume.shape)
        )
        result = warp(volume, read, shape, self.sampler(volume), self._voxel_map(volume))
        return sent_to(result.noted(matrix=matrix), self.device)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        self.require_label_fits(trace, steps)
        first = trace[next(iter(steps))]
        super().lower_keys(trace, steps)
        if not self.image_only:
            maps = np.tile(np.eye(first.ndim + 1), (trace.scope.count, 1, 1))
            maps[:, :-1] = self._voxel_map(first).transpose(2, 0, 1)
            trace.form, trace.values = tuple, dict(enumerate([*trace.values.values(), column(maps)]))


class _AffineKey(Affine):
    """Rotates, shears, translates and scales about the centre, in voxels, or applies the matrix `affine` there."""

    image_only: bool = True


class Affined(
    DictForm,
    form=_AffineKey,
    per_key="mode padding_mode",
    order="rotate_params shear_params translate_params scale_params affine spatial_size mode padding_mode device dtype "
    "align_corners allow_missing_keys lazy rotate_order",
): ...


class RandAffine(GridWarp, RandomTransform):
    """Rotates, shears, translates and scales about the centre, in voxels. A scale above 0 shrinks the object.

    No grid is ever built, so there is none for `cache_grid` to keep. `device` is where the result is sent.
    """

    prob: float = 0.1
    rotate_range: Ranges = None
    shear_range: Ranges = None
    translate_range: Ranges = None
    scale_range: Ranges = None
    spatial_size: Sizes | None = None
    mode: Mode = None
    padding_mode: str = "reflection"
    cache_grid: bool = False
    device: Place = None
    lazy: bool = False

    call_order = ("spatial_size", "mode", "padding_mode")

    def check(self) -> None:
        super().check()
        affine_ranges(self)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        self.require_label_fits(trace, steps)
        prepare_to_resample(trace, steps)
        drawn = trace.draws.bernoulli(self.prob)
        for key, step in steps.items():
            volume = trace[key]
            matrix, changes = draw_affine(self, volume), drawn
            if drawn is not None:  # a row that is skipped still has to get its new size
                matrix = np.where(drawn, matrix, affine_matrix(volume.ndim, 1))
                changes = drawn | (self.output_shape(volume) != volume.shape).any(axis=0)
            with trace.scope.only(changes):
                trace[key] = sent_to(step.warped(volume, matrix), self.device)


class RandAffined(
    DictForm,
    form=RandAffine,
    per_key="mode padding_mode",
    order="spatial_size prob rotate_range shear_range translate_range scale_range mode padding_mode cache_grid device",
): ...


class _Rotating(Resampling):
    def check(self) -> None:
        check_modes(self.arguments["mode"], self.arguments["padding_mode"])

    def rotated(self, volume: Volume, angles: Array, keep_size: bool, order: str = "XYZ") -> Volume:
        """`angles` is (1 or 3, rows)."""
        matrix = affine_matrix(volume.ndim, angles.shape[1], list(angles), order=order)
        shape = old = once_if_alike(volume.shape)
        if not keep_size:
            shape = ((np.abs(matrix[:, :-1]) * shape).sum(axis=1) + 0.5).astype(np.int64)
        turned = warp(volume, between_centres(matrix, old, shape), shape, self.sampler(volume))
        return turned.noted(angle=angles)


class Rotate(_Rotating):
    """Rotates about the centre by `angle`, in radians: one in 2D, one for each axis in 3D.

    With `keep_size=False`, the result grows to hold all of the image.
    """

    angle: Sequence[float] | float
    keep_size: bool = True
    mode: str | None = None
    padding_mode: str = "border"
    align_corners: bool = False
    dtype: DType = np.float32
    lazy: bool = False
    rotate_order: str = "XYZ"

    call_order = ("mode", "padding_mode", "align_corners", "dtype")

    def check(self) -> None:
        super().check()
        angles = as_tuple(self.angle)
        require(len(angles) in (1, 3) and all(map(is_number, angles)), f"angle takes 1 or 3 numbers: {self.angle!r}")
        check_rotate_order(self.rotate_order, len(angles))

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        angles = np.array(as_tuple(self.angle), float)[:, None]
        volume.require(len(angles) == 1 or volume.ndim == 3, lambda _: "it has 2 spatial axes, so it takes one angle")
        angles = np.broadcast_to(angles, (3, 1)) if volume.ndim == 3 else angles
        return self.rotated(volume, angles, self.keep_size, self.rotate_order)


class Rotated(
    DictForm,
    form=Rotate,
    per_key="mode padding_mode align_corners dtype",
    order="angle keep_size mode padding_mode align_corners dtype allow_missing_keys lazy rotate_order",
): ...


class RandRotate(_Rotating, RandomTransform):
    """Rotates about the centre by angles drawn from the ranges, in radians. 2D uses only `range_x`."""

    range_x: Interval = 0.0
    range_y: Interval = 0.0
    range_z: Interval = 0.0
    prob: float = 0.1
    keep_size: bool = True
    mode: str | None = None
    padding_mode: str = "border"
    align_corners: bool = False
    dtype: DType = np.float32
    lazy: bool = False

    call_order = ("mode", "padding_mode", "align_corners", "dtype")

    def _ranges(self) -> Array:
        return np.array([interval(name, getattr(self, name)) for name in ("range_x", "range_y", "range_z")])

    def check(self) -> None:
        super().check()
        self._ranges()

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        low, high = self._ranges()[: 3 if volume.ndim == 3 else 1].T[..., None]
        return self.rotated(volume, volume.scope.draws.uniform("angle", low, high, len(low)), self.keep_size)


class RandRotated(DictForm, form=RandRotate, per_key="mode padding_mode align_corners dtype"): ...
