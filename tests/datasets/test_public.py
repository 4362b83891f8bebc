"""The public dataset classes from download to sample, against small stand-ins served on loopback."""

import io
import json

import nibabel
import numpy as np
import pytest
from PIL import Image

from gpuload import DataLoader, transforms
from gpuload.datasets.public import DecathlonDataset, MedMNISTDataset, MedNISTDataset
from gpuload.io import public_sources
from tests.io.loopback import serving, tar_of


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with serving(monkeypatch) as server:
        monkeypatch.setattr(public_sources, "DECATHLON_URL", server.url + "/{name}.tar")
        monkeypatch.setattr(public_sources, "MEDNIST_URL", server.url + "/MedNIST.tar.gz")
        monkeypatch.setattr(public_sources, "MEDMNIST_URL", server.url + "/{name}.npz")
        yield server


@pytest.fixture
def spleen(server, monkeypatch):
    """Case n is filled with the value n."""
    description = {
        "name": "Spleen",
        "labels": {"0": "background", "1": "spleen"},
        "training": [{"image": f"./{n}.nii", "label": "./1.nii"} for n in range(10)],
        "test": ["./7.nii"],
    }
    files = {f"{n}.nii": nibabel.Nifti1Image(np.full((4, 5, 6), n, np.int16), np.eye(4)).to_bytes() for n in range(10)}
    files["dataset.json"] = json.dumps(description).encode()
    _, md5 = server.publish(
        "Task09_Spleen.tar", tar_of({f"Task09_Spleen/{name}": data for name, data in files.items()})
    )
    monkeypatch.setitem(public_sources.DECATHLON_MD5, "Task09_Spleen", md5)
    return "Task09_Spleen"


def test_decathlon_downloads_once_and_loads_each_section(spleen, server, tmp_path):
    cases = {}
    for section in ("training", "validation", "test"):
        dataset = DecathlonDataset(tmp_path / "new", spleen, section, download=True, progress=False, host_budget="1MB")
        cases[section] = [int(dataset[n]["image"].max()) for n in range(len(dataset))]
        assert dataset.get_indices().tolist() == ([] if section == "test" else cases[section])
    assert cases == {"validation": [2, 8], "training": [4, 9, 1, 6, 7, 3, 0, 5], "test": [7]}
    assert server.starts == [0]
    assert dataset.get_properties("name") == {"name": "Spleen"}
    assert dataset.get_properties() == dataset.get_properties(["name", "labels"])


def test_a_wrong_section_is_refused_before_the_download(spleen, server, tmp_path):
    with pytest.raises(ValueError, match="section"):
        DecathlonDataset(tmp_path, spleen, "train", download=True)
    assert server.starts == []


def test_mednist_pairs_pictures_with_their_classes(server, monkeypatch, tmp_path):
    files = {}
    for name, grey in {"Hand": 200, "CXR": 100}.items():
        picture = io.BytesIO()
        Image.new("L", (8, 8), grey).save(picture, "JPEG")
        files |= {f"MedNIST/{name}/{n}.jpeg": picture.getvalue() for n in range(5)}
    monkeypatch.setattr(public_sources, "MEDNIST_MD5", server.publish("MedNIST.tar.gz", tar_of(files, "w:gz"))[1])
    dataset = MedNISTDataset(tmp_path, "training", download=True, progress=False)
    assert (len(dataset), dataset.get_num_classes()) == (8, 2)
    seen = {
        (item["class_name"], int(item["label"]), int(item["image"].max())) for item in (dataset[n] for n in range(8))
    }
    assert seen == {("CXR", 0, 100), ("Hand", 1, 200)}


@pytest.mark.parametrize(
    ("name", "size", "file", "stored", "batched"),
    [
        ("PathMNIST", 64, "pathmnist_64", (64, 64, 3), (3, 64, 64)),
        ("organmnist3d", 28, "organmnist3d", (28, 28, 28), (1, 28, 28, 28)),
    ],
)
def test_medmnist_makes_batches(server, monkeypatch, tmp_path, name, size, file, stored, batched):
    images = np.random.default_rng(0).integers(0, 256, (4, *stored), np.uint8)
    content = io.BytesIO()
    np.savez_compressed(content, train_images=images, train_labels=np.uint8([[3], [1], [4], [1]]))
    monkeypatch.setitem(public_sources.MEDMNIST_MD5, file, server.publish(f"{file}.npz", content.getvalue())[1])
    to_unit = transforms.ScaleIntensityRanged("image", 0, 255, 0.0, 1.0)
    dataset = MedMNISTDataset(tmp_path, name, "training", to_unit, download=True, size=size, progress=False)
    (batch,) = DataLoader(dataset, batch_size=4)
    assert batch["label"].tolist() == [3, 1, 4, 1]
    expected = images.transpose(0, 3, 1, 2) if batched[0] == 3 else images[:, None]
    np.testing.assert_allclose(batch["image"].cpu().numpy(), expected / 255, atol=1e-6)
