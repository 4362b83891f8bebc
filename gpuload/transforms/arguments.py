"""Checks of transforms' arguments, and their spelling out for each axis."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch

from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Volume

Sizes = Sequence[int | None] | int
Interval = Sequence[float] | float


def for_planning(value: Any) -> Any:
    """An argument as the host can read it: a tensor with no axes as its number, a vector or a matrix off the GPU.

    A tensor with more axes is an image, which kernels read where it is. Anything else is returned as it came.
    """
    if isinstance(value, torch.Tensor) and value.ndim <= 2:
        return value.item() if not value.ndim else value.detach().cpu() if value.is_cuda else value
    if type(value) in (list, tuple):
        entries = [for_planning(entry) for entry in value]
        return value if all(new is old for new, old in zip(entries, value, strict=True)) else type(value)(entries)
    return value


def as_tuple(value: Any) -> tuple[Any, ...]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value,)


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def option(name: str, value: Any, options: Collection[str]) -> str:
    """Takes MONAI's enums as well as their text."""
    text = str(getattr(value, "value", value)).lower()
    require(text in options, f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return text


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and bool(np.isfinite(value))  # type: ignore[call-overload]


def numbers(optional: bool = False, **values: Any) -> None:
    for name, value in values.items():
        require(is_number(value) or (optional and value is None), f"{name} must be a finite number, got {value!r}")


def whole_numbers(name: str, values: Any, least: int | None = None, optional: bool = False) -> None:
    def fits(value: Any) -> bool:
        whole = isinstance(value, Integral) or (is_number(value) and value == int(value))
        return (optional and value is None) or (whole and (least is None or value >= least))

    bound = "" if least is None else f" of at least {least}"
    require(all(map(fits, as_tuple(values))), f"{name} takes whole numbers{bound}, got {values!r}")


def interval(name: str, value: Interval) -> tuple[float, float]:
    """A pair, or a number f for -f to f."""
    ends = as_tuple(value)
    require(len(ends) in (1, 2) and all(map(is_number, ends)), f"{name} must be a number or a pair, got {value!r}")
    low, high = sorted(ends if len(ends) == 2 else (-ends[0], ends[0]))
    return low, high


def pair(name: str, value: Any) -> tuple[float, float]:
    """Two numbers, the lower one first."""
    require(len(as_tuple(value)) == 2, f"{name} must be a pair of numbers, got {value!r}")
    return interval(name, value)


def unsupported(step: object, **defaults: Any) -> None:
    """For MONAI's arguments that work here only as they are by default."""
    for name, default in defaults.items():
        given = getattr(step, name)
        same = given is default or (default is not None and type(given) is type(default) and given == default)
        require(same, f"{type(step).__name__} supports only {name}={default!r}, got {given!r}")


def per_axis(volume: Volume, name: str, values: Any) -> Array:
    """One value, or one for each spatial axis, as (ndim, 1). None becomes -1."""
    entries = as_tuple(values)
    volume.require(
        len(entries) in (1, volume.ndim),
        lambda row: (
            f"{name}={values!r} has {len(entries)} entries, but the image of shape "
            f"{tuple(volume.full_shape()[:, row].tolist())} has {volume.ndim} spatial axes after its channel axis. "
            + (
                "Is EnsureChannelFirst missing?"
                if len(entries) > volume.ndim
                else "Give one for each, or drop an axis of one voxel, as a DICOM slice has, with SqueezeDim(dim=-1)."
            )
        ),
    )
    return np.broadcast_to(np.array([-1 if entry is None else entry for entry in entries])[:, None], (volume.ndim, 1))


def size_or_own(volume: Volume, name: str, sizes: Sizes | None) -> Array:
    """(ndim, rows). An entry that is None or not above 0 keeps the volume's length."""
    wanted = per_axis(volume, name, sizes).astype(np.int64)
    return np.where(wanted > 0, wanted, volume.shape)


def spatial_axes(volume: Volume, name: str, axes: Sequence[int] | int | None) -> list[int]:
    """Counted from 0. None is all of them."""
    listed = range(volume.ndim) if axes is None else as_tuple(axes)
    volume.require(
        all(-volume.ndim <= axis < volume.ndim for axis in listed),
        lambda row: (
            f"{name}={axes!r}, but the image of shape {tuple(volume.full_shape()[:, row].tolist())} has "
            f"{volume.ndim} spatial axes after its channel axis. Is EnsureChannelFirst missing?"
        ),
    )
    return [int(axis) % volume.ndim for axis in listed]
