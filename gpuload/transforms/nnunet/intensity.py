"""nnU-Net's changes of intensity, in which each channel has a coin and a parameter of its own."""

from __future__ import annotations

from dataclasses import KW_ONLY

import numpy as np
import torch

from gpuload.core.draws import Draws, derive
from gpuload.primitives import pointwise, resample
from gpuload.primitives.reduce import assert_finite, statistics
from gpuload.primitives.structs import Array, Mask, Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.base import DictForm, RandomTransform
from gpuload.transforms.intensity import RandGaussianNoise
from gpuload.transforms.nnunet.ranges import Range


def _channel_draws(volume: Volume, name: str, count: int = 1) -> Array:
    """Uniform numbers, (channels, count, rows)."""
    seeds, position = volume.scope.rows.seeds, volume.scope.position
    return np.stack([Draws(derive(seeds, c), position).uniform(name, count=count) for c in range(volume.channels)])


def _branched(volume: Volume) -> Volume:
    """Gives the drawn rows a branch of their own, so that costly work leaves the expression once they are stored."""
    return volume.becomes(volume.active)


class Noise(RandGaussianNoise):
    """RandGaussianNoise, stored at once. Otherwise each later step that takes statistics would need a pass for it."""

    def apply(self, volume: Volume) -> Volume:
        return super().apply(_branched(volume)).stored()


class Noised(DictForm, form=Noise): ...


class _ByChannel(RandomTransform):
    """In a row that wins `prob`, each channel is changed with `channel_prob`, by a parameter drawn from `range`.

    The other channels of such a row go through the same kernel, with the parameter that changes nothing.
    """

    prob: float
    range: Range
    _: KW_ONLY
    channel_prob: float = 1.0

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        """`drawn` is (channels, rows)."""
        raise NotImplementedError

    def apply(self, volume: Volume) -> Volume:
        drawn = _channel_draws(volume, "coin")[:, 0] < self.channel_prob
        with volume.scope.only(None if self.channel_prob >= 1 else np.asarray(drawn.any(axis=0))):
            return self.changed(pointwise.cast(volume, torch.float32), drawn)

    def _factors(self, volume: Volume, drawn: Mask) -> Array:
        return np.where(drawn, self.range.at(volume.scope.draws.uniform("factor", count=volume.channels)), 1)


class ChannelBrightness(_ByChannel):
    """Multiplies by a factor."""

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        factor = self._factors(volume, drawn)
        return pointwise.apply(volume.noted(factor=factor), pointwise.scale(factor))


class ChannelBrightnessd(DictForm, form=ChannelBrightness): ...


class ChannelContrast(_ByChannel):
    """Multiplies the distance from the channel's mean by a factor. `preserve_range` clips to the range before."""

    preserve_range: bool = True

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        factor = self._factors(volume, drawn)
        volume, found = statistics(volume.noted(factor=factor), channel_wise=True)
        volume = pointwise.apply(volume, Struct("ScaleAbout", gain=pointwise.per_channel(factor), centre=found.mean))
        if not self.preserve_range:
            return volume
        return pointwise.apply(volume, Struct("ClipBetween", low=found.low, high=found.high))


class ChannelContrastd(DictForm, form=ChannelContrast): ...


class ChannelGamma(_ByChannel):
    """Raises the channel's range, or its negative, to a power. `retain_stats` restores the mean and deviation."""

    invert_image: bool = False
    retain_stats: bool = True

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        gamma = np.where(drawn, self.range.at(_channel_draws(volume, "gamma")[:, 0]), 1)
        volume, before = statistics(volume.noted(gamma=gamma), channel_wise=True)
        sign, powers = f32(-1 if self.invert_image else 1), pointwise.per_channel(gamma)
        curve = Struct("ChannelPower", costly=True, sign=sign, powers=powers, statistics=before.found)
        volume = pointwise.apply(_branched(volume), curve)
        if not self.retain_stats:
            return volume
        volume, now = statistics(volume, channel_wise=True)
        return pointwise.apply(volume, Struct("RestoreMoments", now=now.found, before=before.found))


class ChannelGammad(DictForm, form=ChannelGamma): ...


def _blur_radius(sigma: Array) -> Array:
    return np.asarray(3 * sigma + 0.25, np.int64)


class ChannelBlur(_ByChannel):
    """Blurs by a sigma for each axis, or by one for all if `isotropic`. The taps add up to 1, and edges are mirrors."""

    isotropic: bool = False

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        sigma = self.range.at(_channel_draws(volume, "sigma", 1 if self.isotropic else volume.ndim))
        sigma = np.broadcast_to(sigma, (volume.channels, volume.ndim, volume.scope.count))
        radius = _blur_radius(sigma) * drawn[:, None]
        distance = np.arange(int(_blur_radius(np.array(self.range.high))) + 1)[:, None]
        volume = assert_finite(volume).noted(sigma=sigma * drawn[:, None])
        for own, axis in enumerate(range(3 - volume.ndim, 3)):
            taps = np.exp(-0.5 * (distance / sigma[:, own, None]) ** 2) * (distance <= radius[:, own, None])
            taps /= 2 * taps.sum(axis=1, keepdims=True) - 1
            volume = volume.cheap()
            fields = {"length": i32(volume.extent[axis]), "radius": i32(radius[:, own]), "taps": f32(taps)}
            node = Struct("MirroredFilter", axis, volume.channels, len(distance), **fields, inner=volume.active)
            volume = volume.becomes(node).stored()
        return volume


class ChannelBlurd(DictForm, form=ChannelBlur): ...


class ChannelLowResolution(_ByChannel):
    """Shrinks by one factor for all axes but `kept_axes`, taking the nearest voxel, and enlarges again linearly."""

    kept_axes: tuple[int, ...] = ()

    def changed(self, volume: Volume, drawn: Mask) -> Volume:
        zoom = np.where(drawn, self.range.at(_channel_draws(volume, f"zoom of {volume.key}")[:, 0]), 1)
        coarse = np.maximum(np.round(volume.extent * zoom[:, None]), 1)
        for axis in self.kept_axes:
            coarse[:, 3 - volume.ndim + axis] = volume.shape[axis]
        volume, index = resample.gatherable(assert_finite(volume))
        fields = {"size": i32(volume.extent), "coarse": i32(coarse)}
        node = Struct("Coarsened", volume.ndim, volume.channels, index, **fields, inner=volume.active)
        return volume.becomes(node).stored().noted(zoom=zoom)


class ChannelLowResolutiond(DictForm, form=ChannelLowResolution): ...
