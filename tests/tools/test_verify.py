"""`verify` on MONAI's loaders."""

import monai.data as D
import monai.transforms as M
import pytest
import torch
from torch.utils import data as torch_data

import gpuload
from tests.loader.wrapping import augmented
from tests.support import write_scans
from tests.wrapping import BOTH, head


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 5)


def test_verify_takes_nan_in_both_for_equal(files):
    recipe = M.Compose([*head(), M.Lambdad("label", lambda label: label / label)])
    assert gpuload.verify(D.DataLoader(D.Dataset(files, recipe))).differences["label"][:2] == (0, 0)


def test_verify(files):
    found = gpuload.verify(D.DataLoader(D.Dataset(files, augmented(M.ScaleIntensityd("image")))), samples=2)
    assert (found.samples, found.left_out) == ([0, 4], ["RandCropByPosNegLabeld"])
    assert found.largest_difference < 1e-5
    assert found.monai_seconds > 0 < found.gpuload_seconds
    assert "MONAI" in str(found)
    drifting = iter(range(1000))
    recipe = M.Compose([*head(), M.Lambdad("image", lambda image: image + next(drifting))])
    assert gpuload.verify(D.DataLoader(D.Dataset(files, recipe))).differences["image"].share == 1
    with pytest.raises(ValueError, match="nothing to compare"):
        gpuload.verify(D.DataLoader(torch_data.TensorDataset(torch.ones(2))))


def test_verify_looks_into_a_nested_recipe(files):
    found = gpuload.verify(D.DataLoader(D.Dataset(files, M.Compose([augmented()]))), samples=1)
    assert (found.left_out, list(found.differences)) == (["RandCropByPosNegLabeld"], list(BOTH))


def test_verify_follows_the_draws_and_gives_labels_a_dice(files):
    def shifted(label):
        calls.append(None)
        return label.roll(len(calls) % 2, 1)

    calls = []
    slices = [M.RandSpatialCropd(BOTH, (20, 18, 1)), M.SqueezeDimd(BOTH, 3)]
    found = gpuload.verify(D.DataLoader(D.Dataset(files, M.Compose([*head(), *slices]))))
    assert found.largest_difference < 1e-5 and found.differences["label"].dice == 1 and "label: Dice 1.0" in str(found)
    found = gpuload.verify(gpuload.DataLoader(gpuload.Dataset(files, [*head(), M.Lambdad("label", shifted)])), 1)
    assert 0.7 < found.differences["label"].dice < 0.9
