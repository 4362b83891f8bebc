"""The workloads' transforms, each written once. `T` is `gpuload.transforms` or `monai.transforms`."""

import math

BOTH = ("image", "label")
MODES = ("bilinear", "nearest")
CT_PATCH = (96, 96, 96)
CT_PATCHES_PER_SCAN = 4
MRI_PATCH = (128, 128, 128)


def ct_head(T):
    return [
        T.LoadImaged(BOTH),
        T.EnsureChannelFirstd(BOTH),
        T.ScaleIntensityRanged("image", a_min=-57, a_max=164, b_min=0.0, b_max=1.0, clip=True),
        T.CropForegroundd(BOTH, source_key="image", allow_smaller=True),
        T.Orientationd(BOTH, axcodes="RAS"),
        T.Spacingd(BOTH, pixdim=(1.5, 1.5, 2.0), mode=MODES),
    ]


def ct_crop_tail(T, patch=CT_PATCH):
    crop = T.RandCropByPosNegLabeld(
        BOTH,
        label_key="label",
        spatial_size=patch,
        pos=1,
        neg=1,
        num_samples=CT_PATCHES_PER_SCAN,
        image_key="image",
        image_threshold=0,
    )
    return [crop, *_three_flips(T)]


def ct_augment_tail(T, patch=CT_PATCH):
    return [
        *ct_crop_tail(T, patch),
        T.RandAffined(
            BOTH,
            prob=1.0,
            rotate_range=(0.5,) * 3,
            scale_range=(0.2,) * 3,
            mode=MODES,
            padding_mode="zeros",
        ),
        *_scale_and_shift(T),
        T.RandGaussianNoised("image", prob=0.5, std=0.1),
    ]


def mri_head(T):
    return [
        T.LoadImaged(BOTH),
        T.EnsureChannelFirstd("image"),
        T.EnsureTyped(BOTH),
        T.MapLabelValued("label", orig_labels=[1, 2, 3], target_labels=[2, 4, 1]),
        T.ConvertToMultiChannelBasedOnBratsClassesd("label"),
        T.CastToTyped("label", dtype="float32"),
        T.Orientationd(BOTH, axcodes="RAS"),
        T.Spacingd(BOTH, pixdim=(1.0, 1.0, 1.0), mode=MODES),
    ]


def mri_tail(T):
    return [
        T.RandSpatialCropd(BOTH, roi_size=MRI_PATCH, random_size=False),
        *_three_flips(T),
        T.NormalizeIntensityd("image", nonzero=True, channel_wise=True),
        *_scale_and_shift(T),
    ]


def pictures_head(T):
    return [T.LoadImaged("image"), T.EnsureChannelFirstd("image"), T.ScaleIntensityd("image")]


def pictures_tail(T):
    return [
        T.RandRotated("image", range_x=math.pi / 12, prob=0.5, keep_size=True),
        T.RandFlipd("image", spatial_axis=0, prob=0.5),
        T.RandZoomd("image", min_zoom=0.9, max_zoom=1.1, prob=0.5),
    ]


def _three_flips(T):
    return [T.RandFlipd(BOTH, spatial_axis=axis, prob=0.5) for axis in range(3)]


def _scale_and_shift(T):
    return [
        T.RandScaleIntensityd("image", factors=0.1, prob=1.0),
        T.RandShiftIntensityd("image", offsets=0.1, prob=1.0),
    ]
