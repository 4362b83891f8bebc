import json
import re
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from gpuload.cli.demo import demo
from gpuload.cli.phantoms import write_phantoms
from gpuload.core.errors import DataError

HIPPOCAMPUS = Path(__file__).parents[2].parent / "shared/data/Task04_Hippocampus"


def run(*arguments):
    app = typer.Typer()
    app.command()(demo)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def assert_it_learned(result, steps):
    assert result.exit_code == 0
    (untrained,) = re.findall(r"^ +0 +([\d.]+)$", result.stdout, re.MULTILINE)
    first, *_, last = re.findall(r"^ +(\d+) +([\d.]+) +([\d.]+) +[\d,]+ +[\d.]+%$", result.stdout, re.MULTILINE)
    assert int(last[0]) == steps
    assert float(last[1]) < 0.7 * float(first[1])
    assert float(last[2]) > float(untrained) + 0.2
    assert re.search(r"The loader alone: [\d,]+ patches/s", result.stdout)


def test_it_learns_the_phantoms():
    result = run("--steps", 60, "--cases", 6)
    assert "Phantoms: 5 training and 1 validation scans" in result.stdout
    assert_it_learned(result, 60)


@pytest.mark.skipif(not HIPPOCAMPUS.is_dir(), reason="needs the Hippocampus scans in ../shared/data")
def test_it_learns_real_scans():
    result = run("--data", HIPPOCAMPUS, "--steps", 60, "--cases", 15)
    assert "classes background, Anterior, Posterior" in result.stdout
    assert_it_learned(result, 60)


def test_the_tasks_name_stays_text(tmp_path):
    write_phantoms(tmp_path, 2, seed=0)
    description = json.loads((tmp_path / "dataset.json").read_text())
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"name": "[red]肝\x1b[2J"}))
    assert run("--data", tmp_path, "--steps", 1).stdout.startswith(r"[red]肝\x1b[2J: 1 training")


def test_a_folder_that_is_no_task_is_named(tmp_path):
    with pytest.raises(DataError, match=r"dataset\.json: no such file"):
        run("--data", tmp_path)


def test_a_wrong_budget_is_a_usage_error():
    result = run("--vram-budget", "lots")
    assert result.exit_code == 2
    assert "'lots'" in result.stderr
