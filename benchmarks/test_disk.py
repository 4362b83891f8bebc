"""`ct-crop` with nothing held in memory and the pages warm, beside MONAI's two datasets on disk."""

from contextlib import closing

import monai.data
import monai.transforms
import pytest

import gpuload
import gpuload.transforms
from benchmarks.machine import CORES, DEVICE, ON_GPU
from benchmarks.scoreboard import Beats, Row
from benchmarks.timing import OnDevice
from benchmarks.workloads import CT, CT_CROP

KINDS = ["PersistentDataset", "LMDBDataset"]
ROWS = {kind: Row(f"ct-crop, {kind}", "ms", (Beats("MONAI", 17 if ON_GPU else 5),)) for kind in KINDS}


@pytest.mark.parametrize("kind", KINDS)
def test_gpuload(kind, size, stopwatch, tmp_path):
    recipe = CT_CROP.recipe(gpuload.transforms)
    options = {"progress": False, "device": DEVICE, "vram_budget": 0, "host_budget": 0}
    dataset = getattr(gpuload, kind)(CT.files(size), recipe, tmp_path, **options)
    dataset.cache.fill()
    with closing(gpuload.DataLoader(dataset, batch_size=2, shuffle=True, seed=0, persistent_workers=True)) as loader:
        CT_CROP.check(next(iter(loader)))
        stopwatch.per_batch([ROWS[kind]], "gpuload", loader)
    stats = dataset.cache.stats()
    assert (stats.decoded, stats.misses) == (len(dataset), 0)


@pytest.mark.parametrize("kind", KINDS)
def test_monai(kind, size, stopwatch, tmp_path):
    quiet = {"progress": False} if kind == "LMDBDataset" else {}
    dataset = getattr(monai.data, kind)(CT.files(size), CT_CROP.recipe(monai.transforms), cache_dir=tmp_path, **quiet)
    options = {"num_workers": CORES, "persistent_workers": True, "pin_memory": ON_GPU}
    loader = OnDevice(monai.data.DataLoader(dataset, batch_size=2, shuffle=True, **options))
    CT_CROP.check(list(loader)[-1])
    stopwatch.per_batch([ROWS[kind]], f"MONAI: {CORES} workers", loader)
