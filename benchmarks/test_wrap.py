"""MONAI's loaders under `wrap`, beside the same recipe written for gpuload, and beside the loader as it was."""

import monai.data
import monai.transforms
import numpy as np
import pytest

import gpuload
from benchmarks.machine import CORES, DEVICE
from benchmarks.scoreboard import AtMost, Row
from benchmarks.timing import OnDevice, long_epochs
from benchmarks.workloads import CT, CT_AUGMENT, CT_CROP, META, TIERS, WORKLOADS

each_workload = pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)


def monai_loader(samples, recipe, batch_size, cache_rate=0, **options):
    dataset = monai.data.CacheDataset(samples, recipe, cache_rate=cache_rate, num_workers=CORES, progress=False)
    return monai.data.DataLoader(dataset, **long_epochs(dataset, batch_size), **options)


@each_workload
@pytest.mark.parametrize("meta", META, ids=META.get)
def test_wrapped(workload, meta, size, stopwatch):
    original = monai_loader(workload.data.files(size), workload.recipe(monai.transforms), workload.batch_size)
    loader = gpuload.wrap(original, device=DEVICE, meta=meta, seed=0, **TIERS["VRAM"])
    assert not loader.plan.fallbacks
    workload.check(next(iter(loader)))
    stopwatch.per_batch([workload.wrap_row(meta)], "gpuload", loader)


@each_workload
def test_written_for_gpuload(workload, size, stopwatch):
    recipe = workload.recipe(gpuload.transforms)
    dataset = gpuload.CacheDataset(workload.data.files(size), recipe, progress=False, device=DEVICE, **TIERS["VRAM"])
    loader = gpuload.DataLoader(dataset, **long_epochs(dataset, workload.batch_size), seed=0)
    stopwatch.per_batch([workload.wrap_row(meta) for meta in META], "limit: without wrap", loader)


@each_workload
def test_original(workload, size, stopwatch):
    given = workload.data.files(size), workload.recipe(monai.transforms), workload.batch_size
    loader = monai_loader(*given, cache_rate=1, num_workers=CORES, persistent_workers=True)
    stopwatch.per_batch([workload.wrap_row(meta) for meta in META], "MONAI at its defaults", OnDevice(loader))


@pytest.mark.parametrize("workload", [CT_CROP, CT_AUGMENT], ids=lambda workload: workload.name)
@pytest.mark.parametrize("meta", META, ids=META.get)
def test_python_time(workload, meta, stopwatch):
    images = np.random.default_rng(0).random((CT.full, 1, 16, 16, 16), np.float32)
    samples = [{"image": image, "label": np.float32(image > 0.9)} for image in images]
    recipe = monai.transforms.Compose(workload.tail(monai.transforms, patch=(4, 4, 4)))
    loader = gpuload.wrap(monai_loader(samples, recipe, workload.batch_size), device=DEVICE, meta=meta, **TIERS["VRAM"])
    assert isinstance(next(iter(loader))["image"], monai.data.MetaTensor) == (meta is None)
    target = AtMost(0.05 if meta is False else 0.3)
    stopwatch.per_batch([Row(f"Python time, wrap, {workload.name}, {META[meta]}", "ms", (target,))], "gpuload", loader)
