"""MONAI's Invertd, with the user's own objects, on what gpuload made."""

import copy
import pickle

import monai.transforms as M
import numpy as np
import pytest
import torch
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, decollate_batch, set_track_meta
from monai.inferers import sliding_window_inference
from monai.utils import first

import gpuload
from tests.support import write_scans
from tests.wrapping import BOTH, assert_alike, head

SURE = {"prob": 1.0}
ANGLES = {f"range_{axis}": (angle, angle) for axis, angle in zip("xyz", (0.2, -0.1, 0.3), strict=True)}
# Random steps draw from ranges of one value, so that both libraries do the same.
STEPS = {
    "foreground": lambda: [M.CropForegroundd(BOTH, "label", margin=4, k_divisible=4)],
    "pads": lambda: [M.SpatialPadd(BOTH, (25, 8, 22)), M.BorderPadd(BOTH, (1, 2, 3)), M.DivisiblePadd(BOTH, 8)],
    "crops": lambda: [M.CenterSpatialCropd(BOTH, (15, 14, 13)), M.SpatialCropd(BOTH, None, None, (1, 2, 3), (9, 9, 9))],
    "pad or crop": lambda: [M.ResizeWithPadOrCropd(BOTH, (27, 11, 14))],
    "resize": lambda: [M.Resized(BOTH, (11, 25, 9), mode="trilinear")],
    "turns": lambda: [M.Flipd(BOTH, 1), M.Rotate90d(BOTH, 3, (0, 2)), M.Orientationd(BOTH, "SLP")],
    "rotate": lambda: [M.Rotated(BOTH, (0.2, 0.1, -0.3), keep_size=False)],
    "zoom in": lambda: [M.Zoomd(BOTH, 1.33, mode="trilinear")],
    "zoom out": lambda: [M.Zoomd(BOTH, 0.72, mode="trilinear", align_corners=True)],
    "zoom by area": lambda: [M.Zoomd(BOTH, 0.72)],
    "affine": lambda: [M.Affined(BOTH, (0.1, 0.2, 0.3), translate_params=(1, 2, 0), spatial_size=(12, 13, 14))],
    "statistics": lambda: [
        M.NormalizeIntensityd(BOTH, nonzero=True, channel_wise=True),
        M.NormalizeIntensityd(BOTH, 2, 3),
    ],
    "match": lambda: [M.Spacingd("label", 1.37), M.ResampleToMatchd("image", "label")],
    "same spacing": lambda: [M.Spacingd(BOTH, (1.0, 1.013, 1.171))],
    "random turns": lambda: [M.RandFlipd(BOTH, 1, 2), M.RandFlipd(BOTH, 0), M.RandRotate90d(BOTH, 1, max_k=1)],
    "random rotate": lambda: [M.RandRotated(BOTH, **ANGLES, **SURE), M.RandRotated(BOTH, 1, prob=0)],
    "random zoom": lambda: [M.RandZoomd(BOTH, 1, 1.2, 1.2, mode="trilinear"), M.RandZoomd(BOTH, 0)],
    "random affine": lambda: [
        M.RandAffined(BOTH, (12, 13, 14), rotate_range=[(0.2, 0.2)], **SURE),
        M.RandAffined(BOTH, prob=0, rotate_range=1),
    ],
    "random crop": lambda: [M.RandSpatialCropd(BOTH, (8, 9, 10), random_center=False)],
    "choices": lambda: [M.OneOf([M.Flipd("image", i) for i in (0, 1)], (0, 1)), M.RandomOrder(M.Flipd("image", 2))],
    "nested": lambda: [M.Compose([M.Flipd(BOTH, 0), M.Compose([M.SpatialPadd(BOTH, 24)])])],
    "fused": lambda: [M.Lambdad("image", lambda x: 2 * x), M.Flipd(BOTH, 0), M.SpatialPadd(BOTH, 24, mode="mean")],
    "fallbacks": lambda: [
        M.Lambdad("image", lambda x: x.cumsum(1)),
        M.Flipd(BOTH, 0),
        M.SpatialPadd(BOTH, 24, mode="mean", stat_length=2),
    ],
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 2)


def inverted(batch, recipe, nearest=False, key="image"):
    batch["pred"] = sliding_window_inference(batch[key], (8, 8, 8), 4, lambda patches: 2 * patches, overlap=0)
    invert = M.Invertd("pred", recipe, orig_keys=key, nearest_interp=nearest)
    return [invert(item)["pred"] for item in decollate_batch(batch)]


@pytest.mark.parametrize("name", STEPS)
def test_the_inverse_is_monais(files, name):
    recipe = M.Compose([*head(), *STEPS[name]()])
    loader = DataLoader(Dataset(files[:1], recipe))
    wrapped = gpuload.wrap(loader, output_device="cpu")
    assert bool(wrapped.plan.fallbacks) == (name == "fallbacks")
    ours, theirs = first(wrapped), first(loader)
    assert_alike(ours, theirs)
    classes = [[operation["class"] for operation in batch["image"].applied_operations[0]] for batch in (ours, theirs)]
    assert classes[0] == classes[1]
    assert_alike(inverted(ours, recipe), inverted(theirs, recipe))


@pytest.mark.parametrize("cache_rate", [0, 1])
def test_the_inverse_through_monais_cache_and_a_cached_step_of_your_own(files, cache_rate):
    steps = head()
    recipe = M.Compose([*steps[:3], M.Lambdad("image", torch.abs), *steps[3:], M.RandFlipd(BOTH, 1, 0)])
    loader = DataLoader(CacheDataset(files, recipe, cache_rate=cache_rate, progress=False))
    for ours, theirs in zip(gpuload.wrap(loader, host_budget="1GB", output_device="cpu"), loader, strict=True):
        assert_alike(inverted(ours, recipe, nearest=True), inverted(theirs, recipe, nearest=True))


def test_real_draws_are_undone(files):
    flips = [M.RandFlipd("image", 0.5, 0), M.RandAxisFlipd("image", 0.5), M.RandRotate90d("image", 0.5)]
    recipe = M.Compose(
        [*head()[:3], M.OneOf(flips), M.SomeOf([M.Flipd("image", axis) for axis in range(3)], num_transforms=2)]
    )
    scan = M.LoadImage(ensure_channel_first=True)(files[0]["image"])
    wrapped = gpuload.wrap(DataLoader(Dataset(files[:1] * 12, recipe)), seed=0, output_device="cpu")
    assert not wrapped.plan.fallbacks
    for batch in wrapped:
        assert_alike(inverted(batch, recipe), [2 * scan])


def test_a_copied_key_has_the_operations_of_its_source(files):
    recipe = M.Compose([*head(), M.CopyItemsd("image", names="twin"), M.Flipd("twin", 0)])
    loader = DataLoader(Dataset(files, recipe))
    ours, theirs = first(gpuload.wrap(loader, output_device="cpu")), first(loader)
    names = [[operation["class"] for operation in batch["twin"].applied_operations[0]] for batch in (ours, theirs)]
    assert names[0] == names[1]


def test_every_crop_has_its_own_affine_file_and_number(files):
    recipe = M.Compose(
        [*head()[:3], M.RandCropByPosNegLabeld(BOTH, "label", (6, 7, 8), num_samples=3), M.RandFlipd(BOTH, 0.5)]
    )
    batch = first(gpuload.wrap(DataLoader(Dataset(files, recipe), batch_size=2), output_device="cpu"))
    assert batch["image"].meta["patch_index"].tolist() == [0, 1, 2] * 2
    for crop in decollate_batch(batch):
        image = crop["image"]
        assert image.meta["filename_or_obj"] == files[crop["id"]]["image"]
        scan = gpuload.read(image.meta["filename_or_obj"])
        voxels = np.concatenate([np.indices(image.shape[1:]).reshape(3, -1), np.ones((1, image.numel()))])
        places = (np.linalg.solve(scan.affine, image.affine.numpy()) @ voxels).round().astype(int)[:3]
        np.testing.assert_array_equal(image.numpy().ravel(), scan.array[0][tuple(places)])


def test_meta_dicts_have_monais_fields(files):
    loader = DataLoader(Dataset(files, M.Compose([M.LoadImaged(BOTH, image_only=False), *head()[1:]])))
    ours, theirs = (first(each)["image_meta_dict"] for each in (gpuload.wrap(loader), loader))
    assert set(theirs) - set(ours) == {"as_closest_canonical"}
    assert ours["filename_or_obj"] == theirs["filename_or_obj"]
    for name in ("affine", "original_affine", "original_pixdim", "dim", "spatial_shape", "sform_code"):
        np.testing.assert_allclose(ours[name], theirs[name])


def test_metadata_copies_and_pickles_as_plain_containers(files):
    image = first(gpuload.wrap(DataLoader(Dataset(files, M.Compose(head())))))["image"]
    held = image.meta, image.applied_operations
    for meta, operations in (copy.deepcopy(held), pickle.loads(pickle.dumps(held))):
        assert (type(meta), type(operations), type(operations[0]), len(operations[0])) == (dict, list, list, 3)
    assert b"gpuload" not in pickle.dumps(image)
    fresh = first(gpuload.wrap(DataLoader(Dataset(files, M.Compose(head())))))["image"]
    assert {**fresh.meta}.keys() == image.meta.keys()
    assert len([] + fresh.applied_operations) == 1  # noqa: RUF005


@pytest.mark.parametrize("after", [[], [M.RandFlipd("image", 0)]], ids=["last", "before a flip"])
def test_plain_tensors_where_monai_gives_them(files, after):
    recipe = M.Compose([*head(), M.ToTensord("id"), M.EnsureTyped(BOTH, track_meta=False), *after])
    loader = DataLoader(Dataset(files, recipe))
    assert {key: type(value) for key, value in first(gpuload.wrap(loader)).items()} == {
        key: type(value) for key, value in first(loader).items()
    }
    assert not any(isinstance(value, MetaTensor) for value in first(gpuload.wrap(loader, meta=False)).values())
    set_track_meta(False)
    try:
        assert not any(isinstance(value, MetaTensor) for value in first(gpuload.wrap(loader)).values())
    finally:
        set_track_meta(True)
