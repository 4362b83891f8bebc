"""Crops around centres that are drawn from another image: what they share, and the one that takes a weight map."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Self

import numpy as np

from gpuload.primitives import centres, channels, geometry, pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.reduce import statistics
from gpuload.primitives.steps import Step
from gpuload.primitives.structs import Array, Struct
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import (
    Sizes,
    require,
    size_or_own,
    whole_numbers,
)
from gpuload.transforms.base import DictForm, RandomTransform

# Where the crops keep the weights that they draw from, so that these are repeated with the rest.
_WEIGHTS = Hidden((), "weights")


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

    def label_keys(self) -> frozenset[Key]:
        """With the other images that decide the centres."""
        return self.crop.guide_keys() or frozenset()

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

    def check(self) -> None:
        whole_numbers("spatial_size", self.arguments["spatial_size"], optional=True)
        whole_numbers("num_samples", [self.arguments["num_samples"]], least=1)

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

    def reach(self, size: Array) -> Array:
        """The box around a drawn voxel of the weights whose corner is the start of a crop of `size`."""
        return size

    def index_step(self, written: frozenset[Key] | None) -> Step | None:
        guides = self.guide_keys()
        return None if guides is None or written is None or guides & written else _BuildIndex(self)

    def crop_size(self, grid: Volume) -> Array:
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
        size = np.repeat(self.crop_size(grid), self.arguments["num_samples"], axis=1)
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
        setting = trace.scope.setting
        trace[_WEIGHTS] = weights = self.weights(trace, grid)
        ratios, (planes, lines) = self.class_ratios(grid, weights.channels), centres.sum_weights(weights)
        if trace.scope.may_specialise and (
            setting.keeps_details or setting.is_direct
        ):  # it waits for the device anyway
            self.review(grid, centres.total_weights(weights, planes))
        parents = trace.repeat(self.arguments["num_samples"])
        weights = trace[_WEIGHTS]
        del trace.values[_WEIGHTS]
        start = centres.draw_on_device(weights, (planes.take(parents), lines.take(parents)), ratios, self.reach(size))
        if not setting.keeps_geometry:
            return start
        trace.scope.program.note("read the centres back", frozenset({trace.scope.position}))
        return trace.scope.program.read(start, np.int32, 3)[3 - grid.ndim :].astype(np.int64)


class RandWeightedCrop(GuidedCrop):
    """Draws each crop's centre in proportion to the first channel of `weight_map`. Always gives a list of crops.

    Only centres whose crop lies inside count. Negative weights are all raised until none is; if all are 0, any will do.
    """

    spatial_size: Sizes
    num_samples: int = 1
    weight_map: Any = None
    lazy: bool = False

    call_order = ("weight_map",)

    def grid(self, trace: Trace) -> Volume:
        require(self.weight_map is not None, f"{self.name} needs a weight_map")
        return trace.constant(self.weight_map)

    def class_ratios(self, grid: Volume, count: int) -> Array:
        return np.ones((1, 1))

    def review(self, grid: Volume, sizes: Array) -> None:
        pass

    def weights(self, trace: Trace, grid: Volume) -> Volume:
        """Cut so that a position in it is the start of a crop. As in MONAI, the last start is never drawn."""
        size = self.crop_size(grid)
        inside = geometry.crop(channels.select(grid, 0, 1), size // 2, np.maximum(grid.shape - size, 1))
        inside, found = statistics(inside)
        return pointwise.apply(inside, Struct("LiftAboveZero", statistics=found.found))

    def reach(self, size: Array) -> Array:
        return np.ones_like(size)


class _WeightKey(RandWeightedCrop):
    """Crops all keys around centres that are drawn in proportion to the first channel of `w_key`."""

    _: KW_ONLY
    w_key: Key

    def grid(self, trace: Trace) -> Volume:
        return trace[self.w_key]


class RandWeightedCropd(DictForm, form=_WeightKey, order="w_key spatial_size num_samples"): ...
