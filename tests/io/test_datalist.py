import json
import math

import pytest
from monai.data import load_decathlon_datalist as monai_datalist

from gpuload.core.errors import DataError
from gpuload.io import datalist, load_decathlon_datalist
from tests.io.writers import noise, write_series


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def relative(samples, root):
    return json.loads(json.dumps(samples).replace(f"{root}/", ""))


DECATHLON = {
    "training": [
        {"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz", "fold": 0, "site": "Basel"},
        {"image": ["imagesTr/b1.nii.gz", "imagesTr/b2.nii.gz"], "label": "labelsTr/b.nii.gz", "notes": "b.txt"},
    ],
    "validation": [{"image": "imagesTr/c.nii.gz", "label": 1}],
    "test": ["./imagesTs/d.nii.gz"],
}


@pytest.mark.parametrize("section", DECATHLON)
def test_decathlon_list_equals_monais(tmp_path, section):
    touch(tmp_path, "b.txt")
    (path := tmp_path / "dataset.json").write_text(json.dumps(DECATHLON))
    expected = monai_datalist(path, True, section)
    assert load_decathlon_datalist(path, True, section) == expected
    assert datalist(path, section=section) == datalist(tmp_path, section=section) == expected
    assert load_decathlon_datalist(path, True, section, "/data") == monai_datalist(path, True, section, "/data")


def test_class_names_are_not_paths(tmp_path):
    (path := tmp_path / "list.json").write_text('{"training": [{"image": "a.png", "label": "benign"}]}')
    assert load_decathlon_datalist(path, is_segmentation=False) == monai_datalist(path, False) == datalist(path)


def test_json_saved_on_windows_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "list.json").write_text(json.dumps([{"image": ".\\scans\\a.nii"}]), encoding="utf-8-sig")
    monkeypatch.chdir(tmp_path.parent)
    assert datalist(f"{tmp_path.name}/list.json") == [{"image": str(tmp_path / "scans/a.nii")}]


@pytest.mark.parametrize(
    "description",
    [None, {"channel_names": {"0": "T2", "1": "ADC"}}, {"training": [{"image": "./imagesTr/p_0001.nii.gz"}]}],
)
def test_nnunet_channels(tmp_path, description):
    channels = ["imagesTr/p_0001_0000.nii.gz", "imagesTr/p_0001_0001.nii.gz"]
    touch(tmp_path, *channels, "labelsTr/p_0001.nii.gz", "imagesTs/q_0000.nii.gz", "imagesTs/q_0001.nii.gz")
    if description:
        (tmp_path / "dataset.json").write_text(json.dumps(description))
    assert relative(datalist(tmp_path), tmp_path) == [{"image": channels, "label": "labelsTr/p_0001.nii.gz"}]
    touch(tmp_path, "imagesTr/r_0000.nii.gz", "labelsTr/r.nii.gz")
    with pytest.raises(DataError, match="lacks the channel r_0001"):
        datalist(tmp_path)


def test_nnunet_test_section(tmp_path):
    touch(tmp_path, "imagesTr/p_0000.png", "imagesTs/q_0000.png", "imagesTs/q_0001.png")
    expected = [{"image": ["imagesTs/q_0000.png", "imagesTs/q_0001.png"]}]
    assert relative(datalist(tmp_path, section="test"), tmp_path) == expected


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("images/case_000{}.nii.gz", "labels/case_000{}.nii.gz"),
        ("Images/{}.jpg", "Masks/{}_mask.png"),
        ("img/img000{}.nii", "label/label000{}.nii"),
        ("volumes/volume-{}.hdr", "segmentations/segmentation-{}.nii"),
    ],
)
def test_paired_folders(tmp_path, image, label):
    expected = [{"image": image.format(number), "label": label.format(number)} for number in range(2)]
    touch(tmp_path, *(path for sample in expected for path in sample.values()))
    images, labels = (tmp_path / image).parent, (tmp_path / label).parent
    touch(images, "._a.nii.gz", ".DS_Store", "readme.txt", *(["volume-0.img"] if image.endswith(".hdr") else []))
    assert relative(datalist(tmp_path), tmp_path) == relative(datalist(images, labels), tmp_path) == expected


def test_unmatched_files_are_named(tmp_path):
    touch(tmp_path, "images/a.nii", "images/b.nii", "labels/a.nii", "labels/c.nii")
    with pytest.raises(DataError, match=r"c\.nii \(no image.*b\.nii \(no label"):
        datalist(tmp_path)


def test_class_folders_under_a_split(tmp_path):
    touch(tmp_path, "train/hand/2.png", "train/chest/x/1.png", "train/__MACOSX/1.png", "val/hand/3.png")
    assert relative(datalist(tmp_path), tmp_path) == [
        {"image": "train/chest/x/1.png", "label": 0, "class_name": "chest"},
        {"image": "train/hand/2.png", "label": 1, "class_name": "hand"},
    ]
    assert relative(datalist(tmp_path, section="validation"), tmp_path) == [
        {"image": "val/hand/3.png", "label": 1, "class_name": "hand"}
    ]


def test_a_dicom_series_is_one_sample_and_unrelated_files_are_many(tmp_path):
    write_series(tmp_path / "ct/a", noise((4, 4, 3)))
    write_series(tmp_path / "xray", noise((4, 4, 2)), SeriesInstanceUID=lambda index: f"1.2.{index}")
    assert [sample["image"] for sample in relative(datalist(tmp_path), tmp_path)] == ["ct/a", "xray/IM0", "xray/IM1"]
    assert datalist(tmp_path / "ct") == datalist(tmp_path / "ct/a") == [{"image": str(tmp_path / "ct/a")}]


CLEAN = "image,label,id,weight\nscans/a.nii,0,007,70.5\nscans/b ü.nii,1,012,81.25\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".5", ",5").replace(".25", ",25"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("image,label", " Image , LABEL"),
        "Liver study, 2024\n\n" + CLEAN.replace("\n", ",\n,,,\n\n"),
        CLEAN.replace("scans/", ".\\scans\\"),
        CLEAN.replace(",0,", ",0.0,").replace(",1,", ',"1.0",'),
        "," + CLEAN.replace("\nscans", "\n5,scans"),
        CLEAN.replace("scans/", '"""scans\\').replace(".nii", '.nii"""'),
        CLEAN.replace("scans/b ü.nii", "'scans/b ü.nii'").replace("scans/a.nii", "\u201cscans/a.nii\u201d"),
    ],
)
def test_csv_as_people_save_it(tmp_path, text):
    (tmp_path / "list.csv").write_text(text, encoding="utf-8", newline="")
    samples = datalist(tmp_path / "list.csv")
    assert samples == [
        {"image": str(tmp_path / "scans/a.nii"), "label": 0, "id": "007", "weight": 70.5},
        {"image": str(tmp_path / "scans/b ü.nii"), "label": 1, "id": "012", "weight": 81.25},
    ]
    assert type(samples[0]["label"]) is int


def test_quotes_are_taken_off_paths_in_any_column_but_not_off_text(tmp_path):
    (tmp_path / "list.csv").write_text('t1,label,note\n"""a.nii""","""b.nii""","""big"""\n')
    assert relative(datalist(tmp_path / "list.csv"), tmp_path) == [{"t1": "a.nii", "label": "b.nii", "note": '"big"'}]


def test_csv_with_its_own_column_names_and_a_missing_number(tmp_path):
    (tmp_path / "list.csv").write_text("T1,seg,age\na.nii,b.nii,\nc.nii,d.nii,40\n")
    first, second = relative(datalist(tmp_path / "list.csv"), tmp_path)
    assert math.isnan(first["age"])
    assert second == {"t1": "c.nii", "seg": "d.nii", "age": 40}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CLEAN.encode("latin-1"), "not UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("a.csv", b"a.nii,0\nb.nii,1\n", "header row"),
        ("a.csv", b"image,label\n", "no samples"),
        ("a.csv", b"image,label\na.nii,0\nb.nii,\n", "line 3: the column 'label' has no value"),
        ("a.csv", b"image,label\na.nii,0\nb.nii,1\nc.nii,one\n", "line 4: 'one'"),
        ("a.csv", b"image,label\na.nii,0,1\n", "line 2: '1' is in a column with no name"),
        ("a.csv", b"image,Image\na.nii,b.nii\n", "two columns"),
        ("a.csv", b'image,note\na.nii,"big\nb.nii,small\n', "unclosed quote"),
        ("a.csv", b"image;size\na.nii;1,234\n", "could be 1234 or 1.234"),
        ("a.csv", b"image,n\na.nii,1\nTotal,1\n", "line 3: 'Total'"),
        ("a.csv", b"image\nC:\\scans\\a.nii\n", "line 2: .*Windows drive"),
        ("a.csv", b'scan\n"""C:\\scans\\a.nii"""\n', "line 2: .*Windows drive"),
        ("a.csv", b'image\n"""C:\\scans\\series"""\n', "line 2: .*Windows drive"),
        ("a.json", b'{"training": [],}', "not valid JSON.*line 1"),
        ("a.json", b'{"train": []}', "no list named 'training'.*'train'"),
        ("a.json", b'{"training": [{"image": null}]}', "entry 1"),
        ("a.xlsx", b"PK", "Save a spreadsheet as CSV"),
    ],
)
def test_bad_list_names_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: .*{cause}"):
        datalist(tmp_path / name)


def test_missing_and_empty_sources(tmp_path):
    with pytest.raises(DataError, match="no such file"):
        datalist(tmp_path / "nowhere")
    with pytest.raises(DataError, match="no samples"):
        datalist(tmp_path)


def test_a_class_named_like_its_folder_stays_a_name(tmp_path):
    (tmp_path / "tumour").mkdir()
    (tmp_path / "list.json").write_text(json.dumps([{"image": "tumour/1.png", "label": "tumour"}]))
    assert datalist(tmp_path / "list.json") == [{"image": str(tmp_path / "tumour/1.png"), "label": "tumour"}]
