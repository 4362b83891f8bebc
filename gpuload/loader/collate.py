"""Collate functions, for any loader."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpuload.interop.batch_form import BatchForm
from gpuload.primitives.collate import collate
from gpuload.primitives.items import is_image, packed, unpacked
from gpuload.primitives.tags import metadata, tags_in
from gpuload.transforms.spatial.pads import SpatialPad


def _flattened(batch: Sequence[Any]) -> list[Any]:
    return [item for crops in batch for item in crops] if isinstance(batch[0], list) else list(batch)


def list_data_collate(batch: Sequence[Any]) -> Any:
    """Collates as torch does. Where each sample is a list of crops, all crops go into the one batch."""
    items = _flattened(batch)

    def name(row: int, key: Any) -> str:
        return metadata(unpacked(items[row])[1][key]).source if key in tags_in(items[row]) else f"item {row}"  # type: ignore[union-attr]

    return collate(items, name)


def pad_list_data_collate(batch: Sequence[Any], method: str = "symmetric", mode: str = "constant", **fill: Any) -> Any:
    """As `list_data_collate`, after padding the images of each key to the largest size among them."""
    forms, rows = zip(*map(unpacked, _flattened(batch)), strict=True)
    padded = [dict(values) for values in rows]
    for key in rows[0]:
        images = [values.get(key) for values in rows]
        if all(map(is_image, images)) and len({image.ndim for image in images}) == 1:
            pad = SpatialPad(np.max([image.shape[1:] for image in images], axis=0).tolist(), method, mode, **fill)
            for values in padded if len({image.shape for image in images}) > 1 else ():
                values[key] = pad(values[key] if isinstance(values[key], torch.Tensor) else torch.tensor(values[key]))
    return list_data_collate([[packed(form, values) for form, values in zip(forms, padded, strict=True)]])


def collate_tagged(form: BatchForm | None, items: list[Any]) -> Any:
    """Collates as `list_data_collate`, and gives `form` to the images that are tagged in every item."""
    batch = list_data_collate(items)
    if form is None:
        return batch
    tags = [tags_in(crop) for crop in _flattened(items)]
    return form.batch(batch, {key: [row[key] for row in tags] for key in tags[0] if all(key in row for row in tags)})
