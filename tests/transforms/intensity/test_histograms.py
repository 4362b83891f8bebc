import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, numpy, volume
from tests.transforms.values import (
    assert_alike,
    assert_as_monai,
    assert_replayed,
    images,
    parameters,
    seeds,
    shapes,
)

percents = st.sampled_from([(0, 100), (0, 99.5), (5, 95), (25, 50), (0.5, 75)])
# torch.quantile works out the rank in float32, which moves a percentile by a little of the gap between two values.
QUANTILE = 1e-5


@given(images(), percents, st.booleans(), st.booleans(), st.booleans())
def test_scale_intensity_range_percentiles(device, image, percents, clip, relative, channel_wise):
    arguments = (*percents, -1.0, 3.0, clip, relative, channel_wise)
    assert_as_monai("ScaleIntensityRangePercentiles", image, device, *arguments, rounding=QUANTILE)


@pytest.mark.parametrize("ends", [(None, None, False), (0.25, None, True), (2.0, 3.0, True)])
def test_open_ends_and_equal_percentiles(device, ends):
    image = volume((1, 9, 11))
    assert_as_monai("ScaleIntensityRangePercentiles", image, device, 10, 90, *ends, rounding=QUANTILE)
    assert_as_monai("ScaleIntensityRangePercentiles", np.maximum(image, 1.5), device, 10, 50, *ends)


@given(images(), percents | st.sampled_from([(None, 80), (20, None)]), st.sampled_from([None, 0.5, 8.0]), st.booleans())
def test_clip_intensity_percentiles(device, image, percents, sharpness, channel_wise):
    assert_as_monai("ClipIntensityPercentiles", image, device, *percents, sharpness, channel_wise, rounding=QUANTILE)


AWKWARD = {
    "every magnitude": lambda rng, n: rng.standard_normal(n) * 10.0 ** rng.uniform(-30, 30, n),
    "neighbouring floats": lambda rng, n: -1 - rng.integers(3000, size=n) * 2.0**-23,
    "mostly background": lambda rng, n: np.where(rng.random(n) < 0.9, -1024, rng.integers(-200, 900, n)),
    "both zeros": lambda rng, n: rng.choice([-0.0, 0.0, -1.5, 1e-3], n),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_the_ranks_are_exact(device, kind):
    image = AWKWARD[kind](np.random.default_rng(0), 2 * 141 * 1001).astype(np.float32).reshape(2, 3, 47, 1001)
    last = image[0].size - 1
    for ranks in ((last // 4, last // 2), (0, last)):
        clipped = apply(T.ClipIntensityPercentiles(*(100 * r / last for r in ranks), channel_wise=True), image, device)
        for ours, channel in zip(numpy(clipped), image, strict=True):
            assert_same(ours, channel.clip(*np.sort(channel, axis=None)[list(ranks)]))


def test_percentiles_of_a_crop_need_no_read_back(device):
    items = [volume((1, 12 + i, 14), i) for i in range(4)]
    crop, scale = T.RandSpatialCrop((8, 9)), T.ScaleIntensityRangePercentiles(5, 95, 0, 1)

    def loader(*steps):
        return gpuload.DataLoader(
            gpuload.CacheDataset(items, T.Compose(steps), progress=False, device=device), 4, seed=0
        )

    [crops], [scaled] = loader(crop), (fused := loader(crop, scale))
    assert fused.plan.launches == 7
    for ours, patch in zip(scaled, numpy(crops), strict=True):
        low, high = np.percentile(patch.astype(float), [5, 95])
        assert_same(ours, ((patch - low) / (high - low)).astype(np.float32), 1e-6)


def test_the_clipping_values_can_be_asked_for():
    image = volume((2, 9, 10))
    result = T.ClipIntensityPercentiles(10, 70, channel_wise=True, return_clipping_values=True)(torch.tensor(image))
    found = gpuload.metadata(result).records[-1].details["clipping_values"]
    np.testing.assert_allclose(found, np.percentile(image, [10, 70], axis=(1, 2)).T, rtol=1e-5)


# A bin's centre is rounded to float32, which moves a value by that share of a bin, and there are up to 256.
EQUALISED = 1e-4


@given(images(), st.sampled_from([2, 7, 256]), st.sampled_from([(0, 255), (-1, 1)]))
@example(volume((1, 40, 50, 70)), 256, (0, 255))
@example(np.round(volume((1, 30, 40)) * 50), 100, (0, 1))
@example(np.full((1, 3, 4), 7, np.float32), 4, (1, 5))
def test_histogram_normalize(device, image, bins, ends):
    assert_as_monai("HistogramNormalize", image, device, bins, *ends, rounding=EQUALISED)


@given(shapes(), seeds)
def test_histogram_normalize_within_a_mask(device, shape, seed):
    item = {"image": volume(shape, seed), "mask": volume(shape, seed + 1) > 0.5}
    theirs = M.HistogramNormalized("image", 32, mask_key="mask")(item)["image"]
    assert_same(apply(T.HistogramNormalized("image", 32, mask_key="mask"), item, device)["image"], theirs, EQUALISED)
    assert_same(apply(T.HistogramNormalize(32, mask=item["mask"]), item["image"], device), theirs, EQUALISED)


@pytest.mark.filterwarnings("ignore:The image's intensity is a single value")
@given(images(), seeds)
@example(np.full((1, 3, 4), 7, np.float32), 0)
def test_rand_histogram_shift(device, image, seed):
    def replay(count, levels):
        theirs = M.RandHistogramShift(prob=1)
        theirs.randomize()
        theirs.reference_control_points, theirs.floating_control_points = (
            np.linspace(0, 1, count),
            np.array(levels[:count]),
        )
        return theirs(image.copy(), randomize=False)

    # MONAI goes through a slope and an intercept, which cancel.
    assert_replayed(T.RandHistogramShift((3, 8), 0.6), image, device, replay, seed, 1e-5)


def test_control_points_are_distributed_as_monais():
    step, theirs = T.RandHistogramShift((3, 8), 0.9), M.RandHistogramShift((3, 8), 1).set_random_state(0)
    expected = [theirs.randomize() or theirs.floating_control_points for _ in range(1500)]
    counts, levels = parameters(step, "count")[1], parameters(step, "levels")[1]
    assert_alike(counts, [len(points) for points in expected])
    assert_alike(levels[:, 1], [points[1] for points in expected])
    assert_alike(levels[np.arange(len(counts)), counts - 2], [points[-2] for points in expected])
