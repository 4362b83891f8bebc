"""Each public recipe from a full cache, beside MONAI's CacheDataset in workers and in a thread."""

from contextlib import closing

import monai.data
import monai.transforms
import pytest

import gpuload
import gpuload.transforms
from benchmarks import public_recipes
from benchmarks.machine import CORES, DEVICE
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import OnDevice


@pytest.fixture(scope="module", params=public_recipes.RECIPES)
def name(request):
    return request.param


def setup_of(name, size):
    batch_size = public_recipes.RECIPES[name]["batch_size"]
    count = max(2 * batch_size, 4 if size == "small" else 16)
    rows = Row(name, "ms", (Beats("MONAI", 5),)), Row(f"{name}, fill", "s", (Beats("MONAI", 3),))
    return public_recipes.samples(name, count), {"batch_size": batch_size, "shuffle": True}, rows


def test_gpuload(name, size, stopwatch):
    files, batching, (row, fill_row) = setup_of(name, size)

    def filled():
        recipe = public_recipes.steps(gpuload.transforms, name)
        dataset = gpuload.CacheDataset(files, recipe, progress=False, device=DEVICE, vram_budget="40%")
        dataset.cache.fill()
        return dataset

    filled()
    dataset = stopwatch.once(fill_row, "gpuload", filled)
    with closing(gpuload.DataLoader(dataset, **batching, seed=0)) as loader:
        assert not loader.plan.fallbacks
        stopwatch.per_batch([row], "gpuload", loader)


@pytest.fixture(scope="module")
def monais():
    return {}


@pytest.mark.parametrize("workers", [CORES, 0], ids=["workers", "thread"])
def test_monai(name, workers, size, stopwatch, monais):
    files, batching, (row, fill_row) = setup_of(name, size)

    def filled():
        recipe = monai.transforms.Compose(public_recipes.steps(monai.transforms, name))
        return monai.data.CacheDataset(files, recipe, num_workers=CORES, progress=False)

    if name not in monais:
        monais.clear()
        monais[name] = stopwatch.once(fill_row, "MONAI", filled)
    if workers:
        loader = monai.data.DataLoader(monais[name], **batching, num_workers=workers, persistent_workers=True)
    else:
        loader = monai.data.ThreadDataLoader(monais[name], **batching)
    stopwatch.per_batch([row], f"MONAI: {workers} workers" if workers else "MONAI: a thread", OnDevice(loader))
