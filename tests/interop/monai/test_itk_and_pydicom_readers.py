"""MONAI's ITKReader, PydicomReader and NrrdReader as gpuload takes them over, against the readers themselves."""

import shutil

import imagecodecs
import monai.transforms as M
import nibabel
import nrrd
import numpy as np
import pytest
from monai.data import DataLoader, Dataset
from pydicom import uid

import gpuload
from gpuload.core.errors import DamagedFileError
from gpuload.interop.monai import readers
from gpuload.interop.monai.translate import translated
from tests.interop.monai.test_readers import assert_as_monai, translation, with_forms
from tests.io.writers import OBLIQUE, dicom_slice, noise, save_dicom, write_itk, write_nifti, write_series

pytestmark = pytest.mark.filterwarnings("ignore")
VOXELS = noise((6, 8, 4), high=4000)
ITK, PYDICOM = "ITKReader", "PydicomReader"
SQUARE = OBLIQUE.copy()
SQUARE[:3, :3] = np.linalg.qr(OBLIQUE[:3, :3])[0] * [0.8, 1.5, 2.5]
SQUARE[:3, 2] *= np.sign(np.linalg.det(SQUARE))


@pytest.fixture
def is_fast(monkeypatch):
    """Compares a source with MONAI's reading of it, and says whether gpuload decoded it."""
    by_script, calls = readers._by_script, []
    monkeypatch.setattr(readers, "_by_script", lambda *given: calls.append(given) or by_script(*given))

    def compared(source, reader=None, **options):
        calls.clear()
        assert_as_monai(source, reader=reader, **options)
        return not calls

    return compared


def rescale(slope, intercept):
    return {"RescaleSlope": slope, "RescaleIntercept": intercept}


PLAIN = {
    "CT": rescale(1, -1024),
    "MR": {"SOPClassUID": uid.MRImageStorage, "Modality": "MR", "SpacingBetweenSlices": 9} | rescale(1.5, 3),
    "PET": {"SOPClassUID": uid.PositronEmissionTomographyImageStorage} | rescale(lambda n: 0.25 + n / 2, 0),
    "numbered downwards": {"InstanceNumber": lambda n: 9 - n},
    "twelve bits": {"BitsStored": 12, "HighBit": 11},
    "implicit": {"syntax": uid.ImplicitVRLittleEndian},
    "JPEG 2000": {"syntax": uid.JPEG2000Lossless, "encode": lambda p: imagecodecs.jpeg2k_encode(p, codecformat="j2k")},
}


@pytest.mark.parametrize("reader", [ITK, PYDICOM])
@pytest.mark.parametrize("kind", PLAIN)
def test_plain_series_and_single_slices(tmp_path, is_fast, reader, kind):
    write_series(tmp_path, VOXELS, SQUARE, **PLAIN[kind])
    (tmp_path / "notes.xml").write_text("<notes/>" * 50)
    assert is_fast(tmp_path, reader, ensure_channel_first=True)
    assert is_fast(tmp_path / "IM1", reader)
    (tmp_path / "IM2").unlink()
    assert is_fast([tmp_path, tmp_path], reader)


@pytest.mark.parametrize("reader", [ITK, PYDICOM])
def test_unsigned_pixels_with_any_whole_rescale(tmp_path, is_fast, reader):
    for dtype, slope, intercept in [("u2", 1, -1024), ("u2", 2, 1000), ("u1", 1, -5), ("u1", 1, 0), ("u2", -1, 0)]:
        voxels = noise(VOXELS.shape, dtype, high=np.iinfo(dtype).max)
        assert is_fast(write_series(tmp_path, voxels, SQUARE, **rescale(slope, intercept)), reader)


@pytest.mark.parametrize("reader", [ITK, PYDICOM])
@pytest.mark.parametrize("polarity", ["MONOCHROME1", "MONOCHROME2"])
def test_radiographs(tmp_path, is_fast, reader, polarity):
    kinds = (uid.ComputedRadiographyImageStorage, uid.DigitalXRayImageStorageForPresentation)
    for kind in (*kinds, uid.DigitalMammographyXRayImageStorageForPresentation, uid.SecondaryCaptureImageStorage):
        for spacings in [None, None], [[0.1, 0.2]] * 2, [[0.1, 0.2], [0.3, 0.4]], [None, [0.3, 0.4]], [[1, 2], None]:
            tags = {"SOPClassUID": kind, "BitsStored": 12, "HighBit": 11} | rescale(0.5, 2)
            dataset = dicom_slice(VOXELS[..., 0].astype("u2"), PhotometricInterpretation=polarity, **tags)
            del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
            dataset.update({k: v for k, v in zip(["PixelSpacing", "ImagerPixelSpacing"], spacings, strict=True) if v})
            fast = is_fast(save_dicom(tmp_path / "a.dcm", dataset), reader)
            assert fast or kind not in kinds or spacings[0] != spacings[1]


@pytest.mark.parametrize("reader", [ITK, PYDICOM])
def test_odd_series_are_the_readers_own(tmp_path, is_fast, reader):
    tilted = SQUARE + 0.3 * np.outer(SQUARE[:, 1], [0, 0, 1, 0])
    assert is_fast(write_series(tmp_path / "tilted", VOXELS, tilted), reader) == (reader == PYDICOM)
    slopes = write_series(tmp_path / "slopes", VOXELS, SQUARE, **rescale(lambda n: 1 + n / 3, 0))
    assert is_fast(slopes, reader) == (reader == PYDICOM)
    thick = write_series(tmp_path / "thick", VOXELS, SQUARE, SliceThickness=lambda n: 1 + n // 2)
    assert is_fast(thick, reader) == (reader == PYDICOM)
    assert not is_fast(slopes, reader, dtype=None)
    shutil.copy(write_series(tmp_path / "doubled", VOXELS, SQUARE) / "IM1", tmp_path / "doubled" / "copy")
    assert not is_fast(tmp_path / "doubled", reader)
    assert not is_fast(save_dicom(tmp_path / "frames.dcm", dicom_slice(VOXELS.T, SQUARE)), reader)


def test_a_cut_slice_raises(tmp_path):
    last = write_series(tmp_path, VOXELS, SQUARE) / "IM3"
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.raises(DamagedFileError, match="IM3"):
        translation(str(tmp_path), [M.LoadImaged("image")])({"image": str(tmp_path)})


@pytest.mark.parametrize("name", ["a.mha", "a.mhd", "a.nrrd", "a.nhdr", "a.nii.gz"])
def test_files_that_itk_wrote(tmp_path, is_fast, name):
    for dtype in ("u1", "i2", "u2", "i4", "f4", "f8"):
        path = write_itk(tmp_path / name, noise((6, 8, 4), dtype), SQUARE, compress=True)
        assert is_fast(path) or name == "a.nii.gz"
        assert is_fast(path, ITK)
    is_fast(write_itk(tmp_path / name, VOXELS[..., 0], np.diag([2, 3, 1, 1])), ITK)
    assert not is_fast(write_itk(tmp_path / name, noise((3, 6, 8, 4), "f4"), SQUARE, vector=True), ITK)


@pytest.mark.parametrize("reader", [ITK, "NrrdReader"])
def test_nrrd_spaces(tmp_path, is_fast, reader):
    for space in ("left-posterior-superior", "right-anterior-superior", "left-anterior-superior", "LPS"):
        header = {"space": space, "space directions": SQUARE[:3, :3].T, "space origin": SQUARE[:3, 3]}
        nrrd.write(str(tmp_path / "a.nrrd"), VOXELS, header)
        assert is_fast(tmp_path / "a.nrrd", reader) or space in ("left-anterior-superior", "LPS")


def test_nifti_through_itk(tmp_path, is_fast):
    path = tmp_path / "a.nii"
    assert is_fast(write_nifti(path, VOXELS, SQUARE, scaling=(0.5, 3)), ITK)
    assert is_fast(with_forms(path, np.eye(4), 0, SQUARE, 1), ITK)
    assert not is_fast(with_forms(path, np.diag([-1, -1, 1, 1]), 2, SQUARE, 1), ITK)
    assert not is_fast(with_forms(path, np.eye(4), 0, SQUARE, 0), ITK)
    assert not is_fast(write_nifti(path, np.where(VOXELS > 99, VOXELS, np.nan), SQUARE), ITK)
    image = nibabel.Nifti1Image(VOXELS, SQUARE)
    image.header.set_xyzt_units("micron")
    nibabel.save(image, path)
    assert not is_fast(path, ITK)


def test_the_reader_stays_where_its_tags_may_be_read(tmp_path):
    item = {"image": str(save_dicom(tmp_path / "a.dcm", dicom_slice(VOXELS[..., 0], SQUARE)))}

    def modality(sample):
        return sample | {"modality": sample["image"].meta["0008|0060"]}

    for steps in [M.LoadImaged("image"), modality], [M.LoadImaged("image", image_only=False)]:
        assert ITK in translated(M.Compose(steps), [item]).placed()[0].step.fallback


@pytest.mark.parametrize("reader", [None, PYDICOM])
def test_a_wrapped_loader_has_no_fallbacks(tmp_path, reader):
    tilted = SQUARE + 0.3 * np.outer(SQUARE[:, 1], [0, 0, 1, 0])
    label = str(write_itk(tmp_path / "a.nrrd", VOXELS % 2, SQUARE))
    files = [
        {"image": str(write_series(tmp_path / n, VOXELS, a)), "label": label} for n, a in [("a", SQUARE), ("b", tilted)]
    ]
    steps = [M.LoadImaged("image", reader), M.LoadImaged("label"), M.EnsureChannelFirstd(["image", "label"])]
    loader = DataLoader(Dataset(files, M.Compose([*steps, M.Orientationd(["image", "label"], "RAS")])), batch_size=2)
    wrapped = gpuload.wrap(loader, device="cpu")
    [theirs], [ours] = loader, wrapped
    assert not wrapped.plan.fallbacks
    for key in ("image", "label"):
        np.testing.assert_array_equal(ours[key], theirs[key])
        np.testing.assert_allclose(ours[key].affine, theirs[key].affine, atol=1e-5)
