"""Milliseconds per batch from a full cache, beside MONAI, plain torch, and a bare copy of as many bytes."""

import math
from contextlib import closing

import monai.transforms
import pytest
import torch

import gpuload
import gpuload.transforms
from benchmarks import by_hand, monai_peer
from benchmarks.machine import DEVICE, ON_GPU
from benchmarks.timing import long_epochs
from benchmarks.workloads import META, TIERS, WORKLOADS


@pytest.fixture(scope="module", params=WORKLOADS, ids=lambda workload: workload.name)
def workload(request):
    return request.param


def rows_of(workload, lives_on_device):
    """On a GPU, what lives on the device is no peer of the host tier. Without one, all memory is alike."""
    return [workload.row(tier) for tier in (["VRAM"] if ON_GPU and lives_on_device else TIERS)]


@pytest.mark.parametrize("tier", TIERS)
def test_gpuload(workload, tier, size, stopwatch):
    recipe = workload.recipe(gpuload.transforms)
    dataset = gpuload.CacheDataset(workload.data.files(size), recipe, progress=False, device=DEVICE, **TIERS[tier])
    dataset.cache.fill()
    with closing(gpuload.DataLoader(dataset, **long_epochs(dataset, workload.batch_size), seed=0)) as loader:
        workload.check(next(iter(loader)))
        decoded = loader.cache.stats().decoded
        stopwatch.per_batch([workload.row(tier)], "gpuload", loader)
        stats = loader.cache.stats()
        assert not loader.plan.fallbacks
    assert stats.decoded == decoded, "the budget did not hold every sample"
    assert (stats.vram_bytes > 0, stats.host_bytes > 0) == (tier == "VRAM", tier == "host")


@pytest.mark.parametrize("setting", monai_peer.SETTINGS.values(), ids=monai_peer.SETTINGS)
def test_monai(workload, setting, size, stopwatch):
    dataset = monai_peer.cached(monai_peer.head_outputs(workload.data, size), workload.tail(monai.transforms), setting)
    rows = [*rows_of(workload, setting == monai_peer.IN_PROCESS), *map(workload.wrap_row, META)]
    with monai_peer.without_metadata():
        loader = monai_peer.loader(dataset, workload.batch_size, setting)
        workload.check(next(iter(loader)))
        stopwatch.per_batch(rows, setting, loader)


def test_by_hand(workload, size, stopwatch):
    samples = monai_peer.head_outputs(workload.data, size)
    loader = by_hand.Loader(workload.by_hand(samples), len(samples), workload.batch_size)
    workload.check(next(iter(loader)))
    stopwatch.per_batch(rows_of(workload, lives_on_device=True), "by hand", loader)


class Copies:
    """A loader that only copies one buffer into another."""

    def __init__(self, source):
        self.source, self.target = source, torch.empty_like(source, device=DEVICE)

    def __len__(self):
        return 16

    def __iter__(self):
        return (self.target.copy_(self.source, non_blocking=True) for _ in range(len(self)))


def test_copy_limit(workload, stopwatch):
    batch_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in workload.batch.values())
    source = torch.ones(batch_bytes // 4, device=DEVICE)
    stopwatch.per_batch(rows_of(workload, lives_on_device=True), "limit: copy", Copies(source))


@pytest.mark.skipif(not ON_GPU, reason="there is no GPU to upload to")
def test_upload_limit(workload, stopwatch):
    voxels = {key: math.prod(shape) for key, (shape, _) in workload.batch.items()}
    source = torch.ones(4 * voxels["image"] + voxels["label"], dtype=torch.uint8).pin_memory()  # labels fit a byte
    stopwatch.per_batch([workload.row("host")], "limit: upload", Copies(source))
