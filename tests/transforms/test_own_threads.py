"""Steps that stay Python: their threads, their locks, their versions and the devices that they get."""

import threading
import time

import monai.data
import monai.transforms as M
import pytest
import torch

import gpuload
from tests.support import assert_same, volume

ITEMS = [{"image": torch.from_numpy(volume((1, 6, 5), seed))} for seed in range(4)]


def meeting(parties):
    """A step that goes on only once so many threads are inside it."""
    barrier = threading.Barrier(parties, timeout=20)
    return lambda item: (barrier.wait(), item)[1]


def test_a_step_marked_for_threads_fills_on_several():
    step = gpuload.deterministic(meeting(2), threads=True)
    dataset = gpuload.CacheDataset(ITEMS[:2], step, num_workers=2, progress=False, device="cpu")
    dataset.cache.fill()
    assert dataset.cache.stats().decoded == 2


@pytest.mark.parametrize(("workers", "most"), [(1, 1), (2, 2)])
def test_wrap_uses_threads_only_where_monai_did(tmp_path, workers, most):
    inside, seen, second = [], [], threading.Event()

    def slow(image):
        inside.append(1)
        seen.append(len(inside))
        second.set() if len(inside) > 1 else second.wait(0.2 if most == 1 else 20)
        inside.pop()
        return image

    dataset = monai.data.CacheDataset(ITEMS, M.Compose([M.Lambdad("image", slow)]), num_workers=workers, progress=False)
    seen.clear()
    second.clear()
    list(gpuload.wrap(monai.data.DataLoader(dataset), device="cpu", cache_dir=tmp_path))
    assert max(seen) == most


def test_datasets_do_not_wait_for_each_others_steps():
    step = meeting(2)
    datasets = [gpuload.Dataset(ITEMS, gpuload.deterministic(step), device="cpu") for _ in range(2)]
    results = []
    threads = [threading.Thread(target=lambda d=dataset: results.append(d[0])) for dataset in datasets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 2


def test_a_mark_inside_monais_lambda_counts():
    calls = []
    step = M.Lambdad("image", gpuload.deterministic(lambda image: calls.append(1) or image))
    loader = gpuload.wrap(monai.data.DataLoader(monai.data.Dataset(ITEMS, step)), device="cpu", cache=True)
    list(loader), list(loader)
    assert len(calls) == len(ITEMS)


@pytest.mark.parametrize("on_class", [False, True])
def test_a_new_version_builds_the_disk_cache_again(tmp_path, on_class):
    def decoded(version):
        class Step:
            def __call__(self, item):
                return item

        mark = gpuload.deterministic(version=version)
        step = mark(Step)() if on_class else mark(Step())
        dataset = gpuload.CacheDataset(ITEMS, step, cache_dir=tmp_path, progress=False, device="cpu")
        list(gpuload.DataLoader(dataset))
        return dataset.cache.stats().decoded

    assert [decoded(1), decoded(1), decoded("2")] == [4, 1, 4]  # one sample is always built, and compared
    with pytest.raises(TypeError, match="version"):
        gpuload.deterministic(abs, version=[1])


UP, CROP = M.EnsureTyped("image", device="cuda", track_meta=False), M.RandSpatialCropSamplesd("image", 4, 2)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("place", "steps"),
    [
        ("cpu", lambda: [CROP]),
        ("cuda", lambda: [CROP]),
        ("cuda", lambda: [M.ScaleIntensityd("image"), CROP]),
        ("cpu", lambda: [UP, CROP, M.CastToTyped("image"), M.ToTensord("image")]),
        ("cpu", lambda: [UP, CROP, M.ToDeviced("image", "cpu")]),
        ("cpu", lambda: [CROP, M.RandAffined("image", prob=1, rotate_range=0.2, device=torch.device("cuda"))]),
    ],
)
def test_a_python_step_gets_the_device_that_monai_gave_it(place, steps):
    seen = []
    recipe = M.Compose([*steps(), lambda item: seen.append(item["image"].device.type) or item])
    items = [{"image": item["image"].to(place)} for item in ITEMS]
    loader = monai.data.DataLoader(monai.data.Dataset(items, recipe), batch_size=2)
    list(loader)
    theirs, seen[:] = seen[:], []
    list(gpuload.wrap(loader, cache=True))
    assert seen == theirs


@pytest.mark.cuda
def test_batches_reach_a_python_step_without_a_wait_for_the_training_stream(gpu):
    storages = []

    def step(item):
        storages.append(item["image"].untyped_storage().data_ptr())
        time.sleep(0)
        return item | {"image": float(item["image"].sum())}

    recipe = M.Compose([M.RandSpatialCropSamplesd("image", (6, 5), 3), step])
    loader = gpuload.wrap(monai.data.DataLoader(monai.data.Dataset(ITEMS, recipe)), cache=True)
    list(loader)
    storages.clear()
    with gpu.never_waiting():
        sums = [batch["image"] for batch in loader]
    assert_same(torch.cat(sums)[::3].float(), torch.stack([item["image"].sum() for item in ITEMS]), 1e-6)
    assert len(set(storages[:3])) == 1  # the crops of a batch came in one copy
