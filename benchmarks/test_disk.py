"""`ct-crop` with nothing held in memory and the pages warm, beside MONAI's two datasets on disk, tuned."""

from contextlib import closing

import monai.data
import monai.transforms
import pytest

import gpuload
import gpuload.transforms
from benchmarks import monai_peer
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import long_epochs
from benchmarks.workloads import CT, CT_CROP

KINDS = ["PersistentDataset", "LMDBDataset"]
ROWS = {kind: Row(f"ct-crop, {kind}", "ms", (Beats("MONAI", 17 if ON_GPU else 8),)) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_gpuload(kind, size, stopwatch, tmp_path):
    recipe = CT_CROP.recipe(gpuload.transforms)
    options = {"progress": False, "device": DEVICE, "vram_budget": 0, "host_budget": 0}
    dataset = getattr(gpuload, kind)(CT.files(size), recipe, tmp_path, **options)
    dataset.cache.fill()
    with closing(gpuload.DataLoader(dataset, **long_epochs(dataset, 2), seed=0)) as loader:
        CT_CROP.check(next(iter(loader)))
        stopwatch.per_batch([ROWS[kind]], "gpuload", loader)
    stats = dataset.cache.stats()
    assert (stats.decoded, stats.misses) == (len(dataset), 0)


@pytest.mark.parametrize("setting", monai_peer.SETTINGS.values(), ids=monai_peer.SETTINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_monai(kind, setting, size, stopwatch, tmp_path):
    quiet = {"progress": False} if kind == "LMDBDataset" else {}
    recipe = monai_peer.tuned(CT_CROP.recipe(monai.transforms).transforms)
    dataset = getattr(monai.data, kind)(CT.files(size), recipe, cache_dir=tmp_path, **quiet)
    assert len(list(dataset)) == len(dataset)  # fills the cache, while the head still has its metadata
    with monai_peer.without_metadata():
        loader = monai_peer.loader(dataset, 2, setting)
        CT_CROP.check(next(iter(loader)))
        stopwatch.per_batch([ROWS[kind]], setting, loader)
