import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gpuload import transforms as T
from tests.support import volume
from tests.transforms.values import (
    assert_as_monai,
    assert_replayed,
    assert_uniform,
    by_monai,
    images,
    parameters,
    seeds,
)

varied = images(channels=(2, 2)).filter(lambda image: image[0].size > 3)


@given(varied, st.floats(0.25, 5), st.booleans(), st.booleans())
@example(np.full((1, 3, 4), 7, np.float32), 2.0, True, True)
@example(volume((1, 5, 300)), 0.0, False, False)
def test_adjust_contrast(device, image, gamma, invert, retain):
    assert_as_monai("AdjustContrast", image, device, gamma, invert, retain)


def test_adjust_contrast_of_whole_numbers(device):
    assert_as_monai("AdjustContrast", volume((2, 7, 9), dtype=np.int16), device, 0.7)


@given(varied, st.booleans(), st.booleans(), seeds)
def test_rand_adjust_contrast(device, image, invert, retain, seed):
    step = T.RandAdjustContrast(0.6, invert_image=invert, retain_stats=retain)
    assert_replayed(step, image, device, lambda gamma: by_monai("AdjustContrast", image, gamma, invert, retain), seed)


@given(images(), st.booleans(), st.booleans(), st.booleans())
def test_scale_intensity_fixed_mean(device, image, preserve_range, fixed_mean, channel_wise):
    assert_as_monai("ScaleIntensityFixedMean", image, device, 0.4, preserve_range, fixed_mean, channel_wise)


@given(varied, st.booleans(), seeds)
def test_rand_scale_intensity_fixed_mean(device, image, channel_wise, seed):
    def replay(factor):
        parts = np.split(image, len(factor))
        return torch.cat([by_monai("ScaleIntensityFixedMean", *pair, True) for pair in zip(parts, factor, strict=True)])

    step = T.RandScaleIntensityFixedMean(0.6, 0.5, preserve_range=True, channel_wise=channel_wise)
    assert_replayed(step, image, device, replay, seed)


@given(images(), st.booleans(), st.booleans(), seeds)
def test_std_shift_intensity(device, image, nonzero, channel_wise, seed):
    image, options = np.where(image > 0, image, 0), {"nonzero": nonzero, "channel_wise": channel_wise}
    assert_as_monai("StdShiftIntensity", image, device, 1.5, **options)
    step = T.RandStdShiftIntensity((0.5, 2), 0.6, **options)
    assert_replayed(step, image, device, lambda factor: by_monai("StdShiftIntensity", image, factor, **options), seed)


@pytest.mark.parametrize(
    ("step", "name", "low", "high"),
    [
        (T.RandAdjustContrast(0.5), "gamma", 0.5, 4.5),
        (T.RandAdjustContrast(0.5, 2.0), "gamma", 0.5, 2.0),
        (T.RandStdShiftIntensity(3, 0.5), "factor", -3, 3),
        (T.RandScaleIntensityFixedMean(0.5, 0.25, preserve_range=True), "factor", -0.25, 0.25),
    ],
)
def test_draws_are_uniform(step, name, low, high):
    share, values = parameters(step, name)
    assert share == pytest.approx(0.5, abs=0.04)
    assert_uniform(values, low, high)
