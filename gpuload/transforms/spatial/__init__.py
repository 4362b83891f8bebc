"""Transforms that change the grid."""

from gpuload.transforms.spatial.affine import RandAffine, RandAffined
from gpuload.transforms.spatial.crops import CropForeground, CropForegroundd, RandSpatialCrop, RandSpatialCropd
from gpuload.transforms.spatial.label_crops import RandCropByPosNegLabel, RandCropByPosNegLabeld
from gpuload.transforms.spatial.pads import SpatialPad, SpatialPadd
from gpuload.transforms.spatial.spacing import Spacing, Spacingd
from gpuload.transforms.spatial.turns import Orientation, Orientationd, RandFlip, RandFlipd, RandRotate90, RandRotate90d

__all__ = [
    "CropForeground",
    "CropForegroundd",
    "Orientation",
    "Orientationd",
    "RandAffine",
    "RandAffined",
    "RandCropByPosNegLabel",
    "RandCropByPosNegLabeld",
    "RandFlip",
    "RandFlipd",
    "RandRotate90",
    "RandRotate90d",
    "RandSpatialCrop",
    "RandSpatialCropd",
    "Spacing",
    "Spacingd",
    "SpatialPad",
    "SpatialPadd",
]
