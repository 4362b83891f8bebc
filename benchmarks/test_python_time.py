"""The loader on patches so small that kernels cost nothing. What is left bounds every figure on a GPU."""

from contextlib import closing

import numpy as np
import pytest

import gpuload
import gpuload.transforms
from benchmarks.machine import DEVICE
from benchmarks.scoreboard import AtMost, Row
from benchmarks.workloads import CT, CT_AUGMENT, CT_CROP, TIERS


@pytest.mark.parametrize("workload", [CT_CROP, CT_AUGMENT], ids=lambda workload: workload.name)
def test_gpuload(workload, stopwatch):
    images = np.random.default_rng(0).random((CT.full, 1, 16, 16, 16), np.float32)
    samples = [{"image": image, "label": np.float32(image > 0.9)} for image in images]
    recipe = gpuload.transforms.Compose(workload.tail(gpuload.transforms, patch=(4, 4, 4)))
    dataset = gpuload.CacheDataset(samples, recipe, progress=False, device=DEVICE, **TIERS["VRAM"])
    with closing(gpuload.DataLoader(dataset, batch_size=workload.batch_size, shuffle=True, seed=0)) as loader:
        assert next(iter(loader))["image"].shape == (8, 1, 4, 4, 4)
        stopwatch.per_batch([Row(f"Python time, {workload.name}", "ms", (AtMost(0.05),))], "gpuload", loader)
