"""What `gpuload.profile` adds to each batch. The target is 1% of a 10 ms step."""

import time
from contextlib import closing

import numpy as np
import pytest
import torch

import gpuload
from benchmarks.machine import DEVICE, synchronize
from benchmarks.scoreboard import OURS, AtMost, Row
from benchmarks.workloads import CT_AUGMENT, TIERS

_BATCHES, _ROUNDS = 2000, 7


def _ready_made(wrap=lambda tensor: tensor):
    return [{key: wrap(torch.zeros(8, 1, 4, 4, 4, device=DEVICE)) for key in ("image", "label")}] * _BATCHES


@pytest.fixture
def tensors():
    return _ready_made()


@pytest.fixture
def meta_tensors():
    return _ready_made(pytest.importorskip("monai.data").MetaTensor)


@pytest.fixture
def loader():
    image = np.random.default_rng(0).random((1, 16, 16, 16), np.float32)
    samples = [{"image": image, "label": np.float32(image > 0.9)}] * (2 * _BATCHES)
    recipe = CT_AUGMENT.tail(gpuload.transforms, patch=(4, 4, 4))
    dataset = gpuload.CacheDataset(samples, recipe, progress=False, device=DEVICE, **TIERS["VRAM"])
    with closing(gpuload.DataLoader(dataset, batch_size=2, seed=0)) as made:
        yield made


def _seconds(batches) -> float:
    started = time.perf_counter()
    for _ in batches:
        pass
    synchronize()
    return time.perf_counter() - started


def _profiled_seconds(batches) -> float:
    with gpuload.profile(batches) as profiled:
        return _seconds(profiled)


@pytest.mark.parametrize("source", ["tensors", "meta_tensors", "loader"])
def test_overhead(source, request, scoreboard):
    """With no step, whose noise would drown it. The median of paired rounds, so that the machine's drift cancels."""
    batches = request.getfixturevalue(source)
    _seconds(batches)
    added = np.median([_profiled_seconds(batches) - _seconds(batches) for _ in range(_ROUNDS)])
    row = Row(f"Profiler, {source.replace('_', ' ')}", "ms", (AtMost(0.1),))
    scoreboard.record(row, OURS, 1000 * float(added) / _BATCHES)
