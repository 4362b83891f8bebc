import monai.data as D
import monai.transforms as M
import nibabel
import numpy as np
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.support import save_nifti, volume

AFFINE = np.array([[0, -1.5, 0, 7], [2, 0, 0, -3], [0, 0, -1, 4], [0, 0, 0, 1.0]])


def batch_of(path, *steps, T=T):
    recipe = T.Compose([T.LoadImaged("image", ensure_channel_first=True), T.Orientationd("image", "RAS"), *steps])
    if T is M:
        return next(iter(gpuload.wrap(D.DataLoader(D.Dataset([{"image": path}], recipe)))))["image"]
    return next(iter(gpuload.DataLoader(gpuload.Dataset([{"image": path}], recipe), meta=True)))["image"]


@pytest.mark.parametrize("T", [T, M], ids=["gpuload", "monai"])
def test_a_mask_comes_back_exactly_and_is_saved(tmp_path, T):
    classes = volume((8, 9, 10), dtype=np.uint8)
    steps = (
        T.Spacingd("image", (0.5, 2 / 3, 1), mode="nearest"),
        T.SpatialPadd("image", 30),
        T.RandRotate90d("image", 1),
    )
    image = batch_of(save_nifti(tmp_path / "scan.nii", classes, AFFINE), *steps, T=T)
    [restored] = gpuload.restore(image[:, 0].long(), image, folder=tmp_path / "out")
    np.testing.assert_array_equal(restored.array, classes[None])
    saved = nibabel.load(tmp_path / "out/scan.nii.gz")
    np.testing.assert_array_equal(saved.dataobj, classes)
    np.testing.assert_allclose(saved.affine, AFFINE)


def test_floats_are_interpolated_and_what_was_cropped_is_zero(tmp_path):
    ramp = np.indices((8, 9, 10)).sum(0).astype(np.float32) + 1
    steps = T.SpatialCropd("image", roi_start=(0, 2, 0), roi_end=(9, 8, 10)), T.Spacingd("image", (0.6, 0.5, 0.9))
    image = batch_of(save_nifti(tmp_path / "scan.nii", ramp, AFFINE), *steps)
    [restored] = gpuload.restore(torch.cat([image, 2 * image], 1), image)
    ramp[:2] = 0
    np.testing.assert_allclose(restored.array, [ramp, 2 * ramp], atol=1e-4)


def test_the_last_voxel_of_a_coarser_grid_reaches_the_edge(tmp_path):
    image = batch_of(save_nifti(tmp_path / "scan.nii", np.ones((4, 6, 8), np.uint8)), T.Spacingd("image", 2))
    assert gpuload.restore(image.byte(), image)[0].array.all()


def test_one_picture(tmp_path):
    from PIL import Image

    pixels = volume((5, 7), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "picture.png")
    image = T.Compose([T.LoadImage(ensure_channel_first=True), T.RandRotate90(1)])(tmp_path / "picture.png")
    np.testing.assert_array_equal(gpuload.restore(image, image).array[0], pixels.T)


def test_misuse(tmp_path):
    image = batch_of(save_nifti(tmp_path / "scan.nii.gz", volume((4, 5, 6))))
    with pytest.raises(ValueError, match="does not fit"):
        gpuload.restore(image[..., 1:], image)
    with pytest.raises(ValueError, match="meta=True"):
        gpuload.restore(image, image.clone())
    with pytest.raises(ValueError, match="overwrite"):
        gpuload.restore(image, image, folder=tmp_path)
