"""Transforms that load, convert and rearrange."""

from gpuload.transforms.utility.loading import EnsureChannelFirst, EnsureChannelFirstd, LoadImage, LoadImaged
from gpuload.transforms.utility.types import EnsureType, EnsureTyped, ToTensor, ToTensord

__all__ = [
    "EnsureChannelFirst",
    "EnsureChannelFirstd",
    "EnsureType",
    "EnsureTyped",
    "LoadImage",
    "LoadImaged",
    "ToTensor",
    "ToTensord",
]
