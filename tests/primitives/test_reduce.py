"""Statistics are as exact as sums in float64, also where a GPU adds them up in pairs of floats."""

import numpy as np
import pytest

from gpuload import transforms as T
from tests.support import apply, assert_same, volume


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1, 1000), (1e30, 0), (1e-25, 0), (3e14, 0), (1e-9, 0)])
@pytest.mark.parametrize("shape", [(2, 21, 30, 43), (2, 700, 3, 5), (2, 1, 2, 9001)])
def test_moments_equal_those_in_float64(device, shape, gain, offset):
    """The shapes have several parts, a short last one, and lines that end inside a run."""
    image = ((volume(shape) * gain + offset) * (volume(shape, 1) > 0)).astype(np.float32)
    expected = image.copy()
    for channel in expected:
        values = channel[channel != 0]
        channel[channel != 0] = (values - np.float32(values.mean(dtype=float))) / np.float32(values.std(dtype=float))
    assert_same(apply(T.NormalizeIntensity(nonzero=True, channel_wise=True), image, device), expected, 2e-7)
