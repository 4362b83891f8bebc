"""The adapter for TorchIO."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torchio as tio
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, default_collate
from torchio.constants import NUM_SAMPLES
from torchio.data.io import read_image
from torchio.transforms.augmentation import RandomTransform

from gpuload.interop.datasets import reads_items_as
from gpuload.interop.protocol import Adapter, Contents, Place
from gpuload.interop.refusals import Uncacheable
from gpuload.interop.torchio import patches
from gpuload.interop.torchio.batches import SubjectBatches, stack_subjects
from gpuload.interop.torchio.queue import PatchLists, PatchQueue
from gpuload.interop.torchio.subjects import FIELDS, Load, as_item, images_of
from gpuload.interop.torchio.translate import CROPS, Translator, all_in, is_untouched
from gpuload.transforms.compose import Compose
from gpuload.transforms.own import marks_of

_QUEUE_SETTINGS = ("subjects_dataset", "samples_per_volume", "sampler", "subject_sampler", "shuffle_subjects")
# A queue's subjects go through the recipe together, as many as come to this many voxels.
_VOXELS_AT_A_TIME, _MOST_AT_A_TIME = 1 << 23, 64


def _require(holds: object, reason: str) -> None:
    if not holds:
        raise Uncacheable(reason)


def _is_dataset(dataset: Any) -> bool:
    return reads_items_as(dataset, tio.SubjectsDataset, "dry_iter")


def _is_queue(dataset: Any) -> bool:
    methods = (name for name in vars(tio.Queue) if not name.startswith("__"))
    return reads_items_as(dataset, tio.Queue, *methods)


def _readers(subjects: Sequence[tio.Subject]) -> list[Any]:
    """Those of the script's own."""
    used = (image.reader for subject in subjects for image in images_of(subject).values())
    return [reader for reader in dict.fromkeys(used) if reader is not read_image]


def _check_subjects(subjects: Any, collate: Any, is_cropped: bool) -> None:
    _require(isinstance(subjects, list | tuple), "its subjects are not in a list")
    methods = [name for name, member in vars(tio.Subject).items() if callable(member) and name != "__init__"]
    for kind in set(map(type, subjects)) - {tio.Subject}:
        is_plain = all(getattr(kind, name) is getattr(tio.Subject, name) for name in methods if name != "plot")
        _require(is_plain, f"{kind.__name__} has replaced a method of Subject")
        _require(collate is stack_subjects, f"its batches are of the class {kind.__name__}. Use tio.SubjectsLoader")
    for subject in subjects:
        _require(FIELDS not in subject, f"a subject has the key {FIELDS!r}")
        for name, image in images_of(subject).items():
            _require(
                type(image) in (tio.ScalarImage, tio.LabelMap), f"{name!r} is neither a ScalarImage nor a LabelMap"
            )
        _require(
            not is_cropped or all(vars(subject).get(name) is value for name, value in subject.items()),
            "a subject was given a key that TorchIO's crops do not see. Call its update_attributes()",
        )
    _require(
        all("deterministic" in marks_of(reader) for reader in _readers(subjects)),
        "an image has a reader of your own. If that always gives the same result, wrap it in gpuload.deterministic",
    )


def _of_dataset(dataset: Any, loader: Any, is_cropped: bool = False) -> Contents:
    collate = stack_subjects if loader is None else loader.collate_fn
    _require(loader is None or loader.batch_sampler is not None, "it gives single subjects, with their history")
    _require(collate in (stack_subjects, default_collate), "its collate_fn may read a subject's history")
    _require(dataset.load_getitem, "it is given load_getitem=False")
    transform, subjects = dataset._transform, dataset.dry_iter()
    _check_subjects(subjects, collate, is_cropped or any(isinstance(step, CROPS) for step in all_in(transform)))
    places = tuple((dataset, name) for name in ("_subjects", "_transform", "load_getitem"))
    steps = () if transform is None else (transform,)
    return Contents(list(subjects), {None: steps}, places=places, form=SubjectBatches(collate))


def _sampler_step(sampler: Any, counts: Sequence[int]) -> patches.UniformSampler:
    kind = type(sampler)
    is_known = kind in (tio.UniformSampler, tio.WeightedSampler, tio.LabelSampler) and is_untouched(sampler)
    _require(is_known, f"gpuload has no {kind.__name__} for a Queue")
    given = sampler.patch_size.astype(np.int64), np.array(counts)
    if kind is tio.UniformSampler:
        return patches.UniformSampler(*given)
    if kind is tio.WeightedSampler:
        return patches.WeightedSampler(*given, sampler.probability_map_name)
    return patches.LabelSampler(*given, sampler.probability_map_name, copy.copy(sampler.label_probabilities_dict))


def _subjects_at_a_time(first: tio.Subject, patch_voxels: int) -> int:
    """It reads the first subject's headers. The number has no effect on the batches."""
    shapes = [copy.copy(image).shape for image in images_of(first).values()]
    voxels = sum(channels * (math.prod(lengths) + patch_voxels) for channels, *lengths in shapes)
    return min(max(_VOXELS_AT_A_TIME // voxels, 1), _MOST_AT_A_TIME)


def _of_queue(queue: Any, loader: Any) -> Contents:
    _require(loader is not None and not loader.num_workers, "each of its loader's workers has a Queue of its own")
    _require(
        _is_dataset(queue.subjects_dataset), f"gpuload cannot see what {type(queue.subjects_dataset).__name__} does"
    )
    contents, sampler = _of_dataset(queue.subjects_dataset, loader, is_cropped=True), queue.sampler
    subjects = contents.data
    counts = [getattr(subject, NUM_SAMPLES, queue.samples_per_volume) for subject in subjects]
    _require(min(counts) > 0, "a subject has no patches")
    step, served = _sampler_step(sampler, counts), PatchQueue(queue, counts, loader.collate_fn)
    order = queue.subject_sampler
    if order is None:
        order = (RandomSampler if queue.shuffle_subjects else SequentialSampler)(range(len(subjects)))
    at_a_time = _subjects_at_a_time(subjects[0], max(counts) * int(step.size.prod()))
    return replace(
        contents,
        recipes={None: (*contents.recipes[None], step)},
        places=(*contents.places, *((queue, n) for n in _QUEUE_SETTINGS), *((sampler, n) for n in vars(sampler))),
        batch_sampler=BatchSampler(order, at_a_time, drop_last=False),
        regroup=served.regroup,
        outlasts_epochs=True,
        has_workers=bool(queue.num_workers),
        read=served.read,
        form=PatchLists(),
    )


class TorchioAdapter(Adapter):
    """It translates TorchIO's transforms only in TorchIO's datasets, since elsewhere they are not given subjects."""

    def contents(self, dataset: Any, loader: Any) -> Contents | None:
        if _is_queue(dataset):
            return _of_queue(dataset, loader)
        return _of_dataset(dataset, loader) if _is_dataset(dataset) else None

    def owns(self, value: Any) -> bool:
        return _is_dataset(value) or _is_queue(value)

    def translate(self, transform: Any, data: Sequence[Any], contents: Contents | None = None) -> Compose:
        translator = Translator(data)
        steps = [step if isinstance(step, patches.UniformSampler) else translator.step(step) for step in transform]
        labels = {name for subject in data for name, value in subject.items() if isinstance(value, tio.LabelMap)}
        return Compose([Load(sorted(labels), _readers(data)), *steps])

    def as_input(self, item: Any) -> Any:
        return as_item(item)

    def is_random(self, step: Any) -> bool:
        return isinstance(step, RandomTransform) or (isinstance(step, tio.Transform) and step.probability < 1)

    def arguments(self, step: Any) -> list[Place]:
        return [(inner, name) for inner in all_in(step) if is_untouched(inner) for name in vars(inner)]


TORCHIO = TorchioAdapter()
