import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from gpuload import transforms as T
from tests.support import apply, assert_same, volume
from tests.transforms.values import assert_as_monai, images

ends = st.sampled_from([(0.0, 1.0), (-1.0, 3.0), (5.0, -2.0), (None, 2.0), (0.5, None)])


@given(images(), ends, st.booleans())
@example(np.full((2, 3, 4), 7, np.float32), (0.5, 2.0), True)
@example(volume((2, 3, 5, 700)), (0.0, 1.0), False)
def test_scale_intensity(device, image, ends, channel_wise):
    assert_as_monai("ScaleIntensity", image, device, *ends, channel_wise=channel_wise)


@given(images(np.int16))
def test_scale_intensity_by_a_factor(device, image):
    assert_as_monai("ScaleIntensity", image, device, None, None, factor=-0.3)


@given(images(), st.sampled_from([(-0.5, 1.5), (1.0, 0.0), (0.25, 0.25)]), ends, st.booleans())
def test_scale_intensity_range(device, image, window, ends, clip):
    assert_as_monai("ScaleIntensityRange", image, device, *window, *ends, clip=clip)


def test_scale_intensity_range_into_bytes(device):
    image = volume((1, 9, 30), dtype=np.int16) * 9 - 300
    assert_as_monai("ScaleIntensityRange", image, device, -57, 164, 0, 255, clip=True, dtype=np.uint8, rounding=0)


@given(images(), st.booleans(), st.booleans())
@example(np.zeros((2, 3, 4), np.float32), True, True)
@example(volume((2, 50, 41, 37)), True, False)
def test_normalize_intensity(device, image, nonzero, channel_wise):
    image = np.where(image > 0, image, 0)
    # Dividing by the deviation magnifies the rounding of the mean.
    assert_as_monai("NormalizeIntensity", image, device, nonzero=nonzero, channel_wise=channel_wise, rounding=1e-5)


@pytest.mark.parametrize(
    "named",
    [
        {"subtrahend": 99.29, "divisor": 39.47},
        {"subtrahend": 3.0, "nonzero": True},
        {"subtrahend": [1.0, 2.0], "divisor": [4.0, 0.0], "channel_wise": True},
    ],
)
def test_normalize_intensity_by_given_numbers(device, named):
    assert_as_monai("NormalizeIntensity", volume((2, 5, 7), dtype=np.int16), device, **named)


@pytest.mark.parametrize("level", [0.0, 0.1, -1024.0])
def test_a_constant_image_normalises_to_zeros(device, level):
    image = np.full((1, 7, 9, 11), level, np.float32)
    for step in (T.NormalizeIntensity(), T.ScaleIntensity(), T.ScaleIntensityRangePercentiles(1, 99, 0, 1)):
        assert not apply(step, image, device).any()


def test_a_large_mean_does_not_swamp_the_deviation(device):
    image = volume((1, 40, 40, 50)) + np.float32(30000)
    exact = (image - image.mean(dtype=np.float64).astype(np.float32)) / image.std(dtype=np.float64)
    assert_same(apply(T.NormalizeIntensity(), image, device), exact.astype(np.float32), 1e-6)


def test_the_dict_form_measures_each_key_by_itself():
    item = {"a": torch.tensor([[[0.0, 2.0]]]), "b": torch.tensor([[[10.0, 14.0]]]), "c": torch.ones(1, 1, 2)}
    result = T.NormalizeIntensityd(["a", "b"])(item)
    assert [result[key].flatten().tolist() for key in "abc"] == [[-1, 1], [-1, 1], [1, 1]]


def test_numbers_for_each_channel_may_be_tensors_that_broadcast(device):
    mean, deviation = torch.tensor([1.0, 2, 3]).view(3, 1, 1), torch.tensor([4.0, 2, 8]).view(3, 1, 1)
    assert_as_monai("NormalizeIntensity", volume((3, 5, 7)), device, mean, deviation)
