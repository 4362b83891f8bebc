"""TorchIO's steps that give an image another grid: turning, cropping, padding and resampling."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torchio as tio

from gpuload.interop.torchio.base import SubjectStep, like_input, require_known_interpolation, with_affines
from gpuload.interop.torchio.masks import relabel
from gpuload.interop.torchio.subjects import image_names, is_label
from gpuload.primitives import channels, geometry, histogram, pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.reduce import bounding_box, statistics
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms import Orientation
from gpuload.transforms.arguments import as_tuple, is_number, require
from gpuload.transforms.mri import warps

_COPYING_PADS = ("edge", "wrap", "reflect", "symmetric")
_MEASURED_PADS = ("minimum", "maximum", "mean", "median")


def first_on_one_grid(trace: Trace) -> Volume:
    """The subject's first image, whose grid the others must share."""
    volumes = [trace[name] for name in image_names(trace)]
    geometry.require_one_grid(volumes)
    return volumes[0]


class ToOrientation(SubjectStep):
    keeps_type = True

    orientation: str

    def names(self, trace: Trace) -> list[Key]:
        return image_names(trace)  # TorchIO ignores `include` and `exclude` here

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        return Orientation(self.orientation).apply(volume)


class ToCanonical(ToOrientation): ...


def _check_padding(mode: Any) -> None:
    require(is_number(mode) or mode in ("constant", *_COPYING_PADS, *_MEASURED_PADS), f"gpuload has no {mode!r} pad")


def _padded(volume: Volume, before: Array, after: Array, mode: Any) -> Volume:
    size = volume.shape + before + after
    if mode in _COPYING_PADS:
        return geometry.pad(volume, before, size, mode)
    if mode not in _MEASURED_PADS:
        return geometry.pad(volume, before, size, value=0 if mode == "constant" else mode)
    if mode == "median":
        volume, found = histogram.percentiles(volume, 50, 50, channel_wise=False)
        fill = found.low
    else:
        volume, moments = statistics(volume)
        fill = {"minimum": moments.low, "maximum": moments.high, "mean": moments.mean}[mode]
    shift = np.concatenate([np.eye(3)[..., None].repeat(before.shape[1], axis=2), -before[:, None]], axis=1)
    locator = Struct("AffineMap", "float", matrix=f32(shift))
    painter = Struct("FillBeyondFaces", size=i32(volume.extent), lead=f32(0), locator=locator, fill=fill)
    return pointwise.paint(geometry.pad(volume, before, size), painter, volume.dtype)


def _cropped(volume: Volume, before: Array, after: Array) -> Volume:
    size = volume.shape - before - after
    volume.require((size > 0).all(axis=0), lambda row: f"the crop leaves nothing of {volume.shape[:, row].tolist()}")
    return geometry.crop(volume, before, size)


def _ends(bounds: Sequence[int]) -> tuple[Array, Array]:
    return np.array(bounds[::2])[:, None], np.array(bounds[1::2])[:, None]


class Pad(SubjectStep):
    keeps_type = True

    bounds_parameters: Sequence[int]
    padding_mode: Any

    def check(self) -> None:
        _check_padding(self.padding_mode)

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        return _padded(volume, *_ends(self.bounds_parameters), self.padding_mode)


class Crop(SubjectStep):
    keeps_type = True

    bounds_parameters: Sequence[int]

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        return _cropped(volume, *_ends(self.bounds_parameters))


def _centred(shape: Array, size: Array) -> Array:
    """The start of a window in the middle. Of an odd difference, the larger half is cut or added in front."""
    return np.asarray(np.sign(shape - size) * ((np.abs(shape - size) + 1) // 2))


class CropOrPad(SubjectStep):
    keeps_type = True

    target_shape: Sequence[float | None] | None
    units: str
    padding_mode: Any
    mask_name: str | None
    labels: Sequence[int] | None
    only_crop: bool
    only_pad: bool
    location: str

    def check(self) -> None:
        _check_padding(self.padding_mode)

    @property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.location == "random"

    def _size(self, first: Volume) -> Array:
        wanted = np.array([length or 0 for length in self.target_shape or (0, 0, 0)], float)[:, None]
        voxels = wanted
        if self.units != "voxels":
            voxels = np.rint(wanted * (10 if self.units == "cm" else 1) / warps.spacing_of(first))
        size = np.where(wanted > 0, voxels, first.shape).astype(np.int64)
        first.require((size > 0).all(axis=0), lambda _: f"{self.target_shape} {self.units} is less than a voxel of it")
        return size

    def _window(self, trace: Trace, first: Volume) -> tuple[Array, Array]:
        """Its start and size."""
        size = self._size(first)
        start = _centred(first.shape, size)
        if self.location == "random":
            drawn = trace.draws.integers("start", 0, np.maximum(first.shape - size, 0), 3)
            return np.where(start > 0, drawn, start), size
        if self.mask_name not in image_names(trace):
            return start, size
        first.require(is_label(trace, self.mask_name), lambda _: f"its mask {self.mask_name!r} is no LabelMap")
        trace[self.mask_name] = trace[self.mask_name].cheap()
        with trace.scope.everywhere():
            mask = channels.select(trace[self.mask_name], 0, 1)
            if self.labels is not None:
                mask = pointwise.apply(mask, relabel(self.labels, [1] * len(self.labels), keeps_others=False))
            mask = pointwise.compare(mask, "!=", 0)
        low, high = bounding_box(mask)
        is_found = high > low
        size = size if self.target_shape is not None else np.where(is_found, high - low, size)
        return np.where(is_found, (low + high - size) // 2, start), size

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        first = first_on_one_grid(trace)
        start, size = self._window(trace, first)
        before, after = start, first.shape - start - size
        for name in names:
            if not self.only_crop:
                trace[name] = _padded(trace[name], np.maximum(-before, 0), np.maximum(-after, 0), self.padding_mode)
            if not self.only_pad:
                trace[name] = _cropped(trace[name], np.maximum(before, 0), np.maximum(after, 0))


class EnsureShapeMultiple(SubjectStep):
    keeps_type = True

    target_multiple: Array
    method: str

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        shape, multiple = first_on_one_grid(trace).shape, self.target_multiple[:, None]
        size = np.maximum((shape // multiple if self.method == "crop" else -(-shape // multiple)) * multiple, 1)
        for name in names:
            trace[name] = geometry.window(trace[name], _centred(shape, size), size)


def _on_grid(volume: Volume, trace: Trace, matrix: Array, shape: Array, affines: Array, mode: str) -> Volume:
    require_size_fits(volume, shape, "Is the spacing in millimetres?")
    blend, zero = mode == "linear", pointwise.per_channel(0)
    result = warps.affine_warp(volume, matrix, blend, zero, volume.dtype, precise=True).moved(shape, None)
    return with_affines(like_input(result, volume, trace) if blend else result, affines)


def to_spacing(volume: Volume, trace: Trace, spacing: Array, mode: str) -> Volume:
    """As many whole voxels of `spacing` (3, rows) as fit, around the same centre."""
    old = warps.spacing_of(volume)
    shape = np.where(volume.shape == 1, 1, np.floor(volume.shape * old / spacing)).astype(np.int64)
    matrix = warps.coarser_grid(volume.shape, shape, spacing / old)
    affines = np.array(volume.history.affines)
    affines[:, :3, 3] += np.einsum("rij,jr->ri", affines[:, :3, :3], matrix[:, 3])
    affines[:, :3, :3] = affines[:, :3, :3] / old.T[:, None] * spacing.T[:, None]
    return _on_grid(volume, trace, matrix, shape, affines, mode)


def to_grid(volume: Volume, trace: Trace, shape: Array, affines: Array, mode: str) -> Volume:
    affines = np.broadcast_to(affines, volume.history.affines.shape)
    matrix = np.linalg.solve(volume.history.affines, affines)[:, :3].transpose(1, 2, 0)
    return _on_grid(volume, trace, matrix, shape, affines, mode)


class Resample(SubjectStep):
    keeps_type = True

    target: Any
    image_interpolation: str
    label_interpolation: str
    pre_affine_name: str | None
    scalars_only: bool
    antialias: bool

    def check(self) -> None:
        require_known_interpolation(self.image_interpolation, self.label_interpolation)
        require(not self.antialias, "gpuload does not have ITK's filter for antialias=True")
        require(self.pre_affine_name is None, "it is given pre_affine_name")
        target = self.target
        if isinstance(target, str | Path) and Path(target).is_file():
            target = tio.ScalarImage(target)
        if isinstance(target, tio.Image):  # only its grid matters, also to the disk cache's key
            object.__setattr__(self, "target", (target.spatial_shape, target.affine))
        elif not isinstance(target, str) and not (isinstance(target, tuple) and len(target) == 2):
            lengths = as_tuple(target)
            require(len(lengths) in (1, 3) and all(is_number(n) and n > 0 for n in lengths), "its target is unknown")

    def names(self, trace: Trace) -> list[Key]:
        names = [name for name in super().names(trace) if not (self.scalars_only and is_label(trace, name))]
        return [name for name in names if not isinstance(self.target, str) or name != self.target]

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        target = self.target
        mode = self.label_interpolation if is_label(trace, volume.key) else self.image_interpolation
        if isinstance(target, str):
            return to_grid(volume, trace, trace[target].shape, trace[target].history.affines, mode)
        if isinstance(target, tuple) and len(target) == 2:
            return to_grid(volume, trace, np.array(target[0])[:, None], target[1], mode)
        return to_spacing(volume, trace, np.broadcast_to(np.array(as_tuple(target), float)[:, None], (3, 1)), mode)
