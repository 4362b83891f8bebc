"""Fusing never changes a value, and nor does the company that a row keeps."""

import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, volume

RANDOM = [
    T.RandScaleIntensity(0.3, 0.7),
    T.RandShiftIntensity(0.5, prob=0.7),
    T.RandGaussianNoise(0.7),
    T.RandRicianNoise(0.7, relative=True),
    T.RandGaussianSmooth(prob=0.7),
    T.RandGaussianSharpen(prob=0.7),
    T.RandAdjustContrast(0.7, retain_stats=True),
    T.RandStdShiftIntensity(1, 0.7),
    T.RandScaleIntensityFixedMean(0.7, 0.3, preserve_range=True),
    T.RandHistogramShift(prob=0.7),
    T.RandBiasField(prob=0.7),
    T.RandCoarseDropout(2, 3, prob=0.7),
    T.RandCoarseShuffle(2, 3, prob=0.7),
    T.OneOf([T.ClipIntensityPercentiles(10, 90), T.HistogramNormalize(16), T.ThresholdIntensity(0.2)]),
    T.RandFlip(0.5, -1),
    T.RandRotate90(0.7, spatial_axes=(1, 2)),
    T.RandSpatialCrop((5, 8, 8)),
    T.NormalizeIntensity(nonzero=True),
]
ITEMS = [volume((2, 6, 9, 9), seed) for seed in range(5)]


def rows(steps, device, batch_size):
    dataset = gpuload.CacheDataset(ITEMS, T.Compose(steps), progress=False, device=device)
    return torch.cat(list(gpuload.DataLoader(dataset, batch_size, seed=3)))


@pytest.mark.parametrize("part", range(3))
def test_random_steps_give_the_same_fused_and_one_by_one(device, part):
    steps = [RANDOM[i] for i in np.random.default_rng(0).permutation(len(RANDOM))[part::3]]
    # A step of one's own makes every earlier result land in memory; Identity holds its place in the recipe.
    fused, apart = ([s for step in steps for s in (step, between)] for between in (T.Identity(), torch.clone))
    together = rows(fused, device, 5)
    assert_same(together, rows(apart, device, 5))
    assert_same(together, rows(fused, device, 1))


@pytest.mark.parametrize(
    "steps",
    [
        [T.ScaleIntensity(None, None, 0.1), T.CastToType(torch.float64)],
        [T.ScaleIntensity(None, None, 9.0), T.ShiftIntensity(0.7), T.CastToType(torch.int64)],
        [T.CastToType(torch.float64), T.ShiftIntensity(-1e-9), T.CastToType(torch.int16)],
        [T.CastToType(torch.float64), T.ShiftIntensity(1e6), T.ShiftIntensity(-1e6), T.CastToType(torch.float32)],
    ],
)
def test_a_later_change_of_type_does_not_reach_back(device, steps):
    image = expected = np.arange(-300, 300, dtype=np.float32).reshape(1, 20, 30) / np.float32(100)
    for step in steps:
        expected = apply(step, expected, device)
    assert_same(apply(T.Compose(steps), image, device), expected)


def test_the_brats_tail_takes_three_launches(device):
    both = ("image", "label")
    tail = [T.RandSpatialCropd(both, 4), *(T.RandFlipd(both, 0.5, axis) for axis in range(3))]
    tail += [T.NormalizeIntensityd("image", nonzero=True, channel_wise=True)]
    tail += [T.RandScaleIntensityd("image", 0.1, 1.0), T.RandShiftIntensityd("image", 0.1, prob=1.0)]
    dataset = gpuload.CacheDataset([dict.fromkeys(both, ITEMS[0])], T.Compose(tail), progress=False, device=device)
    assert gpuload.DataLoader(dataset).plan.launches == 3
