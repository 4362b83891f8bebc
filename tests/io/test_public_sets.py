import io
import json
from pathlib import Path

import monai.apps
import numpy as np
import pytest

from gpuload.core.errors import DataError
from gpuload.io import public_sets, public_sources

SECTIONS = ["training", "validation", "test"]


@pytest.fixture
def task(tmp_path):
    folder = tmp_path / "Task09_Spleen"
    folder.mkdir()
    texts = dict.fromkeys(["name", "description", "reference", "licence", "tensorImageSize"], "text")
    description = texts | {
        "modality": {"0": "CT"},
        "labels": {"0": "background", "1": "spleen"},
        "numTraining": 41,
        "numTest": 3,
        "training": [{"image": f"./imagesTr/{n}.nii.gz", "label": f"./labelsTr/{n}.nii.gz"} for n in range(41)],
        "test": [f"./imagesTs/{n}.nii.gz" for n in range(3)],
    }
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder


@pytest.fixture
def mednist(tmp_path):
    for name, count in {"Hand": 17, "CXR": 25, "AbdomenCT": 11}.items():
        (tmp_path / "MedNIST" / name).mkdir(parents=True)
        for number in range(count):
            (tmp_path / "MedNIST" / name / f"{number:06}.jpeg").touch()
    (tmp_path / "MedNIST/README.md").touch()
    return tmp_path / "MedNIST"


def npz_of(**arrays):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.parametrize(("seed", "val_frac"), [(0, 0.2), (7, 0.35), (1, 0)])
def test_decathlon_sections_are_monais(task, section, seed, val_frac):
    expected = monai.apps.DecathlonDataset(task.parent, task.name, section, seed=seed, val_frac=val_frac, cache_num=0)
    samples, indices = public_sets.decathlon_section(task, section, seed, val_frac)
    assert samples == expected.data
    assert indices.tolist() == expected.get_indices().tolist()
    assert public_sets.decathlon_properties(task) == expected.get_properties()


def test_decathlon_and_mednist_sources_are_monais():
    assert monai.apps.DecathlonDataset.md5 == public_sources.DECATHLON_MD5
    urls = {name: public_sources.DECATHLON_URL.format(name=name) for name in public_sources.DECATHLON_MD5}
    assert urls == monai.apps.DecathlonDataset.resource
    assert monai.apps.MedNISTDataset.md5 == public_sources.MEDNIST_MD5
    assert monai.apps.MedNISTDataset.resource == public_sources.MEDNIST_URL


@pytest.mark.parametrize("section", SECTIONS)
def test_mednist_sections_are_monais_on_sorted_folders_and_skip_hidden_files(mednist, section, monkeypatch):
    split = {"seed": 3, "val_frac": 0.25, "test_frac": 0.1}
    unsorted = Path.iterdir
    with monkeypatch.context() as patch:
        patch.setattr(Path, "iterdir", lambda folder: iter(sorted(unsorted(folder))))
        expected = monai.apps.MedNISTDataset(mednist.parent, section, cache_num=0, **split).data
    (mednist / ".ipynb_checkpoints").mkdir()
    for hidden in ("Hand/._000001.jpeg", "CXR/.DS_Store"):
        (mednist / hidden).touch()
    assert public_sets.mednist_section(mednist, section, **split) == expected
    assert public_sets.mednist_classes(mednist) == ["AbdomenCT", "CXR", "Hand"]


@pytest.mark.parametrize(("section", "split"), list(zip(SECTIONS, ["train", "val", "test"], strict=True)))
@pytest.mark.parametrize("shape", [(28, 28), (28, 28, 3), (28, 28, 28)])
def test_medmnist_images_come_channel_first(tmp_path, section, split, shape):
    images = np.random.default_rng(0).integers(0, 256, (3, *shape), np.uint8)
    path = tmp_path / "set.npz"
    path.write_bytes(npz_of(**{f"{split}_images": images, f"{split}_labels": np.uint8([[4], [0], [2]])}))
    samples = public_sets.medmnist_section(path, section)
    assert [sample["label"] for sample in samples] == [4, 0, 2]
    expected = images[1].transpose(2, 0, 1) if shape == (28, 28, 3) else images[1][None]
    np.testing.assert_array_equal(samples[1]["image"], expected, strict=True)


def test_medmnist_keeps_a_row_of_flags(tmp_path):
    flags = np.eye(2, 14, dtype=np.uint8)
    (tmp_path / "set.npz").write_bytes(npz_of(val_images=np.zeros((2, 28, 28), np.uint8), val_labels=flags))
    label = public_sets.medmnist_section(tmp_path / "set.npz", "validation")[1]["label"]
    np.testing.assert_array_equal(label, flags[1].astype(np.int64), strict=True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(npz_of(train_images=np.zeros((2, 28, 28)))[:-30], "cut off", id="cut"),
        pytest.param(npz_of(train_images=np.zeros((2, 28, 28))), "does not hold", id="no labels"),
        pytest.param(npz_of(train_images=np.zeros((2, 4, 4)), train_labels=[[1]]), "N rows", id="few labels"),
        pytest.param(npz_of(train_images=np.array([{}]), train_labels=[[1]]), "pickle", id="pickle"),
    ],
)
def test_a_bad_medmnist_file_is_named(tmp_path, content, cause):
    (tmp_path / "set.npz").write_bytes(content)
    with pytest.raises(DataError, match=rf"set\.npz: .*{cause}"):
        public_sets.medmnist_section(tmp_path / "set.npz", "training")


def test_an_absent_set_suggests_the_download(tmp_path):
    with pytest.raises(DataError, match=r"Task09_Spleen: .*download=True"):
        public_sets.decathlon_folder(tmp_path, "Task09_Spleen", fetch=False, progress=False)
    with pytest.raises(DataError, match=r"pathmnist_64\.npz: .*download=True"):
        public_sets.medmnist_file(tmp_path, "PathMNIST", 64, fetch=False, progress=False)


def test_wrong_names_list_the_right_ones(tmp_path):
    with pytest.raises(ValueError, match=r"Task09_Spleen.*got 'spleen'"):
        public_sets.decathlon_folder(tmp_path, "spleen", fetch=True, progress=False)
    with pytest.raises(ValueError, match=r"organmnist3d.*got 'organ'"):
        public_sets.medmnist_file(tmp_path, "organ", 28, fetch=True, progress=False)
    with pytest.raises(ValueError, match="one of 28, 64; got 224"):
        public_sets.medmnist_file(tmp_path, "organmnist3d", 224, fetch=True, progress=False)
    with pytest.raises(ValueError, match="training, validation, test; got 'train'"):
        public_sets.check_split("train")
    with pytest.raises(ValueError, match=r"val_frac=0\.6, test_frac=0\.6"):
        public_sets.check_split("test", val_frac=0.6, test_frac=0.6)
