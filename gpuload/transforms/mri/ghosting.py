"""The faint, shifted copies that a periodic movement, such as a pulse, leaves along the phase axis of an MRI scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpuload.primitives import fourier, geometry, pointwise
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, is_number, pair, require, spatial_axes, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform


def add_ghosts(volume: Volume, axis: Array, ghosts: Array, intensity: Array, spared: tuple[Array, Array]) -> Volume:
    """Damps every `ghosts`th plane of the centred spectrum along `axis` by `intensity`. Gives float32.

    The planes from `spared[0]` up to `spared[1]` stay as they are. All of these have a value for each row.
    """
    order = np.argsort(np.arange(volume.ndim)[:, None] == axis, axis=0, kind="stable")  # the axis comes last
    band = Struct("Band", first=i32(spared[0]), end=i32(spared[1]))
    comb = Struct("Comb", period=f32(np.maximum(ghosts, 1)), damped=f32(1 - intensity * (ghosts > 0)), spared=band)
    result = geometry.permute(fourier.filtered([(geometry.permute(volume, order), comb)], 1), order.argsort(axis=0))
    return pointwise.typed(replace(result, history=volume.history), volume, torch.float32, exact=True)


class RandGhosting(RandomTransform):
    """Adds the faint, shifted copies that a pulse or breathing leaves in an MRI scan, anew for each key.

    Their number is drawn from the range `num_ghosts`, their strength from `intensity`, and their direction from `axes`
    (by default all). The share `spared` of the lowest frequencies stays as it is, and the mean always does.
    """

    prob: float = 0.1
    num_ghosts: tuple[int, int] = (4, 10)
    intensity: tuple[float, float] = (0.5, 1.0)
    axes: Sequence[int] | int | None = None
    spared: float = 0.0

    def check(self) -> None:
        pair("num_ghosts", self.num_ghosts)
        whole_numbers("num_ghosts", self.num_ghosts, least=1)
        require(pair("intensity", self.intensity)[0] >= 0, f"intensity must not be negative, got {self.intensity!r}")
        require(as_tuple(self.axes), "axes must not be empty")
        whole_numbers("axes", self.axes, optional=self.axes is None)
        require(is_number(self.spared) and 0 <= self.spared <= 1, f"spared must be from 0 to 1, got {self.spared!r}")

    def apply(self, volume: Volume) -> Volume:
        draws, axes = volume.scope.draws, np.array(spatial_axes(volume, "axes", self.axes))
        axis = axes[draws.integers(f"axis {volume.key}", 0, len(axes) - 1)[0]]
        ghosts = draws.integers(f"ghosts {volume.key}", *map(int, pair("num_ghosts", self.num_ghosts)))[0]
        intensity = draws.uniform(f"intensity {volume.key}", *pair("intensity", self.intensity))[0]
        length = volume.shape[axis, np.arange(len(axis))]
        reach = (self.spared * length / 2).astype(np.int64)
        noted = volume.noted(axis=axis, num_ghosts=ghosts, intensity=intensity)
        return add_ghosts(noted, axis, ghosts, intensity, (length // 2 - reach, length // 2 + reach + 1))


class RandGhostingd(DictForm, form=RandGhosting): ...
