import monai.transforms as M
import numpy as np
import pytest

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, volume


@pytest.mark.parametrize(
    ("shape", "radius", "dtype"),
    [
        ((2, 5, 6, 9), 1, np.float32),
        ((1, 2, 7, 6), (2, 0, 3), np.uint8),
        ((1, 9, 300), 2, np.float32),
        ((1, 9), 0, np.int16),
    ],
)
def test_medians_equal_monais(device, shape, radius, dtype):
    image = volume(shape, dtype=dtype)
    assert_same(apply(T.MedianSmooth(radius), image, device), M.MedianSmooth(radius)(image))


def test_a_window_too_large_is_refused():
    with pytest.raises(gpuload.DataError, match="more than 1331 voxels"):
        apply(T.MedianSmooth(6), volume((1, 4, 4, 4)), "cpu")
