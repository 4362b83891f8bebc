"""A translated LoadImage against MONAI's own, over ordinary and odd files."""

import itertools

import imagecodecs
import monai.transforms as M
import nibabel
import numpy as np
import pytest
import torch
from monai.data import ArrayDataset, DataLoader, Dataset, ImageDataset
from numpy.testing import assert_allclose
from PIL import Image, ImageFile

import gpuload
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.interop.monai import readers
from gpuload.interop.monai.translate import translated
from gpuload.transforms.utility.loading import revisions
from tests.io.writers import OBLIQUE, noise, write_nifti

pytestmark = pytest.mark.filterwarnings("ignore")
SHAPE = (6, 5, 4)


def translation(source, steps):
    recipe = translated(M.Compose(steps), [{"image": source}])
    assert not [step.fallback for _, step, _ in recipe.placed() if step.fallback]
    return recipe


def assert_as_monai(source, *later, **options):
    source = [str(path) for path in source] if isinstance(source, list) else str(source)
    steps = [M.LoadImaged("image", **options), *later]
    theirs = M.Compose(steps)({"image": source})["image"]
    ours = translation(source, steps)({"image": source})["image"]
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert_allclose(np.asarray(ours.cpu()), theirs.numpy(), rtol=1e-6, atol=1e-5 if later else 0)
    rank = len(theirs.affine) - 1
    assert_allclose(np.asarray(ours.affine)[:rank][:, [*range(rank), 3]], theirs.affine[:rank], atol=1e-5)


def assert_left_to_monai(source, *later, **options):
    steps = [M.LoadImaged("image", **options), *later]
    M.Compose(steps)({"image": str(source)})
    with pytest.raises(DataError) as refusal:
        translation(str(source), steps)({"image": str(source)})
    assert refusal.type is DataError


@pytest.fixture
def fast(monkeypatch):
    """Fails a test in which the script's own reader decodes a file."""
    monkeypatch.setattr(readers, "_by_script", lambda *_: pytest.fail("the file left the fast path"))


def with_forms(path, sform, sform_code, qform, qform_code, shape=SHAPE, kind=nibabel.Nifti1Image):
    image = kind(noise(shape), None)
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    nibabel.save(image, path)
    return path


SHEARED = OBLIQUE + 0.4 * np.outer(OBLIQUE[:, 1], [0, 0, 1, 0])
SFORMS = [OBLIQUE, SHEARED, np.diag([-1, -1, 1, 1]), OBLIQUE @ np.diag([1, 1, 1.0001, 1]), np.diag([0.8, 1.5, 2.5, 1])]


@pytest.mark.parametrize("shape", [SHAPE[:2], SHAPE, (*SHAPE, 1), (*SHAPE, 2)])
def test_every_mix_of_sform_and_qform(tmp_path, fast, shape):
    for sform, sform_code, qform_code in itertools.product(SFORMS, (0, 2), (0, 1)):
        assert_as_monai(with_forms(tmp_path / "a.nii", sform, sform_code, OBLIQUE, qform_code, shape))
    assert_as_monai(with_forms(tmp_path / "a.NII.gz", SFORMS[2], 2, OBLIQUE, 1, shape, nibabel.Nifti2Image))


@pytest.mark.parametrize("dtype", ["u1", "u2", "u4", "u8", "i2", "f8"])
def test_types(tmp_path, fast, dtype):
    assert_as_monai(write_nifti(tmp_path / "a.nii", noise(SHAPE, dtype)), dtype=None)
    np.save(tmp_path / "a.npy", noise(SHAPE, dtype))
    assert_as_monai(tmp_path / "a.npy", dtype=None)


@pytest.mark.parametrize("dtype", [None, np.float32, np.uint8])
def test_a_scaled_mask_is_not_rounded(tmp_path, fast, dtype):
    assert_as_monai(write_nifti(tmp_path / "a.nii", noise(SHAPE, "u2", high=2), scaling=(0.99998, 0)), dtype=dtype)


def test_lists_of_files(tmp_path):
    for shape, first in itertools.product([SHAPE, (*SHAPE, 2)], (False, True)):
        paths = [write_nifti(tmp_path / f"{n}.nii", noise(shape, seed=n), scaling=(1 + n / 3, n)) for n in range(2)]
        assert_as_monai(paths, ensure_channel_first=first)
    assert_as_monai(paths, dtype=None)
    Image.fromarray(noise((5, 6, 3), "u1")).save(tmp_path / "a.png")
    assert_as_monai([tmp_path / "a.png"] * 2)


def test_what_gpuload_cannot_hold_is_left_to_monai(tmp_path):
    assert_left_to_monai(with_forms(tmp_path / "a.nii", np.diag([0, 0, 0, 1]), 2, np.eye(4), 0))
    assert_left_to_monai(with_forms(tmp_path / "a.nii", np.diag([1, 1, 0, 1]), 2, np.eye(4), 1, (6, 5, 1)))
    assert_left_to_monai(write_nifti(tmp_path / "a.nii", noise((*SHAPE, 1, 2))))
    assert_left_to_monai(write_nifti(tmp_path / "a.nii", noise(SHAPE, np.complex64)))
    np.save(tmp_path / "a.npy", noise((2, *SHAPE)))
    assert_left_to_monai(tmp_path / "a.npy", ensure_channel_first=True)
    assert_left_to_monai(tmp_path / "a.npy", M.EnsureChannelFirstd("image"))
    assert_left_to_monai(tmp_path / "a.npy", M.Flipd("image", 0), M.EnsureChannelFirstd("image"))
    np.savez(tmp_path / "a.npz", noise((2, *SHAPE)), noise((2, *SHAPE)))
    assert_left_to_monai(tmp_path / "a.npz")


@pytest.mark.parametrize("shape", [(3, 6, 5), (1, *SHAPE), (2, *SHAPE)])
def test_arrays_that_are_channel_first(tmp_path, fast, shape):
    np.save(path := tmp_path / "a.npy", np.asfortranarray(noise(shape)))
    assert_as_monai(path, M.Flipd("image", 1), M.SpatialPadd("image", 7))
    assert_as_monai(path, M.EnsureChannelFirstd("image", channel_dim=-1))


def test_named_arrays(tmp_path, fast):
    np.savez(tmp_path / "a.npz", b=noise(SHAPE), a=noise(SHAPE, "f4", 1), c=noise(SHAPE) > 50)
    for keys in (None, "a", ["c", "b"]):
        assert_as_monai(tmp_path / "a.npz", npz_keys=keys, ensure_channel_first=True)
    assert_as_monai(tmp_path / "a.npz", npz_keys="c", dtype=None)


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_pictures(tmp_path, fast, dtype):
    colour = Image.fromarray(noise((5, 6, 3), "u1", high=256))
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode, name in [*itertools.product(["1", "L", "P", "LA", "RGBA"], ["a.png"]), ("CMYK", "a.jpg"), ("P", "a.bmp")]:
        colour.convert(mode).save(tmp_path / name, exif=turned)
        assert_as_monai(tmp_path / name, dtype=dtype)
    for content in ("WEBP", "GIF", "TIFF"):
        colour.save(tmp_path / "a.png", content, exif=turned, save_all=True, append_images=[colour.rotate(180)])
        assert_as_monai(tmp_path / "a.png", dtype=dtype)
    colour.save(tmp_path / "a.tif", save_all=True, append_images=[colour])
    assert_as_monai(tmp_path / "a.tif", dtype=dtype, reader="PILReader")
    for shape in ((5, 6), (5, 6, 3)):
        (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise(shape, "u2", high=65536)))
        assert_as_monai(tmp_path / "a.png", dtype=dtype)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_pillows_settings(tmp_path, monkeypatch, name):
    Image.fromarray(noise((64, 64), "u1")).save(path := tmp_path / name)
    with monkeypatch.context() as patch:
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 3000)  # up to twice this, Pillow only warns
        assert_as_monai(path)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(DamagedFileError, match=name):
        translation(str(path), [M.LoadImaged("image")])({"image": str(path)})
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_as_monai(path)


def test_a_file_over_gpuloads_size_limit_still_loads(tmp_path, monkeypatch):
    monkeypatch.setenv("GPULOAD_MAX_IMAGE_SIZE", "100B")
    assert_as_monai(write_nifti(tmp_path / "a.nii.gz", noise(SHAPE)))


def test_only_files_that_read_differently_change_their_cache_key(tmp_path):
    def marks(path, **options):
        item = {"image": str(path)}
        [(_, theirs, _)] = translation(str(path), [M.LoadImaged("image", **options)]).placed()
        return bool(revisions(theirs, item)), bool(revisions(gpuload.transforms.LoadImaged("image"), item))

    Image.fromarray(noise((5, 6, 3), "u1")).save(tmp_path / "a.png")
    assert marks(tmp_path / "a.png") == marks(write_nifti(tmp_path / "a.nii", noise((*SHAPE, 2)))) == (False, False)
    assert marks(with_forms(tmp_path / "a.nii", SFORMS[2], 2, OBLIQUE, 1)) == (True, True)
    assert marks(with_forms(tmp_path / "a.nii", SFORMS[2], 2, OBLIQUE, 0)) == (True, False)
    assert marks(write_nifti(tmp_path / "a.nii", noise(SHAPE), scaling=(0.99998, 0))) == (True, False)
    assert marks(write_nifti(tmp_path / "a.nii", noise(SHAPE, "u2")), dtype=None) == (True, False)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(noise((5, 6, 3), "u2")))
    assert marks(tmp_path / "a.png") == (True, False)


def test_an_unsigned_dtype_keeps_monais_step(tmp_path):
    path = str(write_nifti(tmp_path / "a.nii", noise(SHAPE)))
    recipe = translated(M.LoadImaged("image", dtype=np.uint16), [{"image": path}])
    assert recipe({"image": path})["image"].dtype == torch.int32


def test_a_dataset_with_a_recipe_for_each_part_keeps_the_scripts_reader(tmp_path):
    path = str(with_forms(tmp_path / "a.nii", SFORMS[2], 2, OBLIQUE, 0))
    load = M.LoadImage(ensure_channel_first=True)
    for dataset in ArrayDataset([path], M.Compose([load]), [path], M.Compose([load])), ImageDataset([path], [path]):
        loader = DataLoader(dataset)
        [theirs], [ours] = loader, gpuload.wrap(loader, device="cpu")
        for own, other in zip(ours, theirs, strict=True):
            assert own.shape == other.shape
            assert_allclose(own.affine, other.affine, atol=1e-6)


@pytest.mark.parametrize(("reader", "suffix"), [("ITKReader", "mha"), ("NrrdReader", "nrrd"), ("NibabelReader", "nii")])
def test_a_2d_image_has_the_size_of_affine_that_its_reader_gives(tmp_path, reader, suffix):
    sitk = pytest.importorskip("SimpleITK")
    image = sitk.GetImageFromArray(noise((12, 14)))
    image.SetSpacing((0.5, 2))
    image.SetOrigin((3, 4))
    sitk.WriteImage(image, path := str(tmp_path / f"a.{suffix}"))
    recipe = M.Compose([M.LoadImaged("image", reader=reader, ensure_channel_first=True), M.Flipd("image", 0)])
    loader = DataLoader(Dataset([{"image": path}] * 2, recipe), batch_size=2)
    theirs, ours = (next(iter(each))["image"] for each in (loader, gpuload.wrap(loader)))
    torch.testing.assert_close(ours.affine.cpu(), theirs.affine)
