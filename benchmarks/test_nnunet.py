"""nnU-Net's whole loader, from its preprocessed folder to its batch, beside nnU-Net's own.

With a GPU the figures are wall-clock times, and nnU-Net has a worker for each core. Without one they are CPU times.
"""

import time
from itertools import repeat

import numpy as np
import pytest

import gpuload.nnunet
from benchmarks.machine import CORES, DEVICE, ON_GPU, synchronize
from benchmarks.scoreboard import AtMost, Beats, NearLimit, Row
from benchmarks.timing import Calls

folders = pytest.importorskip("tests.nnunet.folders", reason="needs nnunetv2")

# The size of a case, the patch, the network's stages, and the least ratio of CPU times.
WORKLOADS = {"hippocampus": ((36, 50, 35), [40, 56, 40], 4, 5), "128^3": ((240, 224, 208), [128] * 3, 6, 10)}
PURPOSES = ("training", "validation")
STEP = Row("nnU-Net step, 128^3", "ms", (NearLimit(1.01),))
# Enough for the rare, costly steps to count.
BATCHES = {"gpuload": 300, "nnU-Net": 60}


def row_for(workload, purpose):
    if not ON_GPU:
        return Row(f"nnU-Net {purpose}, {workload}, CPU time", "ms", (Beats("nnU-Net", WORKLOADS[workload][-1]),))
    return Row(f"nnU-Net {purpose}, {workload}", "ms", (AtMost(0.5),))


def synthetic_case(shape, seed):
    """Normalised whole numbers, as a scan that needed no resampling has, around two nested balls."""
    rng = np.random.default_rng(seed)
    distance = sum(
        (axis / length - rng.uniform(0.4, 0.6)) ** 2
        for axis, length in zip(np.indices(shape, sparse=True), shape, strict=True)
    )
    label = (distance < 0.25**2).astype(np.int16) + (distance < 0.1**2)
    return ((rng.normal(0, 40, shape).round() + 100 * label) / 53).astype(np.float32)[None], label[None]


@pytest.fixture(scope="module", params=WORKLOADS)
def workload(request, tmp_path_factory):
    """Its name and its folder."""
    (shape, patch, stages, _), root = WORKLOADS[request.param], tmp_path_factory.mktemp("nnunet")
    fullres = folders.configuration(patch, [[1] * 3] + [[2] * 3] * (stages - 1), 2, [False], features=32)
    folders.write_dataset(root, cases=(synthetic_case(shape, seed) for seed in range(6)), fullres=fullres)
    with pytest.MonkeyPatch.context() as patcher:
        for name, value in (folders.environment(root) | {"nnUNet_n_proc_DA": str(CORES * ON_GPU)}).items():
            patcher.setenv(name, value)
        yield request.param, root


def loaders_of(contender, trainer):
    if contender == "gpuload":
        return gpuload.nnunet.loaders(trainer, vram_budget="4GB", seed=0)
    return trainer.get_dataloaders()


def on_device(batch):
    return [tensor.to(DEVICE, non_blocking=True) for tensor in (batch["data"], *batch["target"])]


@pytest.mark.parametrize("contender", BATCHES)
def test_batches(workload, contender, scoreboard):
    name, root = workload
    _, patch, stages, _ = WORKLOADS[name]
    both = loaders_of(contender, folders.trainer_for(root, device=DEVICE))
    for purpose, batches in zip(PURPOSES, both, strict=True):
        data, *targets = on_device(next(batches))
        assert data.shape == targets[0].shape == (2, 1, *patch) and len(targets) == stages - 1
        count = 1000 if ON_GPU else BATCHES[contender]

        def take(batches=batches, count=count):
            for _ in range(count):
                on_device(next(batches))

        take(count=10)
        scoreboard.record(row_for(name, purpose), contender, milliseconds(take) / count)


def milliseconds(work):
    clock = time.perf_counter if ON_GPU else time.process_time
    synchronize()
    started = clock()
    work()
    synchronize()
    return 1000 * (clock() - started)


@pytest.mark.skipif(not ON_GPU, reason="without a GPU, the loader and the step share the cores")
@pytest.mark.parametrize("workload", ["128^3"], indirect=True)
@pytest.mark.parametrize("contender", [*BATCHES, "limit: the step alone"])
def test_training_step(workload, contender, stopwatch):
    trainer = folders.trainer_for(workload[1], device=DEVICE)
    trainer.initialize()
    batches = loaders_of("nnU-Net" if contender == "nnU-Net" else "gpuload", trainer)[0]
    if contender not in BATCHES:
        batches = repeat(next(batches))
    stopwatch.per_batch([STEP], contender, Calls(lambda: trainer.train_step(next(batches))))
