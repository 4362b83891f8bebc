import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from tests.support import apply, assert_same, volume
from tests.transforms.values import (
    assert_as_monai,
    assert_replayed,
    assert_uniform,
    by_monai,
    images,
    parameters,
    seeds,
)

sigmas = st.lists(st.floats(0.125, 1.75, width=32), min_size=3, max_size=3)
# MONAI takes its taps from differences of erf in float32, and sharpening multiplies that error by alpha.
BLURRED, SHARPENED = 5e-6, 5e-5


def positive(image):
    """So that a blur cannot cancel to a result that is all rounding."""
    return image + np.float32(1.5)


@given(images().map(positive), sigmas)
@example(volume((1, 3, 4, 600)), [0.0, 1.0, 1.7])
def test_gaussian_smooth(device, image, sigma):
    assert_as_monai("GaussianSmooth", image, device, sigma[: image.ndim - 1], rounding=BLURRED)


@pytest.mark.parametrize("approx", ["erf", "sampled", "scalespace"])
@pytest.mark.parametrize("sigma", [0.6, 3.0])
def test_each_approximation_on_whole_numbers(device, approx, sigma):
    assert_as_monai("GaussianSmooth", volume((2, 31, 17), dtype=np.uint8), device, sigma, approx, rounding=BLURRED)


def test_the_order_of_the_voxels_in_memory_does_not_show(device):
    image = volume((2, 7, 9, 11))
    step = T.GaussianSmooth((0.5, 1.0, 1.5))
    assert_same(apply(step, np.asfortranarray(image), device), apply(step, image, device))


@given(images().map(positive), seeds)
def test_rand_gaussian_smooth(device, image, seed):
    step = T.RandGaussianSmooth(prob=0.6)
    assert_replayed(step, image, device, lambda sigma: by_monai("GaussianSmooth", image, sigma), seed, BLURRED)


@pytest.mark.parametrize("shape", [(2, 9, 12), (1, 7, 1, 10)])
def test_sharpen(device, shape):
    image = positive(volume(shape))
    assert_as_monai("GaussianSharpen", image, device, 1.5, 0.7, 20.0, rounding=SHARPENED)
    step = T.RandGaussianSharpen(prob=0.6)
    assert_replayed(step, image, device, lambda **drawn: by_monai("GaussianSharpen", image, **drawn), 0, SHARPENED)


def test_each_axis_draws_its_own_sigma():
    share, sigma = parameters(T.RandGaussianSmooth((0.2, 0.4), (0.5, 1.0), (1.0, 1.5), prob=0.5), "sigma")
    assert share == pytest.approx(0.5, abs=0.04)
    for axis, ends in enumerate([(0.2, 0.4), (0.5, 1.0), (1.0, 1.5)]):
        assert_uniform(sigma[:, axis], *ends)
    assert np.abs(np.corrcoef(sigma.T) - np.eye(3)).max() < 0.12


def test_a_single_second_sigma_draws_up_to_the_first():
    step = T.RandGaussianSharpen(sigma2_x=0.3, sigma2_y=(0.1, 0.2), prob=0.9)
    first, second, alpha = (parameters(step, name)[1] for name in ("sigma1", "sigma2", "alpha"))
    assert_uniform(first, 0.5, 1.0)
    assert_uniform((second[:, 0] - 0.3) / (first[:, 0] - 0.3), 0, 1)
    assert_uniform(second[:, 1], 0.1, 0.2)
    assert_uniform(alpha, 10, 30)


def test_a_blur_launches_only_over_the_rows_that_drew_it(monkeypatch):
    host, launched = gpuload.backend.get_device("cpu"), []
    kernel = host.kernel

    def counting(variant):
        def launch(table, extent, *rest):
            launched.append(extent[0])
            kernel(variant)(table, extent, *rest)

        return launch

    image = volume((1, 6, 6, 6))
    dataset = gpuload.CacheDataset([image], T.RandGaussianSmooth(prob=0.2), progress=False, device="cpu")
    dataset.cache.fill()
    monkeypatch.setattr(host, "kernel", counting)
    [batch] = gpuload.DataLoader(dataset, batch_size=50, sampler=[0] * 50, seed=0)
    blurred = sum(not np.array_equal(row, image) for row in batch)
    assert 0 < blurred < 25
    assert launched == [blurred, blurred, 50]
