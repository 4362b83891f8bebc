"""A step of a TorchIO recipe that runs as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torchio as tio

from gpuload.core.errors import DataError
from gpuload.interop.torchio.subjects import FIELDS, as_subject, fields_of, images_of, name_of_source
from gpuload.primitives.downloads import Download
from gpuload.primitives.history import Meta
from gpuload.primitives.items import Key, Known, Sample
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting, Traits
from gpuload.transforms.own import OwnStep


class Fallback(OwnStep):
    """Calls the step on a real Subject, whose tensors are on the CPU. `subjects` are those of the dataset."""

    def __init__(
        self, function: Callable[..., Any], reason: str, subjects: Sequence[tio.Subject], always_repeats: bool = False
    ) -> None:
        super().__init__(function)
        self._reason, self._subjects, self._always_repeats = reason, subjects, always_repeats

    @property
    def is_cacheable(self) -> bool:
        return self._always_repeats or super().is_cacheable

    @property
    def is_batched(self) -> bool:
        return False

    @property
    def is_thread_safe(self) -> bool:
        return self._always_repeats or super().is_thread_safe

    @property
    def fallback(self) -> str:
        return self._reason

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        download, given = Download(), []
        for sample in samples:
            images = {key: (download(sample.item[key]), known.meta.affine) for key, known in sample.known.items()}
            given.append(sample._replace(item=as_subject(sample.item[FIELDS], images, self._subjects[sample.sample])))
        return super().run(given, placed, setting)

    def call(self, sample: Sample) -> Any:
        return self.function(sample.item)

    def samples_from(self, result: Any, sample: Sample, placed: Placed, setting: Setting) -> list[Sample]:
        if not isinstance(result, tio.Subject):
            raise DataError(f"{self.name} gave a {type(result).__name__}, where gpuload needs a Subject")
        images, fields, known = images_of(result), fields_of(result), dict[Key, Known]()
        for name, image in images.items():
            voxels = image.data
            meta = Meta(name_of_source(fields, name), image.spatial_shape, image.affine, image.affine)
            known[name] = Known(meta, Traits(voxels.dtype, len(voxels), 3))
        item = {**{name: image.data for name, image in images.items()}, FIELDS: fields}
        return [sample._replace(item=item, known=known)]
