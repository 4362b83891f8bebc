import functools
import shutil

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid

from gpuload.core.errors import DataError
from gpuload.io import decode, decoded_size_hint, read, source_files
from tests.io.writers import OBLIQUE, PATIENT, TO_LPS, dicom_slice, noise, save_dicom, write_series

VOXELS = noise((34, 40, 5), high=4000) - 2000


def assert_reads_as(source, voxels, affine=OBLIQUE, **options):
    image = read(source, **options)
    assert_array_equal(image.array, voxels if voxels.ndim == 4 else voxels[None])
    assert_allclose(image.affine, affine, atol=1e-5)


def refusal(source, **options):
    with pytest.raises(DataError) as caught:
        read(source, **options)
    assert PATIENT not in str(caught.value)
    return str(caught.value)


def item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return [dataset]


def test_series_agrees_with_itk(tmp_path):
    write_series(tmp_path, VOXELS, RescaleSlope=2, RescaleIntercept=-1024)
    itk = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(tmp_path)))
    affine = np.eye(4)
    affine[:3] = np.column_stack([np.reshape(itk.GetDirection(), (3, 3)) * itk.GetSpacing(), itk.GetOrigin()])
    assert_reads_as(tmp_path, sitk.GetArrayFromImage(itk).T, TO_LPS @ affine)
    stored = decode(tmp_path)
    assert (stored.voxels.dtype, stored.slope, stored.intercept, stored.channel_axis) == (np.int16, 2, -1024, "none")
    assert decoded_size_hint(tmp_path) == VOXELS.nbytes


def test_position_decides_the_order_and_strays_are_ignored(tmp_path):
    write_series(tmp_path, VOXELS, InstanceNumber=lambda index: (3 * index) % 5)
    (tmp_path / "IM0").rename(tmp_path / "z.dcm")
    shutil.copy(tmp_path / "IM1", tmp_path / "._IM1")
    (tmp_path / "notes.txt").write_text("contrast phase")
    report = dicom_slice(VOXELS[..., 0], SOPClassUID=uid.BasicTextSRStorage)
    del report.PixelData, report.Rows
    save_dicom(tmp_path / "report.dcm", report)
    write_series(tmp_path, VOXELS[..., :1], np.eye(4), prefix="SCOUT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    assert_reads_as(tmp_path, VOXELS)
    assert tmp_path / "z.dcm" in source_files(tmp_path)
    assert tmp_path / "._IM1" not in source_files(tmp_path)


def test_gantry_tilt_is_a_shear(tmp_path):
    tilted = OBLIQUE.copy()
    tilted[:, 2] += 0.4 * OBLIQUE[:, 1]
    assert_reads_as(write_series(tmp_path, VOXELS, tilted), VOXELS, tilted)


def test_each_slice_has_its_own_rescale(tmp_path):
    write_series(tmp_path, VOXELS, RescaleSlope=lambda index: 0.5 + index, RescaleIntercept=lambda index: -index)
    assert_reads_as(tmp_path, VOXELS * (0.5 + np.arange(5)) - np.arange(5))


def test_missing_slice_names_the_gap(tmp_path):
    (write_series(tmp_path, VOXELS) / "IM2").unlink()
    assert "between IM1 and IM3 is 5 mm, where the usual gap is 2.5 mm" in refusal(tmp_path)


@pytest.mark.parametrize("kept", [140, 400, 700, -2])
def test_truncated_last_slice_does_not_shorten_the_series(tmp_path, kept):
    last = write_series(tmp_path, VOXELS) / "IM4"
    last.write_bytes(last.read_bytes()[:kept])
    assert str(last) in refusal(tmp_path)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}, "orientation"),
        ({"PixelSpacing": [1, 1]}, "pixel spacing"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"Rows": 20}, "size"),
        ({"ImagePositionPatient": (TO_LPS @ OBLIQUE @ [3, 0, 2, 1])[:3].round(4).tolist()}, "3 pixels to the side"),
    ],
)
def test_slice_that_does_not_belong_is_named(tmp_path, tags, cause):
    save_dicom(write_series(tmp_path, VOXELS) / "IM2", dicom_slice(VOXELS[..., 2].T, index=2, **tags))
    assert cause in refusal(tmp_path)
    assert "IM2" in refusal(tmp_path)


def test_choosing_between_series(tmp_path):
    write_series(tmp_path / "a", VOXELS, SeriesDescription="Arterial")
    write_series(tmp_path / "b", VOXELS + 1, SeriesDescription="Venous", SeriesInstanceUID="1.2.9")
    for message in refusal(tmp_path), refusal(tmp_path, series="Delayed"):
        assert all(part in message for part in ("series=", "1.2.3.4 ('Arterial', 5 files)", "1.2.9 ('Venous'"))
    assert_reads_as(tmp_path, VOXELS, series="1.2.3.4")
    assert_reads_as(tmp_path, VOXELS + 1, series="venous")
    assert "only DICOM" in refusal(tmp_path / "a.nii", series="Venous")


def test_time_points_become_channels(tmp_path):
    write_series(tmp_path, VOXELS + 1, prefix="A", InstanceNumber=lambda index: 6 + index)
    write_series(tmp_path, VOXELS, prefix="B")
    assert_reads_as(tmp_path, np.stack([VOXELS, VOXELS + 1]))


def test_list_of_slices_points_to_the_folder(tmp_path):
    assert "give their folder" in refusal(sorted(write_series(tmp_path, VOXELS).iterdir()))


def test_enhanced_file_places_and_rescales_each_frame(tmp_path):
    order = [3, 0, 4, 1, 2]
    places = [dicom_slice(VOXELS[..., 0], index=index) for index in order]
    dataset = dicom_slice(VOXELS.T[order], np.eye(4), SOPClassUID=uid.EnhancedCTImageStorage)
    dataset.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=places[0].ImageOrientationPatient),
        PixelMeasuresSequence=item(PixelSpacing=places[0].PixelSpacing),
    )
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=item(ImagePositionPatient=place.ImagePositionPatient),
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=index),
        )[0]
        for index, place in zip(order, places, strict=True)
    ]
    assert_reads_as(save_dicom(tmp_path / "a.dcm", dataset), VOXELS + np.arange(5))


def test_dose_grid(tmp_path):
    dataset = dicom_slice(VOXELS.T, GridFrameOffsetVector=[0, 2.5, 5, 7.5, 10], DoseGridScaling=0.25)
    assert_reads_as(save_dicom(tmp_path / "a.dcm", dataset), VOXELS / 4)


def unsigned(encode, **options):
    """JPEG has no sign, so DICOM stores the bits."""
    return lambda pixels: encode(pixels.view(np.uint16) & 0xFFF, **options)


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.ImplicitVRLittleEndian, None),
        (uid.DeflatedExplicitVRLittleEndian, None),
        (uid.JPEG2000Lossless, functools.partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)),
        (uid.JPEG2000Lossless, unsigned(imagecodecs.jpeg2k_encode, codecformat="j2k", bitspersample=12)),
        (uid.JPEGLSLossless, unsigned(imagecodecs.jpegls_encode)),
        (uid.JPEGLosslessSV1, unsigned(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12)),
    ],
)
def test_transfer_syntaxes_with_signed_twelve_bit_pixels(tmp_path, syntax, encode):
    assert_reads_as(write_series(tmp_path, VOXELS, syntax=syntax, encode=encode, BitsStored=12, HighBit=11), VOXELS)


@pytest.mark.parametrize(("shape", "dtype"), [((9, 7), "i2"), ((3, 9, 7), "u1"), ((9, 7, 3), "u1"), ((9, 7, 3), "u2")])
def test_run_length_encoding(tmp_path, shape, dtype):
    pixels, is_colour = noise(shape, dtype, high=30000), shape[-1] == 3
    dataset = dicom_slice(pixels, PhotometricInterpretation="RGB" if is_colour else "MONOCHROME2")
    dataset.compress(uid.RLELossless)
    assert_array_equal(read(save_dicom(tmp_path / "a.dcm", dataset)).array.squeeze(), pixels.T)


@pytest.mark.parametrize(("declared", "stored"), [("YBR_FULL", "YCbCr"), ("RGB", "YCbCr"), ("RGB", "RGB")])
def test_colour_jpeg_comes_out_as_rgb(tmp_path, declared, stored):
    pixels = np.full((16, 24, 3), [200, 30, 90], np.uint8)
    frame = imagecodecs.jpeg8_encode(pixels, level=100, colorspace="RGB", outcolorspace=stored)
    path = save_dicom(
        tmp_path / "a", dicom_slice(pixels, PhotometricInterpretation=declared), uid.JPEGBaseline8Bit, [frame]
    )
    assert_allclose(read(path).array[..., 0], pixels.T, atol=1)  # YCbCr is rounded to bytes


def test_palette_comes_out_as_rgb(tmp_path):
    indices, palette = noise((9, 7), np.uint8), noise((3, 256), np.uint16, high=65536)
    dataset = dicom_slice(indices, PhotometricInterpretation="PALETTE COLOR")
    for colour, table in zip(("Red", "Green", "Blue"), palette, strict=True):
        dataset.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(f"{colour}PaletteColorLookupTableData", "OW", table.tobytes())
    assert_array_equal(read(save_dicom(tmp_path / "a.dcm", dataset)).array[..., 0], palette[:, indices.T])


def test_overlay_bits_are_dropped(tmp_path):
    pixels = noise((9, 7), np.uint16, high=4096)
    dataset = dicom_slice(pixels | 0x8000, BitsStored=12, HighBit=11)
    assert_array_equal(read(save_dicom(tmp_path / "a.dcm", dataset)).array, pixels.T[None, ..., None])


def test_file_without_preamble_or_suffix(tmp_path):
    dataset = dicom_slice(VOXELS[..., 0].T, SliceThickness=2.5)
    del dataset.file_meta
    dataset.save_as(tmp_path / "a", implicit_vr=True, little_endian=True)
    assert_reads_as(tmp_path / "a", VOXELS[..., :1])


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode),
        (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
        (uid.JPEGBaseline8Bit, imagecodecs.jpeg8_encode),
    ],
)
def test_compressed_frame_that_is_cut_off_or_of_another_size(tmp_path, syntax, encode):
    pixels = noise((40, 34), np.uint8)
    for frame in encode(pixels)[:-200], encode(pixels.reshape(34, 40)):
        assert "a.dcm" in refusal(save_dicom(tmp_path / "a.dcm", dicom_slice(pixels), syntax, [frame]))


@pytest.mark.parametrize(
    ("tags", "cause"), [({"ImageType": ["ORIGINAL", "MOSAIC"]}, "mosaic"), ({"Modality": "SEG"}, "segmentation")]
)
def test_pictures_that_are_not_slices_are_refused(tmp_path, tags, cause):
    assert cause in refusal(save_dicom(tmp_path / "a.dcm", dicom_slice(VOXELS[..., 0], **tags)))
