"""Pictures, arrays, NRRD and MetaImage: values, axis order and geometry."""

import subprocess
import sys

import imagecodecs
import nibabel
import nrrd
import numpy as np
import pytest
from monai.transforms import EnsureChannelFirst, LoadImage
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from gpuload.core.errors import DataError
from gpuload.io import decode, decoded_size_hint, is_image_path, read, source_files
from tests.io.writers import OBLIQUE, TO_LPS, noise, write_itk, write_nifti

VOXELS = noise((5, 6, 7))


def write_picture(path, shape, dtype=np.uint8, mode=None):
    picture = Image.fromarray(noise(shape, dtype, high=np.iinfo(dtype).max))
    (picture.convert(mode) if mode else picture).save(path)


LIKE_MONAI = {
    "2d.nii": lambda path: write_nifti(path, noise((5, 6))),
    "3d.nii.gz": lambda path: write_nifti(path, VOXELS, scaling=(0.25, 3)),
    "4d.nii.gz": lambda path: write_nifti(path, noise((5, 6, 7, 3))),
    "4d-single.nii": lambda path: write_nifti(path, noise((5, 6, 7, 1))),
    "3d.mgz": lambda path: nibabel.save(nibabel.MGHImage(VOXELS, OBLIQUE), path),
    "4d.mgh": lambda path: nibabel.save(nibabel.MGHImage(noise((5, 6, 7, 2)), OBLIQUE), path),
    "3d.nrrd": lambda path: write_itk(path, VOXELS, compress=True),
    "2d.npy": lambda path: np.save(path, noise((5, 6), ">f4").astype("f8")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(VOXELS)),
    "mask.npy": lambda path: np.save(path, VOXELS > 50),
    "one.npz": lambda path: np.savez_compressed(path, image=VOXELS),
    "two.npz": lambda path: np.savez(path, t2=VOXELS, t1=VOXELS + 1),
    "grey.png": lambda path: write_picture(path, (5, 6)),
    "deep.png": lambda path: write_picture(path, (5, 6), np.uint16),
    "rgba.png": lambda path: write_picture(path, (5, 6, 4)),
    "palette.png": lambda path: write_picture(path, (5, 6, 3), mode="P"),
    "bits.png": lambda path: write_picture(path, (5, 6), mode="1"),
    "rgb.jpg": lambda path: write_picture(path, (16, 24, 3)),
    "grey.jpeg": lambda path: write_picture(path, (16, 24)),
    "rgb.bmp": lambda path: write_picture(path, (5, 6, 3)),
    "deep.tif": lambda path: write_picture(path, (5, 6), np.uint16),
    "rgb.tiff": lambda path: write_picture(path, (5, 6, 3)),
}


@pytest.mark.parametrize("name", LIKE_MONAI)
def test_same_as_monai(tmp_path, name):
    LIKE_MONAI[name](tmp_path / name)
    loaded = LoadImage(reader="PILReader" if ".tif" in name else "NibabelReader" if ".mg" in name else None)(
        tmp_path / name
    )
    expected, stored, image = EnsureChannelFirst()(loaded), decode(tmp_path / name), read(tmp_path / name)
    assert_array_equal(image.array.astype(np.float32), expected.numpy(), strict=True)
    assert_allclose(image.affine, expected.affine, atol=1e-5)
    assert image.array.flags.writeable
    unmoved = {"first": stored.voxels, "last": np.moveaxis(stored.voxels, 0, -1), "none": stored.voxels[0]}
    assert unmoved[stored.channel_axis].shape == loaded.shape
    assert decoded_size_hint(tmp_path / name) >= stored.voxels.nbytes


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("shape", "vector"), [((5, 6, 7), False), ((3, 5, 6, 7), True), ((5, 6), False)])
def test_what_itk_wrote(tmp_path, name, compress, shape, vector):
    flat = np.array([[0.6, -1.6, 0, 3], [0.8, 1.2, 0, 4], [0, 0, 1, 0], [0, 0, 0, 1]])
    voxels, affine = noise(shape, np.float32), flat if len(shape) == 2 else OBLIQUE
    path = write_itk(tmp_path / name, voxels, affine, compress=compress, vector=vector)
    assert_array_equal(read(path).array, voxels if vector else voxels[None], strict=True)
    assert_allclose(read(path).affine, affine, atol=1e-6)
    assert set(source_files(path)) == set(tmp_path.iterdir())
    assert decoded_size_hint(path) == voxels.nbytes


@pytest.mark.parametrize(
    ("encoding", "space", "flips"),
    [("raw", "right-anterior-superior", [1, 1]), ("bzip2", "LAS", [-1, 1]), ("ascii", "LPS", [-1, -1])],
)
def test_nrrd_encodings_and_spaces(tmp_path, encoding, space, flips):
    own = np.diag([*flips, 1, 1]) @ OBLIQUE
    header = {"encoding": encoding, "space": space, "space directions": own[:3, :3].T, "space origin": own[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS.astype(">i2"), header)
    assert_array_equal(read(tmp_path / "a.nrrd").array[0], VOXELS, strict=True)
    assert_allclose(read(tmp_path / "a.nrrd").affine, OBLIQUE)


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nhdr", "NRRD0004\ntype: short\ndimension: 3\nsizes: 5 6 7\nspacings: 1 2 3\nendian: big\nencoding: raw\n"
         "byte skip: {}\ndata file: a.raw\n"),
        ("a.mhd", "NDims = 3\r\nDimSize = 5 6 7\r\nElementSpacing = 1 2 3\r\nElementType = MET_SHORT\r\n"
         "ElementByteOrderMSB = True\r\nHeaderSize = {}\r\nElementDataFile = a.raw\r\n"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("skip", [9, -1])
def test_typed_header_for_a_raw_file(tmp_path, name, header, skip):
    (tmp_path / name).write_text(header.format(skip))
    with pytest.raises(DataError, match=r"a\.raw is missing"):
        read(tmp_path / name)
    (tmp_path / "a.raw").write_bytes(bytes(9) + VOXELS.astype(">i2").tobytes("F"))
    assert_array_equal(read(tmp_path / name).array[0], VOXELS)
    assert_array_equal(read(tmp_path / name).affine, TO_LPS @ np.diag([1, 2, 3, 1]))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("a.png", (5, 6, 3), "u2"),
        ("a.tif", (5, 6, 3), "u2"),
        ("a.tif", (5, 6), "i1"),
        ("a.tif", (5, 6), "i2"),
        ("a.tif", (5, 6), "u4"),
    ],
)
def test_depths_that_pillow_lacks_keep_their_values(tmp_path, name, shape, dtype):
    pixels = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    (tmp_path / name).write_bytes((imagecodecs.png_encode if name == "a.png" else imagecodecs.tiff_encode)(pixels))
    assert_array_equal(read(tmp_path / name).array, np.atleast_3d(pixels).T)


def test_tiff_pages_are_slices(tmp_path):
    first, *rest = [Image.fromarray(page) for page in VOXELS.astype(np.uint16).T]
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    assert_array_equal(read(tmp_path / "a.tif").array[0], VOXELS)
    first.save(tmp_path / "a.tif", save_all=True, append_images=[first.crop((0, 0, 2, 2))])
    with pytest.raises(DataError, match="page 2"):
        read(tmp_path / "a.tif")


def test_picture_under_the_wrong_suffix(tmp_path):
    pixels = noise((5, 6), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.JPG", "PNG")
    assert_array_equal(read(tmp_path / "a.JPG").array[0], pixels.T)


def test_four_axes_of_an_array_are_channels_and_a_volume(tmp_path):
    voxels = noise((2, 5, 6, 7), ">i2")
    np.save(tmp_path / "a.npy", voxels)
    assert_array_equal(read(tmp_path / "a.npy").array, voxels.astype(np.int16), strict=True)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize(("name", "save"), [("a.npy", np.save), ("a.npz", np.savez)])
def test_nothing_is_unpickled(tmp_path, name, save):
    save(tmp_path / name, np.array([Trap()]))
    with pytest.raises(DataError, match="pickled"):
        read(tmp_path / name)


def test_image_paths_are_told_by_suffix():
    assert all(map(is_image_path, ["a.b.nii.gz", "A.DCM", "x/a.seg.nrrd"]))
    assert not any(map(is_image_path, ["a.tar.gz", "a.nii/", "png", "", 3, None, ["a.png"]]))


def test_libraries_load_on_first_use_and_a_missing_one_gives_its_command(tmp_path):
    script = (
        "import sys, gpuload.io\n"
        "assert not {'nibabel', 'pydicom', 'nrrd', 'imagecodecs'} & set(sys.modules)\n"
        "sys.modules['pydicom'] = None\n"
        "gpuload.io.read('a.dcm')"
    )
    last_line = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "SetupError" in last_line
    assert "pip install pydicom" in last_line
