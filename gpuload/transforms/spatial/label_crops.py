"""Crops around voxels that are drawn by their label."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives import centres, channels, geometry, pointwise
from gpuload.primitives.importing import imported
from gpuload.primitives.items import Key, column
from gpuload.primitives.steps import Step
from gpuload.primitives.structs import Array, Struct, f32
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Sizes, numbers, require, size_or_own, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform

# Where the crops keep the weights that they draw from, so that these are repeated with the rest.
_WEIGHTS = Hidden((), "weights")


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


def listed_voxels(grid: Volume, lists: Volume | Array) -> Volume:
    """1 in the voxels that are listed by flat index. Lists that gpuload made are held as such a volume already."""
    if isinstance(lists, Volume) and lists.traits.deliver in ("indices", "class indices"):
        geometry.require_one_grid([grid, lists])
        return lists
    grid.require(not isinstance(lists, Volume), lambda _: "a list of voxel indices was changed as an image")
    masks = []
    for row, listed in enumerate(lists):  # type: ignore[arg-type]
        flat, mask = (
            torch.as_tensor(listed).cpu().long().flatten(),
            torch.zeros(1, *grid.shape[:, row], dtype=torch.bool),
        )
        inside = bool(((flat >= 0) & (flat < mask.numel())).all())
        grid.require(inside | (np.arange(len(lists)) != row), lambda _: "an index of a crop centre lies outside it")  # type: ignore[arg-type]
        masks.append(mask.view(-1).index_fill_(0, flat, True).view_as(mask))
    return imported(grid.scope, grid.key, column(masks), [None] * len(masks), ["the indices"] * len(masks))


class _BuildIndex(Step):
    """The part of a crop that runs once, for the cache."""

    def __init__(self, crop: GuidedCrop) -> None:
        self.crop = crop

    @property
    def name(self) -> str:
        return "label index"

    @property
    def arguments(self) -> dict[str, Any]:
        """Those that decide the index, for the disk cache's key."""
        drawn_only = ("spatial_size", "num_samples", "pos", "neg", "allow_smaller", "lazy")
        return {name: value for name, value in self.crop.arguments.items() if name not in drawn_only}

    def lower(self, trace: Trace) -> None:
        grid = self.crop.grid(trace)
        classes, count = self.crop.classes(trace, grid)
        index = centres.build_index(classes, count)
        self.crop.review(grid, centres.class_sizes(index.counts))
        for name, value in index._asdict().items():
            trace[Hidden(trace.scope.position, name)] = value


class GuidedCrop(RandomTransform):
    """`num_samples` crops of `spatial_size`, each shifted as little as needed from a drawn centre to lie inside.

    Where the cache holds the label, it indexes it, and the host draws centres for many batches at once. Where the tail
    computes the label, they are drawn on the device.
    """

    @property
    def takes_mask(self) -> bool:
        return False

    def guide_keys(self) -> frozenset[Key] | None:
        """The keys that decide the centres, or None if they are not in the sample."""
        return None

    def grid(self, trace: Trace) -> Volume:
        """The label, or else any image of the right shape."""
        raise NotImplementedError

    def classes(self, trace: Trace, grid: Volume) -> tuple[Volume, int]:
        """Each voxel's class and the number of classes. Takes lists of indices out of the sample."""
        raise NotImplementedError

    def class_ratios(self, grid: Volume, count: int) -> Array:
        """(classes, 1)."""
        raise NotImplementedError

    def review(self, grid: Volume, sizes: Array) -> None:
        """Looks at the number of voxels in each class, (classes, rows)."""
        usable = (sizes * self.class_ratios(grid, len(sizes))).any(axis=0)
        grid.require(usable, lambda _: "it has no voxel that could be the centre of a crop")

    def weights(self, trace: Trace, grid: Volume) -> Volume:
        """A channel for each class, by which its voxels are drawn."""
        return centres.class_weights(*self.classes(trace, grid))

    def index_step(self, written: frozenset[Key] | None) -> Step | None:
        guides = self.guide_keys()
        return None if guides is None or written is None or guides & written else _BuildIndex(self)

    def _size(self, grid: Volume) -> Array:
        size = size_or_own(grid, "spatial_size", self.arguments["spatial_size"])
        grid.require(
            (size <= grid.shape).all(axis=0) | self.arguments.get("allow_smaller", True),
            lambda row: (
                f"its size {tuple(grid.shape[:, row].tolist())} is smaller than the crop, "
                f"{tuple(size[:, row].tolist())}. "
                f"Put SpatialPadd(keys, spatial_size={tuple(size[:, row].tolist())}) before the crop."
            ),
        )
        return np.asarray(np.minimum(size, grid.shape))

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        indexed = Hidden(trace.scope.position, "words") in trace
        for key in () if indexed else self.label_keys() & trace.values.keys():
            trace[key] = trace[key].cheap()
        grid = self.grid(trace)
        geometry.require_one_grid([grid, *(trace[key] for key in steps if key != grid.key)])
        size = np.repeat(self._size(grid), self.arguments["num_samples"], axis=1)
        start = self._draw_on_host(trace, grid, size) if indexed else self._draw_on_device(trace, grid, size)
        for key in steps:
            crop = geometry.crop if isinstance(start, np.ndarray) else geometry.crop_at
            trace[key] = crop(trace[key], start, size)

    def _draw_on_host(self, trace: Trace, grid: Volume, size: Array) -> Any:
        parents = trace.repeat(self.arguments["num_samples"])
        held: list[Any] = [trace.values.pop(Hidden(trace.scope.position, name)) for name in centres.Index._fields]
        index = centres.Index(*held)
        centre = centres.draw_from_index(index, grid.extent[:, parents], self.class_ratios(grid, len(index.counts[0])))
        return np.clip(centre[3 - grid.ndim :] - size // 2, 0, grid.shape[:, parents] - size)

    def _draw_on_device(self, trace: Trace, grid: Volume, size: Array) -> Any:
        trace[_WEIGHTS] = weights = self.weights(trace, grid)
        ratios, (planes, lines) = self.class_ratios(grid, weights.channels), centres.sum_weights(weights)
        parents = trace.repeat(self.arguments["num_samples"])
        weights = trace[_WEIGHTS]
        del trace.values[_WEIGHTS]
        start = centres.draw_on_device(weights, (planes.take(parents), lines.take(parents)), ratios, size)
        if not trace.scope.setting.keeps_geometry:
            return start
        trace.scope.program.note("read the centres back", frozenset({trace.scope.position}))
        return trace.scope.program.read(start, np.int32, 3)[3 - grid.ndim :].astype(np.int64)


class RandCropByPosNegLabel(GuidedCrop):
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
        whole_numbers("spatial_size", self.spatial_size, optional=True)
        whole_numbers("num_samples", self.num_samples, least=1)
        numbers(pos=self.pos, neg=self.neg, image_threshold=self.image_threshold)
        require(min(self.pos, self.neg) >= 0 < self.pos + self.neg, "pos and neg must not be negative, nor both 0")
        require(
            (self.fg_indices is None) == (self.bg_indices is None), "give both fg_indices and bg_indices, or neither"
        )

    def grid(self, trace: Trace) -> Volume:
        require(self.label is not None or self.fg_indices is not None, f"{self.name} needs a label")
        return trace[trace.image_keys()[0]] if self.label is None else trace.constant(self.label)

    def _image(self, trace: Trace) -> Volume | None:
        return None if self.image is None else trace.constant(self.image)

    def _lists(self, trace: Trace) -> Sequence[Volume | Array]:
        given = () if self.fg_indices is None else (self.bg_indices, self.fg_indices)
        return [column([listed] * trace.scope.count) for listed in given]

    def classes(self, trace: Trace, grid: Volume) -> tuple[Volume, int]:
        if lists := self._lists(trace):
            both = channels.concatenate([listed_voxels(grid, listed) for listed in lists])
            return pointwise.apply(both, Struct("ChannelNumber")), 2
        return foreground_and_background(grid, self._image(trace), self.image_threshold), 2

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
    _: KW_ONLY
    label_key: Key
    image_key: Key = None
    fg_indices_key: Key = None
    bg_indices_key: Key = None

    def check(self) -> None:
        super().check()
        require((self.fg_indices_key is None) == (self.bg_indices_key is None), "give both indices keys, or neither")

    def label_keys(self) -> frozenset[Key]:
        return frozenset({self.label_key})

    def guide_keys(self) -> frozenset[Key]:
        return frozenset({self.label_key, self.image_key, self.fg_indices_key, self.bg_indices_key}) - {None}

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return () if self.fg_indices_key is None else (self.fg_indices_key, self.bg_indices_key)

    def grid(self, trace: Trace) -> Volume:
        return trace[self.label_key]

    def _image(self, trace: Trace) -> Volume | None:
        if self.image_key is None:
            return None
        geometry.require_one_grid([trace[self.label_key], trace[self.image_key]])
        return trace[self.image_key]

    def _lists(self, trace: Trace) -> Sequence[Volume | Array]:
        keys = self.bg_indices_key, self.fg_indices_key
        return [trace.values.pop(key) for key in keys] if all(key in trace for key in keys) else []


class RandCropByPosNegLabeld(
    DictForm,
    form=_PosNegKeys,
    order="label_key spatial_size pos neg num_samples image_key image_threshold fg_indices_key bg_indices_key "
    "allow_smaller",
): ...
