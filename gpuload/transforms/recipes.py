"""Ready recipes."""

from __future__ import annotations

from collections.abc import Sequence

from gpuload.transforms.arguments import Interval, as_tuple, interval, require, whole_numbers
from gpuload.transforms.base import Keys
from gpuload.transforms.compose import Compose
from gpuload.transforms.nnunet.intensity import (
    ChannelBlurd,
    ChannelBrightnessd,
    ChannelContrastd,
    ChannelGammad,
    ChannelLowResolutiond,
    Noised,
)
from gpuload.transforms.nnunet.ranges import Range
from gpuload.transforms.nnunet.spatial import Mirrord, RotateScaleCropd, is_thin


def nnunet_augmentation(
    patch_size: Sequence[int] | int,
    image_keys: Keys = "image",
    label_keys: Keys = "label",
    rotation: Interval | None = None,
    mirror_axes: Sequence[int] | None = None,
) -> Compose:
    """nnU-Net's default augmentation at its own probabilities, for dicts. Gives float32 patches of `patch_size`.

    The patch is cut about the centre, so put a crop before it. nnU-Net makes that crop larger (205 voxels a side for a
    patch of 128), so that a rotation finds voxels and not padding. As there, labels go by weighted vote, and a 3D patch
    whose first side is under a third of its longest is turned and scaled slice by slice. By default `rotation` is
    nnU-Net's range for the patch, and all axes are mirrored. `label_keys=None` is for samples without labels.
    """
    images, labels = as_tuple(image_keys), as_tuple(() if label_keys is None else label_keys)
    require(images, "image_keys must name at least one key")
    whole_numbers("patch_size", patch_size, least=1)
    whole_numbers("mirror_axes", mirror_axes, optional=True)
    keys, by_slice = images + labels, is_thin(as_tuple(patch_size))
    factors, powers = Range(0.75, 1.25, median=1), Range(0.7, 1.5, median=1)
    return Compose(
        [
            RotateScaleCropd(
                keys,
                patch_size,
                rotation=None if rotation is None else Range(*interval("rotation", rotation)),
                rotation_prob=0.2,
                scaling=Range(0.7, 1.4),
                scaling_prob=0.2,
                by_slice=by_slice,
                is_label=[key in labels for key in keys],
            ),
            Noised(images, prob=0.1, std=0.1),
            ChannelBlurd(images, 0.2, Range(0.5, 1), channel_prob=0.5),
            ChannelBrightnessd(images, 0.15, factors),
            ChannelContrastd(images, 0.15, factors),
            ChannelLowResolutiond(images, 0.25, Range(0.5, 1), kept_axes=(0,) if by_slice else (), channel_prob=0.5),
            ChannelGammad(images, 0.1, powers, invert_image=True),
            ChannelGammad(images, 0.3, powers),
            *(Mirrord(keys, axis, mirror_axes is None) for axis in (range(3) if mirror_axes is None else mirror_axes)),
        ]
    )
