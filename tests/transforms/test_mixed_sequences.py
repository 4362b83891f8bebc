"""Random sequences of spatial and intensity steps give the same values fused as one by one."""

from hypothesis import given, settings
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from tests.support import assert_identical, volume

BOTH = ("image", "label")
STEPS = [
    T.RandFlipd(BOTH, 0.5, 1),
    T.RandRotate90d(BOTH, 0.5, spatial_axes=(0, 2)),
    T.RandSpatialCropd(BOTH, 7),
    T.SpatialPadd(BOTH, 11, mode=("reflect", "constant")),
    T.RandAffined(BOTH, prob=0.5, rotate_range=(0.4, 0.4, 0.4), padding_mode="zeros"),
    T.RandZoomd(BOTH, 0.5, 0.8, 1.3),
    T.RandGaussianSmoothd("image", prob=0.5),
    T.RandGaussianNoised("image", 0.5),
    T.RandBiasFieldd("image", prob=0.5),
    T.RandAdjustContrastd("image", 0.5),
    T.NormalizeIntensityd("image", channel_wise=True),
    T.RandCoarseDropoutd("image", 2, 3, prob=0.5),
    T.MaskIntensityd("image", mask_key="label"),
    T.OneOf([T.RandShiftIntensityd("image", 0.3, prob=1), T.RandRotated(BOTH, 0.3, prob=1)]),
]
SAMPLES = [
    {"image": volume((2, 9, 9, 9), seed), "label": (volume((1, 9, 9, 9), seed + 9) > 0).astype("f4")}
    for seed in range(3)
]


@settings(max_examples=8)
@given(st.lists(st.sampled_from(STEPS), min_size=4, max_size=7))
def test_fusing_changes_no_bit(device, steps):
    def batches(between):
        # Either filler keeps each step at one position, and so with the same draws. An own step forces a pass.
        recipe = [T.RandFlipd(BOTH, 0), *(entry for step in steps for entry in (step, between))]
        dataset = gpuload.CacheDataset(SAMPLES, recipe, progress=False, device=device, vram_budget=0)
        return list(gpuload.DataLoader(dataset, 6, sampler=[0, 1, 2] * 4, seed=0))

    assert_identical(batches(T.Identityd(BOTH)), batches(lambda sample: sample))
