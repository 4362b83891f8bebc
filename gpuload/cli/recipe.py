"""A task's recipes. `transforms` is `gpuload.transforms` or `monai.transforms`, whose names and arguments agree."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from gpuload.cli.task import Task

SCANS_PER_BATCH = 2
PATCHES_PER_SCAN = 4
BOTH = ("image", "label")

_MODES = ("bilinear", "nearest")


def training_recipe(transforms: ModuleType, task: Task) -> Any:
    return transforms.Compose([*head(transforms, task), *tail(transforms, task, {}, {})])


def validation_recipe(transforms: ModuleType, task: Task) -> Any:
    """Whole scans, whose shapes differ: load them one per batch."""
    return transforms.Compose(head(transforms, task))


def head(transforms: ModuleType, task: Task) -> list[Any]:
    if task.ct_window is None:
        intensity = transforms.NormalizeIntensityd("image", nonzero=True, channel_wise=True)
    else:
        low, high = task.ct_window
        intensity = transforms.ScaleIntensityRanged("image", a_min=low, a_max=high, b_min=0.0, b_max=1.0, clip=True)
    return [
        transforms.LoadImaged(BOTH),
        transforms.EnsureChannelFirstd(BOTH),
        transforms.Orientationd(BOTH, axcodes="RAS"),
        transforms.Spacingd(BOTH, pixdim=task.spacing, mode=_MODES),
        intensity,
        transforms.SpatialPadd(BOTH, spatial_size=task.patch),
    ]


def tail(transforms: ModuleType, task: Task, crop_options: dict[str, Any], warp_options: dict[str, Any]) -> list[Any]:
    """The options are for speed, and must not change what is drawn."""
    # No flips: they would swap the classes of a task that tells left from right.
    return [
        transforms.RandCropByPosNegLabeld(
            BOTH, label_key="label", spatial_size=task.patch, pos=2, neg=1, num_samples=PATCHES_PER_SCAN, **crop_options
        ),
        transforms.RandAffined(
            BOTH,
            prob=0.3,
            rotate_range=(0.15,) * 3,
            scale_range=(0.1,) * 3,
            mode=_MODES,
            padding_mode="border",
            **warp_options,
        ),
        transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
        transforms.RandShiftIntensityd("image", offsets=0.05, prob=0.5),
    ]
