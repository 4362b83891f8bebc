"""Gaussian blurs, the sharpening built from them, and the median filter."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuload.primitives import filters, pointwise
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    Interval,
    as_tuple,
    is_number,
    numbers,
    option,
    pair,
    per_axis,
    require,
    whole_numbers,
)
from gpuload.transforms.base import ArrayTransform, DictForm, RandomTransform

Sigmas = Sequence[float] | float
Pair = tuple[float, float]

_LARGEST_WINDOW = 11**3  # a median's time grows with the square of this, and a GPU thread holds half of it


def _check_sigmas(approx: str, **sigmas: Sigmas) -> None:
    may_be_zero = option("approx", approx, filters.APPROXIMATIONS) != "sampled"
    for name, given in sigmas.items():
        values = as_tuple(given)
        fits = values and all(is_number(sigma) and (sigma > 0 or (sigma == 0 and may_be_zero)) for sigma in values)
        require(fits, f"{name} takes numbers {'from 0 up' if may_be_zero else 'above 0'}, got {given!r}")


def _blurred(volume: Volume, sigma: Array, bounds: Sequence[Sigmas], approx: str) -> Volume:
    largest = max(max(as_tuple(bound)) for bound in bounds)
    return filters.gaussian(volume, sigma, largest, approx=approx.lower())


def _unsharp_masked(once: Volume, sigma: Array, bounds: Sequence[Sigmas], approx: str, alpha: Array | float) -> Volume:
    once = once.cheap()
    return pointwise.combine(once, _blurred(once, sigma, bounds, approx), Struct("AwayFrom", by=f32(alpha)))


def _drawn(volume: Volume, name: str, ranges: Sequence[Sigmas]) -> Array:
    low, high = np.array(ranges[: volume.ndim], float).T[..., None]
    return volume.scope.draws.uniform(name, low, high, volume.ndim)


class GaussianSmooth(ArrayTransform):
    """Blurs by `sigma` voxels (one number, or one for each axis), with zeros beyond the edge."""

    sigma: Sigmas = 1.0
    approx: str = "erf"

    def check(self) -> None:
        _check_sigmas(self.approx, sigma=self.sigma)

    def apply(self, volume: Volume) -> Volume:
        return _blurred(volume, per_axis(volume, "sigma", self.sigma), [self.sigma], self.approx)


class GaussianSmoothd(DictForm, form=GaussianSmooth): ...


class RandGaussianSmooth(RandomTransform):
    """Blurs by a sigma drawn for each axis."""

    sigma_x: Pair = (0.25, 1.5)
    sigma_y: Pair = (0.25, 1.5)
    sigma_z: Pair = (0.25, 1.5)
    prob: float = 0.1
    approx: str = "erf"

    def _ranges(self) -> dict[str, Pair]:
        return {name: pair(name, getattr(self, name)) for name in ("sigma_x", "sigma_y", "sigma_z")}

    def check(self) -> None:
        _check_sigmas(self.approx, **self._ranges())

    def apply(self, volume: Volume) -> Volume:
        ranges = [*self._ranges().values()]
        sigma = _drawn(volume, "sigma", ranges)
        return _blurred(volume.noted(sigma=sigma), sigma, ranges, self.approx)


class RandGaussianSmoothd(DictForm, form=RandGaussianSmooth, order="sigma_x sigma_y sigma_z approx prob"): ...


class GaussianSharpen(ArrayTransform):
    """Blurs by `sigma1`, then adds `alpha` times the detail that a second blur by `sigma2` would remove."""

    sigma1: Sigmas = 3.0
    sigma2: Sigmas = 1.0
    alpha: float = 30.0
    approx: str = "erf"

    def check(self) -> None:
        _check_sigmas(self.approx, sigma1=self.sigma1, sigma2=self.sigma2)
        numbers(alpha=self.alpha)

    def apply(self, volume: Volume) -> Volume:
        once = _blurred(volume, per_axis(volume, "sigma1", self.sigma1), [self.sigma1], self.approx)
        return _unsharp_masked(once, per_axis(volume, "sigma2", self.sigma2), [self.sigma2], self.approx, self.alpha)


class GaussianSharpend(DictForm, form=GaussianSharpen): ...


class RandGaussianSharpen(RandomTransform):
    """Sharpens with drawn sigmas and `alpha`. A single number for a second sigma draws between it and the first."""

    sigma1_x: Pair = (0.5, 1.0)
    sigma1_y: Pair = (0.5, 1.0)
    sigma1_z: Pair = (0.5, 1.0)
    sigma2_x: Interval = 0.5
    sigma2_y: Interval = 0.5
    sigma2_z: Interval = 0.5
    alpha: Pair = (10.0, 30.0)
    approx: str = "erf"
    prob: float = 0.1

    def check(self) -> None:
        sigmas = {name: value for name, value in self.arguments.items() if name.startswith("sigma")}
        for name, value in (sigmas | {"alpha": self.alpha}).items():
            if not (name.startswith("sigma2") and is_number(value)):
                pair(name, value)
        _check_sigmas(self.approx, **sigmas)

    def apply(self, volume: Volume) -> Volume:
        firsts, seconds = (self.sigma1_x, self.sigma1_y, self.sigma1_z), (self.sigma2_x, self.sigma2_y, self.sigma2_z)
        draws, sigma1 = volume.scope.draws, _drawn(volume, "sigma1", firsts)
        ends = [(*as_tuple(second), first)[:2] for second, first in zip(seconds, sigma1, strict=False)]
        sigma2 = np.concatenate([draws.uniform(f"sigma2 {axis}", *both) for axis, both in enumerate(ends)])
        alpha = draws.uniform("alpha", *self.alpha)[0]
        once = _blurred(volume.noted(sigma1=sigma1, sigma2=sigma2, alpha=alpha), sigma1, firsts, self.approx)
        return _unsharp_masked(once, sigma2, [*firsts, *seconds], self.approx, alpha)


class RandGaussianSharpend(DictForm, form=RandGaussianSharpen): ...


class MedianSmooth(ArrayTransform):
    """Gives each voxel the median of those within `radius` of it on each axis, as float32."""

    radius: Sequence[int] | int = 1

    def check(self) -> None:
        whole_numbers("radius", self.radius, least=0)

    def apply(self, volume: Volume) -> Volume:
        radius = per_axis(volume, "radius", self.radius).astype(np.int64)
        volume.require(
            np.prod(2.0 * radius + 1) <= _LARGEST_WINDOW,
            lambda _: f"with radius={self.radius}, a window would hold more than {_LARGEST_WINDOW} voxels",
        )
        return filters.median(volume, radius)


class MedianSmoothd(DictForm, form=MedianSmooth): ...
