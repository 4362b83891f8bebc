"""Flips, turns, pads and crops, which must equal MONAI's bit for bit."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import gpuload
from tests.support import apply, assert_same, draws, meta_tensor, save_nifti, volume
from tests.transforms.spatial.oracle import (
    BOTH,
    OBLIQUE,
    M,
    T,
    affines,
    assert_same_image,
    assert_shares,
    drawn_rows,
    images,
    matches_monai,
    numbered,
    replays_in_monai,
    sizes,
    starts_of,
)

any_image = st.one_of(images(2), images(3))


def planes(ndim):
    return st.sampled_from(list(itertools.permutations(range(ndim), 2)))


@given(any_image, st.data())
def test_flip_and_rotate90(device, array, data):
    ndim = array.ndim - 1
    axes = data.draw(st.none() | st.integers(-ndim, ndim - 1) | planes(ndim))
    k, plane = data.draw(st.integers(-2, 5)), data.draw(planes(ndim))
    matches_monai(lambda T: T.Compose([T.Flip(axes), T.Rotate90(k, plane)]), array, device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_moving_voxels_keeps_their_type_and_every_bit(device, dtype):
    array = volume((2, 5, 4, 3), dtype=dtype) + dtype(np.iinfo(dtype).max - 100)
    matches_monai(lambda T: T.Compose([T.Rotate90(), T.ResizeWithPadOrCrop((3, 7, 3)), T.Flip(1)]), array, device)


@given(any_image, st.data())
def test_transpose(device, array, data):
    indices = data.draw(st.none() | st.permutations(range(array.ndim)))
    matches_monai(lambda T: T.Transpose(indices), array, device)


@given(st.sampled_from([2, 3]), st.data())
def test_orientation(device, ndim, data):
    array, affine = data.draw(images(ndim)), data.draw(affines(ndim))
    pairs = data.draw(st.permutations(["LR", "PA", "IS"][:ndim]))
    codes = "".join(data.draw(st.sampled_from(pair)) for pair in pairs)
    matches_monai(lambda T: T.Orientation(codes), array, device, affine=affine)
    matches_monai(lambda T: T.Orientation(as_closest_canonical=True), array, device, affine=affine)


@pytest.mark.parametrize("mode", ["constant", "reflect", "symmetric"])
@given(images(3), sizes(3, 0, 25), st.sampled_from(["symmetric", "end"]))
def test_spatial_pad(device, mode, array, size, method):
    if mode == "reflect":  # torch mirrors only once
        size = np.minimum(size, 2 * np.array(array.shape[1:]) - 1).tolist()
    fill = {"constant_values": 2.5} if mode == "constant" else {}
    matches_monai(lambda T: T.SpatialPad(size, method, mode, **fill), array, device)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_padding_is_numpys_however_wide_and_whichever_way_it_is_read(device, mode):
    array, widths = volume((1, 3, 1, 270)), (7, 2, 1, 2, 300, 5)
    padded = np.pad(array, [(0, 0), *np.reshape(widths, (3, 2))], mode)
    for turn in (0, 1, 2):
        steps = T.Compose([T.BorderPad(widths, mode), T.Rotate90(turn, (0, 2))])
        assert_same(apply(steps, array, device), np.rot90(padded, turn, (1, 3)))


@given(any_image, st.data())
def test_other_pads(device, array, data):
    ndim = array.ndim - 1
    border = data.draw(st.one_of(*(sizes(count, -1, 3) for count in (1, ndim, 2 * ndim))))
    k, size = data.draw(st.integers(1, 5) | sizes(ndim, 0, 6)), data.draw(sizes(ndim, -1, 14))
    matches_monai(lambda T: T.BorderPad(border, value=-1.5), array, device)
    matches_monai(lambda T: T.DivisiblePad(k, method="end"), array, device)
    matches_monai(lambda T: T.ResizeWithPadOrCrop(size), array, device)


@given(any_image, st.data())
def test_fixed_crops(device, array, data):
    ndim = array.ndim - 1
    inside = tuple(data.draw(st.integers(0, n - 1)) for n in array.shape[1:])
    size, axes = data.draw(sizes(ndim, 1, 14)), data.draw(st.integers(1, ndim))
    matches_monai(lambda T: T.CenterSpatialCrop([n - 2 for n in size]), array, device)
    matches_monai(lambda T: T.SpatialCrop(inside, size), array, device)
    matches_monai(lambda T: T.SpatialCrop(roi_start=inside[:axes], roi_end=np.add(inside, size)[:axes]), array, device)
    matches_monai(
        lambda T: T.SpatialCrop(roi_slices=[slice(-1 - inside[0], None), slice(None, size[1])]), array, device
    )


def test_a_crop_takes_its_box_from_the_sample(device):
    item = {"image": meta_tensor(volume((1, 9, 8, 7))), "centre": np.array([[3.6, 2.2, 4.0]]), "size": [3, 4, 2]}
    ours, theirs = T.SpatialCropd("image", "centre", "size"), M.SpatialCropd("image", "centre", "size")
    assert_same_image(apply(ours, item, device)["image"], theirs(item)["image"])


@given(st.sampled_from([2, 3]), st.booleans(), st.data())
def test_crop_foreground(device, ndim, allow_smaller, data):
    image = -np.abs(data.draw(images(ndim)))
    for _ in range(2):
        image[tuple(data.draw(st.integers(0, n - 1)) for n in image.shape)] = 0.5
    item = {"image": meta_tensor(image, OBLIQUE), "label": meta_tensor(volume((1, *image.shape[1:])), OBLIQUE)}
    options = {"margin": data.draw(sizes(ndim, 0, 3)), "k_divisible": data.draw(sizes(ndim, 1, 4))}
    ours = apply(T.CropForegroundd(BOTH, "image", allow_smaller=allow_smaller, **options), item, device)
    theirs = M.CropForegroundd(BOTH, "image", allow_smaller=allow_smaller, **options)(item)
    for key in BOTH:
        assert_same_image(ours[key], theirs[key])
    for key in ("foreground_start_coord", "foreground_end_coord"):
        np.testing.assert_array_equal(ours[key], theirs[key])


def test_crop_foreground_with_a_selection_and_corners():
    image, options = volume((3, 9, 8)), {"select_fn": lambda x: x > 1.9, "channel_indices": [0, 2]}
    ours, theirs = (library.CropForeground(return_coords=True, **options)(image) for library in (T, M))
    assert_same(ours[0], theirs[0])
    np.testing.assert_array_equal(ours[1:], theirs[1:])


@pytest.mark.parametrize("shape", [(2, 5, 5), (1, 4, 4, 3)])
def test_random_flips_and_turns_replay(device, shape):
    array = volume(shape)
    replays_in_monai(T.RandFlip(0.5, (0, 1)), lambda: M.Flip((0, 1)), array, device)
    replays_in_monai(T.RandAxisFlip(0.6), lambda axis: M.Flip(axis), array, device)
    replays_in_monai(T.RandRotate90(0.7, 3, (1, 0)), lambda k: M.Rotate90(k, (1, 0)), array, device, count=20)


def test_random_flips_and_turns_are_drawn_evenly(device):
    def outcomes(transform, name):
        return [
            r.details[name] if r.applied else None for *_, r in drawn_rows(transform, volume((1, 2, 2, 2)), device, 900)
        ]

    assert_shares(outcomes(T.RandAxisFlip(0.6), "axis"), {None: 2, 0: 1, 1: 1, 2: 1})
    assert_shares(outcomes(T.RandRotate90(0.5, max_k=2), "k"), {None: 2, 1: 1, 2: 1})


def test_random_crops_start_anywhere_inside(device):
    shape, size = (6, 5, 2), (4, 3, 3)
    image = numbered(shape)
    for crop in T.RandSpatialCrop(size), T.RandSpatialCropSamples(size, 3):
        rows = drawn_rows(crop, image, device, 300)
        starts = starts_of([values for values, *_ in rows], shape)
        assert_shares(starts, dict.fromkeys(itertools.product(range(3), range(3), [0]), 1))
        for (values, affine, _), start in zip(rows[:10], starts, strict=False):
            expected = M.SpatialCrop(roi_start=start, roi_end=np.add(start, size))(meta_tensor(image, OBLIQUE))
            assert_same_image(values, expected, affine=affine)
    assert len(rows) == 900
    assert_shares([a == b for a, b in zip(starts[::3], starts[1::3], strict=True)], {True: 1, False: 8})


def test_random_sizes_are_drawn_evenly_and_shared_by_keys():
    image, crop = numbered((7, 6)), T.RandSpatialCropSamplesd(BOTH, (2, 4), 600, (4, -1), random_size=True)
    crops = crop.set_random_state(0)({"image": image, "label": image})
    assert_shares([c["image"].shape[1:] for c in crops], dict.fromkeys(itertools.product((2, 3, 4), (4, 5, 6)), 1))
    assert all(c["image"].equal(c["label"]) for c in crops)


def test_crops_in_the_tail_keep_image_and_label_together(device):
    image = volume((1, 9, 8, 7))
    steps = [T.RandAxisFlipd(BOTH, 0.5), T.RandSpatialCropd(BOTH, (5, 5, 4)), T.RandRotate90d(BOTH, 0.5)]
    batch = draws(T.Compose(steps), {"image": image, "label": 2 * image}, device, 16)
    assert_same(2 * batch["image"], batch["label"])


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (T.CropForegroundd(BOTH, "label"), "label.nii.*no foreground"),
        (T.SpatialCropd(BOTH, roi_start=(9, 0, 0), roi_end=(12, 3, 3)), "image.nii.*leaves nothing"),
        (T.SpatialPadd(BOTH, (8, 8)), "image.nii.*2 entries.*SqueezeDim"),
        (T.Transposed("image", (0, 2, 1)), "image.nii.*has 4 axes"),
        (T.Zoomd(BOTH, 0.1), "image.nii.*leaves nothing"),
        (T.Spacingd(BOTH, 1e-4), "image.nii.*millimetres"),
        (T.Rand2DElasticd(BOTH, 4, (1, 2)), "image.nii.*2 spatial axes"),
    ],
)
def test_data_that_does_not_fit_a_step_is_named(tmp_path, step, cause):
    item = {key: save_nifti(tmp_path / f"{key}.nii", np.zeros((6, 5, 4), np.float32)) for key in BOTH}
    with pytest.raises(gpuload.DataError, match=cause):
        apply(T.Compose([T.LoadImaged(BOTH), T.EnsureChannelFirstd(BOTH), step]), item, "cpu")


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, -1), (np.float16, 0.1)])
def test_a_pad_value_has_the_images_type_whatever_follows(device, dtype, value):
    image, pad = volume((1, 3, 4), dtype=dtype), T.BorderPad(1, value=value)
    assert_same(apply(T.Compose([pad, T.CastToType(np.float32)]), image, device), pad(image).float())


@pytest.mark.parametrize(
    "step",
    [
        T.ResizeWithPadOrCropd(BOTH, 4),
        T.Affined(BOTH, spatial_size=4),
        T.RandAffined(BOTH, 4),
        T.Rand3DElasticd(BOTH, (1, 2), (1, 2), 4),
    ],
    ids=lambda step: step.name,
)
@pytest.mark.parametrize(("shape", "affine"), [((1, 6, 5, 4), OBLIQUE), ((1, 8, 5, 4), None)])
def test_whatever_crops_refuses_a_label_on_another_grid(step, shape, affine):
    with pytest.raises(gpuload.DataError, match="grids differ"):
        step({"image": meta_tensor(volume((1, 6, 5, 4))), "label": meta_tensor(volume(shape), affine)})


def test_a_picture_and_a_smaller_mask_share_a_grid_once_resized(device, tmp_path):
    item = {key: str(tmp_path / f"{key}.png") for key in BOTH}
    for path, side in zip(item.values(), (16, 8), strict=True):
        Image.fromarray(volume((side, side), dtype=np.uint8)).save(path)
    steps = [T.LoadImaged(BOTH, ensure_channel_first=True), T.Resized(BOTH, (6, 6)), T.RandSpatialCropd(BOTH, 4)]
    assert draws(T.Compose(steps), item, device, 2)["label"].shape == (2, 1, 4, 4)
