"""Noise on every voxel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuload.primitives import pointwise
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Array, Struct, f32, f64
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, numbers, require
from gpuload.transforms.base import DictForm, DType, RandomTransform


class RandGaussianNoise(RandomTransform):
    """Adds noise, the same to all keys. Its deviation is drawn from 0..`std`, or is `std` with `sample_std=False`."""

    call_order = ("mean",)

    prob: float = 0.1
    mean: float = 0.0
    std: float = 0.1
    dtype: DType = np.float32
    sample_std: bool = True

    def check(self) -> None:
        numbers(mean=self.mean, std=self.std)
        require(self.std >= 0, f"std must not be negative, got {self.std!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        std = volume.scope.draws.uniform("std", 0, self.std)[0] if self.sample_std else f32(self.std)
        noise = Struct(
            "GaussianNoise",
            costly=True,
            mean=f32(self.mean),
            deviation=f32(std),
            bits=pointwise.voxel_bits(volume, "noise"),
        )
        return pointwise.paint(volume.noted(std=std), noise, self.output_dtype(volume))


class RandGaussianNoised(
    DictForm, form=RandGaussianNoise, order="prob mean std dtype allow_missing_keys sample_std"
): ...


class RandRicianNoise(RandomTransform):
    """Gives the noise of an MRI magnitude image, anew for each key. With `relative`, `std` is in the image's own."""

    prob: float = 0.1
    mean: Sequence[float] | float = 0.0
    std: Sequence[float] | float = 1.0
    channel_wise: bool = False
    relative: bool = False
    sample_std: bool = True
    dtype: DType = np.float32

    def check(self) -> None:
        for name, given in (("mean", self.mean), ("std", self.std)):
            require(all(map(is_number, as_tuple(given))), f"{name} takes finite numbers, got {given!r}")
            require(self.channel_wise or is_number(given), f"a {name} for each channel needs channel_wise=True")
        require(min(as_tuple(self.std)) >= 0, f"std must not be negative, got {self.std!r}")

    def _per_channel(self, volume: Volume, name: str) -> Array:
        values = f64(as_tuple(getattr(self, name)))
        fits = len(values) in (1, volume.channels)
        volume.require(fits, lambda _: f"it has {volume.channels} channels, but {name} has {len(values)}")
        return values[:, None]

    def apply(self, volume: Volume) -> Volume:
        groups = volume.channels if self.channel_wise else 1
        mean, std = self._per_channel(volume, "mean"), self._per_channel(volume, "std")
        if self.sample_std:
            std = volume.scope.draws.uniform(f"std {volume.key}", 0, std, groups)
        volume, unit = volume.noted(std=std), pointwise.per_channel(1)
        if self.relative:
            volume, found = statistics(volume, self.channel_wise)
            count = volume.voxels // groups
            std, unit = std * np.sqrt(count / np.maximum(count - 1, 1)), found.deviation  # the sample's deviation
        sizes = {"means": pointwise.per_channel(mean), "deviations": pointwise.per_channel(std), "unit": unit}
        bits = {f"{part}_bits": pointwise.voxel_bits(volume, f"{part} {volume.key}") for part in ("real", "imaginary")}
        return pointwise.paint(volume, Struct("RicianNoise", costly=True, **sizes, **bits), self.output_dtype(volume))

    def drawn_or_not(self, volume: Volume) -> Volume:
        return pointwise.cast(volume, self.output_dtype(volume))


class RandRicianNoised(DictForm, form=RandRicianNoise): ...
