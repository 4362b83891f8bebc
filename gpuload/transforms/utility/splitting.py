"""Cutting an image into its channels or slices, and fitting one image to the size of another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np

from gpuload.primitives import channels, geometry, pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.resample import Resizing, Sampler, resize
from gpuload.primitives.structs import Array, Struct, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, Keys
from gpuload.transforms.utility.axes import SqueezeDim, own_axis


class SplitDim(ArrayTransform):
    """Gives a list with an image for each index along `dim`. With `update_meta`, a slice's affine follows it."""

    dim: int = -1
    keepdim: bool = True
    update_meta: bool = True

    def check(self) -> None:
        require(isinstance(self.dim, int), f"dim must be an axis, got {self.dim!r}")

    @property
    def is_cacheable(self) -> bool:
        """The cache holds one result for each sample."""
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def count(self, volume: Volume) -> int:
        return channels.agreed(volume.full_shape()[own_axis(volume, self.dim)])

    def piece(self, volume: Volume, index: Array) -> Volume:
        """`index` has one entry for each row, or one for all."""
        axis = own_axis(volume, self.dim)
        if axis == 0:
            node = Struct("Channels", first=i32(index), repeats=i32(1), inner=volume.active)
            piece = volume.changed(node=node).but(channels=1)
        else:
            along = np.arange(volume.ndim)[:, None] == axis - 1
            piece = geometry.crop(volume, along * index, np.where(along, 1, volume.shape))
            piece = piece if self.update_meta else replace(piece, history=volume.history)
        return piece if self.keepdim else SqueezeDim(axis, update_meta=False).apply(piece)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        count = min(self.count(trace[key]) for key in steps)
        index = np.tile(np.arange(count), trace.scope.count)
        trace.repeat(count)
        for key in steps:
            trace[key] = self.piece(trace[key], index)


class _SplitKey(SplitDim):
    """Gives each index along `dim` a key of its own, `<key>_<postfix>`, or with `list_output` a sample of its own."""

    dim: int = 0
    _: KW_ONLY
    output_postfixes: Sequence[str] | None = None
    list_output: bool = False

    @property
    def is_cacheable(self) -> bool:
        return not self.list_output

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        if self.list_output:
            return super().lower_keys(trace, steps)
        for key in steps:
            trace[key] = volume = trace[key].cheap()
            count = self.count(volume)
            postfixes = range(count) if self.output_postfixes is None else self.output_postfixes
            if len(postfixes) != count:
                raise trace.error(f"it splits into {count} images, but there are {len(postfixes)} postfixes", key)
            for index, postfix in enumerate(postfixes):
                if (name := f"{key}_{postfix}") in trace:
                    raise trace.error(f"the sample already has this key, which was to take a piece of {key!r}", name)
                trace[name] = self.piece(volume, np.array([index]))


class SplitDimd(DictForm, form=_SplitKey, order="output_postfixes dim keepdim update_meta list_output"):
    def written_keys(self) -> None:
        return None


class _SameShape(ArrayTransform):
    """Resizes by nearest to the size of `source_key`, if no axis is further off than `allowed_shape_difference`.

    The affine stays as it is. It is Auto3DSeg's cure for labels that were saved a few voxels too large or small.
    """

    source_key: Key = "image"
    allowed_shape_difference: int = 5
    warn: bool = True

    def check(self) -> None:
        whole_numbers("allowed_shape_difference", self.allowed_shape_difference, least=0)

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return (self.source_key,)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key in steps:
            trace[key] = self._fitted(trace[key], trace[self.source_key].shape)

    def _fitted(self, volume: Volume, size: Array) -> Volume:
        def sizes(row: int) -> str:
            return (
                f"its size {volume.shape[:, row].tolist()} is not {size[:, row].tolist()}, that of {self.source_key!r}"
            )

        is_near = len(size) == volume.ndim and (abs(volume.shape - size) <= self.allowed_shape_difference).all(axis=0)
        volume.require(is_near, sizes)
        differs = (volume.shape != size).any(axis=0)
        if not differs.any():
            return volume
        for row in np.flatnonzero(differs).tolist() if self.warn else ():
            source = volume.history.origin(row).source
            volume.scope.setting.warn_once(f"{source} (key {volume.key!r}): {sizes(row)}, so it is resized")
        resized = resize(volume, Resizing.whole(volume, size), Sampler("Nearest", "Border"))
        return replace(pointwise.cast(resized, volume.dtype), history=volume.history)


class EnsureSameShaped(DictForm, form=_SameShape, order="allow_missing_keys source_key allowed_shape_difference warn"):
    def __init__(self, keys: Keys = "label", *arguments: Any, **named: Any) -> None:
        super().__init__(keys, *arguments, **named)
