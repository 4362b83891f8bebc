"""Transforms that load, convert and rearrange."""

from gpuload.transforms.utility.labels import (
    ConvertToMultiChannelBasedOnBratsClasses,
    ConvertToMultiChannelBasedOnBratsClassesd,
    MapLabelValue,
    MapLabelValued,
)
from gpuload.transforms.utility.loading import EnsureChannelFirst, EnsureChannelFirstd, LoadImage, LoadImaged
from gpuload.transforms.utility.types import CastToType, CastToTyped, EnsureType, EnsureTyped, ToTensor, ToTensord

__all__ = [
    "CastToType",
    "CastToTyped",
    "ConvertToMultiChannelBasedOnBratsClasses",
    "ConvertToMultiChannelBasedOnBratsClassesd",
    "EnsureChannelFirst",
    "EnsureChannelFirstd",
    "EnsureType",
    "EnsureTyped",
    "LoadImage",
    "LoadImaged",
    "MapLabelValue",
    "MapLabelValued",
    "ToTensor",
    "ToTensord",
]
