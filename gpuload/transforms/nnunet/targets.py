"""The steps that end nnU-Net's recipes: they turn a patch and its label into the network's input and targets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from gpuload.primitives import channels, pointwise
from gpuload.primitives.resample import Resizing, on_all_axes
from gpuload.primitives.structs import Array, Struct, f32, i32
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.base import ArrayTransform
from gpuload.transforms.nnunet.sampling import IMAGE, LABEL
from gpuload.transforms.utility import MapLabelValue


def _masks(label: Volume, channel: int, sets: Sequence[Sequence[int]]) -> Volume:
    """A bool channel for each set of labels."""
    width = max(map(len, sets))
    table = f32([np.resize(labels, width) for labels in sets])[..., None]
    repeated = channels.select(label, channel % label.channels, 1, len(sets))
    return pointwise.apply(repeated, Struct("InLabelSet", len(sets), width, labels=table), torch.bool, exact=True)


def _thinned(label: Volume, shape: Array) -> Volume:
    how = Resizing.whole(label, shape)
    node = Struct("Thinned", size=i32(label.extent), scale=f32(label.on_all_axes(how.scale(), 1)), inner=label.active)
    return label.becomes(node).moved(label.on_all_axes(shape, 1), lambda: on_all_axes(how.matrix()))


class MaskOutside(ArrayTransform):
    """Sets the image's `chosen` channels to `fill` where the label's `label_channel` is negative."""

    chosen: Sequence[int]
    label_channel: int = 0
    fill: float = 0.0

    def lower(self, trace: Trace) -> None:
        image, label = trace[IMAGE], trace[LABEL]
        flags = np.zeros((image.channels, 1))
        flags[list(self.chosen)] = 1
        function = Struct("FillOutside", fill=f32(self.fill), chosen=pointwise.per_channel(flags))
        trace[IMAGE] = pointwise.combine(image, channels.select(label, self.label_channel, 1), function)


class ReplaceLabel(ArrayTransform):
    """Turns the label `old` into `new`."""

    old: int
    new: int

    def lower(self, trace: Trace) -> None:
        trace[LABEL] = MapLabelValue([self.old], [self.new], trace[LABEL].dtype).apply(trace[LABEL])


class AppendPreviousStage(ArrayTransform):
    """Moves the label's second channel, a cascade's earlier prediction, to the image as a mask for each of `labels`."""

    labels: Sequence[int]

    @property
    def takes_mask(self) -> bool:
        return False

    def lower(self, trace: Trace) -> None:
        trace[IMAGE] = channels.concatenate([trace[IMAGE], _masks(trace[LABEL], 1, [[n] for n in self.labels])])
        trace[LABEL] = channels.select(trace[LABEL], 0, 1)


class LabelToRegions(ArrayTransform):
    """Replaces the label by a bool channel for each of `regions`, which are sets of labels and may overlap."""

    regions: Sequence[Sequence[int]]
    label_channel: int = 0

    @property
    def takes_mask(self) -> bool:
        return False

    def lower(self, trace: Trace) -> None:
        trace[LABEL] = _masks(trace[LABEL], self.label_channel, self.regions)


class DeepSupervision(ArrayTransform):
    """Replaces the label by a copy for each of `scales`, under `keys`. A scale is a factor, or one for each axis."""

    scales: Sequence[Sequence[float] | float]

    @property
    def takes_mask(self) -> bool:
        return False

    @property
    def keys(self) -> list[str]:
        return [f"target {level}" for level in range(len(self.scales))]

    def lower(self, trace: Trace) -> None:
        label = trace[LABEL].cheap()
        del trace.values[LABEL]
        for key, scale in zip(self.keys, self.scales, strict=True):
            factors = np.reshape(scale, (-1, 1))
            trace[key] = label if (factors == 1).all() else _thinned(label, np.round(label.shape * factors).astype(int))
