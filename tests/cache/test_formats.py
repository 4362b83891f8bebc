"""A folder that one release wrote opens, whole, in every later one. Never write `format_1/` or `format_2/` again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuload
from gpuload import transforms as T
from gpuload.cache.disk.format_1 import Bricks
from tests.support import assert_identical

BOTH = ("image", "label")


def samples():
    ramp = np.arange(2 * 34 * 3 * 2, dtype=np.float32).reshape(2, 34, 3, 2) % 7
    return [
        {"image": gpuload.Image(ramp + i, np.diag([-2.0, 1, 1, 1])), "label": np.float32(ramp[:1] > 4), "id": i}
        for i in range(2)
    ]


def recipe():
    head = [T.Orientationd("image", "RAS"), T.ScaleIntensityRanged("image", 0, 8), T.CropForegroundd(BOTH, "label")]
    return [*head, T.RandCropByPosNegLabeld(BOTH, "label", 2, num_samples=2)]


def samples_of_format_2():
    """They have a palette, constant and cut bricks, floats of both signs, 8-byte voxels and two pieces to check."""
    ramp = np.arange(17 * 9 * 18).reshape(1, 17, 9, 18)
    more = {"fine": np.float32(ramp - 700) / 8, "wide": (ramp // 1296 - 1 << 40) + ramp % 3}
    return [sample | {key: values + i for key, values in more.items()} for i, sample in enumerate(samples())]


@pytest.mark.parametrize("budget", [0, "1GB"])
@pytest.mark.parametrize(("name", "make"), [("format_1", samples), ("format_2", samples_of_format_2)])
def test_nothing_is_rebuilt(tmp_path, name, make, budget):
    folder = shutil.copytree(Path(__file__).with_name(name), tmp_path / "cache")
    before = sorted(folder.rglob("*.entry"))
    stored = gpuload.PersistentDataset(make(), recipe(), folder, device="cpu", host_budget=budget)
    fresh = gpuload.Dataset(make(), recipe(), device="cpu")
    assert_identical(*(list(gpuload.DataLoader(dataset, 2, seed=0, meta=True)) for dataset in (stored, fresh)))
    assert stored.cache.stats().decoded == 0 and sorted(folder.rglob("*.entry")) == before


@pytest.mark.parametrize("budget", [0, "1GB"])
def test_one_batch_can_mix_both_formats(tmp_path, budget):
    """The third sample is new, and so is the index of all three, since the crop has changed."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "cache")
    data = [*samples(), samples()[0] | {"image": samples()[1]["image"]}]
    data[2]["label"] = 1 - data[2]["label"]
    steps = [*recipe()[:-1], T.RandCropByPosNegLabeld(BOTH, "label", 2, num_samples=2, image_key="image")]
    expected = list(gpuload.DataLoader(gpuload.Dataset(data, steps, device="cpu"), 3, seed=0))
    for decoded in 1, 0:
        stored = gpuload.PersistentDataset(data, steps, folder, device="cpu", host_budget=budget)
        assert_identical(list(gpuload.DataLoader(stored, 3, seed=0)), expected)
        assert stored.cache.stats().decoded == decoded


@given(st.data(), st.tuples(*[st.sampled_from([1, 2, 31, 33, 70, 130])] * 3), st.sampled_from([1, 2, 4, 8]))
def test_any_window_of_format_1_equals_the_array(data, extent, item_size):
    bricks = Bricks(2, extent, item_size)
    (x, y, z), (a, b, c) = bricks.counts, bricks.sides
    image = np.random.default_rng(0).integers(256, size=(2, x * a, y * b, z * c, item_size), dtype=np.uint8)
    block = image.reshape(2, x, a, y, b, z, c, -1).transpose(1, 3, 5, 0, 2, 4, 6, 7).reshape(bricks.count, -1).copy()
    start = [data.draw(st.integers(0, length - 1)) for length in extent]
    size = [data.draw(st.integers(1, length - first)) for length, first in zip(extent, start, strict=True)]
    block[np.setdiff1d(np.arange(bricks.count), bricks.under(start, size))] ^= 1
    bricks.read(block.ravel(), start, window := np.empty((2, *size, item_size), np.uint8))
    np.testing.assert_array_equal(window, image[:, *(slice(a, a + n) for a, n in zip(start, size, strict=True))])
