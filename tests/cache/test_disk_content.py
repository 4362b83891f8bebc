"""The disk cache follows the bytes of the source files, and makes room by what was used least recently."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import gpuload
from gpuload import transforms as T
from gpuload.cache.disk import hashes
from gpuload.cli.cache import cache_app
from tests.support import assert_identical, save_nifti, volume

CLASSES = [gpuload.PersistentDataset, gpuload.LMDBDataset]
OPTIONS = {"device": "cpu", "progress": False, "host_budget": 0, "runtime_cache": True, "num_workers": 1}
LOAD = T.LoadImaged("image", ensure_channel_first=True, image_only=False, prune_meta_pattern="channel_dim")


def scans(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    return [{"image": save_nifti(folder / f"{seed}.nii", volume((32, 32, 32), seed))} for seed in seeds]


def listed(folder):
    return [{"image": str(path)} for path in sorted(folder.iterdir())]


def run(files, cache, kind=gpuload.PersistentDataset, steps=(LOAD,), **options):
    """Checks each sample against an uncached one, and returns how many were decoded."""
    dataset = kind(files, list(steps), cache, **OPTIONS | options)
    for index in range(len(files)):
        ours, fresh = dataset[index], gpuload.Dataset(files, list(steps), device="cpu")[index]
        assert_identical(ours, fresh)
        assert gpuload.metadata(ours["image"]).source == gpuload.metadata(fresh["image"]).source
    return dataset.cache.stats().decoded


@pytest.fixture
def hashed(monkeypatch):
    paths, real = [], hashes.hash_files
    monkeypatch.setattr(hashes, "hash_files", lambda some: paths.extend(some) or real(some))
    return paths


@pytest.mark.parametrize("kind", CLASSES)
def test_a_copy_elsewhere_decodes_nothing_and_is_hashed_once(tmp_path, kind, hashed):
    cache = tmp_path / "cache"
    assert run(scans(tmp_path / "a", range(3)), cache, kind) == 3
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b" / "0.nii").rename(tmp_path / "b" / "renamed.nii")
    assert [run(listed(tmp_path / "b"), cache, kind) for _ in range(2)] == [0, 0]
    assert len(hashed) == 6
    assert "3 samples (0 stale)" in CliRunner().invoke(cache_app, ["info", str(cache)]).output


def test_new_times_rebuild_nothing_and_new_bytes_do(tmp_path):
    files, cache = scans(tmp_path / "a", range(3)), tmp_path / "cache"
    run(files, cache)
    os.utime(files[0]["image"], (1, 1))
    save_nifti(files[1]["image"], volume((32, 32, 32), 9))
    assert "3 samples (1 stale)" in CliRunner().invoke(cache_app, ["info", str(cache)]).output
    assert run(files, cache) == 1


def test_equal_files_keep_their_own_names(tmp_path):
    [first] = scans(tmp_path / "a", [0])
    second = {"image": Path(shutil.copy(first["image"], tmp_path / "twin.nii"))}
    steps = [T.CopyItemsd("image", names="name"), LOAD]
    run([first, second, {"image": Path(first["image"])}, {"image": str(second["image"])}], tmp_path / "c", steps=steps)


def test_a_step_of_ones_own_may_depend_on_the_path(tmp_path):
    files = [*scans(tmp_path / "cat", [0]), *scans(tmp_path / "dog", [0])]
    steps = [gpuload.deterministic(lambda row: row | {"kind": Path(row["image"]).parent.name}), LOAD]
    assert run(files, tmp_path / "cache", steps=steps) == 2
    os.utime(files[1]["image"], (1, 1))
    assert run(files, tmp_path / "cache", steps=steps) == 1  # the one that is built again to be compared


def test_a_file_that_changes_after_it_was_hashed_is_not_stored_under_the_old_hash(tmp_path, monkeypatch):
    files, real = scans(tmp_path / "a", [0]), hashes.hash_files

    def hash_then_change(paths):
        digest = real(paths)
        save_nifti(paths[0], volume((32, 32, 31), 9))
        return digest

    with monkeypatch.context() as patch:
        patch.setattr(hashes, "hash_files", hash_then_change)
        gpuload.PersistentDataset(files, LOAD, tmp_path / "cache", **OPTIONS)[0]
    assert run(scans(tmp_path / "b", [0]), tmp_path / "cache") == 1


@pytest.mark.parametrize("damage", ["flipped", "cut", "too many"])
def test_damaged_or_dropped_hashes_only_cost_a_read(tmp_path, hashed, monkeypatch, damage):
    files, record = scans(tmp_path / "a", range(2)), tmp_path / "cache" / "source.hashes"
    run(files, record.parent)
    data = record.read_bytes()
    flipped, too_many = data[:-1] + bytes([data[-1] ^ 1]), data[:32] + bytes(32 * 20) + data[32:]
    record.write_bytes({"flipped": flipped, "cut": data[:-5], "too many": too_many}[damage])
    monkeypatch.setattr(hashes, "_MOST_RECORDS", 8)
    assert [run(files, record.parent) for _ in range(2)] == [0, 0]
    assert len(hashed) == 3 and record.stat().st_size <= 32 * 8


def room_for(count):
    return int((count + 0.5) * 4 * 32**3)


@pytest.mark.parametrize("kind", CLASSES)
def test_the_least_recently_used_entries_make_room(tmp_path, kind):
    a, b, c = (scans(tmp_path / "scans", seeds) for seeds in ([0, 1], [2, 3], [4, 5]))
    decoded = [run(files, tmp_path / "cache", kind, disk_budget=room_for(4)) for files in (a, b, a, c, a, c, b)]
    assert decoded == [2, 2, 0, 2, 0, 0, 2]
    assert "4 samples" in CliRunner().invoke(cache_app, ["info", str(tmp_path / "cache")]).output


def test_what_a_running_job_lists_is_never_evicted(tmp_path):
    a, b, c = (scans(tmp_path / "scans", seeds) for seeds in ([0, 1], [2], [3, 4, 5]))
    cache = tmp_path / "cache"
    run(a, cache), run(b, cache)
    running = gpuload.PersistentDataset(a, LOAD, cache, **OPTIONS)
    running[0]  # it lists the other one too, though it has not read it yet
    with pytest.warns(UserWarning, match="running jobs list"):
        run(c, cache, disk_budget=room_for(4))
    assert [run(files, cache) for files in (a, c[:2], b)] == [0, 0, 1]


def test_a_job_that_has_not_listed_its_entries_protects_its_recipe(tmp_path, monkeypatch):
    a, b = scans(tmp_path / "scans", [0, 1]), scans(tmp_path / "scans", [2, 3])
    cache, other_recipe = tmp_path / "cache", [LOAD, T.Flipd("image")]
    run(a, cache), run(a[:1], cache, steps=other_recipe)
    running = gpuload.PersistentDataset(a, LOAD, cache, **OPTIONS)
    running[0]
    monkeypatch.setattr(running.cache.tiers.disk_cache.disk.key, "list_all", lambda: None)  # as in another process
    run(b, cache, disk_budget=room_for(3))
    assert [run(a, cache), run(b[:1], cache), run(a[:1], cache, steps=other_recipe)] == [0, 0, 1]


def test_pruning_to_a_size_keeps_what_was_used_last(tmp_path):
    a, b, cache = scans(tmp_path / "scans", [0]), scans(tmp_path / "scans", [1]), tmp_path / "cache"
    np.testing.assert_array_equal([run(files, cache) for files in (a, b, a)], [1, 1, 0])
    CliRunner().invoke(cache_app, ["prune", str(cache), "--max-size", str(room_for(1))])
    assert [run(a, cache), run(b, cache)] == [0, 1]


def test_a_fused_function_may_read_a_class_from_the_path(tmp_path):
    steps = [T.LoadImaged("image"), lambda item: {**item, "is_ill": int("/ill/" in item["path"])}]
    for name in "ill", "well":
        [item] = scans(tmp_path / name, [0])
        dataset = gpuload.PersistentDataset([item | {"path": str(item["image"])}], steps, tmp_path / "cache", **OPTIONS)
        assert dataset[0]["is_ill"] == (name == "ill")
        assert dataset.cache.stats().disk_items == 1 and len(dataset.cache.split.head) == 2


def test_a_file_whose_path_is_copied_to_the_loaded_key_is_followed(tmp_path):
    path, steps = tmp_path / "a.nii", [T.CopyItemsd("path", names="image"), T.LoadImaged("image")]
    for seed, decoded in (0, 1), (0, 0), (1, 1):
        assert run([{"path": save_nifti(path, volume((4, 4, 4), seed))}], tmp_path / "cache", steps=steps) == decoded
