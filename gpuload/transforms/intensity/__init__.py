"""Transforms that change values."""

from gpuload.transforms.intensity.jitter import (
    RandGaussianNoise,
    RandGaussianNoised,
    RandScaleIntensity,
    RandScaleIntensityd,
    RandShiftIntensity,
    RandShiftIntensityd,
)
from gpuload.transforms.intensity.normalize import (
    NormalizeIntensity,
    NormalizeIntensityd,
    ScaleIntensity,
    ScaleIntensityd,
    ScaleIntensityRange,
    ScaleIntensityRanged,
)

__all__ = [
    "NormalizeIntensity",
    "NormalizeIntensityd",
    "RandGaussianNoise",
    "RandGaussianNoised",
    "RandScaleIntensity",
    "RandScaleIntensityd",
    "RandShiftIntensity",
    "RandShiftIntensityd",
    "ScaleIntensity",
    "ScaleIntensityRange",
    "ScaleIntensityRanged",
    "ScaleIntensityd",
]
