"""The recipe against nnU-Net's steps, spelled out in SciPy and torch for the parameters that each row drew."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn.functional import interpolate

import gpuload
from tests.support import assert_same, draws, numpy, volume
from tests.transforms.spatial.oracle import WARP_ROUNDING, T, assert_shares, assert_uniform

SHAPE, PATCH = (13, 12, 7), (8, 7, 9)
STEPS = ("warp", "noise", "blur", "brightness", "contrast", "resolution", "inverted gamma", "gamma", "x", "y", "z")


def warped(array, angle, scale):
    if not any(angle) and set(scale) == {1}:
        start = np.floor_divide(SHAPE, 2) - np.floor_divide(PATCH, 2) + 4
        return np.pad(array, 4)[tuple(map(slice, start, start + PATCH))]
    matrix = Rotation.from_euler("xyz", angle).as_matrix() * scale
    offset = np.subtract(SHAPE, 1) / 2 - matrix @ (np.subtract(PATCH, 1) / 2)
    return ndimage.affine_transform(array, matrix, offset, PATCH, order=1, mode="grid-constant")


def voted(label, **drawn):
    """Each label's share of every voxel. The padding counts as 0."""
    others = np.array([warped((label == value).astype(float), **drawn) for value in (1, 2, 3)])
    return np.concatenate([1 - others.sum(axis=0, keepdims=True), others])


def blurred(x, sigma):
    widths = [min(range(1, 9, 2), key=lambda odd, s=s: abs(odd - (6 * s + 0.5))) for s in sigma]
    return ndimage.gaussian_filter(x, sigma, mode="mirror", radius=[width // 2 for width in widths])


def coarse(x, zoom):
    small = interpolate(
        torch.from_numpy(x)[None, None].float(), [round(n * zoom) for n in x.shape], mode="nearest-exact"
    )
    return interpolate(small, x.shape, mode="trilinear")[0, 0].double().numpy()


def gamma_corrected(x, gamma):
    curved = ((x - x.min()) / np.ptp(x)) ** gamma
    return (curved - curved.mean()) / curved.std() * x.std() + x.mean()


INTENSITY = {
    "blur": lambda x, sigma: blurred(x, sigma[0]),
    "brightness": lambda x, factor: x * factor[0],
    "contrast": lambda x, factor: ((x - x.mean()) * factor[0] + x.mean()).clip(x.min(), x.max()),
    "resolution": lambda x, zoom: coarse(x, zoom[0]),
    "inverted gamma": lambda x, gamma: -gamma_corrected(-x, gamma[0]),
    "gamma": lambda x, gamma: gamma_corrected(x, gamma[0]),
}


@pytest.fixture(scope="module")
def rows(device):
    """The sample, and for each row its image, its label and its records by name."""
    item = {"image": volume((1, *SHAPE)), "label": volume((1, *SHAPE), 1, np.uint8) % 4}
    batch = draws(T.nnunet_augmentation(PATCH), item, device, 1500)
    records = [dict(zip(STEPS, meta.records, strict=True)) for meta in gpuload.metadata(batch["image"])]
    return item, list(zip(numpy(batch["image"]), numpy(batch["label"]), records, strict=True))


def test_rows_are_what_nnunet_makes_of_their_draws(rows):
    item, rows = rows
    for image, label, records in rows[:300]:
        mirrored = [axis for axis, name in enumerate("xyz") if records[name].applied]
        shares = voted(item["label"][0], **records["warp"].details)
        chosen = np.take_along_axis(shares, np.flip(label[0], mirrored).astype(int)[None], axis=0)[0]
        assert (chosen > shares.max(axis=0) - 3e-4).all()  # shares that are equal as float16 are a tie
        if records["noise"].applied:
            continue
        x = warped(item["image"][0].astype(float), **records["warp"].details)
        for name, step in INTENSITY.items():
            x = step(x, **records[name].details) if records[name].applied else x
        assert_same(image[0], np.flip(x, mirrored).astype(np.float32), WARP_ROUNDING)


def test_steps_have_nnunets_probabilities_and_ranges(rows):
    records = [of_row for *_, of_row in rows[1]]
    chances = dict(zip(STEPS[1:], (0.1, 0.1, 0.15, 0.15, 0.125, 0.1, 0.3, 0.5, 0.5, 0.5), strict=True))
    for name, chance in chances.items():
        assert_shares([of_row[name].applied for of_row in records], {True: chance, False: 1 - chance})

    def drawn(name, detail):
        return np.array([of_row[name].details[detail] for of_row in records if of_row[name].applied])

    angles, scales = drawn("warp", "angle"), drawn("warp", "scale")[:, 0]
    coins = zip(angles.any(axis=1).tolist(), (scales != 1).tolist(), strict=True)
    assert_shares(coins, {(True, True): 4, (True, False): 16, (False, True): 16, (False, False): 64})
    assert_uniform(angles[angles != 0], -math.pi / 6, math.pi / 6)
    assert_uniform(scales[scales != 1], 0.7, 1.4)
    assert_uniform(drawn("noise", "std"), 0, 0.1)
    assert_uniform(drawn("blur", "sigma").ravel(), 0.5, 1)
    assert_uniform(drawn("resolution", "zoom").ravel(), 0.5, 1)
    gammas = np.concatenate([drawn("gamma", "gamma"), drawn("inverted gamma", "gamma")]).ravel()
    assert_shares((gammas < 1).tolist(), {True: 1, False: 1})
    assert_uniform(gammas[gammas < 1], 0.7, 1)
    assert_uniform(gammas[gammas >= 1], 1, 1.5)


@pytest.mark.parametrize(("patch", "degrees"), [(8, 180), ((13, 8), 15)])
def test_a_2d_patch_gets_the_2d_defaults(patch, degrees):
    item = {"image": volume((1, 14, 15)), "label": volume((1, 14, 15), 1, np.uint8)}
    batch = draws(T.nnunet_augmentation(patch), item, "cpu", 500)
    assert batch["image"].shape == batch["label"].shape == (500, 1, *np.broadcast_to(patch, 2))
    records = [meta.records for meta in gpuload.metadata(batch["image"])]
    angles = np.degrees([warp.details["angle"] for warp, *_ in records])
    assert_uniform(angles[angles != 0], -degrees, degrees)
    assert_shares([(x.applied, y.applied) for *_, x, y in records], dict.fromkeys(np.ndindex(2, 2), 1))


def test_an_axis_that_a_2d_patch_lacks_is_refused_whatever_the_coin():
    recipe = T.nnunet_augmentation(8, label_keys=None, mirror_axes=(0, 1, 2))
    for seed in range(4):
        with pytest.raises(gpuload.DataError, match="mirror_axes=2, but the image"):
            recipe.set_random_state(seed)({"image": volume((1, 14, 15))})


def test_the_slices_of_a_thin_patch_stay_apart_and_move_together():
    slices = np.arange(1, 7).reshape(1, 6, 1, 1)
    label = volume((1, 1, 20, 20), 1, np.uint8) % 2 * slices
    item = {"image": volume(label.shape), "label": label.astype(np.uint8)}
    batch = numpy(draws(T.nnunet_augmentation((3, 10, 10), mirror_axes=(1, 2)), item, "cpu", 60)["label"])
    assert_same(batch, (batch[:, :, :1] > 0) * slices[:, 2:5].astype(np.float32))
    assert len(np.unique(batch, axis=0)) > 10


def test_it_is_planned_ahead_with_no_fallback():
    recipe = T.Compose([T.RandSpatialCropd("scan", 6), T.nnunet_augmentation(4, "scan", None, mirror_axes=(0,))])
    loader = gpuload.DataLoader(gpuload.Dataset([{"scan": volume((1, 8, 8, 8))}], recipe, device="cpu"))
    assert not loader.plan.fallbacks and "read back" not in str(loader.plan)
