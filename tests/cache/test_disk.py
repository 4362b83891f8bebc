"""The disk tier gives the same batches as memory, and is never stale."""

import collections
import functools
import io
import os
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import sparse

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, save_nifti, scan_head, scan_recipe, scan_tail, volume, write_scans

SCANS = 5
NO_MEMORY = {"vram_budget": 0, "host_budget": 0}
CLASSES = [gpuload.PersistentDataset, gpuload.LMDBDataset]


@pytest.fixture
def files(tmp_path):
    return write_scans(tmp_path, SCANS, (40, 36, 30))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def epochs(dataset, count=2, **options):
    loader = gpuload.DataLoader(dataset, batch_size=2, shuffle=True, seed=1, **options)
    return [batch for _ in range(count) for batch in loader]


def decoded_by(files, steps, folder, **options):
    dataset = gpuload.PersistentDataset(files, T.Compose(steps), folder, device="cpu", **options)
    list(gpuload.DataLoader(dataset))
    return dataset.cache.stats().decoded


@pytest.mark.parametrize("kind", CLASSES)
def test_every_class_and_every_run_gives_the_same_batches(files, folder, device, kind):
    wanted = epochs(gpuload.Dataset(files, scan_recipe(), device=device))
    runs = [(NO_MEMORY, SCANS), (NO_MEMORY, 0), ({"vram_budget": 600_000, "host_budget": 600_000}, 0), ({}, 0)]
    for budgets, decoded in runs:
        dataset = kind(files, scan_recipe(), folder, progress=False, device=device, **budgets)
        assert_identical(epochs(dataset), wanted)
        stats = dataset.cache.stats()
        assert (stats.decoded, stats.disk_items) == (decoded, SCANS)
        assert stats.disk_hits > 0 if budgets else stats.vram_items + stats.host_items == SCANS


@pytest.mark.parametrize("budgets", [NO_MEMORY, {}])
def test_small_samples_of_one_shape_stay_apart(folder, device, budgets):
    arrays = [volume((2, 5, 6), seed) for seed in range(40)]
    for _ in range(2):
        dataset = gpuload.PersistentDataset(arrays, T.RandFlip(1, 0), folder, device=device, **budgets)
        np.testing.assert_array_equal(next(iter(gpuload.DataLoader(dataset, 40))).cpu(), np.stack(arrays)[:, :, ::-1])
    assert dataset.cache.stats().decoded == 0


@pytest.mark.parametrize("host_budget", [0, 600_000])
def test_working_ahead_across_epochs_changes_no_batch(files, folder, device, host_budget):
    def run(dataset, **options):
        loader, batches = gpuload.DataLoader(dataset, 2, shuffle=True, seed=1, **options), []
        for epoch in (0, 1, 2, 3, 4, 2, 9, 10):
            loader.set_epoch(epoch)
            batches += [next(iter(loader))] if epoch == 3 else loader
        return batches

    dataset = gpuload.PersistentDataset(
        files, scan_recipe(), folder, device=device, vram_budget=0, host_budget=host_budget
    )
    in_memory = gpuload.CacheDataset(files, scan_recipe(), progress=False, device=device)
    assert_identical(run(dataset, persistent_workers=True), run(in_memory))
    assert dataset.cache.stats().decoded == SCANS


def test_a_second_run_warms_memory_from_disk(files, folder, device):
    for decoded in (SCANS, 0):
        dataset = gpuload.CacheDataset(
            files, scan_recipe(), progress=False, cache_dir=folder, vram_budget="1GB", device=device
        )
        epochs(dataset)
        stats = dataset.cache.stats()
        assert (stats.decoded, stats.vram_items, stats.vram_hits) == (decoded, SCANS, 2 * SCANS)
    assert stats.disk_bytes == sum(path.stat().st_size for path in folder.rglob("*.entry"))


def test_persistent_dataset_is_built_at_once_and_filled_lazily(files, folder):
    dataset = gpuload.PersistentDataset(files, scan_recipe(), folder, device="cpu")
    assert not folder.exists()
    dataset[3]
    assert (dataset.cache.stats().decoded, dataset.cache.stats().disk_items) == (1, 1)
    assert (folder / "gpuload-format-2").exists()


def test_tails_that_read_whole_volumes_or_run_own_steps_work_from_disk(files, folder, device):
    both = ("image", "label")
    tails = [
        [T.RandFlipd(both, 0.5), T.CropForegroundd(both, "label"), T.RandSpatialCropd(both, 3)],
        [T.RandAffined(both, prob=1, rotate_range=0.3), T.RandCropByPosNegLabeld(both, "label", 5, num_samples=2)],
        [lambda sample: sample, T.RandSpatialCropd(both, 6)],
    ]
    for tail in tails:
        recipe = T.Compose(scan_head(T) + tail)
        dataset = gpuload.PersistentDataset(files, recipe, folder, device=device, **NO_MEMORY)
        assert_identical(epochs(dataset), epochs(gpuload.Dataset(files, recipe, device=device)))


Pair = collections.namedtuple("Pair", "image label")


@gpuload.deterministic
def annotate(sample):
    extras = {
        "tuple": (1, 2.5, None),
        "array": np.arange(3, dtype=np.int16),
        "scalar": np.float32(2),
        "path": Path("a"),
    }
    return sample | extras | {"tensor": torch.tensor([1, 2]), "nested": {3: [b"x", {"y"}]}}


@pytest.mark.parametrize("kind", CLASSES)
def test_a_hit_equals_a_miss_in_types_values_and_metadata(files, folder, kind):
    steps = [
        T.LoadImaged("label", image_only=False),
        T.EnsureChannelFirstd("label"),
        T.CropForegroundd("label", "label"),
        annotate,
    ]
    miss, hit = (kind(files, T.Compose(steps), folder, progress=False, device="cpu", **NO_MEMORY)[1] for _ in range(2))
    assert repr(hit) == repr(miss)
    assert [type(value) for value in hit.values()] == [type(value) for value in miss.values()]
    assert repr(gpuload.metadata(hit["label"])) == repr(gpuload.metadata(miss["label"]))
    pairs = [Pair(volume((1, 4, 4)), 3)]
    miss, hit = (kind(pairs, T.ScaleIntensity(), folder, device="cpu", **NO_MEMORY)[0] for _ in range(2))
    assert type(hit) is Pair
    assert_identical(hit, miss)


def test_values_that_the_head_never_sees_come_from_the_list(files, folder):
    decoded_by(files, scan_head(T), folder)
    marker = object()
    changed = [item | {"id": marker} for item in files]
    dataset = gpuload.PersistentDataset(changed, T.Compose(scan_head(T)), folder, device="cpu")
    assert dataset[0]["id"] is marker and dataset.cache.stats().decoded == 0


def test_a_changed_argument_rebuilds_and_a_changed_tail_does_not(files, folder):
    assert decoded_by(files, scan_head(T) + scan_tail(T), folder) == SCANS
    entries = {path: path.stat().st_mtime_ns for path in folder.rglob("*.entry")}
    crop = functools.partial(T.RandCropByPosNegLabeld, ("image", "label"), "label")
    assert decoded_by(files, [*scan_head(T), crop(5, pos=3, image_key="image")], folder) == 0
    assert decoded_by(files, scan_head(T), folder) == 0
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("*.entry")} == entries
    assert decoded_by(files, [*scan_head(T), crop(5)], folder) == 0  # another index, from the stored label
    assert decoded_by(files, [*scan_head(T)[:-1], T.NormalizeIntensityd("image", nonzero=True)], folder) == SCANS
    assert decoded_by(files, scan_head(T), folder, cache_dtype="float16") == SCANS


def test_a_release_that_changes_a_transforms_results_rebuilds(files, folder, monkeypatch):
    decoded_by(files, scan_head(T) + scan_tail(T), folder)
    monkeypatch.setattr(T.RandFlip, "version", 2)
    assert decoded_by(files, scan_head(T) + scan_tail(T), folder) == 0
    monkeypatch.setattr(T.Spacing, "version", T.Spacing.version + 1)
    assert decoded_by(files, scan_head(T) + scan_tail(T), folder) == SCANS


def test_a_changed_file_is_rebuilt_even_with_its_size_and_time_kept(tmp_path, folder):
    paths = [save_nifti(tmp_path / f"{i}.nii", volume((4, 4, 4), i)) for i in range(3)]
    decoded_by(paths, [T.LoadImage()], folder)
    before = os.stat(paths[1])
    save_nifti(paths[1], volume((4, 4, 4), 9))
    # The file system's clock is coarse, and has to tick for the change time to differ.
    while (now := os.stat(paths[1])).st_ctime_ns == before.st_ctime_ns or now.st_mtime_ns != before.st_mtime_ns:
        os.utime(paths[1], ns=(before.st_atime_ns, before.st_mtime_ns))
    dataset = gpuload.PersistentDataset(paths, T.Compose([T.LoadImage()]), folder, device="cpu")
    np.testing.assert_array_equal(list(gpuload.DataLoader(dataset))[1][0], volume((4, 4, 4), 9))
    assert dataset.cache.stats().decoded == 1


def test_a_changed_file_in_a_folder_that_an_own_step_reads_is_rebuilt(tmp_path, folder):
    cases = [tmp_path / name for name in "ab"]
    for case in cases:
        case.mkdir()
        np.save(case / "scan.npy", np.ones((1, 2, 2)))

    def run():
        load = gpuload.deterministic(lambda case: np.load(case / "scan.npy"))
        dataset = gpuload.PersistentDataset(cases, load, folder, device="cpu")
        return [int(batch.max()) for batch in gpuload.DataLoader(dataset)], dataset.cache.stats().decoded

    assert [run(), run()] == [([1, 1], 2), ([1, 1], 1)]
    np.save(cases[1] / "scan.npy", np.full((1, 2, 2), 7))
    assert run() == ([1, 7], 2)


def test_crops_of_one_scan_at_listed_places_are_entries_of_their_own(files, folder):
    steps = [T.LoadImaged("image", ensure_channel_first=True), T.SpatialCropd("image", roi_center="at", roi_size=2)]
    for places in ((1, 3, 5), (2, 3, 9)):
        data = [{"image": files[0]["image"], "at": [place] * 3} for place in places]
        assert_identical(epochs(gpuload.PersistentDataset(data, steps, folder)), epochs(gpuload.Dataset(data, steps)))


def test_a_changed_array_is_rebuilt(folder):
    arrays = [volume((1, 5, 5), seed) for seed in range(3)]
    decoded_by(arrays, [T.ScaleIntensity()], folder)
    arrays[2][0, 4, 4] += 1
    assert decoded_by(arrays, [T.ScaleIntensity()], folder) == 1


@pytest.mark.parametrize(
    ("hide", "show", "decoded_again"),
    [
        (Image.fromarray, np.array, 1),
        (lambda array: io.BytesIO(array.tobytes()), lambda file: np.frombuffer(file.getvalue(), np.uint8), 1),
        (lambda array: array.data, np.array, 4),  # it cannot be pickled, so it is never found again
    ],
)
def test_samples_whose_repr_hides_their_data_stay_apart(folder, hide, show, decoded_again):
    step = gpuload.deterministic(lambda sample: show(sample).reshape(1, 3, 3))
    for decoded in (4, decoded_again):
        samples = [hide(np.full((3, 3), number, np.uint8)) for number in range(4)]
        dataset = gpuload.PersistentDataset(samples, step, folder, device="cpu")
        assert [int(batch.max()) for batch in gpuload.DataLoader(dataset)] == [0, 1, 2, 3]
        assert dataset.cache.stats().decoded == decoded


def test_a_change_to_a_table_whose_repr_hides_its_data_rebuilds(folder):
    arrays = [np.full((1, 3, 3), float(i), np.float32) for i in range(2)]
    for gains in ([1, 2], [1, 3]):
        table = sparse.csr_array([gains])
        step = gpuload.deterministic(lambda x, table=table: x * int(table[0, int(x.max())]))
        dataset = gpuload.PersistentDataset(arrays, step, folder, device="cpu")
        assert [int(batch.max()) for batch in gpuload.DataLoader(dataset)] == [0, gains[1]]


def test_a_folder_that_is_deleted_during_a_run_is_made_again(files, folder):
    dataset = gpuload.PersistentDataset(files, scan_recipe(), folder, device="cpu", **NO_MEMORY)
    wanted = epochs(dataset)
    shutil.rmtree(folder)
    assert_identical(epochs(dataset), wanted)
    assert (folder / "gpuload-format-2").exists()


_OWN = """
import os
TABLE = {{"gain": {table}}}
def helper(x): return x * TABLE["gain"] + {helper}
class Step:
    def __init__(self, shift): self.shift = shift
    def __call__(self, x):
        # Only the last sample shows a change in the code, so it must be the key that finds it.
        return helper(x) + self.shift + {body} if x[0, 0, 0] == 2 else x + float(os.environ["OFFSET"])
step = Step({shift})
"""


@pytest.mark.parametrize("change", ["table", "helper", "body", "shift", "OFFSET"])
def test_a_change_to_the_users_own_step_or_its_helpers_rebuilds(folder, monkeypatch, change):
    arrays = [np.full((1, 3, 3), float(i), np.float32) for i in range(3)]

    def run(**changed):
        namespace = {"__name__": "users_script"}
        monkeypatch.setenv("OFFSET", str(changed.get("OFFSET", 1)))
        exec(_OWN.format(**{"table": 1, "helper": 1, "body": 1, "shift": 1} | changed), namespace)
        dataset = gpuload.PersistentDataset(arrays, gpuload.deterministic(namespace["step"]), folder, device="cpu")
        batch = next(iter(gpuload.DataLoader(dataset, 3)))
        np.testing.assert_array_equal(batch, [namespace["step"](array) for array in arrays])
        return dataset.cache.stats().decoded

    assert [run(), run()] == [3, 1]  # one is always built again, to compare
    assert run(**{change: 5}) >= 3
    assert run(**{change: 5}) == 1


def test_a_result_that_needs_pickle_is_not_stored(folder):
    step = gpuload.deterministic(lambda sample: sample | {"thing": sys})
    dataset = gpuload.PersistentDataset([{"image": volume((1, 3, 3))}], step, folder, device="cpu")
    with pytest.warns(UserWarning, match="cannot be stored without pickle"):
        assert dataset[0]["thing"] is sys
    assert not list(folder.rglob("*.entry"))


@pytest.mark.parametrize("kind", CLASSES)
def test_the_disk_budget_is_a_hard_cap(files, folder, kind):
    wanted = epochs(gpuload.Dataset(files, scan_recipe(), device="cpu"))
    for _ in range(2):
        dataset = kind(files, scan_recipe(), folder, progress=False, disk_budget=700_000, device="cpu", **NO_MEMORY)
        with pytest.warns(UserWarning, match="disk_budget"):
            assert_identical(epochs(dataset), wanted)
        assert dataset.cache.stats().disk_items == 2
        assert 0 < sum(entry.nbytes for entry in dataset.cache.tiers.disk_cache.disk.store.listed()) <= 700_000


def test_lmdb_is_one_real_file_that_grows_by_itself(folder):
    import lmdb

    arrays = [volume((1, 32, 32), seed) for seed in range(300)]
    options = {"progress": False, "device": "cpu", "lmdb_kwargs": {"map_size": 1 << 16}, **NO_MEMORY}
    dataset = gpuload.LMDBDataset(arrays, T.ScaleIntensity(), folder, **options)
    dataset.cache.fill()
    del dataset
    assert not list(folder.rglob("*.entry"))
    with lmdb.open(str(folder / "samples.gpuload.lmdb"), subdir=False, readonly=True) as database:
        assert database.stat()["entries"] == 300


def test_set_data_keeps_what_is_still_valid(files, device):
    dataset = gpuload.CacheDataset(files[:4], scan_recipe(), progress=False, device=device)
    loader = gpuload.DataLoader(dataset, batch_size=2, shuffle=True, seed=1)
    list(loader)
    save_nifti(files[2]["image"], volume((42, 36, 31), 77), np.diag([-1.0, 1.1, 1.3, 1.0]))
    new = [files[4], files[3] | {"id": 30}, files[2], files[0]]
    dataset.set_data(new)
    loader.set_epoch(0)
    assert_identical(list(loader), epochs(gpuload.Dataset(new, scan_recipe(), device=device), 1))
    assert dataset.cache.stats().decoded == 2


def test_a_dataset_survives_pickling_and_torchs_workers(files, folder):
    for kind in CLASSES:
        dataset = kind(files, T.Compose(scan_head(T)), folder, progress=False, device="cpu", **NO_MEMORY)
        first = dataset[0]
        assert_identical(pickle.loads(pickle.dumps(dataset))[0], first)
        theirs = list(torch.utils.data.DataLoader(dataset, num_workers=2))
        assert_identical(theirs, list(gpuload.DataLoader(dataset)))
        assert dataset.cache.stats().decoded == 1  # the workers stored the rest


def test_a_newer_format_is_refused(files, folder):
    folder.mkdir()
    (folder / "gpuload-format-3").touch()
    with pytest.raises(gpuload.DataError, match="format 3"):
        decoded_by(files, scan_head(T), folder)
