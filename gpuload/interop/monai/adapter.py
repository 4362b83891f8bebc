"""The adapter for MONAI."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import monai.data as D
import monai.transforms as M
from monai.utils import get_seed

from gpuload.interop.batch_form import BatchForm
from gpuload.interop.monai import datasets, translate
from gpuload.interop.monai.arguments import makes_list, places_of_arguments
from gpuload.interop.monai.meta_tensors import MetaTensors, as_tagged, geometry_of
from gpuload.interop.origins import originals_of
from gpuload.interop.protocol import Adapter, Contents, Place
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.history import Meta
from gpuload.primitives.items import unpacked
from gpuload.primitives.steps import Placed
from gpuload.transforms.compose import Compose


def _lists_made_by(step: Any) -> int:
    """Counts how many times in a row a step turns an item into a list of crops."""
    if isinstance(step, M.Compose):
        counts = [_lists_made_by(inner) for inner in step.transforms]
        return max(counts, default=0) if isinstance(step, M.OneOf) else sum(counts)
    return int(makes_list(step))


class MonaiAdapter(Adapter):
    def contents(self, dataset: Any, loader: Any) -> Contents | None:
        return datasets.contents(dataset, loader)

    def owns(self, value: Any) -> bool:
        return any(kind.__module__.startswith("monai.") for kind in type(value).__mro__)

    def translate(self, transform: Any, data: Sequence[Any], contents: Contents | None = None) -> Compose:
        if contents is None:
            return translate.translated(transform, data)
        lists = sum(map(_lists_made_by, transform))
        if lists and None not in contents.recipes:
            raise Unsupported("it cuts several crops from one part of a sample")
        if lists > 1:  # MONAI keeps those as lists in a list, which collate to several batches.
            raise Unsupported("its recipe makes a list of each of its crops")
        return translate.translated(transform, data, contents.cached_steps, contents.threads)

    def batch_form(self, steps: Sequence[Placed], is_expected: bool) -> BatchForm | None:
        is_translated = any(
            hasattr(step, "context") or any(map(self.owns, originals_of(step).values())) for _, step, _ in steps
        )
        return MetaTensors(steps) if is_expected or is_translated else None

    def steps_of(self, transform: Any) -> tuple[Any, ...]:
        return translate.entries_of(transform)

    def connect(self, recipe: Compose, has_workers: bool) -> Compose:
        return translate.with_context(recipe, has_workers)

    def as_input(self, item: Any) -> Any:
        return as_tagged(item) if any(isinstance(v, D.MetaTensor) for v in unpacked(item)[1].values()) else item

    def geometry_of(self, tensor: Any) -> Meta | list[Meta] | None:
        return geometry_of(tensor) if isinstance(tensor, D.MetaTensor) else None

    def is_random(self, step: Any) -> bool:
        return isinstance(step, M.RandomizableTrait) and type(step) is not M.Compose

    def shares_draws(self, step: Any) -> bool:
        return isinstance(step, M.Randomizable)

    def arguments(self, step: Any) -> list[Place]:
        if isinstance(step, M.Compose):
            return [(step, "transforms"), (step, "weights")]
        return places_of_arguments(step)

    def generators(self, step: Any) -> list[Place]:
        return [(step, "R")] if isinstance(step, M.Randomizable) else []

    def is_seeded(self, step: Any, loader: Any) -> bool:
        # MONAI's loader and its set_determinism seed every step along with torch, whose seed then decides.
        if not isinstance(step, M.Randomizable) or isinstance(loader, D.DataLoader) or get_seed() is not None:
            return False
        # A RandomState that was given a number has no seed sequence, and one that seeded itself has.
        return "R" in vars(step) and step.R._bit_generator.seed_seq is None

    def loader_defaults(self, dataset: Any) -> dict[str, Any]:
        # Without MONAI's seeding, all workers of one of its recipes would draw alike.
        return {"worker_init_fn": D.worker_init_fn} | (
            {"collate_fn": D.list_data_collate} if self.owns(dataset) else {}
        )

    def reads_on_threads(self, loader: Any) -> bool:
        return type(loader).__iter__ is D.ThreadDataLoader.__iter__ and loader.repeats == 1


MONAI = MonaiAdapter()
