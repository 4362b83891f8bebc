"""Flips and quarter turns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from gpuload.primitives import channels, geometry
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import as_tuple, require, spatial_axes, whole_numbers
from gpuload.transforms.base import ArrayTransform, DictForm, RandomTransform

Labels = Sequence[Sequence[str]]

_ENDS = (("L", "R"), ("P", "A"), ("I", "S"))


def flipped(volume: Volume, axes: Sequence[int] | int | None) -> Volume:
    listed = spatial_axes(volume, "spatial_axis", axes)
    return geometry.flip(volume, np.array([[axis in listed] for axis in range(volume.ndim)]))


def turned(volume: Volume, turns: Array, axes: Sequence[int]) -> Volume:
    """As numpy.rot90, with a number of `turns` for each row."""
    first, second = spatial_axes(volume, "spatial_axes", axes)
    volume.require(first != second, lambda _: f"spatial_axes={axes!r} names one axis twice")
    flips, orders = np.zeros((volume.ndim, 4), bool), np.tile(np.arange(volume.ndim)[:, None], 4)
    flips[first, [2, 3]] = flips[second, [1, 2]] = True
    orders[first, 1::2], orders[second, 1::2] = second, first
    return geometry.permute(geometry.flip(volume, flips[:, turns % 4]), orders[:, turns % 4]).noted(k=turns)


def check_plane(axes: Sequence[int]) -> None:
    whole_numbers("spatial_axes", axes)
    require(len(as_tuple(axes)) == len(set(as_tuple(axes))) == 2, f"spatial_axes must be two different axes: {axes!r}")


def check_axes(axes: Sequence[int] | int | None) -> None:
    whole_numbers("spatial_axis", 0 if axes is None else axes)


class Flip(ArrayTransform):
    """Reverses the axes in `spatial_axis`. None is every axis."""

    spatial_axis: Sequence[int] | int | None = None
    lazy: bool = False

    def check(self) -> None:
        check_axes(self.spatial_axis)

    def apply(self, volume: Volume) -> Volume:
        return flipped(volume, self.spatial_axis)


class Flipd(DictForm, form=Flip): ...


class RandFlip(RandomTransform):
    """Flips all of `spatial_axis` on one coin. None is every axis."""

    prob: float = 0.1
    spatial_axis: Sequence[int] | int | None = None
    lazy: bool = False

    def check(self) -> None:
        check_axes(self.spatial_axis)

    def apply(self, volume: Volume) -> Volume:
        return flipped(volume, self.spatial_axis)


class RandFlipd(DictForm, form=RandFlip): ...


class RandAxisFlip(RandomTransform):
    """Flips one axis, each as likely as the others."""

    prob: float = 0.1
    lazy: bool = False

    def apply(self, volume: Volume) -> Volume:
        [axis] = volume.scope.draws.integers("axis", 0, volume.ndim - 1)
        return geometry.flip(volume, np.arange(volume.ndim)[:, None] == axis).noted(axis=axis)


class RandAxisFlipd(DictForm, form=RandAxisFlip): ...


class Rotate90(ArrayTransform):
    """Turns by `k` quarters in the plane of `spatial_axes`."""

    k: int = 1
    spatial_axes: Sequence[int] = (0, 1)
    lazy: bool = False

    def check(self) -> None:
        whole_numbers("k", [self.k])
        check_plane(self.spatial_axes)

    def apply(self, volume: Volume) -> Volume:
        return turned(volume, np.array([int(self.k) % 4]), self.spatial_axes)


class Rotate90d(DictForm, form=Rotate90): ...


class RandRotate90(RandomTransform):
    """Turns by 1 to `max_k` quarters in the plane of `spatial_axes`."""

    prob: float = 0.1
    max_k: int = 3
    spatial_axes: Sequence[int] = (0, 1)
    lazy: bool = False

    def check(self) -> None:
        whole_numbers("max_k", self.max_k, least=1)
        check_plane(self.spatial_axes)

    def apply(self, volume: Volume) -> Volume:
        return turned(volume, volume.scope.draws.integers("k", 1, self.max_k)[0], self.spatial_axes)


class RandRotate90d(DictForm, form=RandRotate90): ...


class Transpose(ArrayTransform):
    """Puts the axes, the channels' among them, in the order of `indices`. None reverses them.

    As in MONAI, the affine stays as it is.
    """

    indices: Sequence[int] | None

    def check(self) -> None:
        if self.indices is not None:
            whole_numbers("indices", self.indices)
            count = len(as_tuple(self.indices))
            named = {index % count for index in as_tuple(self.indices) if -count <= index < count}
            require(len(named) == count > 0, f"indices must name each axis once, got {self.indices!r}")

    @property
    def needs_channel_axis(self) -> bool:
        return False

    @property
    def takes_mask(self) -> bool:
        return self.indices is not None and as_tuple(self.indices)[0] == 0

    def apply(self, volume: Volume) -> Volume:
        count = len(volume.full_shape())
        listed = range(count)[::-1] if self.indices is None else as_tuple(self.indices)
        volume.require(len(listed) == count, lambda _: f"it has {count} axes, but indices={self.indices!r}")
        order = tuple(int(index) % count for index in listed)
        if volume.traits.layout == "none":
            spatial = np.array(order)
        elif order[0] == 0:
            volume, spatial = channels.channel_first(volume), np.array(order[1:]) - 1
        else:
            return channels.rearranged(channels.channel_first(volume), order).noted(indices=order)
        permuted = geometry.permute(volume, spatial[:, None])
        return replace(permuted, history=volume.moved(permuted.extent, None, indices=order).history)


class Transposed(DictForm, form=Transpose): ...


@lru_cache(maxsize=256)
def _axis_directions(linear: bytes, ndim: int) -> Array:
    """For each voxel axis, the nearest world axis and the direction along it."""
    from nibabel.orientations import io_orientation

    affine = np.eye(ndim + 1)
    affine[:ndim, :ndim] = np.frombuffer(linear).reshape(ndim, ndim)
    return np.asarray(io_orientation(affine))  # type: ignore[no-untyped-call]


class Orientation(ArrayTransform):
    """Permutes and flips the axes so that they point nearest to `axcodes`, such as "RAS"."""

    axcodes: str | None = None
    as_closest_canonical: bool = False
    labels: Labels | None = None
    lazy: bool = False

    def check(self) -> None:
        require((self.axcodes is None) == self.as_closest_canonical, "give either axcodes or as_closest_canonical=True")
        self._targets()

    def _targets(self) -> Array:
        """For each axis of the result, its world axis and its direction."""
        if self.axcodes is None:
            return np.array([[0, 1], [1, 1], [2, 1]])
        meanings = {
            code: (axis, 2 * end - 1) for axis, ends in enumerate(self.labels or _ENDS) for end, code in enumerate(ends)
        }
        targets = [meanings.get(code, (None,)) for code in self.axcodes]
        axes = {target[0] for target in targets} - {None}
        require(
            targets and len(axes) == len(targets),
            f"axcodes takes one of each pair in {self.labels or _ENDS}: {self.axcodes!r}",
        )
        return np.array(targets)

    def apply(self, volume: Volume) -> Volume:
        ndim = volume.ndim
        targets = self._targets()[:ndim]
        fits = sorted(targets[:, 0]) == list(range(ndim))
        volume.require(fits, lambda _: f"axcodes={self.axcodes!r} does not fit its {ndim} spatial axes")
        if volume.history.origin(0).original_affine is None:
            volume.scope.setting.warn_once("Orientation got an array with no affine, and takes it for RAS")
        found = np.array([_axis_directions(a[:ndim, :ndim].tobytes(), ndim) for a in volume.history.affines])
        volume.require(
            np.isfinite(found).all(axis=(1, 2)), lambda _: "its affine does not say which way its axes point"
        )
        order = found[:, :, 0].argsort(axis=1)[:, targets[:, 0]]
        flips = np.take_along_axis(found[:, :, 1], order, axis=1) != targets[:, 1]
        return geometry.flip(geometry.permute(volume, order.T), flips.T)


class Orientationd(DictForm, form=Orientation): ...
