import numpy as np
import pytest

import gpuload
from gpuload import transforms as T
from gpuload.transforms.row_crops import CropAroundd
from tests.support import numpy, save_nifti, volume

SHAPE = (14, 12, 10)
AFFINE = np.array([[0, -2.0, 0, 30], [1.5, 0, 0, -20], [0, 0, -3, 5], [0, 0, 0, 1]])
POINTS = [(0, 0, 0), (13, 5, 9), (6, 7, 3), (2, 11, 4)]
LOAD = T.LoadImaged("image", ensure_channel_first=True)


@pytest.fixture
def path(tmp_path):
    return save_nifti(tmp_path / "scan.nii", volume(SHAPE), AFFINE)


def cut(path, points, steps, device="cpu"):
    dataset = gpuload.CacheDataset([{"image": path, "at": at} for at in points], steps, progress=False, device=device)
    batch = next(iter(gpuload.DataLoader(dataset, len(points), seed=0)))
    assert dataset.cache.stats().decoded == 1
    return numpy(batch["image"])[:, 0]


def test_boxes_equal_those_of_the_padded_array(path, device):
    padded = np.pad(volume(SHAPE), 2, constant_values=-5)
    wanted = [padded[x : x + 4, y : y + 5, z + 1 : z + 4] for x, y, z in POINTS]
    np.testing.assert_array_equal(
        cut(path, POINTS, [LOAD, CropAroundd("image", "at", (4, 5, 3), value=-5)], device), wanted
    )


@pytest.mark.parametrize("space", ["file", "ras", "lps"])
def test_a_point_follows_the_steps_before_it(path, space):
    world = [(AFFINE @ (*point, 1))[:3] * (1 if space == "ras" else (-1, -1, 1)) for point in POINTS]
    steps = [LOAD, T.Orientationd("image", "RAS"), T.BorderPadd("image", (1, 2, 3)), T.RandFlipd("image", 0.5)]
    boxes = cut(path, POINTS if space == "file" else world, [*steps, CropAroundd("image", "at", 1, space)])
    np.testing.assert_array_equal(boxes.ravel(), [volume(SHAPE)[point] for point in POINTS])


@pytest.mark.parametrize("space", ["file", "image"])
def test_one_number_is_a_slice(path, space):
    boxes = cut(path, [0, 4, 9], [LOAD, CropAroundd("image", "at", (-1, -1, 3), space, mode="edge")])
    np.testing.assert_array_equal(boxes, [volume(SHAPE)[..., k] for k in ([0, 0, 1], [3, 4, 5], [8, 9, 9])])


def test_a_shift_reaches_every_offset_and_no_other(path):
    boxes = cut(path, ["[6, 7, 3]"] * 64, [LOAD, CropAroundd("image", "at", 1, max_shift=(1, 0, 1))])
    assert set(boxes.ravel()) == set(volume(SHAPE)[5:8, 7, 2:5].ravel())


@pytest.mark.parametrize(
    ("point", "cause"),
    [((90, 0, 0), "Is space='file' right"), ((1, 2), "1 or 3 finite"), ("left", "finite"), (None, "finite")],
)
def test_a_bad_centre_names_the_file_and_the_cause(path, point, cause):
    with pytest.raises(gpuload.DataError, match=cause) as caught:
        cut(path, [point], [LOAD, CropAroundd("image", "at", 2)])
    assert "scan.nii" in str(caught.value)
