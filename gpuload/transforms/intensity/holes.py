"""Random boxes whose voxels are dropped or shuffled."""

from __future__ import annotations

import numpy as np

from gpuload.core.sizes import rounded_up
from gpuload.primitives import pointwise
from gpuload.primitives.reduce import statistics
from gpuload.primitives.resample import gatherable
from gpuload.primitives.structs import Struct, i32, u32
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import Interval, Sizes, as_tuple, is_number, pair, size_or_own, whole_numbers
from gpuload.transforms.base import DictForm, RandomTransform

_BOXES_AT_A_TIME = 8  # padded with empty ones, so that the host tests them in whole vectors


def _check_boxes(step: RandCoarseDropout | RandCoarseShuffle) -> None:
    whole_numbers("holes", step.holes, least=1)
    whole_numbers("max_holes", step.max_holes, least=step.holes, optional=True)
    whole_numbers("spatial_size", step.spatial_size, optional=True)
    whole_numbers("max_spatial_size", step.max_spatial_size, optional=True)


def _boxes(volume: Volume, step: RandCoarseDropout | RandCoarseShuffle) -> tuple[Volume, Struct]:
    """All keys get the same boxes. Each lies wholly inside, and is cut down where the image is smaller."""
    draws, most = volume.scope.draws, int(step.max_holes or step.holes)
    largest = smallest = size_or_own(volume, "spatial_size", step.spatial_size)
    if step.max_spatial_size is not None:
        largest = size_or_own(volume, "max_spatial_size", step.max_spatial_size)
        volume.require(
            (smallest <= largest).all(axis=0),
            lambda row: f"spatial_size {smallest[:, row].tolist()} exceeds max_spatial_size {largest[:, row].tolist()}",
        )
    count = draws.integers("count", int(step.holes), most)[0]
    starts, sizes = np.zeros((2, rounded_up(most, _BOXES_AT_A_TIME), 3, len(count)), np.int32)
    sizes[:most] = 1
    start, size = starts[:most, 3 - volume.ndim :], sizes[:most, 3 - volume.ndim :]
    shares = draws.uniform("size", count=size[..., 0].size).reshape(size.shape)
    for box, share in enumerate(shares):  # as in MONAI, no box is smaller than the one before
        smallest = smallest + (share * (largest - smallest + 1)).astype(np.int64)
        size[box] = np.minimum(smallest, volume.shape)
    start[:] = draws.uniform("start", count=size[..., 0].size).reshape(size.shape) * (volume.shape - size + 1)
    boxes = Struct("HoleBoxes", len(starts), count=i32(count), start=starts.swapaxes(0, 1), size=sizes.swapaxes(0, 1))
    return volume.noted(count=count, start=start, size=size), boxes


class RandCoarseDropout(RandomTransform):
    """Fills random boxes, or all but them, with `fill_value`: a number, or noise in a range (the image's if None)."""

    holes: int
    spatial_size: Sizes
    dropout_holes: bool = True
    fill_value: Interval | None = None
    max_holes: int | None = None
    max_spatial_size: Sizes | None = None
    prob: float = 0.1

    def check(self) -> None:
        _check_boxes(self)
        if self.fill_value is not None and not is_number(self.fill_value):
            pair("fill_value", self.fill_value)

    def apply(self, volume: Volume) -> Volume:
        if self.fill_value is None:
            volume, found = statistics(volume)
            low, high = found.low, found.high
        else:
            low, high = (pointwise.per_channel(end(as_tuple(self.fill_value))) for end in (min, max))
        volume, boxes = _boxes(volume, self)
        inside, bits = str(bool(self.dropout_holes)).lower(), pointwise.voxel_bits(volume, f"fill {volume.key}")
        painter = Struct("FillHoles", inside, costly=not self.dropout_holes, boxes=boxes, low=low, high=high, bits=bits)
        return pointwise.paint(volume, painter, volume.dtype)


class RandCoarseDropoutd(DictForm, form=RandCoarseDropout): ...


class RandCoarseShuffle(RandomTransform):
    """Shuffles the voxels within each of some random boxes, differently in every channel and key."""

    holes: int
    spatial_size: Sizes
    max_holes: int | None = None
    max_spatial_size: Sizes | None = None
    prob: float = 0.1

    def check(self) -> None:
        _check_boxes(self)

    def apply(self, volume: Volume) -> Volume:
        volume, boxes = _boxes(volume, self)
        too_large = boxes["size"].prod(axis=0, dtype=np.int64).max(axis=0) >= 2**31
        volume.require(~too_large, lambda _: "a box to shuffle must hold fewer than 2^31 voxels")
        volume, index = gatherable(volume)
        seed = u32(volume.scope.draws.bits(f"order {volume.key}")[0] >> np.uint64(32))
        return volume.becomes(Struct("ShuffleHoles", index, costly=True, seed=seed, boxes=boxes, inner=volume.active))


class RandCoarseShuffled(DictForm, form=RandCoarseShuffle): ...
