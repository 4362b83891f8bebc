"""TorchIO's subjects as gpuload's samples, and back.

A sample is a dict with each image under its name. All else, such as paths and the subject's other values, lies under
FIELDS in the nested form that TorchIO's batches have.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torchio as tio
from torchio.data.io import read_image

from gpuload.core.image import Image
from gpuload.primitives.channels import agreed
from gpuload.primitives.items import Key, column
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.transforms.base import ArrayTransform
from gpuload.transforms.own import marks_of

FIELDS = "TorchIO's fields"
# A mask that the user's function has made of an image waits for its step under this and the image's name.
MASK_PREFIX = "TorchIO's mask of "
VOXEL_KEYS = (tio.DATA, tio.AFFINE)
IMAGE_KEYS = (*VOXEL_KEYS, tio.PATH, tio.STEM, tio.TYPE)
# A reader of the user's own need not be thread-safe.
_ONE_READER = threading.Lock()


def images_of(subject: Mapping[str, Any]) -> dict[str, tio.Image]:
    return {name: value for name, value in subject.items() if isinstance(value, tio.Image)}


def fields_of(subject: Mapping[str, Any]) -> dict[str, Any]:
    """Everything but the voxels and the affines. It reads no file."""
    images = images_of(subject).items()
    return {**subject, **{name: {k: v for k, v in image.items() if k not in VOXEL_KEYS} for name, image in images}}


def as_item(subject: Mapping[str, Any]) -> dict[Key, Any]:
    """Images in memory become gpuload's own, and those in files stay TorchIO's until Load has read them."""
    images: dict[Key, Any] = {
        name: image if source_of(image) else _as_image(image) for name, image in images_of(subject).items()
    }
    return {**images, FIELDS: fields_of(subject)}


def _as_image(image: tio.Image) -> Image:
    voxels: Any = image.data
    return Image(voxels, image.affine)


def image_names(trace: Trace) -> list[Key]:
    return [key for key in trace.visible_keys() if key != FIELDS and not str(key).startswith(MASK_PREFIX)]


def is_label(trace: Trace, name: Key) -> bool:
    """In TorchIO an image's class makes it a label, whatever its name."""
    fields: Any = trace.values[FIELDS]
    return bool(agreed(column(of_row[name][tio.TYPE] == tio.LABEL for of_row in fields)))


def as_subject(
    fields: Mapping[str, Any], images: Mapping[Any, tuple[Any, Array]], original: tio.Subject | None = None
) -> Any:
    """A subject with the voxels and the affine that `images` has for each name, and the class of `original`."""
    kind: Any = tio.Subject if original is None else type(original)
    subject = kind.__new__(kind)
    subject.applied_transforms = []
    if original is not None:
        vars(subject).update(copy.deepcopy({k: value for k, value in vars(original).items() if k not in original}))
    subject.update(copy.deepcopy(fields))
    for name, (voxels, affine) in images.items():
        given = subject[name]
        image = (tio.LabelMap if given[tio.TYPE] == tio.LABEL else tio.ScalarImage)(tensor=voxels, affine=affine)
        image.update(given)
        image.path = getattr(original.get(name), "path", None) if original is not None and given[tio.PATH] else None
        subject[name] = image
    subject.update_attributes()
    return subject


def source_of(image: tio.Image) -> list[str]:
    """The files that the image would be read from, if its voxels are not in memory."""
    paths = image.path if isinstance(image.path, list) else [image.path]
    return [] if isinstance(image.get(tio.DATA), torch.Tensor) else [str(path) for path in paths]


@dataclass(frozen=True)
class _Loaded:
    image: Image
    source: str

    @property
    def nbytes(self) -> int:
        return self.image.array.nbytes


class Load(ArrayTransform):
    """Reads each image with TorchIO's own code, so that its type and its affine are the ones that the script had.

    `labels` name the LabelMaps, for gpuload's own steps. `readers` are the script's own, for the disk cache's key.
    """

    labels: Sequence[str] = ()
    readers: Sequence[Any] = ()

    def label_keys(self) -> frozenset[Key]:
        return frozenset(self.labels)

    @property
    def name(self) -> str:
        return "TorchIO's reader"

    @property
    def takes_mask(self) -> bool:
        return False

    def paths(self, item: Any) -> list[Any]:
        return [path for image in images_of(item).values() for path in source_of(image)]

    def preparation(self) -> Callable[[Any], Any]:
        return _read

    def lower(self, trace: Trace) -> None:
        for name in image_names(trace):
            loaded: Any = trace.values[name]
            trace[name] = column(entry.image for entry in loaded)
            trace[name] = trace.raw(name, [entry.source for entry in loaded]).changed()


def name_of_source(fields: Mapping[str, Any], name: Any) -> str:
    return fields[name][tio.PATH] or f"the tensor of {name!r}"


def _loaded(image: Any) -> Image:
    if isinstance(image, Image):
        return image
    image = copy.deepcopy(image)  # or the script's own subject would keep the voxels
    with nullcontext() if image.reader is read_image or "threads" in marks_of(image.reader) else _ONE_READER:
        image.load()
    return _as_image(image)


def _read(item: Mapping[Key, Any]) -> dict[Key, Any]:
    unread = {name: image for name, image in item.items() if isinstance(image, tio.Image | Image)}
    return {**item, **{k: _Loaded(_loaded(image), name_of_source(item[FIELDS], k)) for k, image in unread.items()}}
