"""A recipe with three Lambdas under `wrap`, beside the same one of built-in steps, and MONAI's CacheDataset, tuned."""

import monai.data
import monai.transforms as M
import pytest
import torch

import gpuload
from benchmarks import monai_peer, recipes
from benchmarks.machine import DEVICE
from benchmarks.scoreboard import Beats, NearLimit, Row
from benchmarks.timing import long_epochs
from benchmarks.workloads import CT, CT_CROP, TIERS

ROWS = [Row("wrap, ct-crop with three Lambdas", "ms", (Beats("MONAI", 8), NearLimit(1.1)))]


def with_lambdas():
    """One is cached with the head, and two act on each crop."""
    return (
        M.Lambdad("label", lambda x: (x >= 0.5).float()),
        M.Lambdad("image", lambda x: x * 2 - 1),
        M.Lambdad("image", lambda x: torch.where(x > -0.5, x, 0)),
    )


def built_in():
    return (
        M.AsDiscreted("label", threshold=0.5),
        M.ScaleIntensityRanged("image", 0, 1, -1, 1),
        M.ThresholdIntensityd("image", -0.5),
    )


def after_head(steps):
    return [steps[0], *recipes.ct_crop_tail(M), *steps[1:]]


def wrapped(size, steps):
    recipe = M.Compose([*recipes.ct_head(M), *after_head(steps)])
    dataset = monai.data.CacheDataset(CT.files(size), recipe, cache_rate=0, progress=False)
    original = monai.data.DataLoader(dataset, **long_epochs(dataset, CT_CROP.batch_size))
    loader = gpuload.wrap(original, device=DEVICE, seed=0, **TIERS["VRAM"])
    CT_CROP.check(next(iter(loader)))
    assert not loader.plan.fallbacks
    return loader


def test_lambdas(size, stopwatch):
    stopwatch.per_batch(ROWS, "gpuload", wrapped(size, with_lambdas()))


def test_built_in_steps(size, stopwatch):
    stopwatch.per_batch(ROWS, "limit: built-in steps", wrapped(size, built_in()))


@pytest.mark.parametrize("setting", monai_peer.SETTINGS.values(), ids=monai_peer.SETTINGS)
def test_monai(setting, size, stopwatch):
    dataset = monai_peer.cached(monai_peer.head_outputs(CT, size), after_head(with_lambdas()), setting)
    with monai_peer.without_metadata():
        stopwatch.per_batch(ROWS, setting, monai_peer.loader(dataset, CT_CROP.batch_size, setting))
