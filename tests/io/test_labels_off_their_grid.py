"""A label whose header is off, or that a recipe leaves behind."""

import warnings

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpuload
from gpuload import transforms as T
from gpuload.core.errors import DataError
from tests.io.writers import OBLIQUE, noise, write_nifti

BOTH = ("image", "label")
VOXELS = noise((8, 7, 6))
LOAD = T.LoadImaged(BOTH, ensure_channel_first=True)


@pytest.fixture
def files(tmp_path):
    """The label has the image's voxels, under the identity."""
    image, label = write_nifti(tmp_path / "i.nii", VOXELS), write_nifti(tmp_path / "l.nii", VOXELS, np.eye(4))
    return [{"image": str(image), "label": str(label)}] * 2


def batches(files, *steps):
    dataset = gpuload.CacheDataset(files, T.Compose([LOAD, *steps]), progress=False, device="cpu")
    return list(gpuload.DataLoader(dataset))


@pytest.mark.parametrize("earlier", [[], [T.RandFlipd(BOTH, 1, 0)]], ids=["cached", "after a random step"])
def test_a_copied_affine_puts_the_label_on_its_image(files, earlier):
    crop = T.RandSpatialCropd(BOTH, (4, 4, 4))
    with pytest.raises(DataError, match="grids"):
        batches(files, *earlier, crop)
    for batch in batches(files, *earlier, T.CopyAffined("label", "image"), T.Orientationd(BOTH, "RAS"), crop):
        assert_array_equal(batch["label"], batch["image"])


def test_copying_in_direct_calls(files):
    copy = T.CopyAffined("label", "image")
    for _ in range(3):  # a later call may reuse the plan of an earlier one
        label = copy(LOAD(files[0]))["label"]
        assert_allclose(label.affine, OBLIQUE, atol=1e-6)
        assert_array_equal(label[0].cpu(), VOXELS)
    with pytest.raises(DataError, match=r"\[3, 3, 3\].*ResampleToMatchd"):
        copy(T.CenterSpatialCropd("label", 3)(LOAD(files[0])))


@pytest.mark.parametrize("step", [T.CenterSpatialCropd("image", 4), T.RandSpatialCropd("image", 4)])
def test_a_label_that_is_left_behind_gets_one_warning(files, step):
    with pytest.warns(UserWarning, match=r"l\.nii: 'label' leaves.*\[8, 7, 6\].*\[4, 4, 4\]") as caught:
        batches(files, step)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        batches(files, step, T.CenterSpatialCropd("label", 4))


def test_a_dataset_takes_a_data_frame(files):
    frame = pandas.DataFrame(files, index=[7, 3]).assign(age=[40, 50])
    assert [batch["age"].item() for batch in batches(frame)] == [40, 50]
    samples = gpuload.datalist(frame.assign(ill=[1, 0]), col_groups={"target": ["ill", "age"]})
    assert [batch["target"].tolist() for batch in batches(samples)] == [[[1, 40]], [[0, 50]]]
