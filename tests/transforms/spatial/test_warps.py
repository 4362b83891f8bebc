"""Affine warps and resampling by affines."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpuload
from tests.support import apply, assert_same, draws, meta_tensor, numpy, volume
from tests.transforms.spatial.oracle import (
    BOTH,
    OBLIQUE,
    WARP_ROUNDING,
    M,
    T,
    affines,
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

SAMPLERS = [
    (2, "bilinear", "border", False),
    (2, "bicubic", "reflection", False),
    (2, "nearest", "zeros", False),
    (3, "bilinear", "zeros", False),
    (3, "bilinear", "reflection", True),
    (3, "nearest", "reflection", False),
]


def rounding(mode):
    return "ties" if mode == "nearest" else WARP_ROUNDING


@pytest.mark.parametrize(("ndim", "mode", "padding", "corners"), SAMPLERS)
@given(st.booleans(), st.sampled_from(["XYZ", "ZXZ", "yzx"]), st.data())
def test_rotate(device, ndim, mode, padding, corners, keep_size, order, data):
    # With align_corners, MONAI's grid for an axis of one voxel is not the one that its affine describes.
    array, angle = data.draw(images(ndim, 1 + corners)), data.draw(reals(-3, 3, 2 * ndim - 3))
    options = {"keep_size": keep_size, "align_corners": corners, "rotate_order": order}
    matches_monai(lambda T: T.Rotate(angle, mode=mode, padding_mode=padding, **options), array, device, rounding(mode))


@pytest.mark.parametrize(("ndim", "mode", "padding", "corners"), SAMPLERS)
@given(st.data())
def test_affine(device, ndim, mode, padding, corners, data):
    array = data.draw(images(ndim, 2 if mode == "nearest" else 1))
    parts = [reals(-3, 3, 3), reals(-0.4, 0.4, 2 * ndim), reals(-3, 3, ndim), reals(0.6, 1.5, ndim)]
    amounts, size = [data.draw(st.none() | part) for part in parts], data.draw(st.none() | sizes(ndim, -1))

    def build(T):
        return T.Affine(*amounts, None, size, mode, padding, align_corners=corners, image_only=True)

    if corners:  # MONAI's affine leaves out the stretch that align_corners gives its grid
        assert_same(apply(build(T), array, device), build(M)(array), WARP_ROUNDING)
    else:
        matches_monai(build, array, device, rounding(mode))


@pytest.mark.parametrize("options", [{"align_corners": True}, {"normalized": True, "scale_params": (0.2,) * 3}])
def test_the_affine_of_a_stretched_grid_says_where_voxels_came_from(options):
    ramps = np.indices((9, 8, 7), np.float32)
    options = {"rotate_params": 0.1, "spatial_size": (4, 3, 5), "scale_params": (0.5,) * 3} | options
    result, matrix = T.Affine(**options)(ramps)
    assert_same(result, M.Affine(**options)(ramps)[0], WARP_ROUNDING)
    positions = np.einsum("ij,jxyz->ixyz", matrix[:3], [*np.indices((4, 3, 5)), np.ones((4, 3, 5))])
    np.testing.assert_allclose(result, positions, atol=1e-5)
    np.testing.assert_allclose(result.affine, matrix)


def test_affine_takes_a_matrix_and_gives_one():
    image, matrix = meta_tensor(volume((1, 7, 6, 5)), OBLIQUE), torch.tensor(OBLIQUE, dtype=torch.float32) / 2
    matrix[3, 3] = 1
    ours, theirs = T.Affine(affine=matrix)(image), M.Affine(affine=matrix)(image)
    assert_same_image(ours[0], theirs[0], WARP_ROUNDING)
    np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)
    assert_same(T.Affined("image", affine=matrix)({"image": image})["image"], ours[0])


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_a_warp_gives_float32_drawn_or_not(device, dtype):
    array = volume((1, 6, 5), dtype=dtype)
    matches_monai(lambda T: T.RandRotate((0.3, 0.3), prob=1.0), array, device, WARP_ROUNDING)
    matches_monai(lambda T: T.RandRotate(0.3, prob=0.0), array, device)


@pytest.mark.parametrize(
    ("ndim", "mode", "padding"), [(2, "bilinear", "zeros"), (3, "bilinear", "border"), (3, "nearest", "border")]
)
@given(st.booleans(), st.booleans(), st.data())
def test_spacing(device, ndim, mode, padding, diagonal, scale_extent, data):
    array, affine = data.draw(images(ndim, 3 if scale_extent else 1)), data.draw(affines(ndim))
    pixdim = data.draw(reals(0.7, 2.5, data.draw(st.integers(1, ndim))))
    build = lambda T: T.Spacing(pixdim, diagonal, mode, padding, scale_extent=scale_extent)  # noqa: E731
    matches_monai(build, array, device, rounding(mode), affine)


@pytest.mark.parametrize(
    "options",
    [{"pixdim": (1.0005, -1, 2.5)}, {"pixdim": (2, 2, 2), "min_pixdim": (0.9, 1.9, 1), "max_pixdim": (2, 2, 2.6)}],
)
def test_spacing_keeps_axes_that_are_close_enough(device, options):
    matches_monai(
        lambda T: T.Spacing(**options), volume((1, 9, 8, 7)), device, WARP_ROUNDING, np.diag([1, 1.5, 2.5, 1])
    )


def test_spacing_gives_a_label_the_shape_of_its_image(device):
    array = volume((1, 6, 6, 6))
    item = {
        "image": meta_tensor(array, np.diag([0.99999] * 3 + [1])),
        "label": meta_tensor(array, np.diag([1.00001] * 3 + [1])),
    }
    for same in (True, False):
        ours = apply(T.Spacingd(BOTH, 2, ensure_same_shape=same), item, device)
        assert ours["label"].shape == M.Spacingd(BOTH, 2, ensure_same_shape=same)(item)["label"].shape
        assert (ours["label"].shape == ours["image"].shape) == same


@given(images(3), affines(3), sizes(3), reals(-0.3, 0.3, 3))
def test_resample_to_match(device, array, affine, size, angles):
    moved = M.utils.create_translate(3, angles) @ M.utils.create_rotate(3, angles) @ np.diag([0.8, 1.3, 1.1, 1])
    item = {"image": meta_tensor(array, affine), "other": meta_tensor(volume((1, *size)), affine @ moved)}
    theirs = M.ResampleToMatchd("image", "other")(item)["image"]
    assert_same_image(apply(T.ResampleToMatchd("image", "other"), item, device)["image"], theirs, WARP_ROUNDING)
    assert_same_image(T.ResampleToMatch()(item["image"], item["other"]), theirs, WARP_ROUNDING)


@pytest.mark.parametrize("shape", [(2, 7, 6), (1, 6, 1, 5), (2, 7, 6, 5)])
def test_random_warps_replay(device, shape):
    array, ndim = volume(shape), len(shape) - 1
    replays_in_monai(T.RandRotate(0.5, (0.1, 0.9), 2, 0.5), lambda angle: M.Rotate(angle), array, device, WARP_ROUNDING)

    def fixed(matrix):
        return M.Affine(affine=np.vstack([matrix, np.eye(ndim + 1)[-1]]), padding_mode="zeros", image_only=True)

    ranges = (1, 1, 1), (0.2,) * 6, (2, 2, 2), (0.3, 0.3, 0.3)
    replays_in_monai(T.RandAffine(0.5, *ranges, padding_mode="zeros"), fixed, array, device, WARP_ROUNDING)


@pytest.mark.parametrize("ndim", [2, 3])
def test_rand_affine_reads_its_ranges_as_monai_does(device, ndim):
    """Ranges of no width leave one outcome. A None shifts the later entries left, and a lone entry is for axis 0."""
    ranges = [None, (0.3, 0.3), (-0.5, -0.5)], [(0.1, 0.1), (0.2, 0.2)], [(2, 2)], [(0.2, 0.2), (-0.1, -0.1)]
    array, size = volume((1, 7, 6, 5)[: ndim + 1]), (4, 9, -1)[:ndim]
    for prob in (1.0, 0.0):
        matches_monai(
            lambda T, p=prob: T.RandAffine(p, *ranges, size, padding_mode="zeros"), array, device, WARP_ROUNDING
        )


def test_random_warps_are_drawn_uniformly(device):
    array = volume((1, 2, 2, 2))
    records = [record for *_, record in drawn_rows(T.RandRotate(0.5, (0.1, 0.9), 2, 0.3), array, device, 1000)]
    assert_shares([record.applied for record in records], {True: 3, False: 7})
    angles = np.array([record.details["angle"] for record in records if record.applied]).T
    for drawn, limits in zip(angles, [(-0.5, 0.5), (0.1, 0.9), (-2, 2)], strict=True):
        assert_uniform(drawn, *limits)
    assert np.abs(np.corrcoef(angles) - np.eye(3)).max() < 0.2

    warp = T.RandAffine(0.5, translate_range=3, scale_range=(0.2, (0.1, 0.5)), padding_mode="zeros")
    matrices = np.array([r.details["matrix"] for *_, r in drawn_rows(warp, array, device, 1000) if r.applied])
    assert_uniform(matrices[:, 0, 3], -3, 3)
    assert_uniform(matrices[:, 0, 0], 0.8, 1.2)
    assert_uniform(matrices[:, 1, 1], 1.1, 1.5)
    assert (matrices[:, 2, 2] == 1).all() and not matrices[:, 1:, 3].any()


def test_a_warp_after_a_crop_pads_at_the_edge_of_the_crop(device):
    def build(T):
        return T.Compose(
            [T.RandFlip(1.0, 1), T.CenterSpatialCrop((5, 4, 6)), T.Rotate((0.5, 0.4, 0.3), padding_mode="zeros")]
        )

    matches_monai(build, volume((1, 11, 10, 9)), device, WARP_ROUNDING)


def test_a_label_is_not_blended_unless_a_mode_says_so():
    item = {"label": volume((1, 9, 8, 7), dtype=np.uint8) // 50 * 7}
    for build in (
        lambda **mode: T.Rotated("label", 0.3, **mode),
        lambda **mode: T.Resized("label", (5, 11, 6), **mode),
        lambda **mode: T.Spacingd("label", 1.3, **mode),
    ):
        image = {"label": meta_tensor(item["label"])}
        assert set(np.unique(numpy(build()(image)["label"]))) == {0, 7}
        assert len(np.unique(numpy(build(mode="bilinear")(image)["label"]))) > 2
    dataset = gpuload.Dataset([item], T.RandRotated("label", 0.3, mode="bilinear"), device="cpu")
    assert "blends the classes" in str(gpuload.DataLoader(dataset).plan)


def test_nan_is_reported_before_a_warp_spreads_it(device):
    array = volume((1, 6, 5))
    array[0, 2, 2] = np.nan
    for step in T.Rotate(0.2), T.Resize((3, 3)):
        with pytest.raises(gpuload.DataError, match="1 of its voxels are NaN"):
            draws(step, array, device, 1)
