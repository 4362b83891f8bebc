"""Samples stay plain while all fit in the fastest memory, and are packed where that keeps more of them there."""

import numpy as np
import pytest

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, volume

SAMPLES, PLAIN_BYTES = 8, 4 * 32**3


def sparse(seed):
    image = np.zeros((1, 32, 32, 32), np.float32)
    image[:, 8:16, 8:24, 8:24] = volume((1, 8, 16, 16), seed)
    return image


def loader_of(device, make=sparse, **options):
    data, options = [make(seed) for seed in range(SAMPLES)], {"host_budget": 0} | options
    dataset = gpuload.CacheDataset(data, T.RandSpatialCrop(12), progress=False, device=device, **options)
    return gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)


def held(loader):
    stats = loader.cache.stats()
    return stats.vram_items, stats.packed_items, stats.decoded


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_budget_that_is_too_small_for_plain_samples_holds_them_packed(device, tmp_path, on_disk):
    folder = tmp_path if on_disk else None
    roomy, tight = (loader_of(device, vram_budget=size, cache_dir=folder) for size in ("1GB", 2 * PLAIN_BYTES))
    assert_identical(list(roomy), list(tight))
    assert [held(roomy), held(tight)] == [(SAMPLES, 0, SAMPLES), (SAMPLES, SAMPLES, 0 if on_disk else SAMPLES)]
    stats = tight.cache.stats()
    assert stats.vram_bytes <= 2 * PLAIN_BYTES and stats.plain_bytes == SAMPLES * PLAIN_BYTES
    assert "packed (128.0 KiB plain)" in str(tight.plan) and "a sample takes 128.0 KiB," in str(roomy.plan)


def test_samples_are_packed_when_the_budget_shrinks_and_unpacked_when_it_grows(device):
    loader, unchanged = loader_of(device, vram_budget="1GB"), loader_of(device, vram_budget="1GB")
    for budget, packed in (("1GB", 0), (2 * PLAIN_BYTES, SAMPLES), ("1GB", 0)):
        loader.cache.set_budget(vram=budget)
        assert_identical(list(loader), list(unchanged))
        assert held(loader) == (SAMPLES, packed, SAMPLES)


def test_host_memory_is_packed_only_where_its_bytes_have_to_move(device):
    loader = loader_of(device, vram_budget=0, host_budget="1GB")
    loader.cache.fill()
    assert loader.cache.stats().packed_items == (0 if device == "cpu" else SAMPLES)


def test_noise_stays_plain(device):
    loader = loader_of(device, lambda seed: volume((1, 32, 32, 32), seed), vram_budget=2 * PLAIN_BYTES)
    loader.cache.fill()
    assert held(loader)[:2] == (2, 0)


@pytest.mark.parametrize("seed", range(3))
def test_any_budgets_at_any_time_keep_the_cap_and_the_batches(device, seed):
    def mixed(number):
        return sparse(number) if number % 3 else volume((1, 32, 32, 32), number)

    rng, sizes = np.random.default_rng(seed), [0, 20_000, PLAIN_BYTES, 3 * PLAIN_BYTES, 10**9]
    loader, roomy = loader_of(device, mixed, runtime_cache=True), loader_of(device, mixed, vram_budget="1GB")
    for _ in range(3):
        for batch, wanted in zip(loader, roomy, strict=True):
            assert_identical(batch, wanted)
            vram, host = rng.choice(sizes, 2).tolist()
            loader.cache.set_budget(vram=vram, host=host)
            stats = loader.cache.stats()
            assert 0 <= stats.vram_bytes <= vram and 0 <= stats.host_bytes <= host
    loader.cache.set_budget(vram=0, host=0)
    stats = loader.cache.stats()
    assert (stats.vram_bytes, stats.host_bytes, stats.vram_items, stats.host_items) == (0, 0, 0, 0)
