import monai.transforms as M
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuload import DataError
from gpuload import transforms as T
from tests.support import apply, assert_same, draws, meta_tensor, numpy, save_nifti, volume
from tests.transforms.values import assert_as_monai, images, seeds, shapes


@given(shapes(), st.data(), seeds)
def test_squeeze_dim(device, shape, data, seed):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    assert_as_monai("SqueezeDim", volume(shape, seed).take([0], dim), device, dim, False, rounding=0)


@pytest.mark.parametrize("shape", [(1, 4, 1, 5), (3, 1, 1, 5), (2, 3, 4)])
def test_squeezing_every_unit_axis(device, shape):
    assert_as_monai("SqueezeDim", volume(shape), device, None, False, rounding=0)


def test_a_slice_keeps_its_place_in_space():
    affine = np.array([[2.0, 0, 0, 5], [0, 3, 0, 6], [0, 0, 4, 7], [0, 0, 0, 1]])
    result = T.SqueezeDim(2)(meta_tensor(volume((1, 4, 1, 5)), affine))
    assert (numpy(result.affine) @ [3, 2, 0, 1]).tolist() == (affine @ [3, 0, 2, 1]).tolist()


def test_random_slices_go_on_as_pictures(device):
    image = volume((2, 5, 6, 7))
    recipe = T.Compose([T.RandSpatialCrop((-1, -1, 1)), T.SqueezeDim(-1), T.Flip(1), T.GaussianSmooth(0.5)])
    slices = [M.GaussianSmooth(0.5)(image[:, :, ::-1, z].copy()) for z in range(7)]
    for row in numpy(draws(recipe, image, device, 4)):
        assert sum(np.allclose(row, expected, atol=1e-6) for expected in slices) == 1


def test_a_flat_scan_can_be_squeezed_before_it_has_channels(device, tmp_path):
    image = volume((4, 5, 1))
    recipe = T.Compose([T.LoadImage(), T.SqueezeDim(-1), T.EnsureChannelFirst()])
    assert_same(apply(recipe, save_nifti(tmp_path / "flat.nii", image), device), image[None, :, :, 0])


def test_an_axis_that_is_not_1_is_named():
    with pytest.raises(DataError, match=r"axis 1 of its shape \[1, 4, 5\] is not 1"):
        T.SqueezeDim(1)(volume((1, 4, 5)))


@given(images(), st.integers(1, 3))
def test_repeat_channel(device, image, repeats):
    assert_as_monai("RepeatChannel", image, device, repeats, rounding=0)
