"""The adapter for nnU-Net: what an nnUNetDataLoader draws from, what it does to a case, and the form of its batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader

from gpuload.interop.batch_form import BatchForm
from gpuload.interop.nnunet.cases import CASE, LoadCase, case_files, reads_stock_files
from gpuload.interop.nnunet.steps import translated_recipe
from gpuload.interop.protocol import Adapter, Contents
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.items import Key, Known
from gpuload.primitives.steps import Placed
from gpuload.transforms.compose import Compose
from gpuload.transforms.nnunet.sampling import IMAGE, LABEL, SamplePatch
from gpuload.transforms.nnunet.targets import DeepSupervision


class TrainerForm(BatchForm):
    """A batch as nnU-Net's training step takes it. `target_keys` hold the label at each scale of deep supervision."""

    def __init__(self, target_keys: list[str] | None) -> None:
        self._target_keys = target_keys

    def batch(self, batch: Any, known: Mapping[Key, Sequence[Known]]) -> dict[str, Any]:
        target = batch[LABEL] if self._target_keys is None else [batch[key] for key in self._target_keys]
        return {"data": batch[IMAGE].float(), "target": target, "keys": np.array(batch[CASE])}


class NnUnetAdapter(Adapter):
    """nnU-Net's loader cuts the patches itself, so the loader is the first step of a recipe, before its transforms."""

    def contents(self, dataset: Any, loader: Any) -> Contents:
        if type(loader) is not nnUNetDataLoader:
            raise Unsupported(f"{type(loader).__name__} is not nnUNetDataLoader itself, and may sample in another way")
        if not reads_stock_files(dataset):
            raise Unsupported(f"{type(dataset).__name__} has a load_case of its own")
        if loader.pad_sides is not None:
            raise Unsupported("gpuload does not support pad_sides")
        return Contents([case_files(dataset, name) for name in loader.indices], {None: (loader, loader.transforms)})

    def translate(self, transform: Any, data: Sequence[Any], contents: Contents | None = None) -> Compose:
        loader, transforms = transform
        sizes = loader.patch_size, loader.final_patch_size
        box, patch = (tuple(map(int, size[loader.patch_size_was_2d :])) for size in sizes)
        cuts, steps = translated_recipe(transforms, box)
        forcing: dict[str, Any] = {"forced_prob": loader.oversample_foreground_percent}
        if loader.get_do_oversample != loader._probabilistic_oversampling:
            forcing = {"forced": tuple(map(loader.get_do_oversample, range(loader.batch_size)))}
        load = LoadCase(loader.annotated_classes_key if loader.has_ignore else None)
        return Compose([Compose([load, SamplePatch(box, patch, **forcing, **cuts)]), Compose(steps)])

    def batch_form(self, steps: Sequence[Placed], is_expected: bool) -> TrainerForm:
        last = steps[-1].step
        return TrainerForm(last.keys if isinstance(last, DeepSupervision) else None)


NNUNET = NnUnetAdapter()
