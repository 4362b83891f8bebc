"""Every argument of every transform must arrive as it was given, or the step must fall back."""

import inspect
from contextlib import suppress
from itertools import product

import monai.transforms as M
import numpy as np
import pytest
import torch

import gpuload
from gpuload.interop.adapters import adopt
from gpuload.interop.monai.arguments import defaults_of
from tests.support import meta_tensor, volume

# A value for each name that is not MONAI's default.
UNUSUAL = dict(  # noqa: C408
    a_min=-3.0, a_max=7.0, b_min=0.25, b_max=2.0, minv=-2.0, maxv=3.0, lower=5.0, upper=90.0, min=1, max=9,
    prob=0.7, mean=0.3, std=0.4, offsets=(0.1, 0.3), factors=(0.2, 0.4), offset=0.6, threshold=0.3, cval=2.0,
    spatial_size=(5, 6, 7), roi_size=(4, 5, 6), num_samples=3, margin=2, k_divisible=3, spatial_border=2,
    spatial_axis=1, spatial_axes=(1, 2), max_k=2, k=3, axcodes="LPS", pixdim=[1.5, 2.0, 2.5], angle=(0.1, 0.2, 0.3),
    range_x=(-0.1, 0.2), range_y=(-0.2, 0.3), range_z=(-0.3, 0.4), min_zoom=(0.7,), max_zoom=(1.3,), zoom=1.2,
    sigma=0.7, sigma_range=(1, 2), magnitude_range=(3, 4), spacing=(4, 4), alpha=(5.0, 6.0), degree=2,
    coeff_range=(0.1, 0.2), zoom_range=(0.6, 0.7), num_control_points=(4, 6), num_bins=32, replacement=3.0,
    holes=2, max_holes=4, max_spatial_size=(6, 7, 8), fill_value=3.0, image_threshold=0.5, num_classes=3,
    orig_labels=[1, 2], target_labels=[5, 6], select_labels=(1, 2), repeats=2, et_label=3, radius=2, grid=(3, 2),
    num_cells=2, distort_limit=(-0.1, 0.2), rand_size=(2, 3, 4), pad=1, def_range=(-0.1, 0.3), field_mode="trilinear",
    mode="nearest", method="end", dtype=np.float64, ratios=[1, 2, 3], to_onehot=4,
    label_key="b", source_key="b", image_key="c", w_key="b", key_dst="b", mask_key="b", name="z", names=("z",),
    start_coord_key="from", end_coord_key="to", fg_postfix="_f", bg_postfix="_b", indices_postfix="_i",
    padding_mode="zeros", channel_dim=-1, device="cpu", downsample_mode="trilinear", upsample_mode="nearest",
)  # fmt: skip
for number, part in enumerate(("rotate", "shear", "translate", "scale"), 1):
    UNUSUAL[f"{part}_range"] = UNUSUAL[f"{part}_params"] = (0.1 * number, 0.2 * number, 0.3 * number)
for number, (blur, axis) in enumerate(product(("sigma", "sigma1", "sigma2"), "xyz")):
    UNUSUAL[f"{blur}_{axis}"] = (0.3, 0.4 + 0.1 * number)
FLAGS = (
    "allow_missing_keys allow_smaller argmax above channel_wise clip diagonal dropout_holes ensure_channel_first "
    "ensure_same_shape fixed_mean invert_image keep_size merge_channels nonzero overwriting preserve_range "
    "random_center relative retain_stats safe sample_std scale_extent strict_check warn wrap_sequence"
)
SPECIAL = {
    "AdjustContrast": {"gamma": 1.5},
    "RandAdjustContrast": {"gamma": (0.7, 1.5)},
    "RandRicianNoise": {"channel_wise": False},
    "ClipIntensityPercentiles": {"dtype": np.float32},
    "Affine": {"dtype": torch.float64},
    "StdShiftIntensity": {"factor": 0.3},
    "GaussianSharpen": {"alpha": 5.0},
    "GridDistortion": {"distort_steps": ((1.1, 0.9, 1.2),) * 3},
    "RandSmoothFieldAdjustContrast": {"gamma": (0.7, 1.5)},
    "RandSmoothFieldAdjustIntensity": {"gamma": (0.7, 1.5)},
    "GibbsNoise": {"alpha": 0.3},
    "RandGibbsNoise": {"alpha": (0.2, 0.3)},
    "KSpaceSpikeNoise": {"loc": (1, 2, 3), "k_intensity": 5.0},
    "RandKSpaceSpikeNoise": {"intensity_range": (4.0, 5.0)},
    "Transpose": {"indices": (0, 2, 1, 3)},
    "SpatialCrop": {"roi_size": None, "roi_slices": (slice(1, 4), slice(2, 5), slice(0, 3))},
    **{name: {"padding_mode": "constant"} for name in ("Zoom", "RandZoom")},
    **{name: {"mode": "edge"} for name in ("BorderPad", "CropForeground", "DivisiblePad", "SpatialPad")},
    "ResizeWithPadOrCrop": {"mode": "edge"},
}
NAMES = sorted(
    name
    for name in gpuload.transforms.__all__
    if inspect.isclass(kind := getattr(M, name, None)) and not issubclass(kind, M.Compose | M.Lambda | M.Lambdad)
)


def unusual_arguments(name):
    usual = defaults_of(getattr(M, name))
    values = UNUSUAL | {"keys": ("a",)} | {flag: not usual.get(flag) for flag in FLAGS.split()}
    values |= SPECIAL.get(name, SPECIAL.get(name[:-1], {}))
    return {argument: values[argument] for argument in usual if argument in values}


@pytest.mark.parametrize("name", NAMES)
def test_arguments_arrive_as_given_even_after_use(name):
    given = unusual_arguments(name)
    theirs = getattr(M, name)(**given)
    image = meta_tensor(volume((1, 9, 10, 11), dtype=np.int16) % 3)
    with suppress(Exception):  # drawing overwrites attributes, some of which have the names of arguments
        theirs(dict.fromkeys("abc", image) if "keys" in given else image)
    [step] = adopt([theirs]).transforms
    assert not step.fallback
    assert step.name == name
    if "device" in given and not name.startswith(("EnsureType", "To")):  # MONAI's warps leave the image where it is
        given["device"] = None
    for argument, value in given.items():
        assert step.arguments[argument] == value, argument


def test_each_key_keeps_its_own_arguments():
    theirs = M.Spacingd(["a", "b"], (1, 2, 3), mode=("bilinear", "nearest"), padding_mode=("zeros", "border"))
    steps = adopt([theirs]).transforms[0].steps
    assert [(s.mode, s.padding_mode) for s in steps.values()] == [("bilinear", "zeros"), ("nearest", "border")]


def test_what_is_stored_in_another_form():
    crop, pad, box = adopt(
        [
            M.RandCropByPosNegLabeld("a", "b", 4, pos=3, neg=1),
            M.SpatialPadd("a", 9, constant_values=2.5),
            M.SpatialCropd("a", roi_center=(5, 5, 5), roi_size=(4, 4, 2)),
        ]
    ).transforms
    assert crop.arguments["pos"] == 3 * crop.arguments["neg"]
    assert pad.arguments["constant_values"] == 2.5
    image = torch.rand(1, 9, 9, 9)
    assert torch.equal(box({"a": image})["a"], image[:, 3:7, 3:7, 4:6])


class RandFlipd(M.RandFlipd):
    """MONAI's name, and a subclass too."""


def replaced_method():
    step = M.RandFlipd("a")
    step.randomize = lambda data: None
    return step


def changed_inside():
    step = M.RandScaleIntensityd("a", 0.1, prob=1)
    step.scaler.prob = 0.5
    return step


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (RandFlipd("a"), "your own step"),
        (replaced_method(), "replaced"),
        (changed_inside(), "probability"),
        (M.RandImageFilterd("a", "mean", 3), "no such transform"),
        (M.Spacingd("a", 2, mode=3), "mode"),
        (M.SpatialPadd("a", 8, mode="empty"), "mode"),
        (M.SpatialPadd("a", 8, mode="reflect", reflect_type="odd"), "reflect_type"),
        (M.CropForegroundd("a", "a", select_fn=lambda image: image > 1), "select_fn"),
        (M.Lambdad("a", torch.sin), "your own function"),
        (M.LoadImaged("a", reader="NumpyReader"), "NumpyReader"),
        (M.LoadImaged("a", as_closest_canonical=True), "as_closest_canonical"),
        (M.LoadImaged("dicom", reverse_indexing=True), "reverse_indexing"),
        (M.AsDiscreted("class", to_onehot=3), "no image"),
        (M.OneOf([M.RandFlipd("a"), RandFlipd("a")]), "holds RandFlipd"),
        (M.Compose([M.Rotated("a", 1.0, align_corners=True)], lazy=True), "lazy"),
        (M.Compose([M.RandFlipd("a")], map_items=False), "map_items"),
    ],
)
def test_what_would_not_be_faithful_falls_back(step, reason):
    [kept] = adopt([step], [{"a": "scan.nii.gz", "dicom": "slice.dcm", "class": 2}]).transforms
    assert kept.function is step
    assert reason in kept.fallback
