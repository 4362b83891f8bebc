"""Operations that choose, repeat, join and move channels. Under a mask, the results serve only as inputs of others."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from gpuload.core.dtypes import holds
from gpuload.primitives.source import Source
from gpuload.primitives.structs import Array, Struct, i32
from gpuload.primitives.volume import Layout, Volume


class Diverges(Exception):
    """The rows cannot share one expression. Those with equal `groups` can."""

    def __init__(self, groups: Sequence[object]) -> None:
        self.groups = groups


def agreed(values: Array) -> int:
    if (values != values[0]).any():
        raise Diverges(values.tolist())
    return int(values[0])


def select(volume: Volume, first: int, count: int, repeats: int = 1) -> Volume:
    """`count` channels from `first` on, each `repeats` times."""
    if (count, repeats) == (volume.channels, 1):
        return volume
    volume = volume.cheap() if repeats > 1 else volume
    node = Struct("Channels", first=i32(first), repeats=i32(repeats), inner=volume.active)
    return volume.changed(node=node).but(channels=count * repeats)


def picked(volume: Volume, listed: Sequence[int]) -> Volume:
    """The channels `listed`, in that order. The expression is not repeated, however many they are."""
    node = Struct("PickChannels", len(listed), listed=i32(listed)[:, None], inner=volume.active)
    return volume.changed(node=node).but(channels=len(listed))


def concatenate(volumes: Sequence[Volume]) -> Volume:
    if len(volumes) == 1:
        return volumes[0]
    first, second = concatenate(volumes[: len(volumes) // 2]), concatenate(volumes[len(volumes) // 2 :])
    first.require(
        (first.extent == second.extent).all(axis=0),
        lambda row: (
            f"its size {first.shape[:, row].tolist()} is not {second.shape[:, row].tolist()}, that of {second.key!r}"
        ),
    )
    dtype = first.dtype if holds(first.dtype, second.dtype) else torch.promote_types(first.dtype, second.dtype)
    node = Struct("Concat", channels=i32(first.channels), inner=first.active, other=second.active)
    joined = first.changed(node=node, steps=first.steps | second.steps | {first.scope.position})
    may_have_nan = first.traits.may_have_nan or second.traits.may_have_nan
    return joined.but(channels=first.channels + second.channels, dtype=dtype, may_have_nan=may_have_nan)


def maximum(volume: Volume, position: bool = False) -> Volume:
    """One channel: the greatest value, or the first channel that has it."""
    if volume.channels == 1 and not position:
        return volume
    node = Struct("ChannelMax", str(position).lower(), channels=i32(volume.channels), inner=volume.active)
    return volume.changed(node=node).but(channels=1)


def rearranged(volume: Volume, axes: Sequence[int | None], layout: Layout = "first") -> Volume:
    """The axes that the user sees, in a new order. None adds one of length 1, and one of length 1 may be left out."""
    spatial = [1 + axis for axis in range(3 - volume.ndim, 3)]
    own = {"first": [0, *spatial], "last": [*spatial, 0], "none": spatial}[volume.traits.layout]
    picked = [None if axis is None else own[axis] for axis in axes]
    if layout == "none":
        picked.insert(0, None)
    ndim = len(picked) - 1
    volume.require(1 <= ndim <= 3, lambda _: f"it would have {ndim} spatial axes, and 1 to 3 are supported")
    if picked[1:] == spatial and (picked[0] == 0 or (picked[0] is None and volume.channels == 1)):
        return volume.but(layout=layout)

    source = volume.node
    if not isinstance(source, Source) or not source.is_direct:
        source = volume.stored().node
    assert isinstance(source, Source)
    rows = volume.scope.count
    data, old_strides = source.folded()
    old_sizes = np.concatenate([np.full((1, rows), volume.channels), volume.extent])
    sizes, strides = np.ones((4, rows), np.int64), np.zeros((4, rows), np.int64)
    for new, old in zip([0, *range(4 - ndim, 4)], picked, strict=True):
        if old is not None:
            sizes[new], strides[new] = old_sizes[old], old_strides[old]
    channels = agreed(sizes[0])
    node = Source(data, strides, source.formats, channels, sizes[1:], owners=source.owners)
    fastest = None if volume.fastest is None else fastest_axis(sizes[1:], strides[1:])
    return replace(
        volume.changed(node=node, extent=sizes[1:], fastest=fastest),
        traits=volume.traits._replace(channels=channels, ndim=ndim, layout=layout),
    )


def fastest_axis(extent: Array, strides: Array) -> Array:
    """The last one wins ties, and axes of length 1 never do."""
    return np.asarray(2 - np.where(extent > 1, np.abs(strides), np.iinfo(np.int64).max)[::-1].argmin(axis=0))


def channel_first(volume: Volume) -> Volume:
    """Takes axis 0 for the channels, as MONAI's transforms do, whatever the file meant by it."""
    if volume.traits.layout == "first":
        return volume
    volume.require(
        len(volume.full_shape()) > 1,
        lambda _: "it has one axis, but a channel axis and a spatial one are needed. Add EnsureChannelFirst.",
    )
    with volume.scope.everywhere():
        return rearranged(volume, range(len(volume.full_shape()))).but(loaded_as=volume.traits.layout)
