"""Ready recipes, and the steps in which they differ from MONAI's transforms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY

import numpy as np

from gpuload.core.draws import derive
from gpuload.primitives import channels, filters, geometry
from gpuload.primitives.items import Key
from gpuload.primitives.resample import warp
from gpuload.primitives.volume import Scope, Volume
from gpuload.transforms.arguments import Interval, as_tuple, interval, per_axis, require, whole_numbers
from gpuload.transforms.base import DictForm, Keys, RandomTransform
from gpuload.transforms.compose import Compose
from gpuload.transforms.intensity import RandGaussianNoised, RandScaleIntensityd, RandScaleIntensityFixedMeand
from gpuload.transforms.intensity.contrast import gamma_corrected
from gpuload.transforms.spatial import RandFlipd, RandSimulateLowResolution
from gpuload.transforms.spatial.matrices import affine_matrix, between_centres
from gpuload.transforms.spatial.sampling import Resampling, require_plane_or_volume


class RotateScaleCrop(Resampling, RandomTransform):
    """Cuts a patch about the centre, after a rotation and a scaling that each have their own coin. Pads with zeros."""

    patch_size: Sequence[int] | int
    rotation: Interval
    scaling: Interval
    chance: float
    mode: str | None = None
    padding_mode: str = "zeros"

    def check(self) -> None:
        whole_numbers("patch_size", self.patch_size, least=1)
        interval("rotation", self.rotation)

    def apply(self, volume: Volume) -> Volume:
        require_plane_or_volume(volume)
        scope, ndim = volume.scope, volume.ndim
        patch = np.broadcast_to(per_axis(volume, "patch_size", self.patch_size).astype(np.int64), volume.shape.shape)
        rotates, scales = scope.draws.uniform("coins", count=2) < self.chance
        angle = rotates * scope.draws.uniform("angle", *interval("rotation", self.rotation), 3 if ndim == 3 else 1)
        scale = np.where(scales, scope.draws.uniform("scale", *interval("scaling", self.scaling))[0], 1)
        with scope.only(rotates | scales):
            matrix = affine_matrix(ndim, scope.count, list(angle), scale=[scale] * ndim, order="xyz")
            volume = warp(volume, between_centres(matrix, volume.shape, patch), patch, self.sampler(volume))
        # The warped rows have their size already, so this moves only the others.
        return geometry.window(volume, volume.shape // 2 - patch // 2, patch).noted(angle=angle, scale=scale)


class RotateScaleCropd(DictForm, form=RotateScaleCrop, per_key="mode"): ...


@contextmanager
def _drawing_for(scope: Scope, channel: int) -> Iterator[None]:
    rows = scope.rows
    scope.rows = rows._replace(seeds=derive(rows.seeds, channel))
    try:
        yield
    finally:
        scope.rows = rows


class _ByChannel(RandomTransform):
    """In a row that wins `prob`, each channel has a coin of its own, `channel_prob`, and draws of its own."""

    prob: float
    _: KW_ONLY
    channel_prob: float = 1.0

    def on_channel(self, volume: Volume) -> Volume:
        raise NotImplementedError

    def _maybe(self, volume: Volume, channel: int) -> Volume:
        scope = volume.scope
        with _drawing_for(scope, channel), scope.only(scope.draws.bernoulli(self.channel_prob)):
            return self.on_channel(volume)

    def apply(self, volume: Volume) -> Volume:
        if volume.channels == 1:
            return self._maybe(volume, 0)
        volume = volume.stored()  # or the expression would hold the steps so far once for each channel
        joined = channels.concatenate([self._maybe(channels.select(volume, c, 1), c) for c in range(volume.channels)])
        return volume.becomes(joined.active).noted()


class ChannelBlur(_ByChannel):
    """Blurs by a sigma for each axis, with Gaussian taps that add up to 1 and a mirror at the edge."""

    sigma: tuple[float, float]

    def on_channel(self, volume: Volume) -> Volume:
        sigma = volume.scope.draws.uniform("sigma", *self.sigma, volume.ndim)
        radius, widest = (3 * sigma + 0.25).astype(np.int64), int(3 * self.sigma[1] + 0.25)
        distance = np.arange(widest + 1)[:, None, None]
        taps = np.exp(-0.5 * (distance / sigma) ** 2) * (distance <= radius)
        padded = geometry.pad(volume, radius, volume.shape + 2 * radius, "reflect")
        blurred = filters.separable(padded, taps / (2 * taps.sum(axis=0) - 1), radius)
        return volume.becomes(geometry.crop(blurred, radius, volume.shape).active).noted(sigma=sigma)


class ChannelBlurd(DictForm, form=ChannelBlur): ...


class ChannelLowResolution(_ByChannel):
    """Resizes by a factor from `zoom_range`, and back."""

    zoom_range: tuple[float, float]

    def on_channel(self, volume: Volume) -> Volume:
        return RandSimulateLowResolution(1.0, "nearest-exact", "linear", self.zoom_range).apply(volume)


class ChannelLowResolutiond(DictForm, form=ChannelLowResolution): ...


class ChannelGamma(_ByChannel):
    """AdjustContrast that keeps the mean and deviation, with a power in `gamma` that is below 1 half of the time."""

    gamma: tuple[float, float]
    invert_image: bool

    def on_channel(self, volume: Volume) -> Volume:
        gamma = np.interp(volume.scope.draws.uniform("gamma")[0], (0, 0.5, 1), (self.gamma[0], 1, self.gamma[1]))
        return gamma_corrected(volume.noted(gamma=gamma), gamma, self.invert_image, True)


class ChannelGammad(DictForm, form=ChannelGamma): ...


def nnunet_augmentation(
    patch_size: Sequence[int] | int,
    image_keys: Keys = "image",
    label_keys: Keys = "label",
    rotation: Interval = math.pi / 6,
    mirror_axes: Sequence[int] = (0, 1, 2),
) -> Compose:
    """nnU-Net's default 3D augmentation at its own probabilities, for dicts. Gives float32 patches of `patch_size`.

    The patch is cut about the centre, so put a crop before it. nnU-Net makes that crop larger (205 voxels a side for a
    patch of 128), so that a rotation finds voxels and not padding. Unlike there, labels take the nearest voxel, and a
    patch with one short axis is not treated as a stack of slices. `label_keys=None` is for samples without labels.
    """
    images, labels = as_tuple(image_keys), as_tuple(() if label_keys is None else label_keys)
    require(images, "image_keys must name at least one key")
    keys: tuple[Key, ...] = images + labels
    modes = ["bilinear"] * len(images) + ["nearest"] * len(labels)
    return Compose(
        [
            RotateScaleCropd(keys, patch_size, rotation, scaling=(0.7, 1.4), chance=0.2, mode=modes),
            RandGaussianNoised(images, prob=0.1, std=0.1),
            ChannelBlurd(images, prob=0.2, sigma=(0.5, 1.0), channel_prob=0.5),
            RandScaleIntensityd(images, factors=0.25, prob=0.15, channel_wise=True),
            RandScaleIntensityFixedMeand(images, factors=0.25, preserve_range=True, prob=0.15, channel_wise=True),
            ChannelLowResolutiond(images, prob=0.25, zoom_range=(0.5, 1.0), channel_prob=0.5),
            ChannelGammad(images, prob=0.1, gamma=(0.7, 1.5), invert_image=True),
            ChannelGammad(images, prob=0.3, gamma=(0.7, 1.5), invert_image=False),
            *(RandFlipd(keys, prob=0.5, spatial_axis=axis) for axis in mirror_axes),
        ]
    )
