"""Arrays and decoded files become volumes. They are uploaded as they are, and converted by the first kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuload.core.dtypes import DTYPES, voxel_dtype
from gpuload.core.errors import DataError
from gpuload.core.image import Image, StoredImage
from gpuload.primitives import pointwise
from gpuload.primitives.channels import Diverges, fastest_axis
from gpuload.primitives.history import IDENTITY, Meta, Start
from gpuload.primitives.items import Key, Known, is_image
from gpuload.primitives.reduce import audit
from gpuload.primitives.source import Source
from gpuload.primitives.structs import Array, Buffer, Pointer, Struct, f64, i32, i64
from gpuload.primitives.volume import Scope, Traits, Volume

Voxels = Array | torch.Tensor

_SMALL = 1 << 18  # bytes; arrays below it travel together
_LONGEST_AXIS = 1 << 24  # beyond it, float32 cannot count voxels


@dataclass(frozen=True)
class Awaited(Image):
    """An image whose voxels are given as `buffer` when the program runs. `array` has their layout, and no values."""

    key: Key
    buffer: Buffer
    start: Start
    is_numpy: bool

    @classmethod
    def like(cls, key: Key, value: Voxels, place: torch.device, start: Start) -> Awaited:
        tensor = as_tensor(value, place)
        layout: Any = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        return cls(layout, IDENTITY, key, Buffer([], tensor.dtype), start, isinstance(value, np.ndarray))


def _as_channel_first(value: Any, known: Known | None) -> tuple[Voxels, tuple[Any, ...]]:
    """The voxels as (channels, *spatial), and all that must be alike among the rows."""
    voxels: Voxels
    if isinstance(value, StoredImage):
        voxels = value.voxels
        scaled = value.slope != 1 or value.intercept != 0
        loaded_as = "none" if value.unmarked else "first"
        return voxels, (voxels.dtype, len(voxels), voxels.ndim - 1, value.channel_axis, None, True, loaded_as, scaled)
    voxels = value.array if isinstance(value, Image) else value
    if isinstance(voxels, torch.Tensor):
        voxels = voxels.detach().as_subclass(torch.Tensor)
    layout, deliver, tracked, loaded_as = "first", None, True, "first"
    if known is not None:
        tracked, loaded_as = known.traits.tracked, known.traits.loaded_as
        deliver = known.traits.deliver if known.traits.is_tensor else None
        if voxels.ndim == known.traits.ndim + (known.traits.layout != "none"):
            layout = known.traits.layout
        elif known.traits.layout == "none" and voxels.ndim < known.traits.ndim:  # a slice has no channel axis either
            layout = "none"
    if isinstance(value, np.ndarray) or (isinstance(value, Awaited) and value.is_numpy):
        deliver = "numpy"  # until a step changes it
    if layout == "none" or voxels.ndim == 1:
        voxels, layout = voxels[None], "none"
    elif layout == "last":
        voxels = np.moveaxis(voxels, -1, 0) if isinstance(voxels, np.ndarray) else voxels.movedim(-1, 0)
    return voxels, (voxels.dtype, len(voxels), voxels.ndim - 1, layout, deliver, tracked, loaded_as, False)


def meta_of(value: Any, shape: Sequence[int], name: str) -> Meta:
    affine = getattr(value, "affine", None)
    if affine is None:
        return Meta(name, tuple(shape), None, IDENTITY)
    given = np.asarray(affine.cpu() if isinstance(affine, torch.Tensor) else affine, np.float64).copy()
    if given.shape != (4, 4):
        affine, given = given, np.eye(4)
        given[: len(affine) - 1, [*range(len(affine) - 1), 3]] = affine[:-1]
    return Meta(name, tuple(shape), given, given)


def as_tensor(voxels: Voxels, place: torch.device) -> torch.Tensor:
    if isinstance(voxels, np.ndarray):
        if min(voxels.strides) < 0 or not (voxels.flags.aligned and voxels.dtype.isnative):
            voxels = np.array(voxels, voxels.dtype.newbyteorder("="), order="C")
        voxels = torch.from_dlpack(voxels)  # type: ignore[attr-defined]  # unlike from_numpy, takes read-only arrays
    return voxels.to(place)


def _source(arrays: Sequence[Voxels], dtype: torch.dtype, place: torch.device) -> Source:
    first, rows = arrays[0], len(arrays)
    if rows > 1 and first.nbytes < _SMALL and all(type(a) is np.ndarray and a.shape == first.shape for a in arrays):
        owners = [as_tensor(np.stack(arrays), place)]
        addresses = owners[0].data_ptr() + np.arange(rows) * owners[0].stride(0) * dtype.itemsize
        shapes, strides = np.array([first.shape] * rows).T, np.array([owners[0].stride()[1:]]).T
    else:
        owners = [as_tensor(array, place) for array in arrays]
        addresses = np.array([tensor.data_ptr() for tensor in owners])
        shapes, strides = np.array([t.shape for t in owners]).T, np.array([t.stride() for t in owners]).T
    return _source_at(Pointer(None, i64(addresses), i64(0)), shapes, strides, dtype, tuple(owners))


def _source_at(data: Pointer, shapes: Array, strides: Array, dtype: torch.dtype, owners: Any = ()) -> Source:
    """`shapes` and `strides` are (axes, rows), channel first."""
    extent, all_strides = np.ones((3, shapes.shape[1]), np.int64), np.zeros((4, strides.shape[1]), np.int64)
    extent[4 - len(shapes) :], all_strides[0], all_strides[5 - len(shapes) :] = shapes[1:], strides[0], strides[1:]
    return Source(data, all_strides, i64(DTYPES.index(dtype)), int(shapes[0, 0]), extent, owners=owners)


def imported(scope: Scope, key: Key, values: Array, known: Sequence[Known | None], names: Sequence[str]) -> Volume:
    for value, name in zip(values, names, strict=True):
        if not is_image(value, 1):
            raise DataError(_why_not_an_image(value), name, key)
    arrays, signatures = zip(*map(_as_channel_first, values, known), strict=True)
    if len(set(signatures)) > 1:
        raise Diverges(signatures)
    stored_as, channels, ndim, layout, deliver, tracked, loaded_as, scaled = signatures[0]
    dtype = voxel_dtype(stored_as)
    assert dtype is not None
    if isinstance(awaited := values[0], Awaited):
        shapes, strides = np.array([arrays[0].shape, arrays[0].stride()])[..., None]
        source, history = _source_at(Pointer(awaited.buffer, i64(0), i64(1)), shapes, strides, dtype), awaited.start
    else:
        source = _source(arrays, dtype, scope.setting.device.place)
        rows = zip(values, arrays, known, names, strict=True)
        history = Start([k.meta if k else meta_of(value, voxels.shape[1:], name) for value, voxels, k, name in rows])
    if not scope.setting.is_strict and known[0] is None and getattr(values[0], "is_cuda", False):
        deliver = str(values[0].device)  # under `wrap`, the script's own Python must find it where the script put it
    may_have_nan = any(k and k.traits.may_have_nan for k in known)
    traits = Traits(dtype, channels, ndim, layout, deliver, tracked, may_have_nan, loaded_as)
    volume = Volume(scope, source, traits, source.extent, history, key, fastest_axis(source.extent, source.strides[1:]))
    with scope.everywhere():
        volume.require(source.extent.max(axis=0) <= _LONGEST_AXIS, lambda _: f"an axis is longer than {_LONGEST_AXIS}")
        if dtype.is_floating_point and scope.setting.guards_values and not all(known):
            volume = volume.but(may_have_nan=bool(audit(volume).not_finite.any()))
        if scaled:
            slope, intercept, whole = zip(*((v.slope, v.intercept, v.whole) for v in values), strict=True)
            function = Struct("FileScale", slope=f64(slope), intercept=f64(intercept), whole=i32(whole))
            volume = pointwise.apply(volume, function, torch.float64)
    return volume


def _why_not_an_image(value: Any) -> str:
    if isinstance(value, np.ndarray | torch.Tensor):
        return (
            f"a transform got an array of shape {tuple(value.shape)} and type {value.dtype}. It needs real numbers, "
            "with a channel axis and one to three spatial axes, none of them empty."
        )
    hint = " Put LoadImage or LoadImaged before it." if isinstance(value, str) or hasattr(value, "__fspath__") else ""
    return f"a transform got a {type(value).__name__} where it needs an image.{hint}"
