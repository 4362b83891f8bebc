"""The voxels that may be a crop's centre, by class.

Lists of indices are held as volumes of bits, and spelled out only if they reach the user. A crop's index uses them up.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Self

import numpy as np
import torch

from gpuload.core.errors import DataError
from gpuload.primitives import centres, channels, geometry, pointwise
from gpuload.primitives.importing import imported
from gpuload.primitives.items import Key, column
from gpuload.primitives.output import class_indices, tensors_of
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    numbers,
    unsupported,
    whole_numbers,
)
from gpuload.transforms.base import ArrayTransform, DictForm


def any_channel_above(image: Volume, threshold: float) -> Volume:
    return channels.maximum(pointwise.compare(image, ">", threshold))


def admitted(classes: Volume, allowed: Volume | None, exempt: int = -1) -> Volume:
    """No class where `allowed` is 0, except for the class `exempt`."""
    return classes if allowed is None else pointwise.combine(classes, allowed, Struct("Admit", exempt=f32(exempt)))


def foreground_and_background(label: Volume, image: Volume | None, threshold: float) -> Volume:
    """Classes 1 and 0. Channel 0 of a one-hot label is its background."""
    if label.channels > 1:
        label = channels.select(label, 1, label.channels - 1)
    foreground = channels.maximum(pointwise.compare(label, "!=", 0))
    return admitted(foreground, None if image is None else any_channel_above(image, threshold), exempt=1)


def label_classes(label: Volume, count: int | None, image: Volume | None, threshold: float) -> tuple[Volume, int]:
    """Each voxel's class, and their number. A label with several channels is one-hot."""
    if label.channels > 1:
        label, count = pointwise.apply(label, Struct("ChannelNumber")), label.channels
    label.require(count is not None, lambda _: "it has one channel, so num_classes must be given")
    assert count is not None
    return admitted(label, None if image is None else any_channel_above(image, threshold)), int(count)


def _masks_of(grid: Volume, lists: Sequence[Sequence[Any]]) -> Volume:
    """A channel for each of a row's lists of flat indices."""
    masks = []
    for row, of_row in enumerate(lists):
        mask = torch.zeros(len(of_row), *grid.shape[:, row], dtype=torch.bool, device="cpu")
        for channel, listed in zip(mask, of_row, strict=True):
            flat = torch.as_tensor(listed, device="cpu").long().flatten()
            if ((flat < 0) | (flat >= channel.numel())).any():
                cause = f"an index of a crop's centre lies outside its size {tuple(channel.shape)}"
                raise DataError(cause, grid.history.origin(row).source, grid.key)
            channel.view(-1)[flat] = True
        masks.append(mask)
    return imported(grid.scope, grid.key, column(masks), [None] * len(masks), ["the indices"] * len(masks))


def listed_voxels(grid: Volume, lists: Volume | Array, by_class: bool = False) -> Volume:
    """1 in the voxels that are listed by flat index. With `by_class`, each row has a list for each channel."""
    if not isinstance(lists, Volume):
        return _masks_of(grid, [listed if by_class else [listed] for listed in lists])
    if not lists.traits.is_listed:  # an array that the cache took for an image
        return listed_voxels(grid, column(tensors_of(lists)), by_class)
    geometry.require_one_grid([grid, lists])
    return lists


def thinned(classes: Volume, count: int, most: int) -> Volume:
    """At most `most` voxels of each class, evenly spaced in row-major order. The others have no class."""
    classes.scope.program.note("thin the classes, read back", classes.steps | {classes.scope.position})
    kept = []
    for tensor in tensors_of(classes):
        kept.append(torch.full(tensor.shape, -1, dtype=torch.int16 if count < 2**15 else torch.int32, device="cpu"))
        each = class_indices(tensor, count) if len(tensor) == 1 else class_indices(tensor >= 0, 0)
        for number, flat in enumerate(each):
            chosen = flat if len(flat) <= most else flat[np.linspace(0, len(flat) - 1, most).round().astype(np.int64)]
            kept[-1][number % len(tensor)].view(-1)[chosen] = number
    result = imported(classes.scope, classes.key, column(kept), [None] * len(kept), ["the indices"] * len(kept))
    return replace(result, history=classes.history)


def guiding_image(trace: Trace, label: Volume, image: Any = None, key: Key = None) -> Volume | None:
    """The image whose threshold limits the centres: an argument, or a key of the sample."""
    if key is None:
        return None if image is None else trace.constant(image)
    geometry.require_one_grid([label, trace[key]])
    return trace[key]


class _Listing(ArrayTransform):
    call_order = ("image", "output_shape")

    def check(self) -> None:
        numbers(image_threshold=self.arguments["image_threshold"])
        unsupported(self, output_shape=None)

    @property
    def takes_mask(self) -> bool:
        return False

    def lists(self, label: Volume, image: Volume | None) -> Sequence[Volume]:
        raise NotImplementedError

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        given = self.arguments
        for key in steps:
            lists = self.lists(trace[key], guiding_image(trace, trace[key], given.get("image"), given.get("image_key")))
            names = self.other_written_keys(key)
            if not names and len(lists) > 1:
                trace.form, trace.values, names = tuple, {}, range(len(lists))
            for name, listed in zip(names or [key], lists, strict=True):
                trace[name] = listed


class _ForegroundLists(_Listing):
    image_threshold: float = 0.0
    output_shape: None = None

    def lists(self, label: Volume, image: Volume | None) -> Sequence[Volume]:
        classes = foreground_and_background(label, image, self.image_threshold)
        return [pointwise.compare(classes, "==", kind).but(deliver="indices", tracked=False) for kind in (1, 0)]


class FgBgToIndices(_ForegroundLists):
    """Gives the flat indices of a label's foreground, and of its background where `image` is above the threshold."""

    _: KW_ONLY
    image: Any = None


class _ForegroundKeys(_ForegroundLists):
    """Adds the flat indices of each key's foreground and background to the sample, for RandCropByPosNegLabeld."""

    _: KW_ONLY
    fg_postfix: str = "_fg_indices"
    bg_postfix: str = "_bg_indices"
    image_key: Key = None

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return f"{key}{self.fg_postfix}", f"{key}{self.bg_postfix}"


class FgBgToIndicesd(
    DictForm, form=_ForegroundKeys, order="fg_postfix bg_postfix image_key image_threshold output_shape"
): ...


class _ClassLists(_Listing):
    num_classes: int | None = None
    image_threshold: float = 0.0
    output_shape: None = None
    max_samples_per_class: int | None = None

    def check(self) -> None:
        super().check()
        whole_numbers("num_classes", [self.num_classes], least=1, optional=True)
        whole_numbers("max_samples_per_class", [self.max_samples_per_class], least=0, optional=True)

    def lists(self, label: Volume, image: Volume | None) -> Sequence[Volume]:
        classes, count = label_classes(label, self.num_classes, image, self.image_threshold)
        if self.max_samples_per_class:
            classes = thinned(classes, count, self.max_samples_per_class)
        if classes.channels > 1:  # a voxel may be in several classes
            classes, count = centres.class_weights(classes, count).but(dtype=torch.bool), 0
        return [classes.changed().but(deliver="class indices", tracked=False, classes=count)]


class ClassesToIndices(_ClassLists):
    """Gives the flat indices of each class of a label, where `image` is above the threshold."""

    _: KW_ONLY
    image: Any = None


class _ClassKeys(_ClassLists):
    """Adds the flat indices of each key's classes to the sample, for RandCropByLabelClassesd."""

    _: KW_ONLY
    indices_postfix: str = "_cls_indices"
    image_key: Key = None

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return (f"{key}{self.indices_postfix}",)


class ClassesToIndicesd(
    DictForm,
    form=_ClassKeys,
    order="indices_postfix num_classes image_key image_threshold output_shape max_samples_per_class",
): ...
