"""The tier never shows, and a budget is never exceeded."""

import gc
import weakref

import numpy as np
import pytest

import gpuload
from gpuload import transforms as T
from gpuload.backend import get_device
from gpuload.cache import budgets
from gpuload.cache.entries import Tier
from tests.support import assert_identical, assert_same, scan_head, scan_recipe, volume, write_scans

SCANS = 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), SCANS)


def loader_of(files, device, recipe=None, **options):
    dataset = gpuload.CacheDataset(files, recipe or scan_recipe(), progress=False, device=device, **options)
    return gpuload.DataLoader(dataset, batch_size=2, shuffle=True, seed=3)


def epochs(loader, count=3):
    return [batch for _ in range(count) for batch in loader]


def slabs_of(loader, tiers=(Tier.VRAM, Tier.HOST)):
    directory = loader.cache.tiers.memory.directory
    return set(directory.slabs[np.isin(directory.tiers, tiers)])


def really_held(loader, tier):
    storages = [slab.memory.untyped_storage() for slab in slabs_of(loader, [tier])]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture(scope="module")
def from_vram(files, device):
    loader = loader_of(files, device, vram_budget="1GB", host_budget=0)
    batches = epochs(loader)
    assert loader.cache.stats().vram_hits == 3 * SCANS
    return batches


@pytest.mark.parametrize(
    ("vram", "host", "used"),
    [
        (0, "1GB", (False, True, False)),
        (120_000, "1GB", (True, True, False)),
        (120_000, 120_000, (True, True, True)),
        (0, 0, (False, False, True)),
    ],
)
def test_every_mix_of_tiers_gives_the_same_bits(files, device, from_vram, vram, host, used):
    loader = loader_of(files, device, vram_budget=vram, host_budget=host)
    assert_identical(epochs(loader), from_vram)
    stats = loader.cache.stats()
    assert (stats.vram_hits > 0, stats.host_hits > 0, stats.misses > 0) == used
    assert really_held(loader, Tier.VRAM) <= stats.vram_bytes <= vram
    assert really_held(loader, Tier.HOST) <= stats.host_bytes <= stats.host_budget


@pytest.mark.parametrize(
    "options", [{"cache_rate": 0.5}, {"cache_num": 0}, {"runtime_cache": True}, {"num_workers": 1}]
)
def test_presets_give_the_same_bits(files, device, from_vram, options):
    assert_identical(epochs(loader_of(files, device, **options)), from_vram)


def test_no_cache_gives_the_same_bits(files, device, from_vram):
    dataset = gpuload.Dataset(files, scan_recipe(), device=device)
    assert_identical(epochs(gpuload.DataLoader(dataset, 2, True, seed=3, num_workers=3, prefetch_factor=5)), from_vram)
    assert dataset.cache.stats().decoded == 3 * SCANS
    assert dataset.cache.stats().host_bytes == 0


def test_a_warp_before_the_crop_is_the_same_from_every_tier(files, device):
    both = ("image", "label")
    tail = [
        T.RandAffined(both, prob=0.7, rotate_range=(0.3, 0.3, 0.3)),
        T.RandCropByPosNegLabeld(both, "label", 6, num_samples=3),
    ]
    recipe = T.Compose(scan_head(T) + tail)
    first, *others = (epochs(loader_of(files, device, recipe, vram_budget=vram), 2) for vram in ("1GB", 120_000, 0))
    for other in others:
        assert_identical(other, first)


@pytest.mark.parametrize(("rate", "number", "cached"), [(0.5, 100, 3), (1, 2, 2), (0.9, 4, 4), (0, 4, 0), (1, 0, 0)])
def test_the_smaller_of_cache_rate_and_cache_num_wins(files, rate, number, cached):
    loader = loader_of(files, "cpu", cache_rate=rate, cache_num=number)
    epochs(loader, 2)
    stats = loader.cache.stats()
    assert (loader.dataset.cache_num, stats.host_items) == (cached, cached)
    assert stats.decoded == cached + 2 * (SCANS - cached)


def test_budgets_change_within_an_epoch_and_the_batches_do_not(files, device, from_vram):
    loader = loader_of(files, device, vram_budget="1GB", host_budget="1GB")
    changes = [{"vram": 0}, {"vram": 120_000}, {"vram": 0, "host": 60_000}, {"vram": "1GB"}]
    batches = []
    for _ in range(3):
        for batch in loader:
            batches.append(batch)
            if changes:
                loader.cache.set_budget(**changes.pop(0))
                stats = loader.cache.stats()
                assert stats.vram_bytes <= stats.vram_budget and stats.host_bytes <= stats.host_budget
    assert_identical(batches, from_vram)
    assert loader.cache.stats().vram_items == SCANS


def test_lowering_a_budget_frees_the_memory_at_once(files, device):
    loader = loader_of(files, device, vram_budget="1GB", host_budget=0)
    running = iter(loader)
    next(running)
    slabs = [weakref.ref(slab.memory.untyped_storage()) for slab in slabs_of(loader)]
    loader.cache.set_budget(vram=0)
    assert slabs and not any(slab() is not None for slab in slabs)
    assert len(list(running)) == len(loader) - 1


@pytest.mark.parametrize(
    "change", [lambda dataset: dataset.set_data(dataset.data), lambda dataset: dataset.cache.clear()]
)
def test_a_pass_that_outlives_its_cache_takes_no_second_budget(files, device, from_vram, change):
    loader = loader_of(files, device, vram_budget=120_000, host_budget=120_000)
    running = iter(loader)
    batches, old = [next(running)], loader.cache.tiers.memory
    change(loader.dataset)
    batches += running
    assert old.tiers.held == [0, 0]
    assert_identical(batches + epochs(loader, 2), from_vram)


def test_a_dropped_loader_frees_its_cache_without_the_collector(files, device):
    gc.disable()
    try:
        loader = loader_of(files, device)
        epochs(loader, 1)
        slabs = [weakref.ref(slab.memory.untyped_storage()) for slab in slabs_of(loader)]
        del loader
        assert slabs and not any(slab() is not None for slab in slabs)
    finally:
        gc.enable()


def test_small_samples_share_slabs_and_fill_a_budget_closely(device):
    pictures = [volume((1, 16, 16), seed) for seed in range(500)]
    loader = loader_of(pictures, device, T.ScaleIntensity(), vram_budget=200 * 1024, host_budget="1GB")
    loader.cache.fill()
    stats = loader.cache.stats()
    assert 190 <= stats.vram_items <= 200 and stats.vram_items + stats.host_items == 500
    assert len(slabs_of(loader)) < 50


@pytest.mark.parametrize(
    ("values", "dtype", "bytes_each"),
    [
        ([0, 255], np.float32, 1),
        ([-1024, 3071], np.float32, 2),
        ([0, 0.5], np.float32, 4),
        ([0, 40_000], np.int32, 4),
        ([0, 3], np.int64, 1),
        ([2**62 + 1, -3], np.int64, 8),
        ([1 + 2**-40, 2], np.float64, 8),
        ([0.1, 6e-8], np.float16, 2),
    ],
)
def test_storage_is_as_narrow_as_loses_nothing(device, values, dtype, bytes_each):
    array = np.resize(np.array(values, dtype), (1, 64, 64))
    loader = loader_of([array], device, T.RandFlip(1, 0), vram_budget=0)
    assert_same(next(iter(loader))[0], array[:, ::-1])
    stats = loader.cache.stats()
    assert stats.plain_bytes == bytes_each * array.size
    assert stats.host_bytes <= stats.plain_bytes if stats.packed_items else stats.host_bytes == stats.plain_bytes


def test_one_batch_mixes_formats(device):
    arrays = [np.resize(np.float32(values), (1, 5, 7)) for values in ([1, 2], [-300, 2], [0.5, 2])]
    dataset = gpuload.CacheDataset(arrays, T.RandFlip(1, 1), progress=False, device=device)
    assert_same(next(iter(gpuload.DataLoader(dataset, 3))), np.stack(arrays)[..., ::-1])


def test_float16_is_the_users_choice(device):
    array = volume((1, 64, 64))
    loader = loader_of([array], device, T.RandFlip(0), cache_dtype="float16", vram_budget=0)
    assert_same(next(iter(loader))[0], array.astype(np.float16).astype(np.float32))
    assert loader.cache.stats().host_bytes == 2 * array.size
    with pytest.raises(gpuload.DataError, match="overflow"):
        loader_of([array * 1e5], device, T.RandFlip(0), cache_dtype="float16").cache.fill()


def test_the_default_host_budget_is_half_the_free_ram_for_all_caches(files, monkeypatch):
    gc.collect()
    shared = budgets.TierBudget(Tier.HOST, 0)
    monkeypatch.setattr(budgets, "_default_host", shared)
    monkeypatch.setattr(budgets, "ram", lambda: (10**9, 800_000 - shared.used))
    loaders = [loader_of(files, "cpu") for _ in range(3)]
    for loader in loaders:
        epochs(loader, 1)
    held = [loader.cache.stats().host_bytes for loader in loaders]
    assert 300_000 < sum(held) <= 400_000
    assert all(loader.cache.stats().vram_bytes == 0 for loader in loaders)


def test_a_share_is_of_the_devices_memory(files, device):
    loader = loader_of(files, device, vram_budget="40%")
    loader.cache.fill()
    assert loader.cache.stats().vram_budget == int(0.4 * get_device(device).memory().total)


def test_a_budget_that_can_hold_nothing_is_pointed_out(files):
    with pytest.warns(UserWarning, match="keeps no sample"):
        gpuload.Dataset(files).cache.set_budget(vram="1GB")
