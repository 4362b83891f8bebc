import json

import monai.transforms
import nibabel
import numpy as np
import pytest

from gpuload.cli.phantoms import write_phantoms
from gpuload.cli.recipe import training_recipe
from gpuload.cli.task import load_task
from gpuload.core.errors import DataError


def write_task(folder, shape, affine=None, **description):
    """Three cases that share one scan."""
    affine = np.eye(4) if affine is None else affine
    image = np.random.default_rng(0).integers(1, 100, shape, np.int16)
    label = (image.reshape(*shape[:3], -1)[..., 0] > 50).astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(image, affine), folder / "image.nii")
    nibabel.save(nibabel.Nifti1Image(label, affine), folder / "label.nii")
    cases = [{"image": "image.nii", "label": "label.nii"}] * 3
    defaults = {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "organ"}, "training": cases}
    (folder / "dataset.json").write_text(json.dumps(defaults | description))


def test_phantoms_are_a_ct_task_whose_window_holds_the_organs(tmp_path):
    write_phantoms(tmp_path, 5, seed=0)
    task = load_task(tmp_path)
    assert (len(task.training), len(task.validation)) == (4, 1)
    assert task.validation[0] not in task.training
    image, label = (nibabel.load(task.validation[0][key]).get_fdata() for key in ("image", "label"))
    assert set(np.unique(label)) == set(task.classes) == {0, 1, 2}
    low, high = task.ct_window
    assert image.min() < -1000 < low < image[label == 1].mean() < image[label == 2].mean() < high < 500


def test_a_large_thick_sliced_scan_is_coarsened_in_plane_only(tmp_path):
    sagittal = np.array([[0, 0, 6, 0], [0.5, 0, 0, 0], [0, 0.5, 0, 0], [0, 0, 0, 1]])
    write_task(tmp_path, (320, 320, 12, 2), sagittal)
    task = load_task(tmp_path)
    assert (task.channels, task.patch, task.ct_window) == (2, (16, 32, 32), None)
    assert task.spacing[0] == 6 and task.spacing[1] == task.spacing[2]
    assert 300_000 < 12 * (160 / task.spacing[1]) ** 2 < 405_000
    patches = training_recipe(monai.transforms, task)(task.training[0])
    assert [patch["image"].shape for patch in patches] == [(2, 16, 32, 32)] * 4


def test_the_number_of_cases_can_be_limited(tmp_path):
    write_task(tmp_path, (8, 8, 8))
    task = load_task(tmp_path, max_cases=2)
    assert (len(task.training), len(task.validation)) == (1, 1)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"labels": None}, "name the classes"),
        ({"labels": {"background": 0, "organ": 1}}, "name the classes"),
        ({"labels": {"0": "background"}}, "name the classes"),
        ({"training": [{"image": "image.nii", "label": "label.nii"}]}, "two or more"),
        ({"training": ["image.nii"] * 3}, "an image and a label"),
    ],
)
def test_a_bad_description_is_named(tmp_path, description, cause):
    write_task(tmp_path, (8, 8, 8), **description)
    with pytest.raises(DataError, match=rf"dataset\.json.*{cause}"):
        load_task(tmp_path)


def test_a_label_of_another_shape_is_named(tmp_path):
    write_task(tmp_path, (8, 8, 8))
    nibabel.save(nibabel.Nifti1Image(np.ones((8, 8, 7), np.uint8), np.eye(4)), tmp_path / "label.nii")
    with pytest.raises(DataError, match=r"label\.nii.*8, 8, 7.*8, 8, 8"):
        load_task(tmp_path)
