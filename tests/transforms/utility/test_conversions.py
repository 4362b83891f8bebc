"""ToNumpy, SplitDim and the other small utilities, against MONAI's."""

import monai.data
import monai.transforms as M
import numpy as np
import pytest
import torch
from monai.apps.auto3dseg.transforms import EnsureSameShaped

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, meta_tensor, save_nifti, volume
from tests.wrapping import assert_alike, form_of

AFFINE = np.diag([-2.0, 3.0, 4.0, 1.0])
BOTH = ("image", "label")


@pytest.fixture
def files(tmp_path):
    def scan(name, shape, seed):
        return save_nifti(tmp_path / f"{name}{seed}.nii", volume(shape, seed), AFFINE)

    return [
        {"image": scan("i", (4, 5, 6, 2), i), "label": scan("l", (4, 5, 6), i), "id": i, "age": 0.1} for i in (0, 1)
    ]


def both_ways(files, *steps):
    """MONAI's batches and those under wrap, which must have needed no fallback."""
    recipe = M.Compose([M.LoadImaged(BOTH, ensure_channel_first=True), *steps])
    loader = monai.data.DataLoader(monai.data.Dataset(files, recipe), batch_size=2)
    wrapped = gpuload.wrap(loader, device="cpu")
    assert wrapped.plan.fallbacks == [] and "tail" in str(wrapped.plan)
    return next(iter(wrapped)), next(iter(loader))


@pytest.mark.parametrize(
    "step",
    [
        M.ToNumpyd(["image", "id", "age"]),
        M.ToNumpyd(["label", "age"], np.float16),
        M.RandIdentity(),
        M.SplitDimd("image"),
        M.SplitDimd("image", ["t1", "t2"], keepdim=False),
        M.SplitDimd("label", dim=1),
        M.SplitDimd(BOTH, dim=-1, list_output=True),
        M.SplitDimd(BOTH, dim=2, keepdim=False, update_meta=False, list_output=True),
        M.SplitDimd("image", list_output=True),
    ],
    ids=lambda step: type(step).__name__,
)
def test_under_wrap_it_is_monais(files, step):
    ours, theirs = both_ways(files, step)
    assert_alike(ours, theirs)


def test_keys_can_be_split_after_crops(files):
    assert_alike(*both_ways(files, M.RandSpatialCropSamplesd(BOTH, (4, 5, 6), 2), M.SplitDimd("image")))


@pytest.mark.parametrize("data_type", ["tensor", "numpy"])
def test_metadata_moves_into_dicts(files, data_type):
    ours, theirs = both_ways(files, M.Flipd(BOTH, 0), M.FromMetaTensord("image", data_type))
    assert list(ours) == list(theirs)
    for key in BOTH:
        assert_alike(ours[key], theirs[key])
    for name in ("affine", "filename_or_obj", "original_affine"):
        assert_alike(ours["image_meta_dict"][name], theirs["image_meta_dict"][name])
    assert [entry["class"] for entry in ours["image_transforms"]] == [e["class"] for e in theirs["image_transforms"]]


def test_metadata_comes_back_and_can_be_inverted(files):
    steps = M.Flipd(BOTH, 0), M.FromMetaTensord(BOTH), M.ToMetaTensord(BOTH), M.Orientationd(BOTH, "RPS")
    ours, theirs = both_ways(files, *steps)
    assert_alike(ours, theirs)
    restored = M.Compose(steps).inverse(monai.data.decollate_batch(ours)[0])
    assert_alike(restored["image"], M.LoadImage(ensure_channel_first=True)(files[0]["image"]))


def test_gpuloads_own_pair_keeps_the_affine_and_follows_an_edit():
    item = T.FromMetaTensord("a")({"a": meta_tensor(volume((1, 3, 4, 5)), AFFINE)})
    assert not hasattr(item["a"], "affine")
    assert_same(item["a_meta_dict"]["affine"], AFFINE)
    item["a_meta_dict"]["affine"][0, 3] = 7
    back = T.ToMetaTensord("a")(item)
    assert list(back) == ["a"] and back["a"].affine[0].tolist() == [-2, 0, 0, 7]


@pytest.mark.parametrize("drop", [M.ToNumpyd(BOTH), M.EnsureTyped(BOTH, track_meta=False)])
def test_an_affine_that_was_dropped_is_not_gone_by(files, drop):
    recipe = M.Compose([M.LoadImaged(BOTH, ensure_channel_first=True), drop, M.Orientationd(BOTH, "RAS")])
    loader = monai.data.DataLoader(monai.data.Dataset(files, recipe))
    assert_alike(list(gpuload.wrap(loader, device="cpu")), list(loader))


@pytest.mark.parametrize("dim", [0, 2, -1])
def test_the_array_form_gives_a_list(device, dim):
    image = meta_tensor(volume((2, 3, 4, 2)), AFFINE)
    for ours, theirs in zip(apply(T.SplitDim(dim), image, device), M.SplitDim(dim)(image), strict=True):
        assert_same(ours, theirs)
        assert_same(ours.affine, theirs.affine)


def test_rand_identity_ends_caching():
    dataset = gpuload.CacheDataset([volume((1, 2, 3))], [T.Flip(0), T.RandIdentity(), T.Flip(1)], device="cpu")
    assert [placed.step.name for placed in dataset.cache.split.tail] == ["RandIdentity", "Flip"]


def test_a_label_of_nearly_the_images_size_is_resized(files, tmp_path):
    files[1]["label"] = save_nifti(tmp_path / "off.nii", volume((6, 4, 9), dtype=np.uint8), AFFINE)
    with pytest.warns(UserWarning, match=r"off\.nii.*so it is resized"):
        ours, theirs = both_ways(files, M.CastToTyped("label", torch.uint8), EnsureSameShaped())
    assert form_of(ours) == form_of(theirs)
    assert_alike(ours, theirs)
    with pytest.raises(gpuload.DataError, match=r"off\.nii.*\[6, 4, 9\] is not \[4, 5, 6\]"):
        T.Compose([T.LoadImaged(BOTH, ensure_channel_first=True), T.EnsureSameShaped(allowed_shape_difference=2)])(
            files[1]
        )
