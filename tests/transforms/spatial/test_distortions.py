"""Grid distortion, smooth fields, spline orders and GridSplit, against MONAI."""

import numpy as np
import pytest
import torch

import gpuload
from gpuload.transforms.base import RandomTransform
from tests.support import apply, assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import (
    BOTH,
    OBLIQUE,
    WARP_ROUNDING,
    M,
    T,
    assert_same_image,
    assert_uniform,
    drawn_rows,
    matches_monai,
    replays_in_monai,
)


@pytest.mark.parametrize(("shape", "cells"), [((2, 13, 10, 9), (3, 5, 5)), ((1, 12, 3), 4), ((1, 6, 1, 11), 2)])
@pytest.mark.parametrize("mode", ["bilinear", 1])
def test_grid_distortion(device, shape, cells, mode):
    """The sizes leave over nothing, one voxel, part of a cell, more than a cell, and everything."""
    ours = T.RandGridDistortion(cells, 0.5, 0.3, mode)
    fixed = lambda distort_steps, **_: M.GridDistortion(cells, distort_steps, mode)  # noqa: E731
    replays_in_monai(ours, fixed, volume(shape), device, WARP_ROUNDING)


def test_grid_distortion_draws_and_fixed_steps():
    rows = drawn_rows(T.RandGridDistortion(3, 1.0, (-0.1, 0.2)), volume((1, 6, 6)), "cpu", 40)
    assert_uniform(np.ravel([record.details["distort_steps"] for _, _, record in rows]), 0.9, 1.2)
    steps = [(1.2, 0.7, 1.1), (0.9, 1.3, 1.0, 0.8)]
    matches_monai(lambda L: L.GridDistortion((2, 3), steps), volume((1, 9, 11)), "cpu", WARP_ROUNDING)


@pytest.mark.parametrize(
    ("order", "padding"),
    [
        (0, "zeros"),
        (1, "constant"),
        (0, "border"),
        (1, "nearest"),
        (0, "reflection"),
        (1, "mirror"),
        (1, "grid-constant"),
    ],
)
@pytest.mark.parametrize("shape", [(1, 7, 9, 8), (2, 1, 9, 8)])
def test_spline_orders(device, shape, order, padding):
    def affine(L):
        given = {"translate_params": (0.13, 1.21, -2.3), "spatial_size": (6, 11, 9), "image_only": True}
        return L.Affine((0.31, 0.2, -0.13), **given, mode=order, padding_mode=padding)

    matches_monai(affine, volume(shape), device, WARP_ROUNDING * order)


@pytest.mark.parametrize("order", [0, 1])
def test_spline_orders_in_other_steps(order):
    """Halving the spacing puts every other voxel exactly between two, where order 0 rounds up."""
    image, rounding = volume((1, 7, 9, 8)), WARP_ROUNDING * order
    matches_monai(lambda L: L.Spacing(0.5, mode=order), image, "cpu", rounding, np.eye(4))
    matches_monai(lambda L: L.Resize((5, 11, 6), mode=order), image, "cpu", rounding)
    matches_monai(lambda L: L.Zoom(1.3, mode=order), image, "cpu", rounding)
    ranges = {"rotate_range": [(0.3, 0.3)], "translate_range": [(0.2, 0.2)], "mode": order}
    matches_monai(lambda L: L.RandAffine(1.0, **ranges), image[:, :1], "cpu", rounding)


def points_of(step, image, device, count, channels, *values):
    """The random points that `step` draws in each row, with their padding."""

    class Points(RandomTransform):
        def apply(self, volume):
            return step.points(volume, channels, *values)

    return torch.as_tensor(numpy(draws(Points(), image, device, count)))


@pytest.mark.parametrize(
    ("name", "given", "dtype"),
    [
        ("RandSmoothFieldAdjustIntensity", {"mode": "area", "gamma": (0.1, 1.0)}, np.float32),
        ("RandSmoothFieldAdjustIntensity", {"mode": "trilinear", "gamma": (0.5, 3.0)}, np.int16),
        ("RandSmoothFieldAdjustContrast", {"mode": "trilinear", "align_corners": True, "gamma": (0.5, 3)}, np.float32),
        ("RandSmoothDeform", {"field_mode": "trilinear", "def_range": (-0.1, 0.2)}, np.uint8),
        (
            "RandSmoothDeform",
            {
                "def_range": (-0.2, 0.2),
                "grid_mode": "bilinear",
                "grid_align_corners": True,
                "grid_padding_mode": "zeros",
            },
            np.float32,
        ),
    ],
)
def test_smooth_fields(device, name, given, dtype):
    deforms = "def_range" in given
    image = meta_tensor(volume((2, 9, 8, 7) if deforms else (2, 10, 12, 7), dtype=dtype), OBLIQUE)
    ours, theirs = (getattr(L, name)((10, 12, 7), (3, 2, 4), 1, prob=1.0, **given) for L in (T, M))
    low, high = given["def_range" if deforms else "gamma"]
    points = points_of(ours, image, device, 3, 3 if deforms else 1, low, high, 0 if deforms else 1)
    assert_uniform(points[..., 1:-1, 1:-1, 1:-1].flatten().numpy(), low, high)
    theirs.randomize()
    assert points[0, 0, 0, 0, 0] == theirs.sfield.field.flatten()[0]
    batch = draws(ours, image, device, 3)
    for row, meta, drawn in zip(batch, gpuload.metadata(batch), points, strict=True):
        theirs.sfield.field = drawn[None]
        expected = theirs(image, randomize=False)
        if dtype == np.int16:  # a factor within rounding of a whole number may be truncated either way
            assert numpy(row).dtype == dtype and (numpy(row) != numpy(expected)).mean() < 0.005
        else:
            assert_same_image(row, expected, WARP_ROUNDING * (dtype == np.float32), meta.affine)


def test_a_smooth_field_is_shared_by_keys_and_skipped_by_some_rows():
    image = volume((1, 8, 8))
    steps = [T.RandSmoothDeformd(BOTH, (8, 8), (3, 3), prob=0.5, def_range=0.3)]
    steps.append(T.RandSmoothFieldAdjustContrastd(BOTH, (8, 8), (3, 3), prob=0.5))
    batch = draws(T.Compose(steps), dict.fromkeys(BOTH, image), "cpu", 24)
    assert_same(batch["image"], batch["label"])
    assert 0 < sum(np.array_equal(numpy(row), image) for row in batch["image"]) < 12


@pytest.mark.parametrize(("grid", "size"), [((2, 3), None), ((3, 1), 4), ((2, 2), {"image": (5, 7), "label": 2})])
def test_grid_split(device, grid, size):
    item = {"image": meta_tensor(volume((2, 11, 14)), OBLIQUE), "label": meta_tensor(volume((1, 6, 5), 1)), "id": 3}
    theirs = M.GridSplitd(BOTH, grid, size)(item)
    for ours, patch in zip(apply(T.GridSplitd(BOTH, grid, size), item, device), theirs, strict=True):
        assert ours["id"] == 3
        for key in BOTH:
            assert_same_image(ours[key], patch[key])


def test_grid_split_names_an_image_that_is_too_small():
    with pytest.raises(gpuload.DataError, match="too small"):
        apply(T.GridSplit((2, 2), 9), volume((1, 8, 12)), "cpu")
