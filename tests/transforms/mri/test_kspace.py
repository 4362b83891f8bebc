import monai.transforms as M
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import DataLoader, Dataset

import gpuload
from gpuload import transforms as T
from tests.support import assert_same, numpy, volume
from tests.transforms.values import assert_as_monai, assert_replayed, assert_uniform, by_monai, images, parameters

# A spike's height is the exponential of a mean that MONAI takes in float32.
SPIKE_ROUNDING = 2e-5


@given(images(), st.sampled_from([0, 0.1, 0.5, 0.75, 1]))
def test_gibbs_noise(device, image, alpha):
    ours = gpuload.Dataset([image], T.GibbsNoise(alpha), device=device)[0]
    np.testing.assert_allclose(numpy(ours), numpy(by_monai("GibbsNoise", image, alpha)), atol=2e-6)


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_gibbs_noise_has_monais_type(dtype):
    assert_as_monai("GibbsNoise", volume((2, 8, 7, 6), dtype=dtype), "cpu", 0.4)


@pytest.mark.parametrize("shape", [(2, 9, 8, 7), (1, 6, 9)])
def test_random_gibbs_noise(device, shape):
    image = volume(shape)
    assert_replayed(
        T.RandGibbsNoise(0.6, (0.2, 0.8)), image, device, lambda alpha: by_monai("GibbsNoise", image, alpha)
    )


def test_one_alpha_is_the_top_of_the_range():
    share, alphas = parameters(T.RandGibbsNoise(0.3, 0.6), "alpha")
    assert share == pytest.approx(0.3, abs=0.04)
    assert_uniform(alphas, 0, 0.6)


@pytest.mark.parametrize(
    ("shape", "loc", "level"),
    [
        ((2, 9, 8, 7), (3, 6, 1), 7.0),
        ((2, 9, 8, 7), (1, 4, 4, 3), 7.0),  # the zero frequency
        ((2, 9, 8, 7), (1, 2, 0, 5), None),
        ((2, 9, 8, 7), ((0, 1, 2, 3), (1, 8, 7, 6)), None),
        ((2, 9, 8, 7), ((0, 1, 2, 3), (1, 2, 3), (1, 7, 6, 3), (-1, 0, 0)), (5.0, 6.0, 7.0, 4.0)),
        ((2, 6, 8), (0, 0), 5.0),
    ],
)
def test_spikes(device, shape, loc, level):
    assert_as_monai("KSpaceSpikeNoise", volume(shape), device, loc, level, rounding=SPIKE_ROUNDING)


def test_a_spike_in_an_empty_image_has_no_phase():
    assert_as_monai("KSpaceSpikeNoise", np.zeros((2, 4, 5, 6), np.float32), "cpu", (1, 2, 4), 5.0)


@pytest.mark.parametrize("channel_wise", [True, False])
def test_random_spikes(device, channel_wise):
    image = volume((2, 9, 8, 7))

    def replay(loc, k_intensity):
        assert (loc[0] != loc[1]) == channel_wise
        return by_monai("KSpaceSpikeNoise", image, [(c, *at) for c, at in enumerate(loc)], k_intensity)

    step = T.RandKSpaceSpikeNoise(0.7, (5, 7), channel_wise)
    assert_replayed(step, image, device, replay, rounding=SPIKE_ROUNDING)


def test_default_spikes_have_monais_range_of_levels():
    image = volume((2, 9, 8, 7))
    ranges = M.RandKSpaceSpikeNoise()._set_default_range(torch.from_numpy(image))
    low, high = 2.5 * 0.95, 2.5 * 1.1

    def replay(loc, k_intensity):
        levels = [float(np.interp(k, (low, high), ends)) for k, ends in zip(k_intensity, ranges, strict=True)]
        return by_monai("KSpaceSpikeNoise", image, [(c, *at) for c, at in enumerate(loc)], levels)

    assert_replayed(T.RandKSpaceSpikeNoise(1), image, "cpu", replay, rounding=SPIKE_ROUNDING)
    assert_uniform(parameters(T.RandKSpaceSpikeNoise(1), "k_intensity")[1], low, high)
    assert set(parameters(T.RandKSpaceSpikeNoise(1), "loc")[1].ravel()) == {0, 1, 2}


def test_rows_of_several_shapes_share_a_pass():
    items = [volume((1, *shape), seed) for seed, shape in enumerate([(8, 7, 6), (8, 7, 6), (5, 9, 6), (8, 7, 6)])]
    recipe = [T.RandGibbsNoise(1, (0.4, 0.4)), T.CenterSpatialCrop(4)]
    batches = gpuload.DataLoader(gpuload.CacheDataset(items, recipe, progress=False, device="cpu"), batch_size=3)
    theirs = torch.stack([M.CenterSpatialCrop(4)(by_monai("GibbsNoise", item, 0.4)) for item in items])
    assert_same(torch.cat(list(batches)), theirs, 2e-6)


def test_wrap_translates_them_all():
    fixed = [M.KSpaceSpikeNoised("image", (4, 2, 3), 6.0), M.GibbsNoised("image")]
    never = [M.RandGibbsNoised("image", 0, (0.1, 0.2)), M.RandKSpaceSpikeNoised("image", 0, (4, 5))]
    items = [{"image": torch.from_numpy(volume((2, 9, 8, 7), seed))} for seed in range(2)]
    loader = DataLoader(Dataset(items, M.Compose(fixed + never)), batch_size=2)
    wrapped = gpuload.wrap(loader, device="cpu")
    assert_same(next(iter(wrapped))["image"], next(iter(loader))["image"], SPIKE_ROUNDING)
    assert "torch.fft" in str(wrapped.plan)
    assert not wrapped.plan.fallbacks


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: T.GibbsNoise(1.5), "between 0 and 1"),
        (lambda: T.RandGibbsNoise(alpha=(0.6, 0.2)), "rising pair"),
        (lambda: T.KSpaceSpikeNoise(((1, 2, 3), (2, 3, 4)), 5.0), "each of the 2 positions"),
        (lambda: T.KSpaceSpikeNoise(((1, 2, 3), (2, 3, 4))), "needs k_intensity"),
        (lambda: T.RandKSpaceSpikeNoise(1, ((1, 2), (3, 4)), False), "channel_wise=True"),
        (lambda: T.KSpaceSpikeNoise((1, 2, 9), 5.0)(volume((1, 4, 4, 4))), "does not lie inside"),
    ],
)
def test_what_would_not_work_is_refused(build, cause):
    with pytest.raises((ValueError, gpuload.DataError), match=cause):
        build()
