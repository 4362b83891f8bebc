"""Crops that do not look at the voxels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives import geometry
from gpuload.primitives.items import Key
from gpuload.primitives.output import tensors_of
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Sizes, as_tuple, require, size_or_own, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, RandomTransform
from gpuload.transforms.spatial.pads import centre_crop, centre_start

Corner = Sequence[int] | int | str | None


def _numbers_in_sample(trace: Trace, key: Key) -> Array:
    """(entries, rows)."""
    trace.require(key)
    held = trace.values[key]
    values: Any = tensors_of(held) if isinstance(held, Volume) else held
    rows = [torch.as_tensor(value, device="cpu").double().flatten().round().long().numpy() for value in values]
    for row, entries in enumerate(rows):
        if len(entries) != len(rows[0]):
            raise trace.error(f"it has {len(entries)} entries, and in other samples {len(rows[0])}", key, row)
    return np.stack(rows, axis=1)


class SpatialCrop(ArrayTransform):
    """Cuts the box given by a centre and a size, a start and an end, or slices, as far as it lies inside the image.

    Axes beyond those given are kept whole. In the dict form, a centre, size, start or end may be the key that holds it.
    """

    roi_center: Corner = None
    roi_size: Corner = None
    roi_start: Corner = None
    roi_end: Corner = None
    roi_slices: Sequence[slice] | None = None
    lazy: bool = False

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name.startswith("roi") and value is not None}

    def check(self) -> None:
        given = self._given()
        require(
            list(given) in (["roi_center", "roi_size"], ["roi_start", "roi_end"], ["roi_slices"]),
            f"give roi_center and roi_size, or roi_start and roi_end, or roi_slices; got {list(given)}",
        )
        if self.roi_slices is not None:
            plain = all(isinstance(part, slice) and part.step in (None, 1) for part in as_tuple(self.roi_slices))
            require(plain, f"roi_slices takes slices with a step of 1, got {self.roi_slices!r}")
            return
        fixed = {name: as_tuple(value) for name, value in given.items() if not isinstance(value, str)}
        for name, entries in fixed.items():
            whole_numbers(name, entries)
        require(len({*map(len, fixed.values())} - {1}) <= 1, f"{' and '.join(given)} differ in length")

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return [value for value in self._given().values() if isinstance(value, str)]

    def _box(self, trace: Trace, volume: Volume) -> tuple[Array, Array]:
        """The start and end on the first few axes."""
        if self.roi_slices is not None:
            axes = zip(as_tuple(self.roi_slices), volume.shape.tolist(), strict=False)
            start, end = np.array([[part.indices(n)[:2] for n in lengths] for part, lengths in axes]).transpose(2, 0, 1)
            return start, end
        first, second = np.broadcast_arrays(
            *(
                _numbers_in_sample(trace, value) if isinstance(value, str) else np.array(as_tuple(value), int)[:, None]
                for value in self._given().values()
            )
        )
        if self.roi_center is None:
            return np.maximum(first, 0), second
        start = np.maximum(first - second // 2, 0)
        return start, start + second

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        geometry.require_label_fits([trace[key] for key in steps])
        for key in steps:
            trace[key] = self._cut(trace[key], *self._box(trace, trace[key]))

    @staticmethod
    def _cut(volume: Volume, first: Array, last: Array) -> Volume:
        start, end, axes = np.zeros_like(volume.shape), volume.shape.copy(), min(len(first), volume.ndim)
        start[:axes], end[:axes] = first[:axes], np.minimum(last[:axes], end[:axes])
        volume.require(
            (start < end).all(axis=0),
            lambda row: (
                f"the box from {start[:, row].tolist()} to {end[:, row].tolist()} leaves nothing of its size "
                f"{volume.shape[:, row].tolist()}"
            ),
        )
        return geometry.crop(volume, start, end - start)


class SpatialCropd(DictForm, form=SpatialCrop): ...


class CenterSpatialCrop(ArrayTransform):
    """Cuts a box of `roi_size` about the centre. An axis that is shorter is kept whole."""

    roi_size: Sizes
    lazy: bool = False

    def check(self) -> None:
        whole_numbers("roi_size", self.roi_size, optional=True)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        geometry.require_label_fits([trace[key] for key in steps])
        super().lower_keys(trace, steps)

    def apply(self, volume: Volume) -> Volume:
        return centre_crop(volume, size_or_own(volume, "roi_size", self.roi_size))


class CenterSpatialCropd(DictForm, form=CenterSpatialCrop): ...


class RandSpatialCrop(RandomTransform):
    """Cuts a box of `roi_size` anywhere inside the image. An axis that is shorter is kept whole."""

    roi_size: Sizes
    max_roi_size: Sizes | None = None
    random_center: bool = True
    random_size: bool = False
    lazy: bool = False

    def check(self) -> None:
        whole_numbers("roi_size", self.roi_size, optional=True)
        whole_numbers("max_roi_size", self.max_roi_size, optional=True)
        require(self.random_size or self.max_roi_size is None, "max_roi_size needs random_size=True")

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        geometry.require_one_grid([trace[key] for key in steps])
        super().lower_keys(trace, steps)

    def apply(self, volume: Volume) -> Volume:
        draws, size = volume.scope.draws, size_or_own(volume, "roi_size", self.roi_size)
        if self.random_size:
            least, most = size, size_or_own(volume, "max_roi_size", self.max_roi_size)
            volume.require(
                (least <= most).all(axis=0),
                lambda row: (
                    f"roi_size {least[:, row].tolist()} is above the largest size, {most[:, row].tolist()}. "
                    "Pad it first with SpatialPadd."
                ),
            )
            size = draws.integers("size", least, most, volume.ndim)
        size = np.minimum(size, volume.shape)
        start = (
            draws.integers("start", 0, volume.shape - size, volume.ndim)
            if self.random_center
            else centre_start(volume.shape, size)
        )
        return geometry.crop(volume, start, size)


class RandSpatialCropd(DictForm, form=RandSpatialCrop): ...


class RandSpatialCropSamples(RandomTransform):
    """Cuts `num_samples` boxes, each as RandSpatialCrop does. Always gives a list of crops."""

    roi_size: Sizes
    num_samples: int
    max_roi_size: Sizes | None = None
    random_center: bool = True
    random_size: bool = False
    lazy: bool = False

    def _one(self) -> RandSpatialCrop:
        return RandSpatialCrop(self.roi_size, self.max_roi_size, self.random_center, self.random_size)

    def check(self) -> None:
        whole_numbers("num_samples", [self.num_samples], least=1)
        self._one()

    @property
    def takes_mask(self) -> bool:
        return False

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        geometry.require_one_grid([trace[key] for key in steps])
        trace.repeat(int(self.num_samples))
        for key in steps:
            trace[key] = self._one().apply(trace[key])


class RandSpatialCropSamplesd(DictForm, form=RandSpatialCropSamples): ...
