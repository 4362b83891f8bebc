import monai.transforms as M
import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, save_nifti, volume

AFFINE = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1]])


def scaled_nifti(path, array, slope, intercept):
    image = nibabel.Nifti1Image(array, AFFINE)
    image.header.set_slope_inter(slope, intercept)
    nibabel.save(image, path)
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for name, shape in (("grey", (5, 7)), ("colour", (5, 7, 3))):
        Image.fromarray(volume(shape, dtype=np.uint8)).save(folder / f"{name}.png")
    scan = save_nifti(folder / "scan.nii.gz", volume((5, 6, 7), dtype=np.int16), AFFINE)
    return {
        "scan": scan,
        "series": save_nifti(folder / "series.nii", volume((5, 6, 7, 2), dtype=np.float64), AFFINE),
        "scaled": scaled_nifti(folder / "scaled.nii", volume((5, 6, 7), dtype=np.int16), 0.37, -1024.1),
        "list": (scan, save_nifti(folder / "other.nii", volume((5, 6, 7), 1, np.int16), AFFINE)),
        "grey": str(folder / "grey.png"),
        "colour": str(folder / "colour.png"),
    }


@pytest.mark.parametrize("kind", ["scan", "series", "scaled", "list", "grey", "colour"])
@pytest.mark.parametrize("channel_first", [False, True])
def test_files_load_as_in_monai(device, files, kind, channel_first):
    ours, theirs = (
        of.Compose([of.LoadImaged("image"), of.EnsureChannelFirstd("image")][: 1 + channel_first]) for of in (T, M)
    )
    ours, theirs = apply(ours, {"image": files[kind]}, device)["image"], theirs({"image": files[kind]})["image"]
    assert_same(ours, theirs)
    if kind not in ("grey", "colour"):
        assert_same(ours.affine, theirs.affine, 1e-7)


@pytest.mark.parametrize("dtype", [None, np.uint8, torch.float64])
def test_the_type_can_be_chosen(files, dtype):
    assert_same(T.LoadImage(dtype=dtype)(files["scan"]), M.LoadImage(dtype=dtype)(files["scan"]))


def test_the_dict_of_metadata(files):
    ours, theirs = (of.LoadImaged("image", image_only=False)({"image": files["scan"]}) for of in (T, M))
    assert list(ours) == list(theirs)
    for name, value in ours["image_meta_dict"].items():
        np.testing.assert_array_equal(value, theirs["image_meta_dict"][name])


def test_a_tuple_keeps_its_class_number(device, files):
    image, label = apply(
        T.Compose([T.LoadImage(), T.ScaleIntensity(), T.EnsureChannelFirst()]), (files["grey"], 3), device
    )
    assert_same(image, M.ScaleIntensity()(M.LoadImage()(files["grey"]))[None], 1e-6)
    assert label == 3


def test_the_names_of_older_tutorials(device, files):
    expected = M.LoadImage(ensure_channel_first=True)(files["scan"])
    item = apply(T.Compose([T.LoadNiftid("image"), T.AddChanneld("image")]), {"image": files["scan"]}, device)
    assert_same(item["image"], expected)
    assert_same(item["image_meta_dict"]["affine"], AFFINE)
    assert_same(apply(T.Compose([T.LoadNifti(image_only=True), T.AddChannel()]), files["scan"], device), expected)
    image, meta = T.LoadNifti()(files["scan"])
    assert_same(image, expected[0])
    assert meta["filename_or_obj"] == files["scan"]


@pytest.mark.parametrize("channel_dim", ["no_channel", 0, 1, -1])
def test_a_bare_array_says_where_its_channels_are(device, channel_dim):
    image = volume((4, 5, 6))
    ours, theirs = (of.EnsureChannelFirst(channel_dim=channel_dim) for of in (T, M))
    assert_same(apply(ours, image, device), theirs(torch.tensor(image)))


def test_a_bare_array_that_does_not_say_is_an_error_or_a_warning():
    with pytest.raises(gpuload.DataError, match="channel_dim"):
        T.EnsureChannelFirst()(volume((4, 5, 6)))
    with pytest.warns(UserWarning, match="channel_dim"):
        assert T.EnsureChannelFirst(strict_check=False)(volume((4, 5, 6))).shape == (4, 5, 6)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_a_mask_scaled_to_almost_1_is_the_class_1(device, tmp_path, dtype):
    mask = volume((5, 6, 7)) > 1
    path = scaled_nifti(tmp_path / "mask.nii", (mask * 255).astype(np.uint8), 0.99998 / 255, 0)
    assert_same(apply(T.LoadImaged("label", dtype=dtype), {"label": path}, device)["label"], mask.astype(dtype))


@pytest.fixture
def spoiled(tmp_path):
    image = volume((5, 6, 7))
    image[1, 2, 3:5] = np.nan
    return {"image": save_nifti(tmp_path / "spoiled.nii", image), "mask": np.isfinite(image)[None]}, image[None]


def recipe(*steps):
    return T.Compose([T.LoadImaged("image", ensure_channel_first=True), *steps])


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [T.RandFlipd("image", 0.5)],
        [T.ScaleIntensityRanged("image", 0, 1, 0, 1, clip=True)],
        [T.NormalizeIntensityd("image"), T.SignalFillEmptyd("image")],
        [T.RandFlipd("image", 0.5), T.GaussianSmoothd("image", 1), T.SignalFillEmptyd("image")],
        [T.RandFlipd("image", 0.5), T.SignalFillEmptyd("mask")],
        [T.CastToTyped("image", np.int16)],
        [T.ClipIntensityPercentilesd("image", 1, 99)],
        [T.AsDiscreted("image", argmax=True)],
        [T.Lambdad("image", torch.neg)],
        [T.CopyItemsd("image", 1, "copy"), T.SignalFillEmptyd("image")],
    ],
    ids=lambda steps: "-".join(step.name for step in steps),
)
def test_nan_never_reaches_a_batch(spoiled, steps):
    with pytest.raises(gpuload.DataError, match=r"(?s)spoiled\.nii.*2 of its voxels are NaN.*SignalFillEmptyd"):
        draws(recipe(*steps), spoiled[0], "cpu", 2)


@pytest.mark.parametrize("in_tail", [False, True])
@pytest.mark.parametrize(
    "mend",
    [
        T.SignalFillEmptyd("image"),
        T.ThresholdIntensityd("image", -5),
        T.MaskIntensityd("image", mask_key="mask"),
        T.Lambdad("image", torch.nan_to_num),
    ],
    ids=lambda step: step.name,
)
def test_nan_may_be_removed_before_it_spreads(device, spoiled, mend, in_tail):
    steps = [T.RandFlipd("image", 0.0)] * in_tail + [mend, T.NormalizeIntensityd("image")]
    batch = draws(recipe(*steps), spoiled[0], device, 2)
    assert_same(numpy(batch["image"])[1], M.NormalizeIntensity()(np.nan_to_num(spoiled[1])), 1e-6)


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((6, 5, 4), lambda T: T.MaskIntensityd("image", mask_key="image")),
        ((6, 5, 4), lambda T: T.Lambdad("image", lambda scan: scan[:, :, 1])),
        ((6, 5, 4), lambda T: T.Compose([T.Flipd("image", 0), T.Lambdad("image", abs)])),
        ((6, 5, 4, 2), lambda T: T.Flipd("image", 0)),
        ((6, 5, 4, 2), lambda T: T.Transposed("image", (1, 0, 2, 3))),
    ],
)
def test_the_channel_axis_is_still_found_after_other_steps(device, tmp_path, shape, step):
    item = {"image": save_nifti(tmp_path / "scan.nii", volume(shape))}
    ours, theirs = ([X.LoadImaged("image"), step(X), X.EnsureChannelFirstd("image")] for X in (T, M))
    assert_same(apply(T.Compose([*ours, ours[-1]]), item, device)["image"], M.Compose(theirs)(item)["image"])
