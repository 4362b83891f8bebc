import json

import nibabel
import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from gpuload.cli.check import check
from tests.io.writers import PATIENT, noise, write_nifti, write_series

AFFINE = np.diag([-1.0, 1, 2.5, 1])


def run(*arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def add_case(root, name, depth, *, image=None, label=None, label_affine=AFFINE):
    image = noise((4, 5, depth), seed=depth) if image is None else image
    if label is None:
        label = np.zeros((4, 5, depth), np.uint8)
        label[0, 0] = 2
    write_nifti(root / "images" / name, image, AFFINE)
    write_nifti(root / "labels" / name, label, label_affine)


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "labels").mkdir()
    for depth in (3, 4, 8):
        add_case(tmp_path, f"sound{depth}.nii.gz", depth)
    return tmp_path


def test_sound_dataset_is_described(dataset):
    result = run(dataset, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["samples"], report["faults"], report["warnings"]) == (0, 3, [], [])
    image, label = report["keys"]["image"], report["keys"]["label"]
    assert image["shape"] == {"min": [4, 5, 3], "median": [4, 5, 4], "max": [4, 5, 8]}
    assert image["spacing"]["median"] == [1, 1, 2.5]
    assert image["orientations"] == {"LAS": 3}
    means = sorted(noise((4, 5, depth), seed=depth).mean() for depth in (3, 4, 8))
    assert list(image["intensity"]["mean"].values()) == pytest.approx(means)
    assert label["classes"] == {"0": {"files": 3, "voxels": 285}, "2": {"files": 3, "voxels": 15}}
    assert report["cache_bytes"] == 300 * (4 + 1)
    text = run(dataset / "images", "--labels", dataset / "labels", "--workers", 1).stdout
    assert "4 x 5 x 3 to 4 x 5 x 8, median 4 x 5 x 4" in text
    assert "3 of 3 samples sound" in text


def test_every_fault_is_found_in_one_pass(dataset):
    add_case(dataset, "cut.nii", 9)
    (dataset / "images/cut.nii").write_bytes((dataset / "images/cut.nii").read_bytes()[:-10])
    add_case(dataset, "nan.nii", 2, image=np.where(np.arange(40).reshape(4, 5, 2) < 7, np.nan, np.arange(2.0)))
    add_case(dataset, "shape.nii", 10, label=np.ones((4, 5, 2), np.uint8))
    add_case(dataset, "grid.nii", 11, label_affine=np.eye(4))
    add_case(dataset, "channels.nii", 2, image=noise((4, 5, 2, 3)))
    write_nifti(dataset / "images/alone.nii", noise((4, 5, 2)))
    result = run(dataset, "--json")
    report = json.loads(result.stdout)
    causes = {fault["file"].removeprefix(f"{dataset}/"): fault["cause"] for fault in report["faults"]}
    expected = {
        "images/cut.nii": "truncated",
        "images/nan.nii": "7 voxels are NaN",
        "labels/shape.nii": "(4, 5, 10)",
        "labels/grid.nii": "off the grid",
        "images/channels.nii": "3 channels",
        "images/alone.nii": "no label",
    }
    assert causes.keys() == expected.keys()
    assert all(part in causes[file] for file, part in expected.items())
    assert (result.exit_code, report["sound_samples"]) == (1, 3)


def test_doubts_are_warnings(dataset):
    add_case(dataset, "a.nii", 2, label=np.zeros((4, 5, 2), np.uint8))
    add_case(dataset, "b.nii", 5, label=np.full((4, 5, 5), 0.5))
    add_case(dataset, "c.nii", 6, image=np.ones((4, 5, 6)))
    add_case(dataset, "twin.nii", 3)
    result = run(dataset)
    assert result.exit_code == 0
    for doubt in ("no foreground", "not class numbers", "every voxel is 1", "same voxels as", "0 faults, 4 warnings"):
        assert doubt in result.stdout


def test_names_are_plain_text(tmp_path):
    (tmp_path / "list.json").write_text(json.dumps(["[bold]a[/red]\x1b[2J.nii", "b.nii"]))
    result = run(tmp_path / "list.json")
    assert "[bold]a[/red]\\x1b[2J.nii (key 'image'): no such file" in result.stdout
    assert "0 of 2 samples sound: 2 faults" in result.stdout


def test_classes_are_counted(tmp_path):
    for number, name in enumerate(["hand/a.png", "hand/b.png", "head/a.png"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(noise((4, 5), np.uint8, seed=number)).save(tmp_path / name)
    assert "Samples per class: hand (2), head (1)" in run(tmp_path).stdout


def test_dicom_series_is_chosen_and_no_patient_is_named(tmp_path):
    write_series(tmp_path, noise((4, 5, 3)), SeriesDescription="Arterial")
    write_series(tmp_path, noise((4, 5, 2)), prefix="B", SeriesInstanceUID="1.2.9")
    unchosen, chosen = run(tmp_path), run(tmp_path, "--series", "Arterial")
    assert (unchosen.exit_code, chosen.exit_code) == (1, 0)
    assert "4 x 5 x 3" in chosen.stdout
    assert PATIENT not in unchosen.output + chosen.output


def test_a_series_is_refused_where_there_is_none_to_choose(dataset):
    result = run(dataset, "--series", "Arterial")
    assert result.exit_code == 2
    assert "DICOM folder" in result.stderr


def test_a_label_key_in_capitals_is_a_label_as_in_the_loader(dataset):
    add_case(dataset, "grid.nii", 11, label_affine=np.eye(4))
    (dataset / "list.json").write_text(json.dumps([{"image": "images/grid.nii", "Mask": "labels/grid.nii"}]))
    [fault] = json.loads(run(dataset / "list.json", "--json").stdout)["faults"]
    assert fault["key"] == "Mask" and "off the grid" in fault["cause"]


def test_json_stays_json_when_the_list_cannot_be_read(tmp_path):
    result = run(tmp_path / "nowhere", "--json")
    assert result.exit_code == 1
    assert "no such file" in json.loads(result.stdout)["faults"][0]["cause"]


def test_patterns_and_reading_options(tmp_path):
    for case in range(2):
        np.savez(tmp_path / f"{case}.npz", image=noise((4, 5), seed=case), label=noise((4, 5), high=2), id=[case])
    patterns = ["--paths", "image={id}.npz", "--paths", "label={id}.npz"]
    assert "npz_keys" in run(tmp_path, *patterns).output
    result = run(tmp_path, *patterns, "--npz-keys", "image=image", "--npz-keys", "label=label")
    assert "2 of 2 samples sound: 0 faults, 0 warnings" in result.output
    assert run(tmp_path, "--paths", "{id}.npz").exit_code == 2

    (pictures := tmp_path / "pictures").mkdir()
    for mode in ("L", "RGB", "RGBA"):
        Image.fromarray(noise((4, 5), np.uint8, len(mode))).convert(mode).save(pictures / f"{mode}.png")
    assert (run(pictures).exit_code, run(pictures, "--picture-mode", "L").exit_code) == (1, 0)


def test_doubtful_layouts_and_headers_are_reported(tmp_path):
    for name in ("1_4d", "1_frame1", "1_frame1_gt", "2_frame1", "2_frame1_gt"):
        image = nibabel.Nifti1Image(noise((4, 5, 6), seed=int(name[0])), AFFINE)
        image.header.set_xyzt_units("micron")
        nibabel.save(image, tmp_path / f"{name}.nii")
    result = run(tmp_path)
    assert result.exit_code == 1
    assert all(part in result.output for part in ("1_4d.nii", '"label": "{id}_frame1_gt.nii"', "in microns"))
