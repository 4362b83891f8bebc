"""Inputs of other shapes and sizes than the workloads. On each, gpuload must be no slower than MONAI."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from os import PathLike

import monai.data
import monai.transforms
import numpy as np
import torch

import gpuload
import gpuload.transforms
from benchmarks import monai_peer, recipes, synthetic
from benchmarks.machine import DEVICE
from benchmarks.recipes import BOTH, MODES
from benchmarks.scoreboard import Beats
from benchmarks.workloads import CT_CROP

NO_SLOWER = (Beats("MONAI", 1),)


@cache
def arrays(count, shape, classes=2):
    """Images with labels of `classes` slabs."""
    random = np.random.default_rng(0)
    label = np.broadcast_to(np.arange(shape[1]) * classes // shape[1], (1, *shape[2:], shape[1]))
    label = np.ascontiguousarray(np.moveaxis(label, -1, 1), np.float32)
    return [{"image": random.random(shape, np.float32), "label": label} for _ in range(count)]


def augment(T, patch):
    return [
        T.RandSpatialCropd(BOTH, patch),
        T.RandFlipd(BOTH, 0.5, 0),
        T.RandRotated(BOTH, range_x=0.3, prob=0.5, mode=MODES),
        T.RandScaleIntensityd("image", 0.1, 0.5),
    ]


@dataclass(frozen=True)
class Case:
    samples: Callable[[], list]
    steps: Callable
    batch_size: int = 2
    caching: dict = field(default_factory=dict)


def running_sum(image):
    """A step that cannot be fused, because a voxel depends on others."""
    return torch.cumsum(image, -1)


def scans():
    return synthetic.ct_scans(4)


def ct_crop(T):
    return CT_CROP.recipe(T).transforms


CASES = {
    "odd patch, 4 channels": Case(lambda: arrays(8, (4, 90, 101, 77)), lambda T: augment(T, (67, 53, 29))),
    "105 classes": Case(
        lambda: arrays(4, (1, 210, 128, 128), 105),
        lambda T: [
            T.ClassesToIndicesd("label", num_classes=105),
            T.RandCropByLabelClassesd(
                BOTH, "label", 64, num_classes=105, num_samples=2, indices_key="label_cls_indices"
            ),
        ],
    ),
    "1 class": Case(
        lambda: arrays(4, (1, 128, 128, 128), 1),
        lambda T: [T.RandCropByLabelClassesd(BOTH, "label", 64, num_classes=1, num_samples=2)],
    ),
    "10 samples, batch 1": Case(lambda: arrays(10, (1, 40, 40, 40)), lambda T: augment(T, 32), 1),
    "batch 1024": Case(lambda: arrays(2048, (1, 32, 32)), lambda T: augment(T, 28), 1024),
    "100,000 samples": Case(lambda: arrays(100_000, (1, 8, 8)), lambda T: [T.RandFlipd(BOTH, 0.5)], 512),
    "2D slices": Case(lambda: arrays(64, (1, 512, 512)), lambda T: augment(T, 448), 16),
    "512x512x600": Case(lambda: arrays(2, (1, 512, 512, 600)), lambda T: augment(T, 128)),
    "whole volumes": Case(scans, recipes.ct_head, 1),
    "half of the samples cached": Case(scans, ct_crop, caching={"cache_rate": 0.5}),
    "nothing cached": Case(scans, ct_crop, caching={"cache_rate": 0}),
    "only a flip": Case(lambda: arrays(8, (1, 64, 64)), lambda T: [T.RandFlipd(BOTH, 0.5)]),
    "an own step in the tail": Case(
        lambda: arrays(8, (1, 96, 96, 96)),
        lambda T: [T.RandSpatialCropd(BOTH, 64), T.Lambdad("image", running_sum), T.RandFlipd(BOTH, 0.5)],
    ),
}


def ours(case, tier="VRAM", folder=None):
    given = case.samples(), case.steps(gpuload.transforms)
    if tier == "no cache":
        return gpuload.Dataset(*given, device=DEVICE)
    budgets = {"vram_budget": "40%" if tier == "VRAM" else 0, "host_budget": 0 if tier == "disk" else None}
    on_disk = {"cache_dir": folder} if tier == "disk" else {}
    return gpuload.CacheDataset(*given, progress=False, device=DEVICE, **budgets, **on_disk, **case.caching)


def as_written(case, **options):
    """MONAI's CacheDataset at its defaults."""
    recipe = monai.transforms.Compose(case.steps(monai.transforms))
    return monai.data.CacheDataset(case.samples(), recipe, progress=False, **options)


@contextmanager
def monais(case, tier, setting, folder):
    """MONAI's dataset for the tier, tuned. A head that runs while it is timed keeps the metadata that it needs."""
    samples, steps = case.samples(), case.steps(monai.transforms)
    if tier == "no cache":
        dataset = monai.data.Dataset(samples, monai.transforms.Compose(steps))
    elif case.caching:
        dataset = monai_peer.cache(samples, monai.transforms.Compose(steps), **case.caching)
    elif tier == "disk":
        dataset = monai.data.PersistentDataset(samples, monai_peer.tuned(steps), folder)
        for _ in dataset:
            pass
    else:
        dataset = monai_peer.cached(samples, steps, setting)
    reads_files = isinstance(samples[0]["image"], str | PathLike) and (tier == "no cache" or case.caching)
    with nullcontext() if reads_files else monai_peer.without_metadata():
        yield dataset
