"""The recipe against nnU-Net's steps, spelled out in SciPy and torch for the parameters that each row drew."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn.functional import interpolate

import gpuload
from gpuload.transforms.recipes import ChannelBlurd, ChannelGammad
from tests.support import assert_same, draws, numpy, volume
from tests.transforms.spatial.oracle import WARP_ROUNDING, T, assert_shares, assert_uniform

SHAPE, PATCH = (13, 12, 7), (8, 7, 9)
STEPS = ("warp", "noise", "blur", "brightness", "contrast", "resolution", "inverted gamma", "gamma", "x", "y", "z")


def warped(array, order, angle, scale):
    if not any(angle) and scale == 1:
        start = np.floor_divide(SHAPE, 2) - np.floor_divide(PATCH, 2) + 4
        return np.pad(array, 4)[tuple(map(slice, start, start + PATCH))]
    matrix = Rotation.from_euler("xyz", angle).as_matrix() * scale
    offset = np.subtract(SHAPE, 1) / 2 - matrix @ (np.subtract(PATCH, 1) / 2)
    return ndimage.affine_transform(array, matrix, offset, PATCH, order=order, mode="grid-constant")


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
    "blur": blurred,
    "brightness": lambda x, factor: x * (1 + factor[0]),
    "contrast": lambda x, factor: ((x - x.mean()) * (1 + factor[0]) + x.mean()).clip(x.min(), x.max()),
    "resolution": coarse,
    "inverted gamma": lambda x, gamma: -gamma_corrected(-x, gamma),
    "gamma": gamma_corrected,
}


@pytest.fixture(scope="module")
def rows(device):
    """The sample, and for each row its image, its label and its records by name."""
    item = {"image": volume((1, *SHAPE)), "label": volume((1, *SHAPE), 1, np.uint8)}
    batch = draws(T.nnunet_augmentation(PATCH), item, device, 1500)
    records = [dict(zip(STEPS, meta.records, strict=True)) for meta in gpuload.metadata(batch["image"])]
    return item, list(zip(numpy(batch["image"]), numpy(batch["label"]), records, strict=True))


def test_rows_are_what_nnunet_makes_of_their_draws(rows):
    item, rows = rows
    for image, label, records in rows[:300]:
        mirrored = [axis for axis, name in enumerate("xyz") if records[name].applied]
        expected = warped(item["label"][0].astype(np.float32), 0, **records["warp"].details)
        assert (np.flip(expected, mirrored) != label[0]).sum() <= 1  # a position may be a tie to float32
        if records["noise"].applied:
            continue
        x = warped(item["image"][0].astype(float), 1, **records["warp"].details)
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

    angles, scales = drawn("warp", "angle"), drawn("warp", "scale")
    coins = zip(angles.any(axis=1).tolist(), (scales != 1).tolist(), strict=True)
    assert_shares(coins, {(True, True): 4, (True, False): 16, (False, True): 16, (False, False): 64})
    assert_uniform(angles[angles != 0], -math.pi / 6, math.pi / 6)
    assert_uniform(scales[scales != 1], 0.7, 1.4)
    assert_uniform(drawn("noise", "std"), 0, 0.1)
    assert_uniform(drawn("blur", "sigma").ravel(), 0.5, 1)
    assert_uniform(drawn("resolution", "zoom"), 0.5, 1)
    gammas = np.concatenate([drawn("gamma", "gamma"), drawn("inverted gamma", "gamma")])
    assert_shares((gammas < 1).tolist(), {True: 1, False: 1})
    assert_uniform(gammas[gammas < 1], 0.7, 1)
    assert_uniform(gammas[gammas >= 1], 1, 1.5)


def test_each_channel_has_its_own_coin_and_statistics(device):
    image = volume((3, 6, 5, 4)) * np.float32([1, 10, 100]).reshape(3, 1, 1, 1)
    batch = numpy(draws(ChannelBlurd("image", 0.5, (1, 1), channel_prob=0.5), {"image": image}, device, 400)["image"])
    changed = (batch != image).any(axis=(2, 3, 4))
    assert_shares(changed.sum(axis=1).tolist(), {0: 9, 1: 3, 2: 3, 3: 1})
    for row, channel in np.argwhere(changed)[:10]:
        assert_same(batch[row, channel], blurred(image[channel], (1, 1, 1)), 1e-6)

    result = numpy(ChannelGammad("image", 1.0, (0.7, 1.5), False)({"image": image})["image"])
    np.testing.assert_allclose(result.std(axis=(1, 2, 3)), image.std(axis=(1, 2, 3)), rtol=1e-5)


def test_it_is_planned_ahead_with_no_fallback():
    recipe = T.Compose([T.RandSpatialCropd("scan", 6), T.nnunet_augmentation(4, "scan", None, mirror_axes=(0,))])
    loader = gpuload.DataLoader(gpuload.Dataset([{"scan": volume((1, 8, 8, 8))}], recipe, device="cpu"))
    assert not loader.plan.fallbacks and "read back" not in str(loader.plan)
