"""TorchIO's patch samplers, as a recipe's last step. Where they can be, earlier steps are evaluated only there."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from gpuload.interop.torchio.grids import first_on_one_grid
from gpuload.interop.torchio.masks import relabel
from gpuload.interop.torchio.subjects import image_names, is_label
from gpuload.primitives import centres, channels, geometry, pointwise
from gpuload.primitives.items import column
from gpuload.primitives.reduce import statistics
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.base import ArrayTransform

CUT = "TorchIO's cut"
_WEIGHTS = Hidden((), "weights")


@dataclass(frozen=True)
class Cut:
    """A patch's corners, the random `rank` by which patches are shuffled, and how many its subject has."""

    location: Array
    rank: float
    count: int


class UniformSampler(ArrayTransform):
    """Cuts `counts[i]` patches of `size` from subject i. Each has a Cut under the key CUT."""

    size: Array
    counts: Array

    @property
    def is_cacheable(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return False

    def starts(self, trace: Trace, places: Array, count: int) -> Array:
        """Makes `count` rows of each, and draws a start below `places` (3, old rows) for each new one."""
        parents = trace.repeat(count)
        return trace.draws.integers("start", 0, places[:, parents] - 1, 3)

    def lower(self, trace: Trace) -> None:
        first, size = first_on_one_grid(trace), self.size[:, None]
        first.require(
            (size <= first.shape).all(axis=0),
            lambda row: f"its size {first.shape[:, row].tolist()} is smaller than the patch, {self.size.tolist()}",
        )
        count = channels.agreed(self.counts[trace.scope.rows.sample])
        start = self.starts(trace, first.shape - size + 1, count)
        for name in image_names(trace):
            trace[name] = geometry.crop(trace[name], start, size)
        locations, ranks = np.concatenate([start, start + size]).T, trace.draws.uniform("rank")[0].tolist()
        trace[CUT] = column(map(Cut, locations, ranks, repeat(count)))


class WeightedSampler(UniformSampler):
    """Draws centres by the image `map_name`. A voxel too near the border to be a patch's centre is never drawn."""

    map_name: str | None

    def guide(self, trace: Trace) -> Volume:
        return trace[self.map_name]

    def weights(self, inside: Volume) -> tuple[Volume, Array]:
        """A channel of weights for each class, and the classes' chances (classes, 1)."""
        weights, found = statistics(channels.select(inside, 0, 1))
        weights.require(found.read(weights)[2, 0] >= 0, lambda _: "it is a probability map with negative values")
        return weights, np.ones((1, 1))

    def starts(self, trace: Trace, places: Array, count: int) -> Array:
        # A position in this crop is the start of the patch that has that voxel as its centre.
        weights, chances = self.weights(geometry.crop(self.guide(trace), self.size[:, None] // 2, places))
        planes, lines = centres.sum_weights(weights)
        weights.require(
            (centres.total_weights(weights, planes) * chances).any(axis=0),
            lambda _: f"it has no voxel that could be the centre of a patch of {self.size.tolist()}",
        )
        trace[_WEIGHTS] = weights
        parents = trace.repeat(count)
        repeated: Any = trace.values.pop(_WEIGHTS)
        sums = planes.take(parents), lines.take(parents)
        start = centres.draw_on_device(repeated, sums, chances, np.ones((3, 1), np.int64))
        return trace.scope.program.read(start, np.int32, 3).astype(np.int64)


class LabelSampler(WeightedSampler):
    """Draws a label by its chance among those that could be a centre, then a voxel of it. By default, any above 0."""

    chances: Mapping[int, float] | None

    def guide(self, trace: Trace) -> Volume:
        if self.map_name is not None:
            return trace[self.map_name]
        for name in image_names(trace):
            if is_label(trace, name):
                return trace[name]
        raise trace.error("LabelSampler needs a LabelMap, and the subject has none")

    def weights(self, inside: Volume) -> tuple[Volume, Array]:
        if self.chances is None:
            return pointwise.compare(channels.select(inside, 0, 1), ">", 0), np.ones((1, 1))
        labels, chances = list(self.chances), np.array(list(self.chances.values()), float)[:, None]
        if inside.channels > 1:
            fits = all(0 <= label < inside.channels for label in labels)
            inside.require(
                fits, lambda _: f"it has {inside.channels} channels, but the labels {labels} are to be drawn"
            )
            return channels.picked(inside, labels), chances
        numbered = pointwise.apply(inside, relabel(labels, range(1, len(labels) + 1), keeps_others=False))
        return centres.class_weights(pointwise.apply(numbered, pointwise.scale(offset=-1)), len(labels)), chances
