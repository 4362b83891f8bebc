"""Transforms for MRI: its artefacts, and what else is usual in training on it."""

from gpuload.transforms.mri.anisotropy import RandAnisotropy, RandAnisotropyd
from gpuload.transforms.mri.bspline import RandBSplineDeformation, RandBSplineDeformationd
from gpuload.transforms.mri.ghosting import RandGhosting, RandGhostingd
from gpuload.transforms.mri.kspace import (
    GibbsNoise,
    GibbsNoised,
    KSpaceSpikeNoise,
    KSpaceSpikeNoised,
    RandGibbsNoise,
    RandGibbsNoised,
    RandKSpaceSpikeNoise,
    RandKSpaceSpikeNoised,
)
from gpuload.transforms.mri.motion import RandMotion, RandMotiond
from gpuload.transforms.mri.standardization import StandardizeHistogram, StandardizeHistogramd

__all__ = [
    "GibbsNoise",
    "GibbsNoised",
    "KSpaceSpikeNoise",
    "KSpaceSpikeNoised",
    "RandAnisotropy",
    "RandAnisotropyd",
    "RandBSplineDeformation",
    "RandBSplineDeformationd",
    "RandGhosting",
    "RandGhostingd",
    "RandGibbsNoise",
    "RandGibbsNoised",
    "RandKSpaceSpikeNoise",
    "RandKSpaceSpikeNoised",
    "RandMotion",
    "RandMotiond",
    "StandardizeHistogram",
    "StandardizeHistogramd",
]
