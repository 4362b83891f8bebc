"""Resizing and zooming, with the modes of torch's interpolate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from gpuload.backend import check_device
from gpuload.primitives import channels, filters, geometry
from gpuload.primitives.items import Key
from gpuload.primitives.limits import require_size_fits
from gpuload.primitives.resample import Resizing, Sampler, once_if_alike, resize, warp
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    Sizes,
    as_tuple,
    interval,
    is_number,
    option,
    per_axis,
    require,
    size_or_own,
    whole_numbers,
)
from gpuload.transforms.base import DictForm, DType, RandomTransform
from gpuload.transforms.spatial.pads import Padding, centre_start
from gpuload.transforms.spatial.sampling import INTERPOLATIONS, Mode, Resampling, mode_for
from gpuload.transforms.utility.types import Place, sent_to

Factors = Sequence[float] | float

MODES = INTERPOLATIONS | {"nearest": "Floor", "nearest-exact": "Nearest", "area": "Area"}

# Here MONAI takes a spline order for the like mode of torch's.
_MODES_AND_ORDERS = MODES | {"0": "Nearest", "1": "Linear"}
_BLENDING = ("Linear", "Cubic")


def _check_factors(name: str, factors: Any, least: float | None = None) -> None:
    fits = (is_number(factor) and (factor > 0 or factor == least) for factor in as_tuple(factors))
    require(0 < len(as_tuple(factors)) <= 3 and all(fits), f"{name} takes 1 to 3 numbers above 0, got {factors!r}")


class _Resizing(Resampling):
    """The `mode` is "area" if none is given; a lazy step then takes "linear", which can join another warp."""

    def _interpolation(self) -> str | None:
        mode = self.arguments["mode"]
        return None if mode is None else _MODES_AND_ORDERS[option("mode", mode, _MODES_AND_ORDERS)]

    def check(self) -> None:
        super().check()
        blends = self._interpolation() in _BLENDING
        require(blends or not self.arguments["align_corners"], "align_corners=True needs a linear or cubic mode")

    @property
    def is_a_warp(self) -> bool:
        return self._interpolation() != "Area"

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        trace.scope.lazy &= all(step.is_a_warp for step in steps.values())
        super().lower_keys(trace, steps)

    def resized(self, volume: Volume, how: Resizing, padding: str = "Border") -> Volume:
        require_size_fits(volume, how.shape, "Is the factor or the size right?")
        lazy = volume.scope.lazy
        interpolation = _MODES_AND_ORDERS[mode_for(volume, self.arguments["mode"], "linear" if lazy else "area")]
        if not lazy:
            return resize(volume, how, Sampler(interpolation, padding, self.is_precise(volume)))
        sampler = Sampler(interpolation if interpolation in _BLENDING else "Nearest", padding, self.is_precise(volume))
        return warp(volume, how.matrix(), how.shape, sampler)


class Resize(_Resizing):
    """Resizes to `spatial_size`, or with `size_mode="longest"` so that the longest axis has that length.

    `anti_aliasing` first blurs the axes that shrink, by `anti_aliasing_sigma` or else by (factor - 1) / 2.
    """

    spatial_size: Sizes
    size_mode: str = "all"
    mode: Mode = None
    align_corners: bool | None = None
    anti_aliasing: bool = False
    anti_aliasing_sigma: Factors | None = None
    dtype: DType = np.float32
    lazy: bool = False

    call_order = ("mode", "align_corners", "anti_aliasing", "anti_aliasing_sigma", "dtype")

    def check(self) -> None:
        super().check()
        if option("size_mode", self.size_mode, ("all", "longest")) == "longest":
            whole_numbers("spatial_size with size_mode='longest'", [self.spatial_size], least=1)
        whole_numbers("spatial_size", self.spatial_size, optional=True)
        if self.anti_aliasing_sigma is not None:
            _check_factors("anti_aliasing_sigma", self.anti_aliasing_sigma, least=0)
            require(self.anti_aliasing, "anti_aliasing_sigma needs anti_aliasing=True")

    @property
    def is_a_warp(self) -> bool:
        return super().is_a_warp and not self.anti_aliasing

    def _size(self, volume: Volume) -> Array:
        if self.size_mode.lower() == "all":
            return size_or_own(volume, "spatial_size", self.spatial_size)
        return np.asarray(np.round(volume.shape * (np.asarray(self.spatial_size) / volume.shape.max(axis=0))), np.int64)

    def _blurred(self, volume: Volume, size: Array) -> Volume:
        shrinks, given = size < volume.shape, self.anti_aliasing_sigma
        sigma = (volume.shape / size - 1) / 2 if given is None else per_axis(volume, "anti_aliasing_sigma", given)
        sigma = np.where(shrinks, sigma, 0.0)
        with volume.scope.only(np.asarray(shrinks.any(axis=0))):
            return filters.gaussian(volume, sigma, float(sigma.max()))

    def apply(self, volume: Volume) -> Volume:
        if (missing := len(as_tuple(self.spatial_size)) - volume.ndim) > 0:  # MONAI adds axes at the end
            with volume.scope.everywhere():
                volume = channels.rearranged(volume, [*range(volume.ndim + 1), *[None] * missing])
        size = self._size(volume)
        if self.anti_aliasing:
            volume = self._blurred(volume, np.maximum(size, 1))
        return self.resized(volume, Resizing.whole(volume, size, bool(self.align_corners)))


class Resized(DictForm, form=Resize, per_key="mode align_corners anti_aliasing anti_aliasing_sigma dtype"): ...


class _Zooming(_Resizing, Padding):
    mode_argument = "padding_mode"
    padding_modes = tuple(geometry.PADDINGS)

    @property
    def is_a_warp(self) -> bool:
        return super().is_a_warp and not self.padding[1]

    def zoomed(self, volume: Volume, factors: Array, keep_size: bool) -> Volume:
        """`factors` is (ndim or 1, rows or 1)."""
        old = once_if_alike(volume.shape)
        how = Resizing.whole(volume, (old * factors).astype(np.int64), bool(self.arguments["align_corners"]))
        volume.require(
            how.new.min(axis=0) > 0,
            lambda row: (
                f"a zoom by {factors[:, row % factors.shape[1]].round(3).tolist()} leaves nothing of its size "
                f"{volume.shape[:, row].tolist()}. Give an axis of one voxel a zoom of 1."
            ),
        )
        if not keep_size:
            return self.resized(volume, how).noted(zoom=factors)
        start = centre_start(how.new, old) - np.maximum(old - how.new, 0) // 2
        padding = geometry.PADDINGS[self.padding[0]]
        if padding is None and not volume.scope.lazy:
            return geometry.window(self.resized(volume, how), start, old, *self.padding).noted(zoom=factors)
        return self.resized(volume, how._replace(start=start, shape=old), padding or "Zeros").noted(zoom=factors)


class Zoom(_Zooming):
    """Resizes each axis to its length times `zoom`, rounded down. With `keep_size`, crops or pads back to the old."""

    zoom: Factors
    mode: Mode = None
    padding_mode: str = "edge"
    align_corners: bool | None = None
    dtype: DType = np.float32
    keep_size: bool = True
    lazy: bool = False

    call_order = ("mode", "padding_mode", "align_corners", "dtype")

    def check(self) -> None:
        super().check()
        _check_factors("zoom", self.zoom)

    def apply(self, volume: Volume) -> Volume:
        return self.zoomed(volume, per_axis(volume, "zoom", self.zoom), self.keep_size)


class Zoomd(DictForm, form=Zoom, per_key="mode padding_mode align_corners dtype"): ...


class RandZoom(_Zooming, RandomTransform):
    """Zooms by a factor from `min_zoom` to `max_zoom`: one for all axes, or one for each.

    Of two factors in 3D, the first is for the first two axes.
    """

    prob: float = 0.1
    min_zoom: Factors = 0.9
    max_zoom: Factors = 1.1
    mode: Mode = None
    padding_mode: str = "edge"
    align_corners: bool | None = None
    dtype: DType = np.float32
    keep_size: bool = True
    lazy: bool = False

    call_order = ("mode", "padding_mode", "align_corners", "dtype")

    def check(self) -> None:
        super().check()
        _check_factors("min_zoom", self.min_zoom)
        _check_factors("max_zoom", self.max_zoom)
        require(len(as_tuple(self.min_zoom)) == len(as_tuple(self.max_zoom)), "min_zoom and max_zoom differ in length")

    def apply(self, volume: Volume) -> Volume:
        low, high = np.array([as_tuple(self.min_zoom), as_tuple(self.max_zoom)], float)[..., None]
        volume.require(len(low) <= volume.ndim, lambda _: f"it has {volume.ndim} spatial axes, but {len(low)} zooms")
        factors = volume.scope.draws.uniform("zoom", low, high, len(low))
        return self.zoomed(volume, factors[[0, 0, 1]] if 1 < len(low) < volume.ndim else factors, self.keep_size)


class RandZoomd(DictForm, form=RandZoom, per_key="mode padding_mode align_corners dtype"): ...


class RandSimulateLowResolution(Resampling, RandomTransform):
    """Resizes by a factor drawn from `zoom_range`, and back. As in MONAI, each key draws a factor of its own."""

    prob: float = 0.1
    downsample_mode: str = "nearest"
    upsample_mode: str | None = None
    zoom_range: Sequence[float] = (0.5, 1.0)
    align_corners: bool = False
    device: Place = None

    def check(self) -> None:
        option("downsample_mode", self.downsample_mode, MODES)
        option("upsample_mode", self.upsample_mode or "linear", MODES)
        require(interval("zoom_range", self.zoom_range)[0] > 0, f"zoom_range must be above 0: {self.zoom_range!r}")
        check_device(self.device)

    def _resized(self, volume: Volume, size: Array, mode: str | None) -> Volume:
        interpolation = MODES[mode_for(volume, mode, "linear")]
        how = Resizing.whole(volume, size, self.align_corners and interpolation in _BLENDING)
        return resize(volume, how, Sampler(interpolation, "Border"))

    def apply(self, volume: Volume) -> Volume:
        [zoom] = volume.scope.draws.uniform(f"zoom of {volume.key}", *interval("zoom_range", self.zoom_range))
        coarse = self._resized(volume, np.maximum(np.round(volume.shape * zoom), 1).astype(int), self.downsample_mode)
        result = self._resized(coarse, volume.shape, self.upsample_mode)
        return sent_to(replace(result, history=volume.history).noted(zoom=zoom), self.device)


class RandSimulateLowResolutiond(
    DictForm,
    form=RandSimulateLowResolution,
    order="prob downsample_mode upsample_mode zoom_range align_corners allow_missing_keys device",
): ...
