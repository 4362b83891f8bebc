import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpuload import transforms as T
from tests.support import apply, assert_same, volume
from tests.transforms.values import assert_as_monai, assert_replayed, assert_uniform, images, parameters, seeds


@given(images(), st.floats(-5, 5))
def test_shift_intensity(device, image, offset):
    assert_as_monai("ShiftIntensity", image, device, offset)


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("offset", [200.5, -30.25])
def test_whole_numbers_wrap_around_unless_safe(device, safe, offset):
    assert_as_monai("ShiftIntensity", volume((1, 9, 11), dtype=np.uint8), device, offset, safe, rounding=0)


def test_the_offset_can_follow_a_factor_in_the_metadata():
    item = {"a": torch.ones(1, 2, 2), "b": torch.ones(1, 2, 2), "a_meta_dict": {"max": 4.0}}
    for name, offset, named in (("ShiftIntensityd", 0.5, {}), ("RandShiftIntensityd", (0.5, 0.5), {"prob": 1})):
        ours, theirs = (getattr(of, name)(["a", "b"], offset, factor_key="max", **named)(item) for of in (T, M))
        for key in "ab":
            assert_same(ours[key], theirs[key])
        assert (ours["a"] == 3).all()


@given(images(channels=(2, 2)), st.booleans(), seeds)
def test_rand_scale_and_shift(device, image, channel_wise, seed):
    def each_channel(step, values):
        pairs = zip(image, np.broadcast_to(values, len(image)).tolist(), strict=True)
        return torch.stack([step(value)(channel) for channel, value in pairs])

    scale = T.RandScaleIntensity((-0.2, 0.7), 0.6, channel_wise)
    assert_replayed(
        scale, image, device, lambda factor: each_channel(lambda f: M.ScaleIntensity(None, None, f), factor), seed
    )
    shift = T.RandShiftIntensity(3, prob=0.6, channel_wise=channel_wise)
    assert_replayed(shift, image, device, lambda offset: each_channel(M.ShiftIntensity, offset), seed)


@pytest.mark.parametrize(
    ("step", "name", "low", "high"),
    [
        (T.RandScaleIntensity(0.2, 0.4, channel_wise=True), "factor", -0.2, 0.2),
        (T.RandShiftIntensity((3, 1), prob=0.4, channel_wise=True), "offset", 1, 3),
    ],
)
def test_draws_are_uniform_and_differ_by_channel(step, name, low, high):
    share, values = parameters(step, name)
    assert share == pytest.approx(0.4, abs=0.04)
    assert_uniform(values, low, high)
    assert abs(np.corrcoef(values.T)[0, 1]) < 0.12


def test_keys_share_a_draw(device):
    image = volume((1, 4, 5))
    result = apply(T.RandScaleIntensityd(["a", "b"], 0.5, prob=1), {"a": image, "b": image}, device)
    assert_same(result["a"], result["b"])
    assert not np.array_equal(result["a"].cpu(), image)
