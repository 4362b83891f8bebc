import importlib.util
import json
import re
from pathlib import Path

import pytest

from gpuload.cli.phantoms import write_phantoms
from gpuload.cli.race import contenders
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
