"""Transforms that change values."""

from gpuload.transforms.intensity.jitter import (
    RandGaussianNoise,
    RandGaussianNoised,
    RandScaleIntensity,
    RandScaleIntensityd,
    RandShiftIntensity,
    RandShiftIntensityd,
)
from gpuload.transforms.intensity.masking import SignalFillEmpty, SignalFillEmptyd
from gpuload.transforms.intensity.normalize import (
    NormalizeIntensity,
    NormalizeIntensityd,
    ScaleIntensity,
    ScaleIntensityd,
    ScaleIntensityRange,
    ScaleIntensityRanged,
)
from gpuload.transforms.intensity.smoothing import (
    GaussianSharpen,
    GaussianSharpend,
    GaussianSmooth,
    GaussianSmoothd,
    RandGaussianSharpen,
    RandGaussianSharpend,
    RandGaussianSmooth,
    RandGaussianSmoothd,
)

__all__ = [
    "GaussianSharpen",
    "GaussianSharpend",
    "GaussianSmooth",
    "GaussianSmoothd",
    "NormalizeIntensity",
    "NormalizeIntensityd",
    "RandGaussianNoise",
    "RandGaussianNoised",
    "RandGaussianSharpen",
    "RandGaussianSharpend",
    "RandGaussianSmooth",
    "RandGaussianSmoothd",
    "RandScaleIntensity",
    "RandScaleIntensityd",
    "RandShiftIntensity",
    "RandShiftIntensityd",
    "ScaleIntensity",
    "ScaleIntensityRange",
    "ScaleIntensityRanged",
    "ScaleIntensityd",
    "SignalFillEmpty",
    "SignalFillEmptyd",
]
