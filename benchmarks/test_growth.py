"""How time and memory grow with the dataset."""

import gc
import json
import os
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil
import pytest

import gpuload
from benchmarks import recipes, synthetic
from benchmarks.machine import CORES, DEVICE, synchronize
from benchmarks.scoreboard import AtMost, Row
from benchmarks.workloads import CT, WORKLOADS
from gpuload import transforms as T
from gpuload.cache.disk import store

NO_MEMORY = {"vram_budget": 0, "host_budget": 0}


def seconds(work, rounds=3):
    """The least, since a ratio of two noisy figures is twice as noisy."""
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def in_new_process(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_ten_times_the_samples(scoreboard):
    recipe = T.Compose([*recipes.pictures_head(T), T.RandFlipd("image", 0.5)])

    def measure(count):
        files = synthetic.pictures(count)

        def filled():
            dataset = gpuload.CacheDataset(files, recipe, progress=False, device=DEVICE, vram_budget="1GB")
            dataset.cache.fill()
            return dataset

        loader = gpuload.DataLoader(filled(), batch_size=8, shuffle=True)
        batches = (batch for _ in range(10**6) for batch in loader)
        return seconds(filled), seconds(lambda: sum(1 for _ in islice(batches, 9000)))

    fill, batch = np.divide(measure(24_000), measure(2400))
    scoreboard.record(Row("10x the samples: fill time", "x", (AtMost(11),)), "gpuload", fill)
    scoreboard.record(Row("10x the samples: time per batch", "x", (AtMost(1.1),)), "gpuload", batch)


_SECOND_RUN = """
import json, sys, time, psutil, gpuload
from gpuload import transforms as T
folder, kind, count, device = sys.argv[1:]
process, started = psutil.Process(), time.perf_counter()
files = [{"image": f"{folder}/scans/{i // 1000}/{i}.npy", "label": i % 5} for i in range(int(count))]
recipe = [T.LoadImaged("image"), T.ScaleIntensityd("image"), T.RandSpatialCropd("image", 4)]
options = {"progress": False, "device": device, "vram_budget": 0, "host_budget": "10MB", "runtime_cache": True}
dataset = getattr(gpuload, kind)(files, recipe, f"{folder}/cache", **options)
batches = iter(gpuload.DataLoader(dataset, batch_size=32, shuffle=True))
next(batches)
first, before, most_open = time.perf_counter() - started, process.memory_full_info(), 0
for _ in batches:
    most_open = max(most_open, process.num_fds())
after = process.memory_full_info()
growth = (after.rss - after.shared - before.rss + before.shared) / 2**20
print(json.dumps([first, growth, most_open, dataset.cache.stats().decoded]))
"""


@pytest.mark.parametrize("kind", ["PersistentDataset", "LMDBDataset"])
def test_100_000_samples_on_disk(kind, scoreboard):
    count, folder = 100_000, synthetic.FOLDER / "many"
    for number in range(count):
        if not (path := folder / "scans" / str(number // 1000) / f"{number}.npy").exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            np.save(path, np.random.default_rng(number).random((1, 8, 8, 8), np.float32))
    decoded = count
    for _ in range(2):
        if decoded:
            first, growth, most_open, decoded = in_new_process(_SECOND_RUN, folder, kind, count, DEVICE)
    assert decoded == 0
    scoreboard.record(Row(f"100,000 in {kind}: first batch", "s", (AtMost(5),)), "gpuload", first)
    scoreboard.record(Row(f"100,000 in {kind}: RAM gained in an epoch", "MiB"), "gpuload", growth)
    scoreboard.record(Row(f"100,000 in {kind}: open files", "files", (AtMost(256),)), "gpuload", most_open)


def test_bytes_read_for_a_cold_patch(scoreboard, tmp_path):
    image = np.random.default_rng(0).random((1, 512, 512, 600), np.float32)
    label = np.zeros(image.shape, np.uint8)
    label[:, 200:300, 200:300, 250:400] = 1
    crop = T.RandCropByPosNegLabeld(recipes.BOTH, "label", recipes.CT_PATCH)
    reads = []
    for _ in range(9):
        dataset = gpuload.PersistentDataset(
            [{"image": image, "label": label}], crop, tmp_path, device=DEVICE, **NO_MEMORY
        )
        before = psutil.Process().io_counters().read_bytes
        dataset[0]
        reads.append(psutil.Process().io_counters().read_bytes - before)
        del dataset
        store._mapped.cache_clear()
        gc.collect()
        for path in tmp_path.rglob("*.entry"):
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    ratio = np.mean(reads[1:]) / (5 * np.prod(recipes.CT_PATCH))
    if ratio < 1:
        pytest.skip("this file system does not count what is read from it")
    scoreboard.record(Row("cold 96^3 patch of 512x512x600: read", "x its bytes", (AtMost(4),)), "gpuload", ratio)


_PEAK = """
import json, resource, sys, psutil, gpuload
from benchmarks.workloads import CT, CT_CROP
files, recipe = CT.files("small") * int(sys.argv[1]), CT_CROP.recipe(gpuload.transforms)
gpuload.Dataset(files, recipe, device=sys.argv[2]).cache.tiers
before = psutil.Process().memory_info().rss
dataset = gpuload.CacheDataset(files, recipe, progress=False, device=sys.argv[2], vram_budget=0)
dataset.cache.fill()
peak = 1024 * int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
print(json.dumps(peak - before - dataset.cache.stats().host_bytes))
"""


@pytest.mark.parametrize("repeats", [1, 4])
def test_memory_above_the_budgets_while_filling(repeats, scoreboard):
    largest = max(gpuload.io.decoded_size_hint(sample["image"]) for sample in CT.files("small"))
    volumes = in_new_process(_PEAK, repeats, DEVICE) / largest / min(CORES, CT.small * repeats)
    row = Row(f"fill of {CT.small * repeats} CTs: RAM above the cache", "volumes a thread", (AtMost(4),))
    scoreboard.record(row, "gpuload", volumes)


def test_import(scoreboard):
    script = "import time, torch; t = time.perf_counter(); import gpuload; print(time.perf_counter() - t); "
    script += "assert not torch.cuda.is_initialized()"
    least = min(in_new_process(script) for _ in range(3))
    scoreboard.record(Row("import gpuload, after torch", "s", (AtMost(0.3),)), "gpuload", least)


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_launches(workload, scoreboard):
    plan = gpuload.Dataset(workload.data.files("small"), workload.recipe(T), device=DEVICE).plan
    row = Row(f"launches a batch, {workload.name}", "launches", (AtMost(1 if workload.data is CT else 3),))
    scoreboard.record(row, "gpuload", plan.launches)
