"""A step of a MONAI recipe that runs as it is."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from monai.transforms import LazyTrait, LoadImage, LoadImaged, Randomizable

from gpuload.core.draws import Draws, derive
from gpuload.interop.monai.arguments import is_monai_class
from gpuload.interop.monai.keyed import KeyedStep
from gpuload.interop.monai.meta_tensors import MetaTensors, from_meta_tensors
from gpuload.primitives.items import Sample, packed, unpacked
from gpuload.primitives.steps import Placed
from gpuload.primitives.volume import Setting
from gpuload.transforms.own import Marked


class Fallback(KeyedStep):
    """It gets what it got under MONAI: MetaTensors on the CPU, unless a step before it asked for something else.

    With `is_seeded`, the loader seeds it for each sample, as a worker process would have seeded it for each epoch.
    """

    context: MetaTensors

    def __init__(self, function: Callable[..., Any], reason: str, is_cacheable: bool) -> None:
        super().__init__(function)
        self._reason, self._is_cacheable = reason, is_cacheable
        self.is_seeded = is_monai_class(type(function))
        self.context = MetaTensors([])

    @property
    def is_cacheable(self) -> bool:
        return self._is_cacheable

    @property
    def fallback(self) -> str:
        return self._reason

    def turn(self) -> AbstractContextManager[Any]:
        """MONAI's own readers need no lock, since its CacheDataset runs them on threads too."""
        function: Any = self.function
        loader = function._loader if type(function) is LoadImaged else function
        is_safe = type(loader) is LoadImage and all(type(r).__module__.startswith("monai.") for r in loader.readers)
        return nullcontext() if is_safe else super().turn()

    def run(self, samples: list[Sample], placed: Placed, setting: Setting) -> list[Sample]:
        given, crop = [], 0
        for before, sample in zip([None, *samples], samples, strict=False):
            crop = crop + 1 if before is not None and before.slot == sample.slot else 0
            item = self.context.item(sample._replace(item=_where_it_was(sample)), crop, placed.position)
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
        function = self.function.function if isinstance(self.function, Marked) else self.function
        if self.is_seeded and isinstance(function, Randomizable):
            function.set_random_state(sample.seed % 2**32)
        if isinstance(function, LazyTrait) and not hasattr(function, "transforms"):
            function = partial(function, lazy=False)  # as the Compose around it would call it
        return self.on_part(function, sample.item)


def _where_it_was(sample: Sample) -> Any:
    form, values = unpacked(sample.item)
    on_device_by_our_choice = {
        key: value.cpu()
        for key, known in sample.known.items()
        if isinstance(value := values.get(key), torch.Tensor) and known.traits.deliver is None
    }
    return packed(form, {**values, **on_device_by_our_choice})
