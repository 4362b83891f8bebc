"""Each public recipe from a full cache, beside MONAI's CacheDataset, tuned, in workers and in a thread."""

from contextlib import closing

import monai.transforms
import pytest

import gpuload
import gpuload.transforms
from benchmarks import monai_peer, public_recipes
from benchmarks.machine import DEVICE
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import long_epochs


@pytest.fixture(scope="module", params=public_recipes.RECIPES)
def name(request):
    return request.param


def setup_of(name, size):
    batch_size = public_recipes.RECIPES[name]["batch_size"]
    count = max(2 * batch_size, 4 if size == "small" else 16)
    rows = Row(name, "ms", (Beats("MONAI", 10),)), Row(f"{name}, fill", "s", (Beats("MONAI", 5),))
    return public_recipes.samples(name, count), batch_size, rows


def test_gpuload(name, size, stopwatch):
    files, batch_size, (row, fill_row) = setup_of(name, size)

    def filled():
        recipe = public_recipes.steps(gpuload.transforms, name)
        dataset = gpuload.CacheDataset(files, recipe, progress=False, device=DEVICE, vram_budget="40%")
        dataset.cache.fill()
        return dataset

    filled()
    dataset = stopwatch.once(fill_row, "gpuload", filled)
    with closing(gpuload.DataLoader(dataset, **long_epochs(dataset, batch_size), seed=0)) as loader:
        assert not loader.plan.fallbacks
        stopwatch.per_batch([row], "gpuload", loader)


@pytest.fixture(scope="module")
def head_outputs():
    return {}


@pytest.mark.parametrize("setting", monai_peer.SETTINGS.values(), ids=monai_peer.SETTINGS)
def test_monai(name, setting, size, stopwatch, head_outputs):
    files, batch_size, (row, fill_row) = setup_of(name, size)
    head, tail = monai_peer.split(public_recipes.steps(monai.transforms, name))
    if name not in head_outputs:
        head_outputs.clear()
        filled = stopwatch.once(fill_row, "MONAI", lambda: monai_peer.cache(files, monai.transforms.Compose(head)))
        head_outputs[name] = list(filled)
    dataset = monai_peer.cached(head_outputs[name], tail, setting)
    with monai_peer.without_metadata():
        stopwatch.per_batch([row], setting, monai_peer.loader(dataset, batch_size, setting))
