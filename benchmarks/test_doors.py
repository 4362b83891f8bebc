"""The loader on inputs that nothing was tuned to: from each tier, and through `wrap`."""

from contextlib import closing

import monai.data
import pytest

import gpuload
from benchmarks.cases import CASES, NO_SLOWER, monais, ours
from benchmarks.machine import CORES, DEVICE
from benchmarks.scoreboard import Row
from benchmarks.timing import OnDevice

EVERY_WAY = ["odd patch, 4 channels", "105 classes", "10 samples, batch 1", "batch 1024", "2D slices", "whole volumes"]
WAYS = ["VRAM", "host", "wrap", "disk", "no cache"]
RUNS = [(name, way) for name in CASES for way in (WAYS if name in EVERY_WAY else WAYS[:1])]
# One CacheDataset of MONAI's stands beside all of these.
IN_MEMORY = ("VRAM", "host", "wrap")


def row(name, way):
    return Row(f"{name}, {way}" if name in EVERY_WAY else name, "ms", NO_SLOWER)


@pytest.mark.parametrize(("name", "way"), RUNS)
def test_gpuload(name, way, stopwatch, tmp_path):
    case = CASES[name]
    if way == "wrap":
        original = monai.data.DataLoader(monais(case, "no cache"), batch_size=case.batch_size, shuffle=True)
        loader = gpuload.wrap(original, vram_budget="40%", device=DEVICE)
    else:
        loader = gpuload.DataLoader(ours(case, way, tmp_path), case.batch_size, shuffle=True, persistent_workers=True)
    with closing(loader):
        stopwatch.per_batch([row(name, way)], "gpuload", loader)


@pytest.mark.parametrize("workers", [CORES, 0])
@pytest.mark.parametrize(("name", "tier"), [run for run in RUNS if run[1] not in IN_MEMORY[1:]])
def test_monai(name, tier, workers, stopwatch, tmp_path):
    case = CASES[name]
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    loader = monai.data.DataLoader(monais(case, tier, tmp_path), batch_size=case.batch_size, shuffle=True, **options)
    rows = [row(name, way) for way in (IN_MEMORY if tier == "VRAM" else [tier])]
    stopwatch.per_batch(rows, f"MONAI: {workers} workers", OnDevice(loader))
