"""What the cache takes of a card, and how it gives way to the model."""

import gc

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from gpuload.backend import get_device
from gpuload.cache import budgets
from tests.support import assert_identical, volume

pytestmark = pytest.mark.cuda

MIB = 1 << 20


def loader_of(count, shape=(1, 64, 64, 64), **options):
    """The samples are noise, which does not pack. By default each takes 1 MiB."""
    data = [volume(shape, seed) for seed in range(count)]
    dataset = gpuload.CacheDataset(data, T.RandSpatialCrop(4), progress=False, device="cuda", **options)
    return gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)


def epochs(loader, count):
    return [batch for _ in range(count) for batch in loader]


def reserved():
    gc.collect()
    get_device("cuda").synchronize_and_trim()
    return torch.cuda.memory_reserved()


@pytest.fixture(autouse=True)
def _prompt(monkeypatch):
    monkeypatch.setattr(budgets, "_SECONDS_BETWEEN_UPDATES", 0)


def test_the_default_takes_a_twentieth_of_the_card_and_auto_takes_more(gpu):
    gpu.leave_free(100 * MIB)
    loader = loader_of(12)
    batches = epochs(loader, 1)
    assert loader.cache.stats().vram_bytes == 0
    with gpu.never_waiting():
        batches += epochs(loader, 2)
    stats = loader.cache.stats()
    assert 0 < stats.vram_bytes <= gpu.total_memory / 20 and stats.vram_items + stats.host_items == 12
    loader.cache.set_budget(vram="auto")
    batches += epochs(loader, 1)
    assert (loader.cache.stats().vram_items, loader.cache.stats().decoded) == (12, 12)
    assert_identical(batches, epochs(loader_of(12, vram_budget=0), 4))


def test_samples_rise_and_sink_with_the_model_and_training_is_never_waited_for(gpu):
    gpu.leave_free(120 * MIB)
    loader = loader_of(12, vram_budget="auto")
    batches = epochs(loader, 1)
    with gpu.never_waiting():
        batches += epochs(loader, 2)
        assert loader.cache.stats().vram_items == 12
        model = torch.empty(torch.cuda.mem_get_info()[0] - 2 * MIB, dtype=torch.uint8, device="cuda")
        batches += epochs(loader, 1)
    stats = loader.cache.stats()
    assert stats.vram_items < 12 and (stats.vram_items + stats.host_items, stats.decoded) == (12, 12)
    del model
    assert_identical(batches, epochs(loader_of(12, vram_budget=0), 4))


@pytest.mark.parametrize(("shape", "count"), [((1, 128, 128, 128), 6), ((1, 74, 74, 74), 28), ((1, 40, 40, 40), 170)])
def test_the_card_loses_no_more_than_the_budget(shape, count):
    before = reserved()
    loader = loader_of(count, shape, vram_budget=35 * MIB)
    loader.cache.fill()
    for budget in (35 * MIB, 17 * MIB):
        loader.cache.set_budget(vram=budget)
        stats = loader.cache.stats()
        assert reserved() - before <= budget and stats.vram_bytes <= budget
        assert stats.vram_items * 4 * np.prod(shape) > 0.8 * budget and stats.vram_items + stats.host_items == count


def test_refused_pinning_warns_once_and_falls_to_the_next_tier(gpu):
    gpu.refuses_pinning = True
    loader = loader_of(4, vram_budget=0)
    with pytest.warns(UserWarning, match="more memory was refused") as caught:
        batches = epochs(loader, 3)
    assert len(caught) == 1
    assert (loader.cache.stats().host_bytes, loader.cache.stats().misses) == (0, 12)
    assert_identical(batches, epochs(loader_of(4, vram_budget="1GB"), 3))


@pytest.mark.parametrize("from_disk", [False, True])
def test_running_out_of_vram_while_filling_falls_to_the_next_tier(gpu, tmp_path, from_disk):
    shape, folder = (1, 168, 168, 168), tmp_path if from_disk else None
    if from_disk:
        loader_of(4, shape, cache_dir=folder, host_budget=0).cache.fill()
    gpu.leave_free(90 * MIB)
    loader = loader_of(4, shape, vram_budget="1GB", num_workers=1, cache_dir=folder)
    loader.cache.fill()
    stats = loader.cache.stats()
    assert stats.vram_items < 4 and stats.vram_items + stats.host_items == 4
    assert stats.decoded == (0 if from_disk else 4)


def test_working_memory_follows_what_is_free_now(gpu):
    dataset = gpuload.Dataset([volume((1, 32, 32, 32), seed) for seed in range(16)], T.Flip(), device="cuda")
    builder = dataset.cache.tiers.builder
    gpu.leave_free(100 * MIB)  # a quarter of it is less than one thread's share
    list(gpuload.DataLoader(dataset, 8, num_workers=8))
    assert builder.working_bytes == 32 * MIB


def test_ranks_share_a_folder_and_each_gets_its_own_gpu(gpu, tmp_path):
    gpu.cards = 2
    data = [{"image": volume((1, 4, 4), seed)} for seed in range(2)]
    for rank, decoded in ((0, 2), (1, 0)):
        with torch.cuda.device(rank):
            steps = [T.ToDeviced("image", f"cuda:{rank}"), T.RandFlipd("image")]
            dataset = gpuload.PersistentDataset(data, steps, tmp_path, device=f"cuda:{rank}")
            assert next(iter(gpuload.DataLoader(dataset, 2)))["image"].device == torch.device("cuda", rank)
            assert dataset.cache.stats().decoded == decoded
    assert not any(b"cuda:" in path.read_bytes() for path in tmp_path.rglob("*.entry"))
