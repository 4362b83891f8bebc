"""A recipe with three Lambdas under `wrap`, beside the same one of built-in steps, and MONAI's CacheDataset."""

import monai.data
import monai.transforms as M
import torch

import gpuload
from benchmarks import recipes
from benchmarks.machine import CORES, DEVICE
from benchmarks.scoreboard import Beats, NearLimit, Row
from benchmarks.timing import OnDevice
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


def monai_loader(size, steps, cache_rate=0, **options):
    recipe = M.Compose([*recipes.ct_head(M), steps[0], *recipes.ct_crop_tail(M), *steps[1:]])
    dataset = monai.data.CacheDataset(CT.files(size), recipe, cache_rate=cache_rate, num_workers=CORES, progress=False)
    return monai.data.DataLoader(dataset, batch_size=CT_CROP.batch_size, shuffle=True, **options)


def wrapped(size, steps):
    loader = gpuload.wrap(monai_loader(size, steps), device=DEVICE, seed=0, **TIERS["VRAM"])
    CT_CROP.check(next(iter(loader)))
    assert not loader.plan.fallbacks
    return loader


def test_lambdas(size, stopwatch):
    stopwatch.per_batch(ROWS, "gpuload", wrapped(size, with_lambdas()))


def test_built_in_steps(size, stopwatch):
    stopwatch.per_batch(ROWS, "limit: built-in steps", wrapped(size, built_in()))


def test_original(size, stopwatch):
    loader = monai_loader(size, with_lambdas(), 1, num_workers=CORES, persistent_workers=True)
    stopwatch.per_batch(ROWS, "MONAI: CacheDataset", OnDevice(loader))
