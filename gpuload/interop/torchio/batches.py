"""TorchIO's nested batches, with each image's `data`, `affine`, `path`, `stem` and `type`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchio as tio
from torch.utils.data import default_collate

from gpuload.backend import get_device
from gpuload.interop.batch_form import BatchForm
from gpuload.interop.torchio.subjects import FIELDS, as_subject
from gpuload.primitives.collate import map_tensors
from gpuload.primitives.items import Key, Known, Sample
from gpuload.primitives.structs import Array

Collate = Callable[[Any], Any]
# Each image's voxels and affine, by its name.
Images = Mapping[Any, tuple[torch.Tensor, Array]]

# The collate function of a SubjectsLoader. It also takes plain dicts in place of subjects.
stack_subjects: Collate = tio.SubjectsLoader([]).collate_fn


@dataclass(frozen=True)
class Rows:
    """The values of a key that is no image. The loader neither collates nor moves what it cannot look into."""

    values: list[Any]


def on(place: torch.device, batch: Any) -> Any:
    if place.type == "cpu":
        return batch
    upload = get_device(place).upload
    return map_tensors(batch, lambda tensor: tensor if tensor.is_cuda else upload(tensor))


def _stacked(subjects: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """TorchIO's batch. It lists the values that it cannot stack, and the loop must get its own copies of those."""

    def own(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: own(inner) for key, inner in value.items()}
        return copy.deepcopy(value) if isinstance(value, list) and set(map(type, value)) != {str} else value

    return own(stack_subjects(subjects))  # type: ignore[no-any-return]


def _with_images(fields: Mapping[str, Any], images: Images) -> dict[str, Any]:
    nested = {name: {**fields[name], tio.DATA: data, tio.AFFINE: affine} for name, (data, affine) in images.items()}
    return {**fields, **nested}


def collated(collate: Collate, subjects: Sequence[tuple[Mapping[str, Any], Images]]) -> Any:
    """What `collate`, TorchIO's or torch's, makes of subjects that are given by their fields and their images."""
    if collate is default_collate:
        return default_collate([as_subject(*subject) for subject in subjects])
    return _stacked([_with_images(fields, images) for fields, images in subjects])


class SubjectBatches(BatchForm):
    """The batches of whole subjects that `collate` makes."""

    collate_values = staticmethod(Rows)

    def __init__(self, collate: Collate) -> None:
        self.collate_fn: Collate = collate

    def item(self, sample: Sample, crop: int = 0) -> Any:
        images = {name: (sample.item[name], known.meta.affine) for name, known in sample.known.items()}
        return as_subject(sample.item[FIELDS], images)

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> Any:
        fields, place = batch[FIELDS].values, batch[next(iter(known))].device
        affines = {name: np.array([row.meta.affine for row in rows]) for name, rows in known.items()}
        if self.collate_fn is default_collate:
            rows = [(own, {k: (batch[k][i], affines[k][i]) for k in known}) for i, own in enumerate(fields)]
            return on(place, collated(default_collate, rows))
        stacked = on(place, _stacked(fields))
        return _with_images(stacked, {name: (batch[name], affines[name]) for name in known})
