"""Crops around voxels that are drawn by their label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from gpuload.primitives import channels, pointwise
from gpuload.primitives.items import Key, column
from gpuload.primitives.structs import Array, Struct
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    Sizes,
    as_tuple,
    is_number,
    numbers,
    require,
    whole_numbers,
)
from gpuload.transforms.base import DictForm
from gpuload.transforms.spatial.guided import GuidedCrop
from gpuload.transforms.spatial.indices import (
    foreground_and_background,
    guiding_image,
    label_classes,
    listed_voxels,
    thinned,
)


class _LabelCrop(GuidedCrop):
    """The array forms hold the label, the image and lists of indices as arguments; the dict forms name their keys."""

    def check(self) -> None:
        super().check()
        numbers(image_threshold=self.arguments["image_threshold"])

    def list_keys(self) -> Sequence[Key]:
        """Where the sample may hold lists of indices."""
        return ()

    def own_lists(self) -> Sequence[Any]:
        """The lists of indices among its arguments."""
        raise NotImplementedError

    def label_keys(self) -> frozenset[Key]:
        return frozenset({self.arguments.get("label_key")}) - {None}

    def guide_keys(self) -> frozenset[Key] | None:
        keys = self.label_keys().union([self.arguments.get("image_key")], self.list_keys()) - {None}
        return keys or None

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return self.list_keys()

    def grid(self, trace: Trace) -> Volume:
        given = self.arguments
        if "label_key" in given:
            return trace[given["label_key"]]
        require(given["label"] is not None or self.own_lists(), f"{self.name} needs a label")
        return trace[trace.image_keys()[0]] if given["label"] is None else trace.constant(given["label"])

    def guide(self, trace: Trace, grid: Volume) -> Volume | None:
        return guiding_image(trace, grid, self.arguments["image"], self.arguments.get("image_key"))

    def take_lists(self, trace: Trace) -> Sequence[Volume | Array]:
        """Where the sample lacks them, the label decides, as in MONAI."""
        held = [trace.values.pop(key) for key in self.list_keys() if key in trace]
        if held and len(held) == len(self.list_keys()):
            return held
        return [column([listed] * trace.scope.count) for listed in self.own_lists()]


class RandCropByPosNegLabel(_LabelCrop):
    """Centres lie on the label's foreground with chance pos / (pos + neg), else on its background.

    With an `image`, the background is only where that is above `image_threshold`. Always gives a list of crops.
    """

    spatial_size: Sizes
    label: Any = None
    pos: float = 1.0
    neg: float = 1.0
    num_samples: int = 1
    image: Any = None
    image_threshold: float = 0.0
    fg_indices: Any = None
    bg_indices: Any = None
    allow_smaller: bool = False
    lazy: bool = False

    call_order = ("label", "image", "fg_indices", "bg_indices")

    def check(self) -> None:
        super().check()
        numbers(pos=self.pos, neg=self.neg)
        require(min(self.pos, self.neg) >= 0 < self.pos + self.neg, "pos and neg must not be negative, nor both 0")
        require(
            (self.fg_indices is None) == (self.bg_indices is None), "give both fg_indices and bg_indices, or neither"
        )

    def own_lists(self) -> Sequence[Any]:
        return () if self.fg_indices is None else (self.bg_indices, self.fg_indices)

    def classes(self, trace: Trace, grid: Volume) -> tuple[Volume, int]:
        if lists := self.take_lists(trace):
            both = channels.concatenate([listed_voxels(grid, listed) for listed in lists])
            return pointwise.apply(both, Struct("ChannelNumber")), 2
        return foreground_and_background(grid, self.guide(trace, grid), self.image_threshold), 2

    def class_ratios(self, grid: Volume, count: int) -> Array:
        # Never quite 0, because the one kind stands in where the other is missing.
        return np.array([[max(share / (self.pos + self.neg), 1e-30)] for share in (self.neg, self.pos)])

    def review(self, grid: Volume, sizes: Array) -> None:
        super().review(grid, sizes)
        for row in np.flatnonzero((sizes == 0).any(axis=0)).tolist():
            lacks, other = ("foreground", "background") if sizes[1, row] == 0 else ("background", "foreground")
            source = grid.history.origin(row).source
            grid.scope.setting.warn_once(f"{source} (key {grid.key!r}) has no {lacks}, so all its crops are on {other}")


class _PosNegKeys(RandCropByPosNegLabel):
    """Crops all keys around centres on the foreground of `label_key` with chance pos / (pos + neg), else off it."""

    _: KW_ONLY
    label_key: Key
    image_key: Key = None
    fg_indices_key: Key = None
    bg_indices_key: Key = None

    def check(self) -> None:
        super().check()
        require((self.fg_indices_key is None) == (self.bg_indices_key is None), "give both indices keys, or neither")

    def list_keys(self) -> Sequence[Key]:
        return () if self.fg_indices_key is None else (self.bg_indices_key, self.fg_indices_key)


class RandCropByPosNegLabeld(
    DictForm,
    form=_PosNegKeys,
    order="label_key spatial_size pos neg num_samples image_key image_threshold fg_indices_key bg_indices_key "
    "allow_smaller",
): ...


class RandCropByLabelClasses(_LabelCrop):
    """Draws a class by `ratios` among those that the label holds, then a centre in it. Always gives a list of crops.

    With an `image`, only voxels where that is above `image_threshold` count. A label with several channels is one-hot.
    """

    spatial_size: Sizes
    ratios: Sequence[float] | None = None
    label: Any = None
    num_classes: int | None = None
    num_samples: int = 1
    image: Any = None
    image_threshold: float = 0.0
    indices: Any = None
    allow_smaller: bool = False
    warn: bool = True
    max_samples_per_class: int | None = None
    lazy: bool = False

    call_order = ("label", "image", "indices")

    def check(self) -> None:
        super().check()
        whole_numbers("num_classes", [self.num_classes], least=1, optional=True)
        whole_numbers("max_samples_per_class", [self.max_samples_per_class], least=0, optional=True)
        ratios = as_tuple(1 if self.ratios is None else self.ratios)
        fits = all(is_number(ratio) and ratio >= 0 for ratio in ratios) and any(ratios)
        require(fits, f"ratios takes numbers from 0 up, not all 0, got {self.ratios!r}")

    def own_lists(self) -> Sequence[Any]:
        return () if self.indices is None else (self.indices,)

    def classes(self, trace: Trace, grid: Volume) -> tuple[Volume, int]:
        if lists := self.take_lists(trace):
            listed = listed_voxels(grid, lists[0], by_class=True)
            if listed.traits.classes:
                return listed, listed.traits.classes
            return pointwise.apply(listed, Struct("ChannelNumber")), listed.channels
        classes, count = label_classes(grid, self.num_classes, self.guide(trace, grid), self.image_threshold)
        return thinned(classes, count, most) if (most := self.max_samples_per_class) else classes, count

    def class_ratios(self, grid: Volume, count: int) -> Array:
        ratios = np.ones(count) if self.ratios is None else np.array(as_tuple(self.ratios), float)
        grid.require(len(ratios) == count, lambda _: f"it has {count} classes, but ratios has {len(ratios)} entries")
        return ratios[:, None]

    def review(self, grid: Volume, sizes: Array) -> None:
        super().review(grid, sizes)
        absent = (sizes == 0) & (self.class_ratios(grid, len(sizes)) > 0) & self.warn
        for row in np.flatnonzero(absent.any(axis=0)).tolist():
            grid.scope.setting.warn_once(
                f"{grid.history.origin(row).source} (key {grid.key!r}) has no voxel of the classes "
                f"{np.flatnonzero(absent[:, row]).tolist()}, so its crops are on the others. warn=False hides this."
            )


class _ClassKeys(RandCropByLabelClasses):
    """Crops all keys around centres in a class of `label_key`, drawn by `ratios` among those that it holds."""

    _: KW_ONLY
    label_key: Key
    image_key: Key = None
    indices_key: Key = None

    def list_keys(self) -> Sequence[Key]:
        return () if self.indices_key is None else (self.indices_key,)


class RandCropByLabelClassesd(
    DictForm,
    form=_ClassKeys,
    order="label_key spatial_size ratios num_classes num_samples image_key image_threshold indices_key allow_smaller "
    "allow_missing_keys warn max_samples_per_class",
): ...
