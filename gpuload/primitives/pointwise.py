"""Operations on each voxel by itself. They cost no pass: they join the expression."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from gpuload.core.dtypes import FORMATS, WIDE, holds
from gpuload.primitives.reduce import assert_finite
from gpuload.primitives.structs import Array, Struct, f32, f64, i32, u32
from gpuload.primitives.volume import Volume

_OUTCOMES = {"<": 1, "==": 2, "<=": 3, ">": 4, "!=": 5, ">=": 6}

# Functions whose results depend on whether they are evaluated in float or in double.
_PRECISION_BOUND = ("Scale", "Clip", "Relabel", "KeepBeyond", "FillNotFinite", "RoundToEven", "Weighted", "Window")


def _is_precision_bound(part: Any) -> bool:
    if not isinstance(part, Struct) or part.name == "EvaluatedIn":
        return False
    return part.name in _PRECISION_BOUND or any(map(_is_precision_bound, part.fields.values()))


def _evaluated_in(volume: Volume, dtype: torch.dtype) -> Volume:
    return replace(volume, node=Struct("EvaluatedIn", "double" if dtype in WIDE else "float", inner=volume.node))


def _ready_for(volume: Volume, dtype: torch.dtype) -> Volume:
    """What is computed so far keeps its precision, though the result as a whole will be evaluated for `dtype`."""
    if (dtype in WIDE) != (volume.dtype in WIDE) and _is_precision_bound(volume.node):
        return _evaluated_in(volume, volume.dtype)
    return volume


def typed(result: Volume, before: Volume, dtype: torch.dtype, exact: bool) -> Volume:
    """Rounds freshly computed values to `dtype`. Rows outside the mask keep theirs, so the type must hold both."""
    if not exact:
        if not dtype.is_floating_point:
            result = assert_finite(result.but(dtype=torch.float32)) if result.traits.may_have_nan else result
        result = result.wrapped("Map", function=Struct("Cast", FORMATS[dtype]))
        if before.dtype in WIDE and dtype not in WIDE and dtype != torch.float32:  # 2.999999999 must not become 3
            result = _evaluated_in(result, before.dtype)
    if before.scope.mask is not None and not holds(dtype, before.dtype):
        if holds(before.dtype, dtype):
            dtype = before.dtype
        elif not dtype.is_floating_point or before.dtype.is_floating_point:
            dtype = torch.float32
    return result.but(dtype=dtype)


def cast(volume: Volume, dtype: torch.dtype) -> Volume:
    if dtype == volume.dtype:
        return volume
    return typed(_ready_for(volume, dtype).changed(), volume, dtype, holds(dtype, volume.dtype))


def _is_float(dtype: torch.dtype) -> bool:
    return dtype in (torch.float32, torch.float64)


def apply(volume: Volume, function: Struct, dtype: torch.dtype = torch.float32, exact: bool = False) -> Volume:
    """`function` of each value. With `exact`, its results already are values of `dtype`."""
    return typed(_ready_for(volume, dtype).wrapped("Map", function=function), volume, dtype, exact or _is_float(dtype))


def paint(volume: Volume, painter: Struct, dtype: torch.dtype = torch.float32, exact: bool = False) -> Volume:
    """`painter` changes each value by its position."""
    return typed(_ready_for(volume, dtype).wrapped("Paint", painter=painter), volume, dtype, exact or _is_float(dtype))


def combine(volume: Volume, other: Volume, function: Struct, dtype: torch.dtype = torch.float32) -> Volume:
    """`function` of each value and the one at the same place in `other`, which may have a single channel."""
    name = "the array given" if other.key is None else repr(other.key)
    volume.require(
        (volume.extent == other.extent).all(axis=0) & (other.channels in (1, volume.channels)),
        lambda row: (
            f"its shape {tuple(volume.full_shape()[:, row].tolist())} does not fit the shape "
            f"{tuple(other.full_shape()[:, row].tolist())} of {name}"
        ),
    )
    step = i32(other.channels > 1)
    result = _ready_for(volume, dtype).wrapped("Zip", other_step=step, function=function, other=other.active)
    result = result.changed(steps=result.steps | other.steps).but(
        may_have_nan=volume.traits.may_have_nan or other.traits.may_have_nan
    )
    return typed(result, volume, dtype, _is_float(dtype))


def per_channel(values: ArrayLike) -> Struct:
    """A number, or (channels or 1, rows or 1) of them."""
    array = f32(values)
    return Struct("PerChannel", len(array := array if array.ndim == 2 else array[None]), values=array)


def scale(gain: ArrayLike | Struct = 1.0, offset: ArrayLike | Struct = 0.0) -> Struct:
    gain, offset = (value if isinstance(value, Struct) else per_channel(value) for value in (gain, offset))
    return Struct("Scale", gain=gain, offset=offset)


def clip(low: ArrayLike | None, high: ArrayLike | None) -> Struct:
    return Struct("Clip", low=f64(-np.inf if low is None else low), high=f64(np.inf if high is None else high))


def compare(volume: Volume, relation: Literal["<", "==", "<=", ">", "!=", ">="], limit: ArrayLike) -> Volume:
    function = Struct("Compare", limit=f32(limit), outcomes=i32(_OUTCOMES[relation]))
    result = apply(volume, function, torch.bool, exact=True)
    return result if volume.scope.mask is not None else result.but(may_have_nan=False)


def voxel_bits(volume: Volume, name: str) -> Struct:
    """A source of random bits for every voxel."""
    seed: Array = volume.scope.draws.bits(name, 2) >> np.uint64(32)
    return Struct("VoxelBits", seed=u32(seed), shape=i32(volume.extent))
