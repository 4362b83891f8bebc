"""Nyúl and Udupa's standardisation, which gives the same tissue the same value in MRI scans of one kind."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from gpuload.primitives import histogram, pointwise
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, require
from gpuload.transforms.base import ArrayTransform, DictForm

_PERCENTS = (1, 10, 20, 30, 40, 50, 60, 70, 80, 90, 99)
_QUARTILES = (3, 9)  # where TorchIO's 13 landmarks have the 25th and the 75th percentile, which it does not use


def percentiles_inside(volume: Volume, mask: Volume | None, percents: Sequence[float]) -> histogram.Percentiles:
    """Over all channels, where `mask` is not 0. They are NaN if it is 0 everywhere. Both should be cheap to read."""
    counted = volume if mask is None else pointwise.combine(volume, mask, Struct("BlankOutside"))
    return histogram.percentiles_of(counted, percents)


def checked_landmarks(landmarks: Any) -> Array:
    values = as_tuple(landmarks)
    require(
        len(values) in (11, 13) and all(map(is_number, values)),
        f"landmarks must be the 11 numbers from StandardizeHistogram.fit, or TorchIO's 13, got {landmarks!r}",
    )
    return np.delete(values, _QUARTILES) if len(values) == 13 else np.array(values)


def standardized(volume: Volume, mask: Volume | None, landmarks: Any) -> Volume:
    """Takes the percentiles inside `mask` to the landmarks, and changes all voxels. Both should be cheap to read."""
    found = percentiles_inside(volume, mask, _PERCENTS).found
    levels = f32(checked_landmarks(landmarks))[:, None]
    return pointwise.apply(volume, Struct("ToLandmarks", len(levels), costly=True, landmarks=levels, percentiles=found))


class StandardizeHistogram(ArrayTransform):
    """Maps the image's percentiles 1, 10, 20, ... 90, 99 to `landmarks`, with straight lines between and beyond them.

    `fit` finds landmarks, and those of TorchIO serve too. With `nonzero`, the percentiles leave zeros out.
    """

    landmarks: Any
    nonzero: bool = False

    def check(self) -> None:
        checked_landmarks(self.landmarks)

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @staticmethod
    def fit(images: Iterable[Any], nonzero: bool = False) -> list[float]:
        """The landmarks of a set of arrays or tensors: their mean percentiles, once each set spans 0 to 100."""
        scaled = []
        for number, image in enumerate(images):
            values = np.asarray(image.cpu() if isinstance(image, torch.Tensor) else image, np.float64)
            values = values[values != 0] if nonzero else values
            levels = np.percentile(values, _PERCENTS) if values.size else np.zeros(1)
            require(levels[-1] > levels[0], f"image {number} has NaN, or too few different values to give landmarks")
            scaled.append(100 * (levels - levels[0]) / (levels[-1] - levels[0]))
        require(scaled, "fit needs at least one image")
        return [float(level) for level in np.mean(scaled, axis=0)]

    def apply(self, volume: Volume) -> Volume:
        volume = assert_finite(volume).cheap()
        return standardized(volume, volume if self.nonzero else None, self.landmarks)


class StandardizeHistogramd(DictForm, form=StandardizeHistogram): ...
