"""What an nnUNetDataLoader draws from, what it does to each case, and the form of its batches."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from gpuload.interop.nnunet.cases import CASE, LoadCase, case_files, reads_stock_files
from gpuload.interop.nnunet.steps import translated_recipe
from gpuload.transforms.compose import Compose
from gpuload.transforms.nnunet.sampling import IMAGE, LABEL, SamplePatch
from gpuload.transforms.nnunet.targets import DeepSupervision


@dataclass(frozen=True)
class Description:
    """`target_keys` hold the label at each scale, where the recipe ends in deep supervision."""

    cases: list[dict[str, str]]
    recipe: Compose
    target_keys: list[str] | None

    def batch(self, collated: dict[str, Any]) -> dict[str, Any]:
        """gpuload's batch as nnU-Net's training step takes it."""
        target = collated[LABEL] if self.target_keys is None else [collated[key] for key in self.target_keys]
        return {"data": collated[IMAGE].float(), "target": target, "keys": np.array(collated[CASE])}


def obstacle(loader: Any) -> str | None:
    """Why gpuload cannot be sure to make the batches that `loader` makes, if it cannot."""
    if type(loader) is not nnUNetDataLoader:
        return f"{type(loader).__name__} is not nnUNetDataLoader itself, and may sample in another way"
    if not reads_stock_files(loader._data):
        return f"{type(loader._data).__name__} has a load_case of its own"
    if loader.pad_sides is not None:
        return "gpuload does not support pad_sides"
    return None


def describe(loader: Any) -> Description:
    """For a loader that has no `obstacle`."""
    box, patch = (
        tuple(map(int, size[loader.patch_size_was_2d :])) for size in (loader.patch_size, loader.final_patch_size)
    )
    cuts, steps = translated_recipe(loader.transforms, box)
    forcing: dict[str, Any] = {"forced_prob": loader.oversample_foreground_percent}
    if loader.get_do_oversample != loader._probabilistic_oversampling:
        forcing = {"forced": tuple(map(loader.get_do_oversample, range(loader.batch_size)))}
    load = LoadCase(loader.annotated_classes_key if loader.has_ignore else None)
    return Description(
        [case_files(loader._data, name) for name in loader.indices],
        Compose([load, SamplePatch(box, patch, **forcing, **cuts), *steps]),
        steps[-1].keys if steps and isinstance(steps[-1], DeepSupervision) else None,
    )
