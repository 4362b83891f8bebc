"""How gpuload's own transforms treat what travels beside an image: labels in tuples, bare masks, numbers and boxes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gpuload.primitives.channels import Diverges, rearranged
from gpuload.primitives.items import Key, is_image
from gpuload.primitives.steps import Step
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume


def axes_of(trace: Trace, key: Key) -> int:
    """Returns the number of axes that the user sees at `key`, which is 0 for anything but an array."""
    value = trace.values[key]
    if isinstance(value, Volume):
        return value.ndim + (value.traits.layout != "none")
    return len(trace.raw(key).full_shape()) if is_image(value[0]) else 0


def _in_all_rows(holds: Any) -> bool:
    if holds.any() != holds.all():
        raise Diverges(holds.tolist())
    return bool(holds.all())


def _is_bare_mask(volume: Volume, image: Volume) -> bool:
    """Whether a volume has exactly the spatial axes of a channel-first image, and no channel axis."""
    shape = volume.full_shape()
    return image.traits.layout == "first" and len(shape) == image.ndim and _in_all_rows((shape == image.shape).all(0))


def is_label(volume: Volume, image: Volume) -> bool:
    """Whether a later entry of a tuple is a label of its first."""
    if volume.ndim == image.ndim and volume.traits.layout == image.traits.layout:
        return volume.dtype in (torch.int64, torch.bool) and _in_all_rows((volume.shape == image.shape).all(axis=0))
    return not volume.dtype.is_floating_point and _is_bare_mask(volume, image)


@contextmanager
def aligned(trace: Trace, keys: Iterable[Key], step: Step) -> Iterator[None]:
    """Gives the masks among `keys` that have no channel axis one, for the time of a spatial step.

    Any other array with fewer axes than an image beside it, such as boxes, is refused: the step would scramble it.
    """
    axes = {key: axes_of(trace, key) for key in keys}
    images = [value for value in trace.values.values() if isinstance(value, Volume)]
    most = max((image.ndim + (image.traits.layout != "none") for image in images), default=0)
    bare = []
    for key in [key for key, count in axes.items() if 1 < count < most]:
        volume = trace.raw(key)
        if any(_is_bare_mask(volume, image) for image in images):
            with trace.scope.everywhere():
                trace[key] = rearranged(volume, range(axes[key]), "none").but(layout="first")
            bare.append(key)
        elif axes[key] < max(axes.values()):
            raise trace.error(
                f"its shape {tuple(volume.full_shape()[:, 0].tolist())} has fewer axes than the image, and is not that "
                f"of a mask for it, so {step.name} cannot move it along. Boxes and points need a step of your own.",
                key,
            )
    yield
    for key in bare:
        trace[key] = trace.raw(key).but(layout="none")


def is_number_or_vector(trace: Trace, key: Key) -> bool:
    value = trace.values[key]
    first = None if isinstance(value, Volume) else value[0]
    if isinstance(first, np.ndarray | torch.Tensor):
        return bool(first.ndim < 2)
    return isinstance(first[0] if isinstance(first, list | tuple) and first else first, int | float | np.number)


class AlignedIndex(Step):
    """Builds the index of a crop with its masks aligned, as the crop itself will see them."""

    def __init__(self, index: Any) -> None:
        self._index, self.arguments = index, index.arguments

    @property
    def name(self) -> str:
        return str(self._index.name)

    def label_keys(self) -> frozenset[Key]:
        return frozenset(self._index.label_keys())

    def lower(self, trace: Trace) -> None:
        with aligned(trace, self.label_keys() & trace.values.keys(), self):
            self._index.lower(trace)
