import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, volume
from tests.transforms.values import assert_as_monai, images, seeds


@given(images(), st.sampled_from([0, 0.3]), st.booleans())
def test_threshold_intensity(device, image, threshold, above):
    image[..., 0] = threshold
    assert_as_monai("ThresholdIntensity", image, device, threshold, above, -0.1, rounding=0)


def test_a_threshold_keeps_whole_numbers(device):
    assert_as_monai("ThresholdIntensity", volume((2, 8, 9), dtype=np.int16), device, 40.5, cval=-3, rounding=0)


@given(images(), st.booleans(), seeds)
def test_mask_intensity(device, image, one_channel, seed):
    mask = volume(image[: 1 if one_channel else None].shape, seed + 1)
    assert_as_monai("MaskIntensity", image, device, mask, rounding=0)
    item = {"image": image, "brain": mask}
    ours = apply(T.MaskIntensityd("image", mask_key="brain"), item, device)
    assert_same(ours["image"], M.MaskIntensityd("image", mask_key="brain")(item)["image"])


def test_a_fixed_mask_serves_every_row_of_a_planned_batch(device):
    image, mask = volume((2, 5, 6)), volume((1, 5, 6), 1)
    batch = draws(T.Compose([T.RandFlip(1, 0), T.MaskIntensity(mask)]), image, device, 3)
    assert_same(batch, np.stack([image[:, ::-1] * (mask > 0)] * 3))


def test_a_select_fn_of_ones_own_is_a_fallback():
    image, mask = volume((2, 5, 6)), volume((1, 5, 6), 1)
    assert_as_monai("MaskIntensity", image, "cpu", mask, lambda x: x.clamp(0, 1), rounding=0)
    dataset = gpuload.Dataset([image], T.MaskIntensity(mask, torch.relu), device="cpu")
    assert "relu" in gpuload.DataLoader(dataset).plan.fallbacks[0]


def test_a_mask_of_another_shape_is_named():
    with pytest.raises(gpuload.DataError, match=r"\(3, 4, 4\) does not fit the shape \(2, 4, 4\) of 'brain'"):
        T.MaskIntensityd("image", mask_key="brain")({"image": volume((3, 4, 4)), "brain": volume((2, 4, 4))})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_signal_fill_empty(device, dtype):
    image = volume((2, 5, 7), dtype=dtype)
    image[1, 2, :3] = np.nan, np.inf, -np.inf
    assert_as_monai("SignalFillEmpty", image, device, 0.1, rounding=0)
