"""MONAI's Compose(lazy=True) under `wrap`, with the unwrapped loader as the oracle."""

import monai.data as D
import monai.transforms as M
import numpy as np
import pytest

import gpuload
from tests.support import meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import OBLIQUE
from tests.wrapping import BOTH, assert_alike

OVERRIDES = {"image": {"padding_mode": "reflection"}, "label": {"mode": "nearest", "padding_mode": "zeros"}}


def items(shape=(12, 11, 10)):
    label = np.zeros((1, *shape), np.uint8)
    label[(0, *(5,) * len(shape))] = 3
    return [
        {"image": meta_tensor(volume((2, *shape), seed), OBLIQUE), "label": meta_tensor(label, OBLIQUE)}
        for seed in range(2)
    ]


def sure_turn():
    return M.RandRotated(BOTH, range_x=(0.31, 0.31), prob=1.0)


RECIPES = {
    "whole voxels": lambda: [
        M.Orientationd(BOTH, "RAS"),
        M.CenterSpatialCropd(BOTH, (6, 7, 8)),
        M.SpatialPadd(BOTH, (9, 14, 9), mode="edge"),
        M.Rotate90d(BOTH),
        M.RandFlipd(BOTH, 1.0, 2),
    ],
    "across the cache": lambda: [M.Spacingd(BOTH, (1.13, 1.21, 1.7)), sure_turn(), M.Zoomd(BOTH, 0.83)],
    "past a guided crop": lambda: [
        M.Flipd(BOTH, 0),
        M.RandCropByPosNegLabeld(BOTH, "label", (6, 6, 4), pos=1, neg=0, num_samples=2),
        M.RandAffined(BOTH, prob=1.0, rotate_range=[(0.2, 0.2)], translate_range=[(0.3, 0.3)], mode="nearest"),
    ],
    "two runs": lambda: [
        M.CropForegroundd(BOTH, "label", margin=6, allow_smaller=False),
        M.Resized("image", (9, 8, 7)),
        M.NormalizeIntensityd("image"),
        M.RandFlipd(BOTH, 0.0),
        sure_turn(),
    ],
}


def batches(dataset, device):
    original = D.DataLoader(dataset, batch_size=2)
    wrapped = gpuload.wrap(original, device=device)
    return next(iter(wrapped)), next(iter(original)), wrapped.plan


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("kind", "overrides"), [(D.Dataset, None), (D.CacheDataset, OVERRIDES)])
def test_lazy_recipes_equal_monais(name, kind, overrides):
    ours, theirs, plan = batches(kind(items(), M.Compose(RECIPES[name](), lazy=True, overrides=overrides)), "cpu")
    assert not plan.fallbacks
    assert_alike(ours, theirs)


def test_only_steps_that_say_so_are_lazy_in_two_dimensions(device):
    steps = [M.Rotated(BOTH, 0.3, lazy=True), M.Zoomd(BOTH, 1.23, lazy=True), M.Rotated(BOTH, 0.2)]
    ours, theirs, plan = batches(D.Dataset(items((14, 13)), M.Compose(steps, lazy=None)), device)
    assert not plan.fallbacks
    assert_alike(ours, theirs)


def test_rows_that_drew_no_rotation_are_copied_and_padded_with_zeros(device):
    def recipe(prob):
        return M.Compose([M.BorderPadd(BOTH, 2), M.RandRotated(BOTH, (0.31, 0.31), prob=prob)], lazy=True)

    item = items()[0]
    expected = [numpy(recipe(prob)(item)["image"]) for prob in (0, 1)]
    loader = gpuload.wrap(D.DataLoader(D.Dataset([item] * 16, recipe(0.5)), batch_size=16), device=device, seed=0)
    matches = [[np.allclose(numpy(row), one, atol=1e-4) for one in expected] for row in next(iter(loader))["image"]]
    assert {tuple(row) for row in matches} == {(True, False), (False, True)}


def test_a_run_that_cannot_be_taken_over_runs_as_it_is():
    steps = [M.Flipd(BOTH, 0), M.Rotated(BOTH, 0.3, align_corners=True), M.ScaleIntensityd("image")]
    ours, theirs, plan = batches(D.Dataset(items((14, 13)), M.Compose(steps, lazy=True)), "cpu")
    assert len(plan.fallbacks) == 1 and "align_corners" in str(plan)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("outer", [False, None])
def test_an_outer_compose_decides_unless_it_leaves_that_open(outer):
    inner = M.Compose([M.Rotated(BOTH, 0.3), M.Zoomd(BOTH, 1.23)], lazy=True)
    ours, theirs, plan = batches(D.Dataset(items((14, 13)), M.Compose([inner], lazy=outer)), "cpu")
    assert bool(plan.fallbacks) == (outer is None)
    assert_alike(ours, theirs)
