"""Lets a plain tensor that gpuload hands out keep its geometry, for the next transform or for the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from gpuload.primitives.history import Meta, as_meta
from gpuload.primitives.items import Key, Known, Sample, unpacked

# Beside the tensors and not on them, so that a saved tensor holds no object of ours.
_TAGS: Any = WeakIdKeyDictionary()


def tag(tensor: torch.Tensor, known: Known | Sequence[Known]) -> None:
    """One image's tag, or one for each image of a batch. Also gives the tensor an `affine`."""
    _TAGS[tensor] = known
    affine = known.meta.affine if isinstance(known, Known) else [row.meta.affine for row in known]
    tensor.affine = torch.from_numpy(np.array(affine))  # type: ignore[attr-defined]


def moved(tensor: torch.Tensor, move: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A copy on another device keeps the tag."""
    copy = move(tensor)
    if copy is not tensor and (known := _TAGS.get(tensor)) is not None:
        tag(copy, known)
    return copy


def tagged(sample: Sample) -> Any:
    """The sample's item."""
    values = unpacked(sample.item)[1]
    for key, known in sample.known.items():
        if isinstance(values.get(key), torch.Tensor) and known.traits.tracked:
            tag(values[key], known)
    return sample.item


def tags_in(item: Any) -> dict[Key, Known]:
    values = unpacked(item)[1].items()
    found = {key: _TAGS.get(value) for key, value in values if isinstance(value, torch.Tensor)}
    return {key: known for key, known in found.items() if isinstance(known, Known)}


def metadata(tensor: torch.Tensor) -> Meta | list[Meta]:
    """The source, affines and records of an image, or of each image in a batch from a loader with `meta=True`."""
    known = _TAGS.get(tensor)
    if known is None:
        raise ValueError(
            "this tensor has no metadata. Pass the very tensor that gpuload gave you, not a copy or a slice, "
            "and build the loader with meta=True."
        )
    return as_meta(known.meta) if isinstance(known, Known) else [as_meta(row.meta) for row in known]
