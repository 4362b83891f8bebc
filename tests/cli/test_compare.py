import importlib.util
import json
import re
from pathlib import Path

import monai
import pytest
import torch

from gpuload.cli.monai_peer import monai_loader
from gpuload.cli.phantoms import write_phantoms
from gpuload.cli.race import contenders
from gpuload.cli.recipe import training_recipe
from gpuload.cli.task import load_task
from tests.profiling.stand_ins import hide_package

KINDS = ["Dataset", "PersistentDataset", "LMDBDataset", "CacheDataset"]


def test_all_eight_race_and_caching_does_not_change_what_is_learned(command, tmp_path):
    write_phantoms(tmp_path, 3, seed=0)
    description = json.loads((tmp_path / "dataset.json").read_text())
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"name": r"$\nope{$"}))
    done = command("compare", "--data", tmp_path, "--epochs", 2, "--workers", 1, "--plot", "race.svg")
    rows = re.findall(r"^(MONAI|gpuload) (\w+)(?: +[\d.]+ m?s){5} +([\d.]+)$", done.out, re.MULTILINE)
    assert [row[:2] for row in rows] == [(library, kind) for kind in KINDS for library in ("MONAI", "gpuload")]
    ours = [float(dice) for library, _, dice in rows if library == "gpuload"]
    assert max(ours) - min(ours) < 0.01
    assert r"$\nope{$: 2 training scans, 2 epochs on" in Path("race.svg").read_text()


@pytest.mark.parametrize("kind", KINDS)
def test_monais_speed_settings_drop_the_metadata_and_keep_the_patches(kind, tmp_path):
    write_phantoms(tmp_path, 2, seed=0)
    task = load_task(tmp_path)
    options = {"cache_dir": tmp_path / "cache"} if kind in ("PersistentDataset", "LMDBDataset") else {}
    dataset = monai_loader(kind, task.training, options, task, torch.device("cpu"), workers=1, seed=3).dataset
    plain = training_recipe(monai.transforms, task).set_random_state(3)
    for _ in range(2):  # the second time, the head must still see the affine
        for patch, expected in zip(dataset[0], plain(task.training[0]), strict=True):
            assert patch.keys() == expected.keys()
            for key in ("image", "label"):
                assert type(patch[key]) is torch.Tensor
                assert torch.equal(patch[key], expected[key].as_tensor())
    assert monai.data.get_track_meta()


def test_what_is_not_installed_is_left_out(monkeypatch, command):
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name in ("monai", "lmdb") else real(name))
    entered, absent = contenders(None)
    assert list(map(str, entered)) == ["gpuload Dataset", "gpuload PersistentDataset", "gpuload CacheDataset"]
    assert [line.split(": ")[1] for line in absent] == ["pip install monai", "pip install lmdb"]
    assert "pip install monai" in command("compare", "--only", "monai").refusal()


def test_a_missing_matplotlib_is_found_before_the_race(monkeypatch, command):
    hide_package(monkeypatch, "matplotlib")
    done = command("compare")
    assert done.out == "" and "pip install matplotlib" in done.refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--data .", "dataset.json: no such file"), ("--epochs 0", "--epochs"), ("--only torch", "'gpuload', 'monai'")],
)
def test_a_wrong_argument_gets_one_line(command, arguments, message):
    assert message in command("compare", *arguments.split()).refusal()
