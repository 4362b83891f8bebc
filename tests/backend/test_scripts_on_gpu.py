"""Scripts that already use the GPU in their own way keep running, and the loader leaves them its memory."""

import gc
import time
from collections import OrderedDict

import monai
import numpy as np
import pytest
import torch
from monai import transforms as M

import gpuload
from gpuload import transforms as T
from tests.backend.loading import BOTH, TIERS, light_steps, loader_of, trained_on
from tests.support import assert_same, volume

pytestmark = pytest.mark.cuda

MIB = 1 << 20
LOAD = M.LoadImaged(BOTH, ensure_channel_first=True)
CROP = M.RandSpatialCropd(BOTH, 8, random_center=False)  # it ends the cached steps, and always gives the same patch


def times_two_on_gpu(sample):
    return {**sample, "image": sample["image"] * torch.full((1,), 2.0, device="cuda")}


def in_numpy(sample):
    return {**sample, "image": torch.from_numpy(np.sort(sample["image"].numpy()))}


def upload():
    return M.EnsureTyped(BOTH, device="cuda", track_meta=False)


def warp_on_gpu():
    return M.RandAffined(BOTH, (8, 8, 8), 1, device=torch.device("cuda"))


# The steps after loading. The last one raises unless its image is where MONAI would have it.
RECIPES = {
    "EnsureTyped": lambda: [upload(), CROP, times_two_on_gpu],
    "ToDeviced": lambda: [M.ToDeviced(BOTH, "cuda"), CROP, times_two_on_gpu],
    "casts": lambda: [upload(), CROP, M.CastToTyped(BOTH), M.ToTensord(BOTH), M.EnsureTyped(BOTH), times_two_on_gpu],
    "joined": lambda: [upload(), CROP, M.ConcatItemsd(BOTH, "image"), times_two_on_gpu],
    "a warp with a device": lambda: [CROP, warp_on_gpu(), in_numpy],
    "and back": lambda: [upload(), CROP, M.ToDeviced(BOTH, "cpu"), in_numpy],
    "never moved": lambda: [CROP, in_numpy],
}


def assert_wrap_keeps_the_images(data, steps, cache_rate, **options):
    dataset = monai.data.CacheDataset(data, M.Compose(steps), cache_rate=cache_rate, progress=False, copy_cache=False)
    theirs = monai.data.DataLoader(dataset, batch_size=2, **options)
    wrapped = gpuload.wrap(theirs, vram_budget="1GB")
    for wanted, ours in zip(theirs, wrapped, strict=True):
        assert ours["image"].is_cuda
        assert_same(ours["image"], wanted["image"], 1e-5)
    stats = wrapped.cache.stats()
    assert stats.vram_items + stats.host_items == len(data)


@pytest.mark.parametrize("cache_rate", [0, 1])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_gets_its_image_where_monai_had_it(files, recipe, cache_rate):
    assert_wrap_keeps_the_images(files[:2], [LOAD, *RECIPES[recipe]()], cache_rate)


@pytest.mark.parametrize("cache_rate", [0, 1])
def test_a_data_list_of_tensors_on_the_gpu(cache_rate):
    data = [{key: torch.from_numpy(volume((1, 9, 9, 9), seed)).cuda() for key in BOTH} for seed in range(2)]
    assert_wrap_keeps_the_images(data, [M.Flipd("image", 1), CROP, times_two_on_gpu], cache_rate)


def test_monais_fastest_set_up_has_its_cache_and_its_indices_on_the_gpu(files):
    indices = {"fg_indices_key": "label_fg_indices", "bg_indices_key": "label_bg_indices"}
    crop = M.RandCropByPosNegLabeld(BOTH, "label", (8, 8, 8), neg=0, num_samples=2, **indices)
    steps = M.Compose([LOAD, upload(), M.FgBgToIndicesd("label"), crop, warp_on_gpu()])
    dataset = monai.data.CacheDataset(files[:2], steps, progress=False, copy_cache=False)
    wrapped = gpuload.wrap(monai.data.ThreadDataLoader(dataset, batch_size=2))
    [batch] = wrapped
    assert wrapped.plan.fallbacks == [] and batch["image"].is_cuda
    assert batch["label"][:, 0, 4, 4, 4].round().tolist() == [1] * 4


def test_a_collate_fn_gets_its_images_where_monai_had_them(files):
    def collate(samples):
        return times_two_on_gpu({"image": torch.stack([sample["image"] for sample in samples])})

    assert_wrap_keeps_the_images(files[:2], [LOAD, upload(), CROP], 0, collate_fn=collate)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_batches_that_are_passed_through_reach_the_gpu(kind):
    theirs = torch.utils.data.DataLoader([kind(image=torch.rand(1, 4, 4))] * 4, 2)
    batch = next(iter(gpuload.wrap(theirs, cache=False)))
    assert type(batch) is kind and batch["image"].is_cuda


@pytest.mark.parametrize("parts", [1, 2])
def test_meta_dicts_cost_no_wait(gpu, files, parts):
    steps = [M.LoadImaged(BOTH, image_only=False, ensure_channel_first=True), CROP, M.Flipd(BOTH, 1)]
    datasets = [monai.data.Dataset(files[:3], M.Compose(steps[: 2 + part])) for part in range(parts)]
    dataset = torch.utils.data.ConcatDataset(datasets) if parts > 1 else datasets[0]
    wrapped = gpuload.wrap(monai.data.DataLoader(dataset, batch_size=2), vram_budget="1GB")
    trained_on(wrapped, 1)
    with gpu.never_waiting():
        for batch in wrapped:
            assert (batch["image"] * 1).is_cuda and batch["image"].affine.is_cpu
            assert batch["image_meta_dict"]["affine"].is_cpu


def test_a_cached_step_reads_a_tensor_only_after_the_script_has_written_it(files):
    gain = torch.ones(1, device="cuda")
    step = gpuload.deterministic(lambda sample: {**sample, "image": sample["image"].cuda().sort().values * gain})
    steps = [*light_steps()[:2], T.CenterSpatialCropd(BOTH, 8), step]
    [before] = trained_on(gpuload.DataLoader(gpuload.Dataset(files[:2], steps), 2), 1)
    loader = gpuload.DataLoader(gpuload.Dataset(files[:2], steps), 2)
    gain.mul_(2)
    assert_same(trained_on(loader, 1)[0], 2 * before)


@pytest.mark.parametrize("tier", [*TIERS, "wrapped"])
def test_a_dropped_loader_leaves_no_vram_to_the_garbage_collector(gpu, files, tmp_path, tier):
    """A forked worker's collector would free it, and torch would call CUDA for that."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    gc.disable()
    try:
        theirs = monai.data.DataLoader(monai.data.Dataset(files, M.Compose(light_steps(M))), batch_size=2)
        loader = gpuload.wrap(theirs) if tier == "wrapped" else loader_of(files, tier, tmp_path)
        trained_on(loader, 2)
        next(iter(loader))
        del loader
        deadline = time.monotonic() + 30  # its threads end by themselves
        while torch.cuda.memory_allocated() > before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert torch.cuda.memory_allocated() <= before
    finally:
        gc.enable()


def test_samples_that_are_built_ahead_leave_room_for_a_model_that_comes_later(gpu):
    image = volume((1, 512, 512))  # 1 MiB
    gpu.leave_free(60 * MIB)
    dataset = gpuload.Dataset([{"image": image}] * 48, T.RandSpatialCropd("image", 8))
    batches = iter(gpuload.DataLoader(dataset, 2, num_workers=32))
    next(batches)
    time.sleep(1)  # a first step, during which the loader works ahead
    model = torch.empty(36 * MIB, dtype=torch.uint8, device="cuda")
    assert len(list(batches)) == 23 and model.is_cuda
