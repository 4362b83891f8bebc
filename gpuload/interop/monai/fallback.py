"""A step of a MONAI recipe that runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from monai.transforms import LazyTrait, Randomizable

from gpuload.core.draws import Draws, derive
from gpuload.interop.monai.arguments import is_monai_class
from gpuload.interop.monai.keyed import KeyedStep
from gpuload.interop.monai.meta_tensors import MetaTensors, from_meta_tensors
from gpuload.primitives.downloads import Download
from gpuload.primitives.items import Sample, packed, unpacked
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting
from gpuload.transforms.own import unmarked


class Fallback(KeyedStep):
    """A step that gets what it got under MONAI: MetaTensors on the CPU, unless the script had made them otherwise.

    With `is_seeded`, the loader seeds it for each sample, as a worker process would have seeded it for each epoch.
    """

    context: MetaTensors

    def __init__(
        self, function: Callable[..., Any], reason: str, is_cacheable: bool, is_thread_safe: bool = False
    ) -> None:
        super().__init__(function)
        self._reason, self._is_cacheable, self._is_thread_safe = reason, is_cacheable, is_thread_safe
        self.is_seeded = is_monai_class(type(function))
        self.context = MetaTensors([])

    @property
    def is_cacheable(self) -> bool:
        return self._is_cacheable

    @property
    def fallback(self) -> str:
        return self._reason

    @property
    def is_thread_safe(self) -> bool:
        return self._is_thread_safe

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        given, crop, samples = [], 0, where_monai_had_them(samples)
        for before, sample in zip([None, *samples], samples, strict=False):
            crop = crop + 1 if before is not None and before.slot == sample.slot else 0
            item = self.context.item(sample, crop, placed.position)
            # The position is mixed in here, because `call` does not know it.
            given.append(
                sample._replace(item=item, seed=int(Draws(derive(sample.seed), placed.position).bits("own")[0][0]))
            )
        results = []
        for sample in super().run(given, placed, setting):
            name = setting.describe(sample.sample)
            item, known = from_meta_tensors(sample.item, sample.known, placed.position, self.is_cacheable, name)
            results.append(sample._replace(item=item, known=known))
        return results

    def call(self, sample: Sample) -> Any:
        function = unmarked(self.function)
        if self.is_seeded and isinstance(function, Randomizable):
            function.set_random_state(sample.seed % 2**32)
        if isinstance(function, LazyTrait) and not hasattr(function, "transforms"):
            function = partial(function, lazy=False)  # as the Compose around it would call it
        return self.on_part(function, sample.item)


def where_monai_had_them(samples: list[Sample]) -> list[Sample]:
    """Moves to the CPU each image that is on the GPU only because gpuload's kernels run there."""

    def on_cpu(sample: Sample, download: Download) -> Sample:
        form, values = unpacked(sample.item)
        ours = (key for key, known in sample.known.items() if known.traits.deliver is None)
        moved = {key: download(values[key]) for key in ours if isinstance(values.get(key), torch.Tensor)}
        return sample._replace(item=packed(form, {**values, **moved}))

    download = Download()
    return [on_cpu(sample, download) for sample in samples]
