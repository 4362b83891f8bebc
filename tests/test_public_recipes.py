"""Fifteen public recipes run with no fallback, and give what MONAI gives."""

import itertools

import monai.data
import monai.transforms
import numpy as np
import pytest
import torch

import gpuload
from benchmarks import public_recipes
from benchmarks.public_recipes import RECIPES
from tests.support import assert_same, numpy, save_nifti, volume


def scan(folder, kind):
    """As small as the recipes' crops allow, with spacings that put no label on a tie."""
    if kind == "picture":
        return {"image": str(public_recipes.SOURCE.parent / "data/other/MedNIST/Hand/000000.jpeg")}
    shape, spacing = {
        "ct": ((52, 50, 48), (-3.1013, -3.2029, 4.3037)),
        "mri": ((40, 38, 36), (1.3013, -1.4029, 1.5037)),
        "mri4": ((30, 32, 28), (1.0, 1.0, 1.0)),
    }[kind]
    image, label = np.full(shape, -1000 if kind == "ct" else 0, np.float32), np.zeros(shape, np.uint8)
    image[1:-1, 1:, :-1] = 100 * volume(np.subtract(shape, (2, 1, 1))) + 101
    for number in (1, 2, 3):
        label[8 + 2 * number : 24, 10:22, 6 + 3 * number : 20] = number
    image = np.stack([image * (channel + 1) for channel in range(4)], -1) if kind == "mri4" else image
    arrays = {"image": image, "label": label}
    return {key: save_nifti(folder / f"{key}.nii.gz", array, np.diag([*spacing, 1])) for key, array in arrays.items()}


def item_for(folder, name):
    recipe, item = RECIPES[name], scan(folder, RECIPES[name]["data"])
    return (
        item["image"]
        if recipe["form"] == "array"
        else {key: item[key] for key in recipe["transforms"][0]["args"]["keys"]}
    )


def tensors(batch):
    values = batch if isinstance(batch, dict) else {"image": batch}
    return {key: value for key, value in values.items() if isinstance(value, torch.Tensor | np.ndarray)}


@pytest.mark.parametrize("name", RECIPES or [pytest.param(None, marks=pytest.mark.skip("../shared is not here"))])
def test_a_recipe(name, tmp_path):
    item = item_for(tmp_path, name)
    ours, theirs = (public_recipes.steps(T, name) for T in (gpuload.transforms, monai.transforms))
    loader = gpuload.DataLoader(gpuload.CacheDataset([item], ours, progress=False), 2, sampler=[0] * 12, seed=0)
    assert loader.plan.fallbacks == []

    head = list(itertools.takewhile(lambda step: step.is_cacheable, ours))
    cached = monai.transforms.Compose(theirs[: len(head)])(item)
    built = tensors(gpuload.Dataset([item], head)[0])
    for key, wanted in tensors(cached).items():
        # Half precision on the way can round a float32 difference up to one of its own steps.
        assert_same(built[key], wanted, rounding=0 if key != "image" else 1e-3 if name.startswith("dints") else 2e-6)

    finished = monai.transforms.Compose(theirs[len(head) :])(cached)
    wanted = tensors(monai.data.list_data_collate([finished] * 2))
    for batch in map(tensors, loader):
        assert {k: (v.shape, v.dtype) for k, v in batch.items()} == {k: (v.shape, v.dtype) for k, v in wanted.items()}
        assert all(np.isfinite(numpy(value)).all() for value in batch.values())
