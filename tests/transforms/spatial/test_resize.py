import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import assert_same, meta_tensor, volume
from tests.transforms.spatial.oracle import (
    OBLIQUE,
    SUM_ROUNDING,
    WARP_ROUNDING,
    M,
    T,
    assert_same_image,
    assert_shares,
    assert_uniform,
    drawn_rows,
    images,
    matches_monai,
    reals,
    replays_in_monai,
    sizes,
)

ROUNDINGS = {"area": SUM_ROUNDING, "nearest": 0, "nearest-exact": 0}


@pytest.mark.parametrize(
    ("ndim", "mode", "corners"),
    [
        (2, "area", None),
        (3, "area", None),
        (3, "nearest", None),
        (3, "nearest-exact", None),
        (3, "trilinear", False),
        (3, "trilinear", True),
        (2, "bicubic", False),
        (2, "bicubic", True),
    ],
)
@given(st.data())
def test_resize(device, ndim, mode, corners, data):
    # With align_corners, MONAI gives an axis of one voxel an affine that cannot be inverted.
    array, size = data.draw(images(ndim, 1 + bool(corners))), data.draw(sizes(ndim, 1 + bool(corners), 23))
    rounding = ROUNDINGS.get(mode, WARP_ROUNDING)
    matches_monai(lambda T: T.Resize(size, mode=mode, align_corners=corners), array, device, rounding)


@pytest.mark.parametrize(("old", "new"), [(70001, 69997), (4099, 12289), (513, 96)])
def test_area_finds_its_inputs_exactly_on_long_axes(device, old, new):
    matches_monai(lambda T: T.Resize((2, new)), volume((1, 3, old)), device, SUM_ROUNDING)


def test_area_does_not_depend_on_the_order_in_memory():
    array, resize = volume((2, 23, 19, 17)), T.Resize((5, 7, 4))
    assert_same(resize(np.asfortranarray(array)), resize(array))


@pytest.mark.parametrize(
    "options",
    [
        {"spatial_size": 7, "size_mode": "longest"},
        {"spatial_size": (-1, 4)},
        {"spatial_size": (5, 14), "anti_aliasing": True},
        {"spatial_size": (5, 14), "anti_aliasing": True, "anti_aliasing_sigma": 1.2},
    ],
)
def test_resize_options(device, options):
    matches_monai(lambda T: T.Resize(**options), volume((2, 17, 10)), device, SUM_ROUNDING)


def test_resize_adds_the_axes_that_an_image_lacks():
    array = volume((1, 6, 5))
    assert_same(T.Resize((3, 4, 2))(array), M.Resize((3, 4, 2))(array), SUM_ROUNDING)


@pytest.mark.parametrize(
    ("ndim", "mode", "padding"),
    [
        (2, "area", "edge"),
        (3, "area", "edge"),
        (2, "area", "symmetric"),
        (3, "nearest", "edge"),
        (3, "trilinear", "edge"),
        (2, "bilinear", "constant"),
    ],
)
@given(st.booleans(), st.data())
def test_zoom(device, ndim, mode, padding, keep_size, data):
    array, zoom = data.draw(images(ndim, 2)), data.draw(reals(0.5, 2, data.draw(st.sampled_from([1, ndim]))))
    options = {"keep_size": keep_size} | ({"value": 3.0} if padding == "constant" else {})
    build = lambda T: T.Zoom(zoom * (ndim // len(zoom)), mode, padding, **options)  # noqa: E731
    matches_monai(build, array, device, ROUNDINGS.get(mode, WARP_ROUNDING))


@pytest.mark.parametrize(
    ("shape", "low", "high", "options"),
    [
        ((2, 13, 10), 0.6, 1.5, {}),
        ((1, 9, 8, 1), (0.6, 1), (1.5, 1), {}),
        ((1, 9, 8, 7), (0.6,) * 3, (1.5,) * 3, {"mode": "trilinear", "align_corners": True}),
        ((2, 13, 10), 0.6, 1.5, {"padding_mode": "constant"}),
    ],
)
def test_rand_zoom_replays(device, shape, low, high, options):
    def fixed(zoom):
        return M.Zoom(zoom * ((len(shape) - 1) // len(zoom)), **options)

    replays_in_monai(T.RandZoom(0.6, low, high, **options), fixed, volume(shape), device, WARP_ROUNDING, 12)


def test_rand_zoom_is_drawn_uniformly(device):
    rows = drawn_rows(T.RandZoom(0.7, (0.6, 1), (1.5, 1.2)), volume((1, 2, 2, 2)), device, 1000)
    assert_shares([record.applied for *_, record in rows], {True: 7, False: 3})
    x, y, z = np.array([record.details["zoom"] for *_, record in rows if record.applied]).T
    assert (x == y).all()
    assert_uniform(x, 0.6, 1.5)
    assert_uniform(z, 1, 1.2)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 9, 8, 1), {}),
        ((1, 9, 8, 7), {"align_corners": True}),
        ((1, 9, 8), {"downsample_mode": "area", "upsample_mode": "bilinear"}),
    ],
)
def test_low_resolution_replays(device, shape, options):
    def fixed(zoom):
        return M.RandSimulateLowResolution(1.0, zoom_range=(zoom, zoom), **options)

    transform = T.RandSimulateLowResolution(0.5, zoom_range=(0.2, 1), **options)
    replays_in_monai(transform, fixed, volume(shape), device, WARP_ROUNDING)


def test_low_resolution_is_drawn_uniformly(device):
    rows = drawn_rows(T.RandSimulateLowResolution(0.5), volume((1, 2, 2, 2)), device, 600)
    assert_uniform([record.details["zoom"] for *_, record in rows if record.applied], 0.5, 1)


def test_each_key_has_its_own_modes():
    item = {key: meta_tensor(volume((1, 9, 8, 7)), OBLIQUE) for key in "ab"}
    options = {"mode": ("trilinear", "nearest"), "align_corners": (True, None)}
    ours, theirs = T.Zoomd(list("ab"), 0.8, **options)(item), M.Zoomd(list("ab"), 0.8, **options)(item)
    for key in item:
        assert_same_image(ours[key], theirs[key], WARP_ROUNDING)
