"""What a loader does about errors, bad data and bad arguments."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.loader.numbered import numbered
from tests.support import assert_identical, save_nifti, scan_recipe, write_scans


class Peculiar(Exception):
    pass


@pytest.mark.parametrize("kind", [gpuload.CacheDataset, gpuload.Dataset])
@pytest.mark.parametrize("mark", [gpuload.deterministic, lambda step: step])
def test_a_steps_error_arrives_in_the_loop_with_the_file(tmp_path, kind, mark, workers_alive):
    def fails(sample):
        if sample["id"] == 3:
            raise Peculiar("no luck")
        return sample

    dataset = kind(write_scans(tmp_path, 6), [T.LoadImaged("image"), mark(fails)], device="cpu")
    with pytest.raises(Peculiar, match=r"no luck.*fails.*image_3\.nii\.gz"):
        list(gpuload.DataLoader(dataset))
    assert not workers_alive()


@pytest.mark.parametrize("mark", [gpuload.deterministic, lambda step: step])
def test_stop_iteration_in_a_step_does_not_end_the_epoch_in_silence(mark):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(gpuload.DataLoader(numbered(3, transform=mark(lambda _: next(iter(()))), kind=gpuload.Dataset)))


def test_timeout():
    release = threading.Event()
    stuck = gpuload.deterministic(lambda sample: release.wait() and sample)
    try:
        with pytest.raises(RuntimeError, match=r"timed out after 0\.05"):
            list(gpuload.DataLoader(numbered(2, transform=stuck, kind=gpuload.Dataset), timeout=0.05))
    finally:
        release.set()


@pytest.mark.parametrize("kind", [gpuload.CacheDataset, gpuload.Dataset])
def test_missing_files_are_one_error_before_any_work(tmp_path, kind):
    files = write_scans(tmp_path, 2) + [
        {"image": f"{tmp_path}/lost_{i}.nii", "label": f"{tmp_path}/gone_{i}.nii"} for i in range(4)
    ]
    dataset = kind(files, scan_recipe(), device="cpu")
    with pytest.raises(gpuload.DataError, match=r"8 files .* missing: .*lost_0\.nii.*gone_0\.nii.*and 3 more"):
        next(iter(gpuload.DataLoader(dataset)))
    assert dataset.cache.stats().decoded == 0


def test_a_volume_smaller_than_the_patch_is_refused_while_filling(tmp_path):
    files = write_scans(tmp_path, 3)
    files[2] = {
        key: save_nifti(tmp_path / f"small_{key}.nii", np.ones((9, 9, 5), np.float32)) for key in ("image", "label")
    }
    with pytest.raises(gpuload.DataError, match=r"small_label.nii.*\(9, 9, 5\).*\(8, 8, 8\).*SpatialPadd"):
        gpuload.CacheDataset(files, scan_recipe(), progress=False, device="cpu").cache.fill()


def test_skipped_samples_are_listed_and_replaced_alike_in_every_tier(tmp_path, caplog):
    files = write_scans(tmp_path, 7)
    Path(files[1]["image"]).write_bytes(Path(files[1]["image"]).read_bytes()[:500])
    Path(files[4]["label"]).unlink()
    save_nifti(files[5]["image"], np.full((22, 18, 17), np.nan, np.float32))
    runs = []
    for options in ({}, {"cache_num": 0}, {"runtime_cache": True, "cache_dir": tmp_path / "cache", "host_budget": 0}):
        dataset = gpuload.CacheDataset(files, scan_recipe(), progress=False, device="cpu", on_error="skip", **options)
        loader = gpuload.DataLoader(dataset, 2, shuffle=True, seed=0)
        runs.append(list(loader) + list(loader))
        assert len(runs[-1]) == 2 * len(loader) == 8
        assert {int(i) for batch in runs[-1] for i in batch["id"]} == {0, 2, 3, 6}
        assert {i: Path(error.source).name for i, error in dataset.skipped.items()} == {
            1: "image_1.nii.gz",
            4: "label_4.nii.gz",
            5: "image_5.nii.gz",
        }
        assert_identical(runs[-1], runs[0])
    assert sum("Skipping" in record.message for record in caplog.records) == 9
    with pytest.raises(gpuload.DataError, match="no sample can be used"):
        list(gpuload.DataLoader(gpuload.Dataset(files[4:6], scan_recipe(), device="cpu", on_error="skip")))


def test_a_gpu_dataset_refuses_torchs_workers():
    with pytest.raises(RuntimeError, match=r'gpuload\.DataLoader.*device="cpu"'):
        list(torch.utils.data.DataLoader(numbered(2, "cuda"), num_workers=1))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 0},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"num_workers": -1},
        {"timeout": -1},
        {"multiprocessing_context": "threads"},
        {"pin_memory_device": "xpu"},
        {"in_order": "no"},
        {"prefetch_factor": 0},
    ],
)
def test_bad_loader_arguments_are_refused(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        gpuload.DataLoader(numbered(2), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"vram_budget": "8 lots"},
        {"host_budget": 0.5},
        {"cache_rate": 2},
        {"cache_num": -1},
        {"disk_budget": 1},
        {"device": -1},
        {"device": 0.5},
    ],
)
def test_bad_dataset_arguments_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        numbered(2, **options)


@pytest.mark.parametrize("data", ["scans", {"image": "a.nii"}, iter([])])
def test_set_data_refuses_what_is_no_list_and_changes_nothing(data):
    dataset = numbered(2)
    with pytest.raises(TypeError, match="list of samples"):
        dataset.set_data(data)
    assert len(dataset) == len(dataset.data) == 2
