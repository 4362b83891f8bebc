"""Tensors on the GPU as arguments, and the GPU as torch's default device, change no result."""

from contextlib import contextmanager

import monai
import numpy as np
import pytest
import torch
from monai import transforms as M

import gpuload
from gpuload import transforms as T
from tests.backend.loading import BOTH, TIERS, light_steps, loader_of, trained_on
from tests.support import assert_identical, assert_same, volume

pytestmark = pytest.mark.cuda

IMAGE = volume((2, 6, 6, 6))
MASK = (IMAGE[:1] > 0.5).astype(np.float32)
SHIFT = np.eye(4) + np.eye(4, k=3)

# `t` makes a tensor. Each case gives the transform, and then the further arguments of its call.
CASES = {
    "numbers": lambda t: [T.ScaleIntensityRange(t(-1.0), t(2.0), 0, t(4))],
    "offset": lambda t: [T.ShiftIntensity(t(0.5))],
    "offset in the call": lambda t: [T.ShiftIntensity(0), t(0.5)],
    "threshold": lambda t: [T.ThresholdIntensity(t(0.5))],
    "pair of tensors": lambda t: [T.RandShiftIntensity((t(0.1), t(0.2)), prob=t(1.0))],
    "per channel": lambda t: [T.NormalizeIntensity(t([0.1, 0.2]), t([1.0, 2.0]), channel_wise=True)],
    "list per channel": lambda t: [T.NormalizeIntensity([t(0.1), t(0.2)], [t(1.0), t(2.0)], channel_wise=True)],
    "mask": lambda t: [T.MaskIntensity(t(MASK))],
    "mask in the call": lambda t: [T.MaskIntensity(), t(MASK)],
    "histogram's mask": lambda t: [T.HistogramNormalize(mask=t(IMAGE > 0))],
    "sigma": lambda t: [T.GaussianSmooth(t([1.0, 0.5, 0.5]))],
    "matrix": lambda t: [T.Affine(affine=t(SHIFT), image_only=True)],
    "parameters": lambda t: [T.Affine(translate_params=t([1.0, 0, 0]), image_only=True)],
    "centre": lambda t: [T.SpatialCrop(roi_center=t([3, 3, 3]), roi_size=t([4, 4, 4]))],
    "corners": lambda t: [T.SpatialCrop(roi_start=t([0, 1, 0]), roi_end=t([4, 4, 4]))],
    "size": lambda t: [T.CenterSpatialCrop(t([4, 4, 2]))],
    "pixdim": lambda t: [T.Spacing(t([2.0, 2.0, 2.0]))],
    "label": lambda t: [T.RandCropByPosNegLabel(4, t(MASK))],
    "indices": lambda t: [T.RandCropByPosNegLabel(4, t(MASK), fg_indices=t([100, 200]), bg_indices=t([150]))],
    "class indices": lambda t: [T.RandCropByLabelClasses(4, label=t(MASK), indices=[t([100, 200]), t([150])])],
    "weights": lambda t: [T.RandWeightedCrop(4, weight_map=t(MASK))],
}


def result_of(case, make, place):
    torch.manual_seed(0)
    transform, *arguments = case(make)
    result = transform(torch.from_numpy(IMAGE).to(place), *arguments)
    result = result[0] if isinstance(result, list) else result
    assert result.device.type == place
    return result


@pytest.mark.parametrize("case", CASES)
def test_an_argument_may_be_a_tensor_on_the_gpu(case):
    wanted = result_of(CASES[case], lambda value: value, "cuda")
    assert_same(result_of(CASES[case], lambda value: torch.tensor(np.array(value), device="cuda"), "cuda"), wanted)


def test_a_mask_on_the_gpu_serves_an_image_on_the_cpu():
    assert_same(result_of(CASES["mask"], lambda value: torch.tensor(value, device="cuda"), "cpu"), IMAGE * MASK)


def test_a_wrapped_recipe_may_hold_tensors_on_the_gpu(files, tmp_path):
    def batches(make):
        normalize = M.NormalizeIntensityd("image", make([0.25]), make([2.0]), channel_wise=True)
        steps = M.Compose([*light_steps(M)[:2], normalize, M.CenterSpatialCropd(BOTH, 8)])
        wrapped = gpuload.wrap(
            monai.data.DataLoader(monai.data.Dataset(files, steps), batch_size=2), cache_dir=tmp_path
        )
        assert wrapped.plan.fallbacks == []
        return [batch["image"] for batch in wrapped]

    assert_identical(batches(lambda values: torch.tensor(values, device="cuda")), batches(np.array))


@contextmanager
def gpu_as_default():
    torch.set_default_device("cuda")
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.parametrize("tier", TIERS)
def test_the_gpu_as_default_device_changes_no_batch(files, tmp_path, tier):
    wanted = trained_on(loader_of(files, tier, tmp_path), 2)
    with gpu_as_default():
        assert_identical(trained_on(loader_of(files, tier, tmp_path), 2), wanted)


@pytest.mark.parametrize("case", CASES)
def test_nor_any_transforms_result(case):
    wanted = result_of(CASES[case], lambda value: value, "cuda")
    with gpu_as_default():
        assert_same(result_of(CASES[case], lambda value: value, "cuda"), wanted)


def test_nor_a_wrapped_batch(files):
    steps = [M.LoadImaged(BOTH, image_only=False, ensure_channel_first=True), M.SpatialPadd(BOTH, 24, value=1)]
    recipe = M.Compose([*steps, M.RandAffined(BOTH, 8, 1, 0.2)])
    theirs = monai.data.DataLoader(monai.data.Dataset(files, recipe), batch_size=2)

    def first_batch():
        batch = next(iter(gpuload.wrap(theirs, seed=0)))
        assert batch["image"].affine.is_cpu and batch["image_meta_dict"]["affine"].shape == (2, 4, 4)
        return [batch["image"], batch["image"].affine, batch["image_meta_dict"]["affine"]]

    wanted = first_batch()
    with gpu_as_default():
        assert_identical(first_batch(), wanted)


def test_nor_does_it_make_planning_wait(gpu, files):
    steps = [*light_steps(), T.SpatialPadd(BOTH, 10, value=1)]
    loader = gpuload.DataLoader(gpuload.CacheDataset(files, steps, progress=False), 2)
    with gpu_as_default():
        loader.cache.fill()
        with gpu.never_waiting():
            trained_on(loader, 2)
