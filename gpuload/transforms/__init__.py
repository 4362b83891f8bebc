"""Transforms with MONAI's names and arguments. Each has an array form, and a dict form whose name ends in d."""

from gpuload.transforms.affine import RandAffine, RandAffined
from gpuload.transforms.base import DictForm as _DictForm
from gpuload.transforms.compose import Compose, OneOf, RandomOrder, SomeOf
from gpuload.transforms.crops import CropForeground, CropForegroundd, RandSpatialCrop, RandSpatialCropd
from gpuload.transforms.jitter import (
    RandGaussianNoise,
    RandGaussianNoised,
    RandScaleIntensity,
    RandScaleIntensityd,
    RandShiftIntensity,
    RandShiftIntensityd,
)
from gpuload.transforms.label_crops import RandCropByPosNegLabel, RandCropByPosNegLabeld
from gpuload.transforms.loading import EnsureChannelFirst, EnsureChannelFirstd, LoadImage, LoadImaged
from gpuload.transforms.normalize import (
    NormalizeIntensity,
    NormalizeIntensityd,
    ScaleIntensity,
    ScaleIntensityd,
    ScaleIntensityRange,
    ScaleIntensityRanged,
)
from gpuload.transforms.pads import SpatialPad, SpatialPadd
from gpuload.transforms.spacing import Spacing, Spacingd
from gpuload.transforms.turns import Orientation, Orientationd, RandFlip, RandFlipd, RandRotate90, RandRotate90d
from gpuload.transforms.types import EnsureType, EnsureTyped, ToTensor, ToTensord

__all__ = sorted(name for name, value in globals().items() if isinstance(value, type) and name[0] != "_")

# MONAI also spells a dict form ...D and ...Dict.
globals().update(
    {
        name[:-1] + end: form
        for name in __all__
        if issubclass(form := globals()[name], _DictForm)
        for end in ("D", "Dict")
    }
)
