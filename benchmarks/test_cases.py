"""The loader on the other inputs: from each tier, and through `wrap`."""

from contextlib import closing

import monai.data
import pytest

import gpuload
from benchmarks import monai_peer
from benchmarks.cases import CASES, NO_SLOWER, as_written, monais, ours
from benchmarks.machine import DEVICE
from benchmarks.scoreboard import Row
from benchmarks.timing import long_epochs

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
        dataset = as_written(case, cache_rate=0)
        original = monai.data.DataLoader(dataset, **long_epochs(dataset, case.batch_size))
        loader = gpuload.wrap(original, vram_budget="40%", device=DEVICE)
    else:
        dataset = ours(case, way, tmp_path)
        loader = gpuload.DataLoader(dataset, **long_epochs(dataset, case.batch_size))
    with closing(loader):
        stopwatch.per_batch([row(name, way)], "gpuload", loader)


@pytest.mark.parametrize("setting", monai_peer.SETTINGS.values(), ids=monai_peer.SETTINGS)
@pytest.mark.parametrize(("name", "tier"), [run for run in RUNS if run[1] not in IN_MEMORY[1:]])
def test_monai(name, tier, setting, stopwatch, tmp_path):
    case = CASES[name]
    rows = [row(name, way) for way in (IN_MEMORY if tier == "VRAM" and name in EVERY_WAY else [tier])]
    with monais(case, tier, setting, tmp_path) as dataset:
        stopwatch.per_batch(rows, setting, monai_peer.loader(dataset, case.batch_size, setting))
