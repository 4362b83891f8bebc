"""Rows that name the same files share one cached volume, and keep their own values."""

import pytest

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, save_nifti, volume

LOAD = T.LoadImaged("image", ensure_channel_first=True)
ROWS = 12


@pytest.fixture
def paths(tmp_path):
    return [save_nifti(tmp_path / f"{number}.nii", volume((16, 16, 16), number)) for number in range(2)]


def rows_of(paths):
    return [{"image": paths[row % 2], "slice": row, "finding": {"name": f"n{row}"}} for row in range(ROWS)]


def batches(dataset):
    return list(gpuload.DataLoader(dataset, 3, shuffle=True, seed=0, num_workers=4))


@pytest.mark.parametrize("options", [{}, {"runtime_cache": True}, {"host_budget": 0, "cache_dir": True}])
def test_each_file_is_decoded_and_held_once(paths, tmp_path, device, options):
    steps, rows = [LOAD, T.RandFlipd("image", 0.5)], rows_of(paths)
    options = options | ({"cache_dir": tmp_path / "cache"} if "cache_dir" in options else {})
    dataset = gpuload.CacheDataset(rows, steps, progress=False, device=device, vram_budget=0, **options)
    copies = [save_nifti(tmp_path / f"copy{row}.nii", volume((16, 16, 16), row % 2)) for row in range(ROWS)]
    apart = [row | {"image": copy} for row, copy in zip(rows, copies, strict=True)]
    assert_identical(batches(dataset), batches(gpuload.Dataset(apart, steps, device=device)))
    stats = dataset.cache.stats()
    assert (stats.decoded, stats.host_items + stats.disk_items) == (2, ROWS)
    assert stats.host_bytes + stats.disk_bytes < 3 * 4 * 16**3
    assert dataset[7]["finding"] == {"name": "n7"}


def test_rows_that_differ_in_what_the_head_reads_do_not_share(paths):
    rows = [{"image": paths[0], "at": [4 + row % 3] * 3, "id": row} for row in range(ROWS)]
    dataset = gpuload.CacheDataset(rows, [LOAD, T.SpatialCropd("image", "at", 2)], progress=False, device="cpu")
    for row, batch in enumerate(gpuload.DataLoader(dataset)):
        box = (slice(3 + row % 3, 5 + row % 3),) * 3
        assert batch["id"].item() == row and (batch["image"][0, 0].numpy() == volume((16, 16, 16))[box]).all()
    assert dataset.cache.stats().decoded == 3


def test_a_step_of_ones_own_can_read_every_value(paths):
    step = gpuload.deterministic(lambda row: row | {"image": row["image"][..., row["slice"]]})
    dataset = gpuload.CacheDataset(rows_of(paths), [LOAD, step], progress=False, device="cpu")
    for row, batch in enumerate(gpuload.DataLoader(dataset)):
        assert (batch["image"][0, 0].numpy() == volume((16, 16, 16), row % 2)[..., row]).all()


def test_a_bad_file_skips_all_of_its_rows(paths):
    with open(paths[1], "r+b") as file:
        file.truncate(1000)
    dataset = gpuload.CacheDataset(rows_of(paths), LOAD, progress=False, device="cpu", on_error="skip")
    assert all(row % 2 == 0 for batch in batches(dataset) for row in batch["slice"].tolist())
    assert list(dataset.skipped) == list(range(1, ROWS, 2))


def test_a_new_list_keeps_the_volumes(paths):
    dataset = gpuload.CacheDataset(rows_of(paths), LOAD, progress=False, device="cpu")
    dataset.cache.fill()
    dataset.set_data(rows_of(paths)[:2:-1])
    assert [batch["slice"].item() for batch in gpuload.DataLoader(dataset)] == list(range(ROWS - 1, 2, -1))
    assert dataset.cache.stats().decoded == 0
