"""Masks that lie among their images, patterns of paths, and tables of ids."""

import json
import re

import numpy as np
import pandas
import pytest

from gpuload.core.errors import DataError
from gpuload.io import datalist
from tests.io.test_datalist import relative, touch
from tests.io.writers import dicom_slice, noise, save_dicom, write_series


def for_cases(value, cases=("01", "02", "10")):
    return [json.loads(json.dumps(value).replace("#", case)) for case in cases]


def touch_samples(root, samples):
    touch(root, *(path for sample in samples for value in sample.values() for path in np.ravel(value)))


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ([f"BraTS_#/BraTS_#_{kind}.nii.gz" for kind in ("flair", "t1", "t1ce", "t2")], "BraTS_#/BraTS_#_seg.nii.gz"),
        (["HGG/B-#/B-#-t1c.nii", "HGG/B-#/B-#-t2w.nii"], "HGG/B-#/B-#-seg.nii"),
        ("case_#/imaging.nii.gz", "case_#/segmentation.nii.gz"),
        ("s#/ct.nii.gz", ["s#/segmentations/liver.nii.gz", "s#/segmentations/rib_01.nii.gz"]),
        ("sub-#/anat/sub-#_T2w.nii.gz", "derivatives/labels/sub-#/anat/sub-#_T2w_seg.nii.gz"),
        (["rawdata/sub-#/anat/sub-#_FLAIR.nii", "rawdata/sub-#/dwi/sub-#_dwi.nii"], "derivatives/sub-#/sub-#_msk.nii"),
        ("sub-#/anat/sub-#_T1w.nii.gz", "derivatives/sub-#/anat/sub-#_dseg.nii.gz"),
        ("s#/norm.mgz", "s#/aseg.mgz"),
        (["s#/t1.nii", "s#/t2.nii"], ["s#/masks/core.nii", "s#/masks/oedema.nii"]),
        ("volume-#.nii", "segmentation-#.nii"),
        ("benign/benign (#).png", "benign/benign (#)_mask.png"),
        ("images/#.png", "images/#_mask.png"),
        ("Kidney Segmentation/p#/scan.nrrd", "Kidney Segmentation/p#/LeftKidneyMask.nrrd"),
        ("train/p/p_#.tif", "train/p/p_#_GT.gif"),
    ],
)
def test_masks_among_images(tmp_path, image, label):
    touch_samples(tmp_path, expected := for_cases({"image": image, "label": label}))
    assert relative(datalist(tmp_path), tmp_path) == expected


def test_one_folder_given_for_images_and_labels(tmp_path):
    touch(tmp_path, "a.png")
    with pytest.raises(DataError, match="tells a label from an image"):
        datalist(tmp_path, tmp_path)
    touch(tmp_path, "a_mask.png")
    assert relative(datalist(tmp_path, tmp_path), tmp_path) == [{"image": "a.png", "label": "a_mask.png"}]


def test_a_segmentation_object_is_known_by_its_content(tmp_path):
    for case in "12":
        write_series(tmp_path / f"p{case}/study/3.{case}-CT", noise((4, 4, 3)))
        (folder := tmp_path / f"p{case}/study/9.{case}").mkdir()
        save_dicom(folder / "1-1.dcm", dicom_slice(noise((4, 4)), Modality="SEG"))
    expected = for_cases({"image": "p#/study/3.#-CT", "label": "p#/study/9.#/1-1.dcm"}, "12")
    assert relative(datalist(tmp_path), tmp_path) == expected


@pytest.mark.parametrize(
    ("image", "label", "others"),
    [
        ("patient#/patient#_frame7.nii", "patient#/patient#_frame7_gt.nii", "patient#/patient#_4d.nii"),
        ("case_#/imaging.nii", "case_#/segmentation.nii", "case_#/instances/cyst_#1_annotation-1.nii"),
        ("benign/benign (#).png", "benign/benign (#)_mask.png", "benign/benign (02)_mask_1.png"),
        ("sub-#/sub-#_T2w.nii", "derivatives/sub-#/sub-#_T2w_seg.nii", "sub-#/sub-#_T1w.nii"),
        ("training/p#/a.nii", "training/p#/a_gt.nii", "training/p#/b.nii"),
        ("images/#.png", "images/#_mask.png", "images/old/#.png"),
        ("p#/a.nii", "p#/tumour_mask.nii", "p02/b.nii"),
        ("ct_#.nii", "liver_#_mask.nii", "ct_01.nii"),
    ],
)
def test_doubt_is_an_error_whose_patterns_list_the_pairs(tmp_path, image, label, others):
    touch_samples(tmp_path, expected := for_cases({"image": image, "label": label}))
    touch(tmp_path, *for_cases(others))
    with pytest.raises(DataError, match="paths=") as refusal:
        datalist(tmp_path)
    samples = datalist(tmp_path, paths=json.loads(str(refusal.value).partition("paths=")[2]))
    assert [{key: sample[key] for key in ("image", "label")} for sample in relative(samples, tmp_path)] == expected


@pytest.mark.parametrize(
    "names",
    [
        ["a.nii", "b.nii", "mask.nii"],
        ["a_mask.nii", "b_mask.nii"],
        [f"p{case}/{name}.png" for case in "12" for name in [*range(9), "tumour_mask"]],
        ["images/1.tif", "mask/1_mask.gif", "1st_manual/1_manual1.gif"],
        ["p1/t1.nii", "p1/t2.nii", "p1/seg.nii", "p2/t1.nii", "p2/pd.nii", "p2/seg.nii"],
        [f"p{case}/{kind}/{number}.png" for case in "12" for kind in ("ct", "mask") for number in "12"],
        [f"p{case}/{kind}_{phase}.nii" for case in "12" for kind in ("cine", "gt") for phase in ("ED", "ES")],
    ],
)
def test_what_has_no_sure_pairs_is_never_listed(tmp_path, names):
    touch(tmp_path, *names)
    with pytest.raises(DataError, match="paths="):
        datalist(tmp_path, skip_unmatched=True)


def test_the_error_says_what_its_patterns_leave_out_and_offers_no_unrelated_pair(tmp_path):
    touch(tmp_path, "a/1.png", "a/1_mask.png", "a/2.png", "a/2_mask.png", "a/2_mask_1.png")
    with pytest.raises(DataError, match="2 of the 2 images and of the 3 masks"):
        datalist(tmp_path / "a")
    touch(tmp_path, "b/ct_1.nii", "b/ct_2.nii", "b/mask_6.nii", "b/mask_7.nii")
    with pytest.raises(DataError, match=re.escape('such as paths={"image": "{id}/')):
        datalist(tmp_path / "b")


def test_folders_of_cases_are_not_taken_for_classes(tmp_path):
    touch_samples(tmp_path / "a", expected := for_cases({"image": ["train/p#/p#_ct.nii", "train/p#/p#_lesion.nii"]}))
    with pytest.raises(DataError, match="seem to be cases") as refusal:
        datalist(tmp_path / "a")
    samples = datalist(tmp_path / "a", paths=json.loads(str(refusal.value).partition("paths=")[2]))
    assert [{"image": sample["image"]} for sample in relative(samples, tmp_path / "a")] == expected
    touch(tmp_path / "b", "0/img1.png", "0/img2.png", "1/img1.png", "1/img2.png")
    assert [sample["label"] for sample in datalist(tmp_path / "b")] == [0, 0, 1, 1]


def test_a_star_does_not_shift_channels(tmp_path):
    organs = {"1": ("aorta", "liver"), "2": ("aorta", "liver"), "3": ("liver", "spleen")}
    touch(
        tmp_path,
        *(f"{case}/{name}.nii" for case in organs for name in ("ct", *(f"x/{case}_{o}" for o in organs[case]))),
    )
    paths = {"image": "{c}/ct.nii", "label": "{c}/x/*.nii"}
    with pytest.raises(DataError, match=re.escape("3_liver.nii (most cases have {c}_aorta.nii as this channel)")):
        datalist(tmp_path, paths=paths)
    assert [sample["c"] for sample in datalist(tmp_path, paths=paths, skip_unmatched=True)] == ["1", "2"]


def test_a_pattern_numbers_classes_over_all_splits(tmp_path):
    touch(tmp_path, "train/a/1.png", "train/b/2.png", "train/c/3.png", "val/a/4.png", "val/c/5.png", "old/aa/6.png")
    assert [sample["label"] for sample in datalist(tmp_path, paths={"image": "val/{class_name}/{id}.png"})] == [0, 2]


def test_cases_without_labels_are_skipped_on_request(tmp_path):
    touch(tmp_path, "c1/imaging.nii", "c1/segmentation.nii", "c2/imaging.nii")
    for paths in (None, {"image": "{c}/imaging.nii", "label": "{c}/segmentation.nii"}):
        with pytest.raises(DataError, match=r"c2/imaging\.nii.*skip_unmatched"):
            datalist(tmp_path, paths=paths)
        [sample] = relative(datalist(tmp_path, paths=paths, skip_unmatched=True), tmp_path)
        assert sample["label"] == "c1/segmentation.nii"


def test_patterns_for_a_folder(tmp_path):
    names = ["p#/p#_t1.nii", "p#/p#_t2.nii", "p#/p99_t1.nii", "p#/._p#_t1.nii", "p#/x/b.nii", "p#/x/a.nii", "atlas.nii"]
    touch(tmp_path, *np.ravel(for_cases(names)))
    paths = {"image": ["{case}/{case}_t2.nii", "./{case}\\{case}_t1.nii"], "label": "{case}/x/*.nii"}
    expected = {"image": ["p#/p#_t2.nii", "p#/p#_t1.nii"], "label": ["p#/x/a.nii", "p#/x/b.nii"], "case": "p#"}
    assert relative(datalist(tmp_path, paths=paths), tmp_path) == for_cases(expected)
    samples = datalist(tmp_path, paths={"image": "p{n}/p{n}_{kind}.nii", "atlas": tmp_path / "atlas.nii"})
    assert relative(samples, tmp_path)[1] == {"image": "p01/p01_t2.nii", "atlas": "atlas.nii", "n": "01", "kind": "t2"}


def test_a_pattern_for_images_leaves_out_their_masks_and_numbers_classes(tmp_path):
    touch(tmp_path, "no_mask/1.png", "with_mask/2.png", "with_mask/2_mask.png")
    assert relative(datalist(tmp_path, paths={"image": "{class_name}/{id}.png"}), tmp_path) == [
        {"image": "no_mask/1.png", "class_name": "no_mask", "id": "1", "label": 0},
        {"image": "with_mask/2.png", "class_name": "with_mask", "id": "2", "label": 1},
    ]


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        ({"image": "{id}.dcm"}, "nothing in it matches the pattern '{id}.dcm'"),
        ({"image": "{id.nii"}, "brace"),
        ({"image": "{image}.nii"}, "replace the key"),
        ({"image": "{a}.nii", "label": "{b}.nii"}, "every name in braces"),
        ({"image": "{id:03}.nii"}, "format"),
        ({"image": "C:\\scans\\{id}.nii"}, "Windows drive"),
    ],
)
def test_bad_patterns(tmp_path, paths, cause):
    touch(tmp_path, "1.nii")
    with pytest.raises(DataError, match=re.escape(cause)):
        datalist(tmp_path, paths=paths)


IDS = "Patient ID,Edema,Mass,age\n0042,1,0,61\n7,0,1,35\n"
OPTIONS = {"paths": {"image": "train/{Patient ID}.dcm"}, "col_groups": {"label": ["Mass", "Edema"]}}


def assert_lists_the_ids(source, root, **options):
    samples = datalist(source, **OPTIONS | options)
    assert [sample["image"] for sample in samples] == [str(root / "train/0042.dcm"), str(root / "train/7.dcm")]
    assert [(s["label"].tolist(), s["label"].dtype, s["age"]) for s in samples] == [
        ([0, 1], "f4", 61),
        ([1, 0], "f4", 35),
    ]


@pytest.mark.parametrize(
    "text",
    [
        IDS,
        "\ufeffChest study;;;\r\n;;;\r\n" + IDS.replace(",", ";").replace("\n", "\r\n"),
        IDS.replace("Patient ID", " PATIENT ID ").replace("\n7,", "\n7.0,"),
        IDS.replace("1,0,", "TRUE,FALSE,").replace("0,1,", "0.0,1.0,"),
    ],
)
def test_a_table_of_ids(tmp_path, text):
    (path := tmp_path / "train.csv").write_text(text, encoding="utf-8", newline="")
    assert_lists_the_ids(path, tmp_path)
    with pytest.raises(DataError, match=r"(?i)names image files.*paths=.*\{Patient ID\}"):
        datalist(path)


def test_ids_that_a_spreadsheet_changed(tmp_path):
    touch(tmp_path, "train/0042.dcm", "train/0007.dcm")
    (path := tmp_path / "train.csv").write_text(IDS.replace("0042", "42"))
    with pytest.raises(DataError, match=r"line 2: the id 42 has lost the leading zeros.*\{Patient ID:04\}"):
        datalist(path, **OPTIONS)
    assert datalist(path, paths={"image": "train/{Patient ID:04}.dcm"})[1]["image"] == str(tmp_path / "train/0007.dcm")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("0042", "1.23457E+11", "line 2: .*a spreadsheet has rounded"),
        ("0042", "", "line 2: the column 'patient id' has no value"),
        ("0,1,", "0,,", "line 3: the column 'mass' has no value"),
        ("0,1,", "0,yes,", "line 3: 'yes' in the column 'mass'"),
        ("Patient ID", "Patient", "no column named patient id.*Patient, Edema"),
        ("35\n", "35\nTotal,1,1,96\n", "line 4: 'Total' is no id"),
        ("Mass", "Nodule", "no column named 'mass'"),
    ],
)
def test_a_bad_table_of_ids_names_the_cause(tmp_path, old, new, cause):
    (path := tmp_path / "train.csv").write_text(IDS.replace(old, new))
    with pytest.raises(DataError, match=cause):
        datalist(path, **OPTIONS)


def test_a_column_named_image_may_hold_ids_and_patterns_give_channels(tmp_path):
    (path := tmp_path / "a.csv").write_text("image,label\nISIC_1,0\n")
    with pytest.raises(DataError, match=re.escape('paths={"image": "images/{image}.png"}')):
        datalist(path)
    samples = datalist(path, paths={"image": ["{image}_red.png", "{image}_blue.png"]})
    assert relative(samples, tmp_path) == [{"image": ["ISIC_1_red.png", "ISIC_1_blue.png"], "label": 0}]


def test_a_data_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").write_text(IDS)
    frame = pandas.read_csv("train.csv", dtype={"Patient ID": str})
    assert_lists_the_ids(frame, tmp_path)
    assert_lists_the_ids(frame.astype({"Edema": bool}).set_index("Patient ID"), tmp_path)
    with pytest.raises(DataError, match=r"the DataFrame: none of its columns.*paths="):
        datalist(frame)

    frame = pandas.DataFrame({"Image": ["a.nii", tmp_path / "b.nii"], "code": ["1", "2"], "box": [[1, 2], [3, 4]]})
    assert datalist(frame[::-1])[1] == {"image": str(tmp_path / "a.nii"), "code": "1", "box": [1, 2]}
    assert datalist(pandas.DataFrame({"image": [["a.nii", "b.nii"]]}))[0]["image"][1] == str(tmp_path / "b.nii")
    for missing in (None, np.nan, pandas.NA):
        with pytest.raises(DataError, match="row 1: the column 'image' has no value"):
            datalist(pandas.DataFrame({"image": ["a.nii", missing]}))
