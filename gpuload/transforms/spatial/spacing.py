"""Resampling to a voxel size."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from gpuload.primitives.items import Key
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.resample import warp
from gpuload.primitives.structs import Array, Mask
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, require, unsupported
from gpuload.transforms.base import DictForm, DType
from gpuload.transforms.spatial.sampling import Mode, Resampling, check_modes, is_spline, prepare_to_resample

Lengths = Sequence[float] | float

_TOLERANCE = 1e-3  # millimetres, or voxels


def _check_modes(step: Spacing | _Matching) -> None:
    check_modes(step.mode, step.padding_mode, splines=True)
    require(not (step.align_corners and is_spline(step.mode)), "a spline order needs align_corners=False")


def own_affines(volume: Volume) -> Array:
    """(rows, ndim + 1, ndim + 1). As in MONAI, a 2D image is taken to lie in the first two world axes."""
    kept = [*range(volume.ndim), 3]
    affines = volume.history.affines[:, kept][:, :, kept]
    regular = np.isfinite(affines).all(axis=(1, 2)) & (np.linalg.det(np.nan_to_num(affines)) != 0)
    volume.require(regular, lambda row: f"its affine {affines[row].tolist()} cannot be inverted")
    return affines


def _reaches(affines: Array, shape: Array, others: Array, other_shape: Array) -> Mask:
    """Whether, along each axis of the first grid, some of the other grid lies within it."""
    maps = np.linalg.solve(affines, others)[:, :-1]
    middle = np.matvec(maps[..., :-1], (other_shape.T - 1) / 2) + maps[..., -1]
    radius = np.matvec(np.abs(maps[..., :-1]), other_shape.T / 2)
    return np.asarray((np.abs(middle - (shape.T - 1) / 2) < radius + shape.T / 2).all(axis=1))


def _require_overlap(volume: Volume, target: Volume) -> None:
    """Between grids that lie apart, nothing but padding would be left. Under `wrap`, that is only a warning."""
    grids = (own_affines(volume), volume.shape), (own_affines(target), target.shape)
    overlap, setting = _reaches(*grids[0], *grids[1]) & _reaches(*grids[1], *grids[0]), volume.scope.setting
    cause = (
        f"its grid does not overlap that of {'the image to match' if target.key is None else repr(target.key)}, so "
        "resampling would leave none of its voxels. If the voxels match and only the header is off, copy the affine "
        "with CopyAffined(keys, source_key)."
    )
    if setting.is_strict:
        volume.require(overlap, lambda _: cause)
    elif not overlap.all():
        setting.warn_once(f"{volume.history.origin(int(overlap.argmin())).source}: {cause}", "overlap")


def resampled_to(volume: Volume, targets: Array, shape: Array, how: Resampling) -> Volume:
    """Onto the grids of `targets`, which are as `own_affines`. `how` gives the modes."""
    require_size_fits(volume, shape, "Are its spacing and the new one both in millimetres?")
    affines = own_affines(volume)
    maps = np.linalg.solve(affines, targets)
    close = [
        np.abs(a - b).max(axis=(1, 2)) <= _TOLERANCE for a, b in ((affines, targets), (maps, np.eye(volume.ndim + 1)))
    ]
    changes = ~((close[0] | close[1]) & (shape == volume.shape).all(axis=0))
    with volume.scope.only(None if changes.all() else changes):
        # A lazy step starts a merged warp even where it changes nothing, or a row would depend on its neighbours.
        if volume.scope.may_specialise and not changes.any() and not volume.scope.lazy:
            return volume.changed().noted()
        return warp(volume, maps[:, :-1].transpose(1, 2, 0), shape, how.sampler(volume))


class Spacing(Resampling):
    """Resamples to voxels of `pixdim` millimetres. `dtype` is the precision of the positions; the result is float32."""

    pixdim: Lengths
    diagonal: bool = False
    mode: Mode = None
    padding_mode: str = "border"
    align_corners: bool = False
    dtype: DType = np.float64
    scale_extent: bool = False
    recompute_affine: bool = False
    min_pixdim: Lengths | None = None
    max_pixdim: Lengths | None = None
    lazy: bool = False

    def check(self) -> None:
        _check_modes(self)
        unsupported(self, recompute_affine=False)
        for name in ("pixdim", "min_pixdim", "max_pixdim"):
            values = as_tuple(getattr(self, name))
            require(
                values and all(v is None or is_number(v) for v in values), f"{name} takes finite numbers: {values!r}"
            )
        require(self.pixdim is not None, "pixdim must be given")
        low, high = self._per_axis(self.min_pixdim, 3), self._per_axis(self.max_pixdim, 3)
        require(not ((low > high) | (low < 0)).any(), "min_pixdim must lie between 0 and max_pixdim")

    @staticmethod
    def _per_axis(values: Lengths | None, ndim: int, rest: float | None = None) -> Array:
        return np.array([*as_tuple(values), rest, rest, rest][:ndim], float)

    def _grid(self, volume: Volume) -> tuple[Array, Array]:
        """The new affines, and the new shapes as (ndim, rows)."""
        affines, ndim, shape = own_affines(volume), volume.ndim, volume.shape.T
        linear = affines[:, :-1, :-1]
        old, wanted = np.linalg.norm(linear, axis=1), self._per_axis(self.pixdim, ndim, as_tuple(self.pixdim)[-1])
        low, high = (
            np.fmin(self._per_axis(self.min_pixdim, ndim), wanted),
            np.fmax(self._per_axis(self.max_pixdim, ndim), wanted),
        )
        new = np.where(((old >= low - _TOLERANCE) & (old <= high + _TOLERANCE)) | ~(wanted > 0), old, wanted)

        rotation = np.eye(ndim)
        if not self.diagonal:  # what is left of the axes once their lengths and their shear are taken out
            rotation = linear @ np.linalg.inv(np.linalg.cholesky(linear.mT @ linear).mT)
        targets = np.tile(np.eye(ndim + 1), (len(old), 1, 1))
        targets[:, :-1, :-1] = rotation * new[:, None]

        ends = np.array(list(itertools.product((0, 1), repeat=ndim))).T
        corners = ends * shape[..., None] - 0.5 if self.scale_extent else ends * (shape[..., None] - 1.0)
        corners = np.concatenate([corners, np.ones_like(corners[:, :1])], axis=1)
        reach = (np.linalg.solve(targets, affines) @ corners)[:, :-1]
        size = np.round(np.ptp(reach, axis=2) + (not self.scale_extent))

        # The grid starts at the corner that is first on every new axis. If none is, the two grids share their centre.
        is_first = (reach - reach.min(axis=2, keepdims=True) <= 1e-8).all(axis=1)
        origin = (affines @ corners)[np.arange(len(old)), :-1, is_first.argmax(axis=1)]
        centred = np.matvec(linear, shape / 2) + affines[:, :-1, -1] - np.matvec(targets[:, :-1, :-1], size / 2)
        origin = np.where(is_first.any(axis=1, keepdims=True), origin, centred)
        if self.scale_extent:
            inset = np.matvec(linear, (shape / np.maximum(size, 1) - 1) / 2) + affines[:, :-1, -1]
            origin = np.abs(inset) * np.sign(origin)
        targets[:, :-1, -1] = origin
        return targets, np.minimum(size.T, 2**40).astype(np.int64)

    @property
    def shares_shape(self) -> bool:
        return True

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        prepare_to_resample(trace, steps)
        first = None
        for key, step in steps.items():
            volume = trace[key]
            if volume.history.origin(0).original_affine is None:
                trace.scope.setting.warn_once("Spacing got an array with no affine, and takes its voxels for 1 mm")
            targets, shape = step._grid(volume)
            spacing = np.linalg.norm(volume.history.affines[:, :3, : volume.ndim], axis=1).T
            first = first or (volume.shape, spacing, shape)
            # So that rounding cannot part an image from its label.
            if self.shares_shape and len(first[0]) == volume.ndim:
                alike = ((volume.shape == first[0]) & (np.abs(spacing - first[1]) <= _TOLERANCE)).all(axis=0)
                shape = np.where(alike, first[2], shape)
            trace[key] = resampled_to(volume, targets, shape, step)


class _SpacingKey(Spacing):
    _: KW_ONLY
    ensure_same_shape: bool = True

    @property
    def shares_shape(self) -> bool:
        return self.ensure_same_shape


class Spacingd(
    DictForm,
    form=_SpacingKey,
    per_key="mode padding_mode align_corners dtype scale_extent",
    order="pixdim diagonal mode padding_mode align_corners dtype scale_extent recompute_affine min_pixdim max_pixdim "
    "ensure_same_shape",
): ...


class _Matching(Resampling):
    mode: Mode = None
    padding_mode: str = "border"
    align_corners: bool = False
    dtype: DType = np.float64
    lazy: bool = False

    def check(self) -> None:
        _check_modes(self)

    def target(self, trace: Trace) -> Volume:
        raise NotImplementedError

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        target = self.target(trace)
        prepare_to_resample(trace, steps)
        for key, step in steps.items():
            trace[key].require(
                trace[key].ndim == target.ndim,
                lambda _: f"its spatial axes are not as many as the {target.ndim} of the image that it should match",
            )
            _require_overlap(trace[key], target)
            trace[key] = resampled_to(trace[key], own_affines(target), target.shape, step)


class ResampleToMatch(_Matching):
    """Resamples onto the grid of another image, `img_dst`, by their affines."""

    _: KW_ONLY
    img_dst: Any = None

    call_order = ("img_dst", "mode", "padding_mode", "align_corners", "dtype")

    def target(self, trace: Trace) -> Volume:
        require(self.img_dst is not None, "ResampleToMatch needs the image to match, img_dst")
        return trace.constant(self.img_dst)


class _MatchingKey(_Matching):
    """Resamples onto the grid of the image at `key_dst`, by their affines."""

    _: KW_ONLY
    key_dst: Key

    def target(self, trace: Trace) -> Volume:
        return trace[self.key_dst]


class ResampleToMatchd(
    DictForm,
    form=_MatchingKey,
    per_key="mode padding_mode align_corners dtype",
    order="key_dst mode padding_mode align_corners dtype",
): ...
