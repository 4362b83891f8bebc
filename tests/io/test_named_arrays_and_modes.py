"""Files that hold several arrays, GIFs, and pictures of mixed kinds."""

import h5py
import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from gpuload import transforms as T
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.io import decoded_size_hint, read
from tests.io.writers import noise

ARRAYS = {"image": noise((5, 6, 4), ">f4"), "masks/label": noise((5, 6, 4), seed=1) > 50, "spacing": np.ones(3)}
COLOURS = noise((5, 6, 3), np.uint8, high=256)


@pytest.fixture(params=["a.npz", "a.h5"])
def archive(request, tmp_path):
    path = tmp_path / request.param
    if path.suffix == ".npz":
        np.savez(path, **ARRAYS, notes=np.array([{"never": "unpickled"}]))
    else:
        with h5py.File(path, "w") as file:
            for name, array in ARRAYS.items():
                file.create_dataset(name, data=array, compression="gzip")
    return path


def test_arrays_are_chosen_by_name(archive):
    assert_array_equal(read(archive, npz_keys="image").array[0], ARRAYS["image"])
    both = read(archive, npz_keys=["masks/label", "image"]).array
    assert_array_equal(both, [ARRAYS["masks/label"], ARRAYS["image"]])
    assert_array_equal(T.LoadImaged("a", npz_keys="masks/label")({"a": archive})["a"].cpu(), ARRAYS["masks/label"])
    assert decoded_size_hint(archive) >= ARRAYS["image"].nbytes


def test_errors_list_the_arrays(archive):
    with pytest.raises(DataError, match=r"image \(5, 6, 4\).*spacing \(3,\).*npz_keys="):
        read(archive)
    with pytest.raises(DataError, match=r"no array named 'label', only image \(5, 6, 4\), masks/label"):
        read(archive, npz_keys="label")


def test_damage_and_the_size_limit(archive, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DataError, match="over the limit"):
        patch.setenv("GPULOAD_MAX_IMAGE_SIZE", "100B")
        read(archive, npz_keys="image")
    archive.write_bytes(archive.read_bytes()[:-200])
    with pytest.raises(DamagedFileError, match="truncated"):
        read(archive, npz_keys="image")
    archive.unlink()
    with pytest.raises(DamagedFileError, match="no such file"):
        read(archive)


def test_hdf5_voxels_in_another_file_are_refused(tmp_path):
    with h5py.File(tmp_path / "b.h5", "w") as other, h5py.File(tmp_path / "a.h5", "w") as file:
        other["image"], file["image"] = ARRAYS["image"], h5py.ExternalLink("b.h5", "image")
    with pytest.raises(DataError, match="another file"):
        read(tmp_path / "a.h5", npz_keys="image")


def test_gif(tmp_path):
    mask = Image.fromarray(255 * (COLOURS[..., 0] > 99).astype(np.uint8))
    mask.save(path := tmp_path / "a.gif")
    assert_array_equal(read(path).array[0], np.asarray(Image.open(path)).T)
    assert_array_equal(read(path, picture_mode="L").array[0], np.asarray(mask).T)
    mask.save(path, save_all=True, append_images=[mask.rotate(180)])
    with pytest.raises(DataError, match="animated"):
        read(path)


@pytest.mark.parametrize("stored", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_pictures_of_any_kind_read_as_one(tmp_path, stored):
    picture = Image.fromarray(COLOURS).convert(stored)
    picture.save(path := tmp_path / "a.tif")
    assert_array_equal(read(path, picture_mode="RGB").array, np.asarray(picture.convert("RGB")).T)
    assert_array_equal(read(path, picture_mode="L").array, np.asarray(picture.convert("L")).T[None])


def test_a_mode_keeps_sixteen_bits(tmp_path):
    grey = noise((5, 6), np.uint16, high=65536)
    for channels in (1, 2, 3, 4):
        (path := tmp_path / "a.png").write_bytes(imagecodecs.png_encode(np.dstack([grey] * channels).squeeze()))
        assert_array_equal(read(path, picture_mode="L").array, [grey.T])
        assert_array_equal(read(path, picture_mode="RGB").array, [grey.T] * 3)


@pytest.mark.parametrize("options", [{"picture_mode": "grey"}, {"window": 400}, {"npz_keys": []}, {"segments": 1.5}])
def test_bad_options_are_refused_when_the_step_is_built(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        T.LoadImaged("image", **options)
