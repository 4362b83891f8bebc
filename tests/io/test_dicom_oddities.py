"""DICOM as public datasets hold it: doubled slices, uneven gaps, both polarities, windows and segmentations."""

import shutil

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.sr.coding import Code

import gpuload
from gpuload import transforms as T
from gpuload.core.errors import DataError
from gpuload.io import datalist, dicom, read, revision
from gpuload.io.options import DEFAULTS
from gpuload.io.survey import survey_sample
from tests.io.writers import OBLIQUE, dicom_slice, noise, save_dicom, write_nifti, write_series

VOXELS = noise((8, 10, 6), high=4000)


def assert_is_the_volume(folder):
    image = read(folder)
    assert_array_equal(image.array[0], VOXELS)
    assert_allclose(image.affine, OBLIQUE, atol=1e-5)


@pytest.mark.parametrize("copied", [[2], range(6)])
def test_slices_exported_twice(tmp_path, copied):
    write_series(tmp_path, VOXELS)
    for index in copied:
        shutil.copy(tmp_path / f"IM{index}", tmp_path / f"IM{index} (1)")
    assert_is_the_volume(tmp_path)


def test_a_second_image_at_one_position(tmp_path):
    write_series(tmp_path, VOXELS, AcquisitionNumber=lambda index: 1 + (index > 2))
    save_dicom(tmp_path / "new UID", dicom_slice(VOXELS[..., 2].T, index=2, InstanceNumber=9))
    assert_is_the_volume(tmp_path)
    save_dicom(tmp_path / "new UID", dicom_slice(VOXELS[..., 0].T, index=2, InstanceNumber=9, AcquisitionNumber=2))
    assert_is_the_volume(tmp_path)
    save_dicom(tmp_path / "new UID", dicom_slice(VOXELS[..., 0].T, index=2, InstanceNumber=9, AcquisitionNumber=1))
    with pytest.raises(DataError, match="doubled or missing: IM2 and new UID"):
        read(tmp_path)


def test_a_time_point_that_lacks_slices_is_not_dropped(tmp_path):
    write_series(tmp_path, VOXELS, AcquisitionNumber=1)
    write_series(tmp_path, VOXELS[..., :2] + 1, prefix="B", AcquisitionNumber=2)
    with pytest.raises(DataError, match="doubled or missing"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["A", "Z"])
def test_a_reference_picture_is_left_out_but_not_an_odd_last_slice(tmp_path, name):
    write_series(tmp_path, VOXELS)
    save_dicom(tmp_path / name, dicom_slice(noise((12, 12)), np.eye(4)))
    assert_is_the_volume(tmp_path)
    save_dicom(tmp_path / name, dicom_slice(noise((12, 12)), index=6))
    with pytest.raises(DataError, match="differ in size"):
        read(tmp_path)


def test_a_series_uid_for_each_slice(tmp_path):
    write_series(tmp_path / "a", VOXELS, SeriesInstanceUID=lambda index: f"1.2.{index}")
    assert_is_the_volume(tmp_path / "a")
    assert datalist(tmp_path / "a") == [{"image": str(tmp_path / "a")}]
    write_series(tmp_path / "b", VOXELS, **dict.fromkeys(["SeriesInstanceUID", "StudyInstanceUID"], "1.2.{}".format))
    assert len(datalist(tmp_path / "b")) == 6


def ramp(folder, gaps, affine=OBLIQUE):
    """Each slice holds ten times its height in slices of `affine`, so its value says where it was."""
    folder.mkdir(exist_ok=True)
    for number, height in enumerate(np.cumsum([0, *gaps])):
        pixels = np.full((4, 4), round(100 * height), np.int16)
        save_dicom(folder / f"IM{number}", dicom_slice(pixels, affine, height, InstanceNumber=number, RescaleSlope=0.1))
    return folder


@pytest.mark.filterwarnings("error")
def test_gaps_near_the_usual_one_pass_at_their_mean(tmp_path):
    image = read(ramp(tmp_path, [1, 1, 0.6, 1, 1.3, 1]))
    assert_allclose(image.array[0, 0, 0], [0, 10, 20, 26, 36, 49, 59], rtol=1e-6)
    assert_allclose(image.affine[:, 2], OBLIQUE[:, 2] * 5.9 / 6, atol=1e-5)


@pytest.mark.parametrize("gaps", [[1] * 4 + [3] * 3, [3] * 3 + [2] + [1] * 4, [1] * 6 + [1.4] * 5])
def test_runs_of_gaps_are_resampled_to_the_finest(tmp_path, gaps):
    tilted = OBLIQUE + 0.3 * np.outer(OBLIQUE[:, 1], [0, 0, 1, 0])
    with pytest.warns(UserWarning, match="resampled") as caught:
        image = read(ramp(tmp_path, gaps, tilted))
    assert len(caught) == 1
    assert_allclose(image.array[0, 0, 0], 10 * np.arange(round(sum(gaps)) + 1), atol=1e-3)
    assert_allclose(image.affine, tilted, atol=1e-5)
    assert "resampled" in survey_sample({"image": str(tmp_path)}, {"": DEFAULTS}).warnings[0].cause


def test_a_dataset_of_resampled_series_warns_once(tmp_path):
    files = [{"image": str(ramp(tmp_path / name, [1] * 3 + [2] * 3))} for name in "ab"]
    dataset = gpuload.CacheDataset(files, T.LoadImaged("image"), progress=False, device="cpu")
    with pytest.warns(UserWarning, match="resampled") as caught:
        assert [sample["image"].shape for sample in (dataset[0], dataset[1])] == [(4, 4, 10)] * 2
    assert len(caught) == 1


@pytest.mark.parametrize("gaps", [[1, 1, 1, 2, 1, 1, 1], [1, 1, 1, 2, 2], [1, 1, 1, 6, 3, 3, 3], [1, 1, 1, 40]])
def test_missing_and_far_away_slices_are_not_resampled_over(tmp_path, gaps):
    with pytest.raises(DataError, match="a slice is missing"):
        read(ramp(tmp_path, gaps))


@pytest.mark.parametrize(("dtype", "bits"), [("u2", 12), ("u2", 16), ("u1", 8), ("i2", 16)])
def test_monochrome1_is_inverted_as_itk_does(tmp_path, dtype, bits):
    tags = {"BitsStored": bits, "HighBit": bits - 1, "RescaleSlope": 0.5, "RescaleIntercept": 7}
    path = save_dicom(
        tmp_path / "a.dcm", dicom_slice(noise((9, 7), dtype), PhotometricInterpretation="MONOCHROME1", **tags)
    )
    assert_array_equal(read(path).array[0], sitk.GetArrayFromImage(sitk.ReadImage(path)).T)
    assert revision(path) == revision(tmp_path) != ""
    assert revision(write_series(tmp_path / "usual", VOXELS)) == ""


def voi_table(entries, first):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first, 12])
    table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [table]


@pytest.mark.parametrize("polarity", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": [1500, 10], "WindowWidth": [900, 10]},
        {"WindowCenter": 1500, "WindowWidth": 900, "VOILUTFunction": "LINEAR_EXACT"},
        {"WindowCenter": 1500, "WindowWidth": 900, "VOILUTFunction": "SIGMOID"},
        {"WindowCenter": 5, "WindowWidth": 9, "VOILUTSequence": voi_table(np.arange(2000) ** 2 // 1000, 500)},
    ],
)
def test_the_window_is_pydicoms(tmp_path, polarity, tags):
    pixels = noise((9, 7), "u2", high=4096)
    dataset = dicom_slice(pixels, PhotometricInterpretation=polarity, BitsStored=12, HighBit=11, **tags)
    path = save_dicom(tmp_path / "a.dcm", dataset)
    shown = pydicom.pixels.apply_voi_lut(pixels, pydicom.dcmread(path)).T / 4095
    expected = 1 - shown if polarity == "MONOCHROME1" else shown
    assert_allclose(read(path, window=True).array[0, ..., 0], expected, atol=1e-6)


def test_a_window_follows_the_rescale_and_is_given_for_each_key(tmp_path):
    tags = {"RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40.5, "WindowWidth": 401}
    item = {"image": write_series(tmp_path / "a", VOXELS, **tags), "label": write_nifti(tmp_path / "a.nii", VOXELS)}
    loaded = T.LoadImaged(["image", "label"], window=[True, False])(item)
    assert_allclose(loaded["image"].cpu(), np.clip((VOXELS - 1024 + 160) / 400, 0, 1), atol=1e-6)
    with pytest.raises(DataError, match=r"a\.nii.*only DICOM has a window"):
        T.LoadImaged(["image", "label"], window=True)(item)
    without = read(write_series(tmp_path / "b", VOXELS), window=True).array[0]
    assert_allclose(without, (VOXELS - VOXELS.min()) / np.ptp(VOXELS), atol=1e-6)


def write_segmentation(path, series, masks):
    """`masks` is (segment, column, row, slice)."""
    sources = [pydicom.dcmread(file) for file in sorted(series.glob("IM*"))]
    tissue = Code("85756007", "SCT", "Tissue")
    descriptions = [
        highdicom.seg.SegmentDescription(number, label, tissue, tissue, "MANUAL")
        for number, label in enumerate(["Liver", "Tumour"][: len(masks)], 1)
    ]
    new = uid.generate_uid
    made = highdicom.seg.Segmentation(sources, masks.T, "BINARY", descriptions, new(), 2, new(), 1, "x", "x", "1", "1")
    made.save_as(path)
    return path


@pytest.fixture
def series(tmp_path):
    blank = dict.fromkeys(["PatientID", "PatientBirthDate", "PatientSex", "AccessionNumber", "StudyID"], "")
    blank |= {"StudyDate": "", "StudyTime": "", "FrameOfReferenceUID": "1.2.7", "SliceThickness": 2.5}
    return write_series(tmp_path / "ct", VOXELS, **blank)


def two_masks():
    masks = np.zeros((2, *VOXELS.shape), np.uint8)
    masks[0, 1:3, 2:7, 1], masks[1, 4:, :3, 3:5] = 1, 1
    return masks


@pytest.mark.parametrize("slices", [[1], [1, 4], [1, 3, 4]])
def test_a_segmentation_object_lands_on_its_images_grid(tmp_path, series, slices):
    masks = two_masks() * np.isin(np.arange(6), slices).astype(np.uint8)
    path, expected = write_segmentation(series / "seg.dcm", series, masks), masks[0] + 2 * masks[1]
    assert_is_the_volume(series)
    assert_array_equal(read(path).array[0], expected[..., slices[0] : slices[-1] + 1])
    assert_array_equal(read(path, like=read(series)).array[0], expected)
    item = {"label": str(path), "image": str(series)}
    loaded = T.LoadImaged(["label", "image"])(item)
    assert_array_equal(loaded["label"].cpu(), expected)
    assert_array_equal(loaded["label"].affine, loaded["image"].affine)
    assert not survey_sample(item, {"": DEFAULTS}).faults

    turn = np.array([[0, -1, 0, 7], [0, 0, 1, 0], [-1, 0, 0, 9], [0, 0, 0, 1]])[[0, 2, 1, 3]]
    turned = write_nifti(tmp_path / "turned.nii", VOXELS[::-1, ::-1].swapaxes(0, 1), OBLIQUE @ turn)
    assert_array_equal(read(path, like=read(turned)).array[0], expected[::-1, ::-1].swapaxes(0, 1))


def test_segments_that_overlap_become_channels_on_request(series):
    masks = two_masks()
    masks[0, 5, 1, 3] = 1
    path = write_segmentation(series / "seg.dcm", series, masks)
    with pytest.raises(DataError, match=r"overlap.*segments=.*1 \('Liver'\), 2 \('Tumour'\)"):
        read(path)
    assert_array_equal(read(path, segments=["tumour", 1], like=read(series)).array, masks[::-1])
    with pytest.raises(DataError, match="no segments named 'Lung'"):
        read(path, segments="Lung")


def test_a_segmentation_of_another_scan_is_refused(tmp_path, series):
    path = write_segmentation(tmp_path / "seg.dcm", series, two_masks())
    with pytest.raises(DataError, match="outside its image"):
        read(path, like=read(write_nifti(tmp_path / "short.nii", VOXELS[..., :3])))
    with pytest.raises(DataError, match="not on the grid"):
        read(path, like=read(write_nifti(tmp_path / "coarse.nii", VOXELS, OBLIQUE @ np.diag([1.5, 1, 1, 1]))))


def test_a_structure_set_is_refused_by_name(tmp_path):
    contours = dicom_slice(VOXELS[..., 0], SOPClassUID=uid.RTStructureSetStorage, Modality="RTSTRUCT")
    del contours.PixelData, contours.Rows
    for source in save_dicom(tmp_path / "1-1.dcm", contours), tmp_path:
        with pytest.raises(DataError, match=r"RTSTRUCT.*dcmrtstruct2nii"):
            read(source)
    assert_is_the_volume(write_series(tmp_path, VOXELS))


def test_decoding_keeps_to_num_workers(tmp_path, monkeypatch):
    allowed = []
    shared_map = dicom.shared_map
    monkeypatch.setattr(dicom, "shared_map", lambda *given: allowed.append(given[2]) or shared_map(*given))
    monkeypatch.setattr("gpuload.io.limits.cores", lambda: 8)
    read(write_series(tmp_path, VOXELS))
    assert allowed == [8]
    files, load = [{"image": str(tmp_path)}] * 3, T.LoadImaged("image")
    for dataset in gpuload.CacheDataset(files, load, num_workers=1, progress=False), gpuload.Dataset(files, load):
        allowed.clear()
        assert len(list(gpuload.DataLoader(dataset, num_workers=1))) == 3
        assert set(allowed) == {1}


def test_only_entries_of_files_that_now_read_differently_are_rebuilt(tmp_path, monkeypatch):
    acdc = nibabel.Nifti1Image(VOXELS, None)
    acdc.header.set_qform(np.diag([1.3, 1.3, 10, 1]), 1)
    acdc.header.set_sform(np.eye(4), 2)
    nibabel.save(acdc, tmp_path / "acdc.nii")
    inverse = write_series(tmp_path / "inverse", VOXELS, PhotometricInterpretation="MONOCHROME1")
    usual = [write_series(tmp_path / "usual", VOXELS), write_nifti(tmp_path / "a.nii", VOXELS)]

    def decoded(paths):
        files = [{"image": str(path)} for path in paths]
        dataset = gpuload.PersistentDataset(files, T.LoadImaged("image"), tmp_path / "cache", device="cpu")
        assert len(list(gpuload.DataLoader(dataset))) == len(files)
        return dataset.cache.stats().decoded

    with monkeypatch.context() as earlier:
        (tmp_path / "cache").mkdir()
        (tmp_path / "cache" / "gpuload-format-1").touch()
        earlier.setattr("gpuload.io.revision", lambda _: "")
        earlier.setattr("gpuload.cache.disk.store.FileStore.has", lambda *_: True)  # the keys of release 0.1.0
        assert decoded([*usual, inverse, tmp_path / "acdc.nii"]) == 4
    assert (decoded(usual), decoded([inverse, tmp_path / "acdc.nii"])) == (0, 2)
