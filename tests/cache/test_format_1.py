"""A folder that the first release wrote opens, whole, in every later one. Never write `format_1/` again."""

import shutil
from pathlib import Path

import numpy as np

import gpuload
from gpuload import transforms as T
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


def test_nothing_is_rebuilt(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "cache")
    before = sorted(folder.rglob("*.entry"))
    stored = gpuload.PersistentDataset(samples(), recipe(), folder, device="cpu")
    fresh = gpuload.Dataset(samples(), recipe(), device="cpu")
    assert_identical(*(list(gpuload.DataLoader(dataset, 2, seed=0, meta=True)) for dataset in (stored, fresh)))
    assert stored.cache.stats().decoded == 0 and sorted(folder.rglob("*.entry")) == before
