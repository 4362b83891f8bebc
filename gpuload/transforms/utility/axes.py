"""Dropping an axis, and repeating channels."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gpuload.primitives import channels, geometry
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm
from gpuload.transforms.utility.types import OnAnyValue


def own_axis(volume: Volume, axis: int) -> int:
    """An axis as the user counts it, as 0 for the channels and from 1 up for space."""
    count = len(volume.full_shape())
    volume.require(-count <= axis < count, lambda _: f"it has {count} axes, so there is no dim={axis}")
    axis %= count
    return {"first": axis, "last": (axis + 1) % count, "none": axis + 1}[volume.traits.layout]


class SqueezeDim(OnAnyValue):
    """Drops the axis `dim`, which has length 1, or all such axes for None. `update_meta` lets the affine follow."""

    dim: int | None = 0
    update_meta: bool = True

    def check(self) -> None:
        require(self.dim is None or isinstance(self.dim, int), f"dim must be an axis or None, got {self.dim!r}")

    def apply(self, volume: Volume) -> Volume:
        if self.dim is not None:
            return self._without(volume, self.dim)
        for axis, lengths in reversed(list(enumerate(volume.full_shape()))):
            if channels.agreed(lengths == 1):
                volume = self._without(volume, axis)
        return volume.changed()

    def _without(self, volume: Volume, dim: int) -> Volume:
        axis, shape = own_axis(volume, dim) - 1, volume.full_shape()
        volume.require(shape[dim] == 1, lambda row: f"axis {dim} of its shape {shape[:, row].tolist()} is not 1")
        if axis < 0:
            return volume.changed().but(layout="none")
        volume.require(volume.ndim > 1, lambda _: "no spatial axis would be left")
        # The kernels keep unused axes in front, and an affine keeps them at the back.
        others = [other for other in range(volume.ndim) if other != axis]
        history = geometry.permute(volume, np.array([*others, axis])[:, None]).history
        squeezed = geometry.permute(volume, np.array([axis, *others])[:, None]).but(ndim=volume.ndim - 1)
        return replace(squeezed, history=history if self.update_meta else volume.history, unwarped=None)

    def convert(self, value: Any) -> torch.Tensor:
        tensor = torch.as_tensor(value)
        if self.dim is None:
            return tensor.squeeze()
        require(-tensor.ndim <= self.dim < tensor.ndim and tensor.shape[self.dim] == 1, f"axis {self.dim} is not 1")
        return tensor.squeeze(self.dim)


class SqueezeDimd(DictForm, form=SqueezeDim): ...


class RepeatChannel(ArrayTransform):
    """Gives each channel `repeats` times in a row."""

    repeats: int

    def check(self) -> None:
        whole_numbers("repeats", self.repeats, least=1)

    @property
    def takes_mask(self) -> bool:
        return False

    def apply(self, volume: Volume) -> Volume:
        return channels.select(volume.changed(), 0, volume.channels, int(self.repeats))


class RepeatChanneld(DictForm, form=RepeatChannel): ...
