"""Samples as users hold them: dicts, tuples or bare arrays."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.core.dtypes import voxel_dtype
from gpuload.core.image import Image, StoredImage
from gpuload.primitives.history import Meta, Provenance
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Traits

Key = Hashable
Form = type | None  # dict, list, a kind of tuple, or None for a bare value


class Known(NamedTuple):
    """What is known of an image that, for now, is a plain array."""

    meta: Meta | Provenance
    traits: Traits


class Sample(NamedTuple):
    """One item on its way through a recipe. The numbers are its row's; `is_crop` if it is one of several."""

    item: Any
    slot: int
    sample: int
    seed: int
    sample_seed: int
    known: Mapping[Key, Known] = {}
    is_crop: bool = False


def unpacked(item: Any) -> tuple[Form, Mapping[Key, Any]]:
    if isinstance(item, dict | Mapping):
        return dict, item
    if isinstance(item, tuple | list):
        return type(item), dict(enumerate(item))
    return None, {None: item}


def packed(form: Form, values: dict[Key, Any]) -> Any:
    if form is dict:
        return values
    if form is None:
        return values[None]
    return form(*values.values()) if hasattr(form, "_fields") else form(values.values())


def column(values: Iterable[Any]) -> Array:
    return np.fromiter(values, object)


def is_image(value: Any, fewest_axes: int = 2) -> bool:
    if isinstance(value, np.ndarray | torch.Tensor):
        return fewest_axes <= value.ndim <= 4 and 0 not in value.shape and voxel_dtype(value.dtype) is not None
    return isinstance(value, StoredImage | Image)


def image_keys(values: Mapping[Key, Any]) -> list[Key]:
    """What a transform in array form acts on: the first value, and any other image of a tuple."""
    return [key for key, value in values.items() if not key or is_image(value)]


def detached(value: Any) -> Any:
    """A copy of whatever a step or the training loop could write into."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (dict, list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        form, values = unpacked(value)
        return packed(form, {key: detached(inner) for key, inner in values.items()})
    is_mutable = isinstance(value, dict | list | set | bytearray) or hasattr(type(value), "__array_interface__")
    return copy.deepcopy(value) if is_mutable and not isinstance(value, np.generic) else value
