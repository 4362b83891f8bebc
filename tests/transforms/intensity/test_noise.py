import monai.transforms as M
import numpy as np
import pytest
import torch
from scipy import stats

from gpuload import transforms as T
from tests.support import apply, assert_same, draws, numpy, volume
from tests.transforms.values import assert_alike, assert_uniform, drawn, parameters


def test_gaussian_noise_is_normal_and_white(device):
    image = volume((2, 30, 31, 33))
    noise = numpy(draws(T.RandGaussianNoise(1, 0.5, 2.0, sample_std=False), image, device, 2)) - image
    assert stats.kstest(noise.ravel(), "norm", (0.5, 2.0)).pvalue > 1e-3
    for axis in range(noise.ndim):
        along = np.moveaxis(noise, axis, 0)
        for power in (1, 2):
            assert abs(np.corrcoef(along[1:].ravel() ** power, along[:-1].ravel() ** power)[0, 1]) < 0.015


def test_gaussian_noise_has_the_deviation_that_was_drawn(device):
    image = volume((1, 70, 90))
    for row, record in drawn(T.RandGaussianNoise(0.6, std=3.0), image, device):
        assert (row - image).std() == pytest.approx(record.details["std"] * record.applied, rel=0.04)


@pytest.mark.parametrize("step", [T.RandGaussianNoise(0.3, std=2.0), T.RandRicianNoise(0.3, std=2.0)])
def test_the_deviation_is_drawn_evenly(step):
    share, std = parameters(step, "std")
    assert share == pytest.approx(0.3, abs=0.04)
    assert_uniform(std, 0, 2)


def test_keys_share_gaussian_noise_but_not_rician(device):
    item = dict.fromkeys("ab", volume((1, 8, 9)))
    gaussian = apply(T.RandGaussianNoised(["a", "b"], 1), item, device)
    assert_same(gaussian["a"], gaussian["b"])
    rician = apply(T.RandRicianNoised(["a", "b"], 1), item, device)
    assert (rician["a"] != rician["b"]).all()


@pytest.mark.parametrize(
    "named",
    [
        {"mean": 0.3, "std": 0.7},
        {"std": 0.5, "relative": True},
        {"mean": (0.0, 1.0), "std": (0.2, 2.0), "channel_wise": True, "relative": True},
    ],
)
def test_rician_noise_is_distributed_as_monais(device, named):
    image = volume((2, 20, 21, 23)) * np.float32([1, 5])[:, None, None, None]
    ours = numpy(apply(T.RandRicianNoise(1, sample_std=False, **named), image, device))
    theirs = numpy(M.RandRicianNoise(1, sample_std=False, **named).set_random_state(0)(torch.tensor(image)))
    for channel in range(2):
        assert_alike(ours[channel] - image[channel], theirs[channel] - image[channel])


def test_rician_noise_on_nothing_is_rayleighs(device):
    noise = apply(T.RandRicianNoise(1, std=2.0, sample_std=False), np.zeros((1, 200, 300), np.float32), device)
    assert stats.kstest(numpy(noise).ravel(), "rayleigh", (0, 2.0)).pvalue > 1e-3
