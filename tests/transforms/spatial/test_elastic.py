from types import SimpleNamespace

import numpy as np
import pytest
import torch
from monai.transforms.utils import create_control_grid
from scipy import stats

import gpuload
from gpuload.transforms.base import RandomTransform
from gpuload.transforms.spatial.elastic import random_field
from tests.support import assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import (
    BOTH,
    OBLIQUE,
    WARP_ROUNDING,
    M,
    T,
    assert_same_image,
    assert_shares,
    assert_uniform,
    drawn_rows,
    matches_monai,
)

FIXED_AFFINE = {"rotate_range": [(0.3, 0.3)], "translate_range": [(1, 1), (-2, -2)], "scale_range": [(0.1, 0.1)]}


class Noise(RandomTransform):
    """The numbers that an elastic step in its place would draw."""

    arguments = {}  # noqa: RUF012

    def __init__(self, shape, normal):
        self.shape, self.normal = shape, normal

    def apply(self, volume):
        shape = np.repeat(np.array(self.shape)[:, None], volume.scope.count, axis=1)
        return random_field(volume, shape, np.ones(1), self.normal)


def noise_of_rows(array, shape, normal, device, count):
    return numpy(draws(Noise(shape, normal), array, device, count))


@pytest.mark.parametrize(
    ("shape", "spacing", "size"),
    [((2, 14, 11), (4, 3), None), ((1, 9, 1), (2.5, 2.5), None), ((2, 14, 11), (5, 20), (7, 16))],
)
def test_2d_replays_with_its_control_points(device, shape, spacing, size):
    array, options = volume(shape), {"spatial_size": size, "padding_mode": "zeros", **FIXED_AFFINE}
    rows = drawn_rows(T.Rand2DElastic(spacing, (0.5, 2), 0.6, **options), array, device, 6)
    points = create_control_grid(size or shape[1:], spacing).shape[1:]
    coins = [record.applied for *_, record in drawn_rows(T.RandFlip(0.6), array, device, 6)]
    assert set(coins) == {True, False}
    for (values, affine, record), noise, drawn in zip(
        rows, noise_of_rows(array, points, True, device, 6), coins, strict=True
    ):
        magnitude = record.details["magnitude"]
        theirs = M.Rand2DElastic(spacing, (magnitude, magnitude), float(drawn), **options)
        theirs.rand_affine_grid.dtype = np.float64  # in float32, far control points round by 3e-5 of a voxel
        theirs.deform_grid.R = SimpleNamespace(normal=lambda size, noise=noise: noise, uniform=lambda low, high: low)
        assert_same_image(values, theirs(meta_tensor(array, OBLIQUE)), WARP_ROUNDING, affine)


@pytest.mark.parametrize("shape", [(2, 9, 8, 7), (2, 6, 1, 5)])
def test_3d_replays_with_its_noise(device, shape):
    array = volume(shape)
    rows = drawn_rows(T.Rand3DElastic((0.5, 2), (5, 15), 0.6, **FIXED_AFFINE), array, device, 6)
    assert {record.applied for *_, record in rows} == {True, False}
    for (values, affine, record), noise in zip(rows, noise_of_rows(array, shape[1:], False, device, 6), strict=True):
        theirs = M.Rand3DElastic((1, 1), (1, 1), 1.0, **FIXED_AFFINE)
        theirs.rand_offset, theirs.sigma, theirs.magnitude = noise, record.details["sigma"], record.details["magnitude"]
        theirs._do_transform = record.applied
        assert_same_image(values, theirs(meta_tensor(array, OBLIQUE), randomize=False), WARP_ROUNDING, affine)


def test_a_skipped_deformation_still_gives_the_size():
    build = lambda T: T.Rand3DElastic((1, 2), (1, 2), 0.0, spatial_size=(4, 9, 5))  # noqa: E731
    matches_monai(build, volume((2, 7, 6, 5)), "cpu", WARP_ROUNDING)


def test_the_noise_is_independent_and_has_the_right_distribution(device):
    uniform = noise_of_rows(volume((1, 2, 2, 2)), (9, 10, 11), False, device, 2)
    assert_uniform(uniform.ravel(), -1, 1)
    assert np.abs(np.corrcoef(uniform.reshape(6, -1)) - np.eye(6)).max() < 0.12
    assert stats.kstest(noise_of_rows(volume((1, 2, 2)), (30, 31), True, device, 2).ravel(), "norm").pvalue > 1e-3


def test_sigma_and_magnitude_are_drawn_uniformly():
    records = [r for *_, r in drawn_rows(T.Rand3DElastic((0.5, 2), (5, 15), 0.6), volume((2, 2, 2, 2)), "cpu", 600)]
    assert_shares([record.applied for record in records], {True: 6, False: 4})
    assert_uniform([record.details["sigma"] for record in records if record.applied], 0.5, 2)
    assert_uniform([record.details["magnitude"] for record in records if record.applied], 5, 15)


def test_image_and_label_share_one_deformation(device):
    ramp = np.indices((12, 9, 8), np.float32)[:1]
    batch = draws(T.Rand3DElasticd(BOTH, (1, 2), (20, 30), prob=1.0), {"image": ramp, "label": ramp}, device, 3)
    assert_same(batch["label"], batch["label"].round())
    assert (batch["image"] - batch["label"]).abs().max() <= 0.5 + 1e-5
    assert (batch["label"].cpu() - torch.from_numpy(ramp)).abs().max() >= 2


def test_keys_of_different_sizes_cannot_share_a_deformation():
    item = {"image": volume((1, 8, 8)), "label": volume((1, 8, 9))}
    with pytest.raises(gpuload.DataError, match=r"\[8, 9\] is not \[8, 8\]"):
        T.Rand2DElasticd(BOTH, 4, (1, 2))(item)
