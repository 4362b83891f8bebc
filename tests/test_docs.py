"""The docs' examples run, and their table and links are current."""

import re
import runpy
import shutil
from pathlib import Path

import monai
import pytest
import torch

import gpuload
from gpuload import transforms as T
from tests.io.writers import noise, write_series
from tests.support import scan_recipe, write_scans

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Those that download are left to the tests that have a server of their own."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [block for block in blocks if "download=True" not in block]


def what_a_reader_has(folder):
    """The files and names that the examples take for granted."""
    files = write_scans(folder, 10)
    for kind, key in (("imagesTr", "image"), ("labelsTr", "label")):
        (folder / "Task09_Spleen" / kind).mkdir(parents=True)
        for item in files[:2]:
            shutil.copy(item[key], folder / "Task09_Spleen" / kind / f"spleen_{item['id']}.nii.gz")
    for name in ("ct", "t1", "t2"):
        shutil.copy(files[0]["image"], folder / f"{name}.nii.gz")
    write_series(folder / "study", noise((4, 5, 3)), SeriesDescription="Arterial")
    theirs = monai.data.DataLoader(monai.data.Dataset(files, scan_recipe(monai.transforms)), batch_size=2)
    whole = gpuload.Dataset(files[:2], T.LoadImaged("image", ensure_channel_first=True))
    return {
        **dict.fromkeys(("train_loader", "val_loader", "monai_loader"), theirs),
        "loader": gpuload.DataLoader(gpuload.CacheDataset(files, scan_recipe(), progress=False), 2),
        "files": files,
        "recipe": scan_recipe(),
        "dataset": whole,
        "model": torch.nn.Conv3d(1, 2, 1).to(whole[0]["image"].device),
        "step": lambda batch: batch["image"].sum(),
        "gpuload": gpuload,
        "torch": torch,
        "rank": 0,
        "world_size": 2,
    }


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = what_a_reader_has(tmp_path) | {"__name__": "example"}
    if page.name in ("README.md", "many-gpus.md"):
        names["loader"] = names["monai_loader"]
    for example in examples(page):
        exec(example, names)
    if "RandNegated" in names:
        assert names["RandNegated"]("image", prob=1)({"image": torch.ones(1, 2, 2)})["image"].sum() == -4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_table_of_transforms_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "transform_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run: python docs/transform_table.py"
