import json
import re
from pathlib import Path

import pytest

from tests.support import write_scans

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

SCRIPT = """
import argparse, json, monai, torch, gpuload
from tests.support import scan_recipe

argparse.ArgumentParser().parse_args()
FILES = json.load(open("files.json"))

def ours():
    return gpuload.DataLoader(gpuload.CacheDataset(FILES, scan_recipe(), progress=False), batch_size=2)

def monais():
    return monai.data.DataLoader(monai.data.Dataset(FILES, scan_recipe(monai.transforms)), batch_size=2)

def torchs():
    return torch.utils.data.DataLoader([(torch.rand(1, 8, 8), n) for n in range(4)], batch_size=2)

def generator():
    yield from range(3)

def both():
    return ours(), ours()

def needy(folder): ...

def broken():
    return 1 / 0

def lost():
    return gpuload.DataLoader(gpuload.Dataset([{"image": "gone.nii", "label": "gone.nii"}], scan_recipe()))

def monais_lost(workers=0):
    scans = monai.data.Dataset(["gone.nii"], monai.transforms.LoadImage())
    return monai.data.DataLoader(scans, num_workers=workers)

def workers_lost():
    return monais_lost(1)

if __name__ == "__main__":
    raise SystemExit("it must not train")
"""


@pytest.fixture(autouse=True)
def _script(tmp_path):
    (tmp_path / "files.json").write_text(json.dumps(write_scans(tmp_path, 4)))
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "typo.py").write_text("def loader(:\n")


def test_profile_of_our_loader(command):
    done = command("profile", "train.py:ours", "--batches", 5, "--step-ms", 20, "--json", "a/p.json", "--plot", "p.png")
    [report] = json.loads(Path("a/p.json").read_text()).values()
    assert (done.status, report["batches"], report["epochs"], report["hits"]["host"]) == (0, 5, 3, 8)
    assert min(report["timeline"]["step"][:-1]) >= 0.02
    assert f"Verdict: {report['verdict']}" in done.out
    assert Path("p.png").exists()


@pytest.mark.parametrize("function", ["monais", "torchs"])
def test_profile_before_and_after_wrap(command, function):
    done = command("profile", f"train.py:{function}", "--batches", 4, "--plot", "p.png")
    assert re.match(r" +as given +wrapped\nBatches \(epochs\) +4 \(2\) +4 \(2\)\n", done.out)
    assert "Verdict (as given): " in done.out and "Verdict (wrapped): " in done.out
    assert "wrapped" not in command("profile", f"train.py:{function}", "--batches", 2, "--no-wrap").out


def test_profile_stops_when_the_batches_run_out(command):
    assert re.match(r"Batches \(epochs\) +3 \(1\)", command("profile", "train.py:generator").out)


def test_plan(command):
    assert re.search(r"LoadImaged.*\ncache: .*RandAffined", command("plan", "train.py:ours").out, re.DOTALL)
    assert "vram (1.0 GiB)" in command("plan", "train.py:monais", "--vram-budget", "1GiB").out


@pytest.mark.parametrize("function", ["ours", "monais", "torchs"])
def test_preview_follows_its_seed(command, function):
    def picture(seed):
        assert command("preview", f"train.py:{function}", "--count", 1, "--seed", seed).out == "Saved preview.png\n"
        return Path("preview.png").read_bytes()

    assert picture(1) == picture(1) != picture(2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("profile", "Missing argument 'script.py:function'"),
        ("profile train.py", "as in train.py:make_loader"),
        ("profile other.py:ours", "there is no file 'other.py'"),
        ("profile train.py:our", "no function 'our'. It has: ours, monais, torchs,"),
        ("profile train.py:needy", "missing a required argument: 'folder'"),
        ("profile train.py:both", "must return one DataLoader, but returned tuple"),
        ("profile train.py:broken", "train.py, line 26: ZeroDivisionError"),
        ("profile typo.py:loader", "SyntaxError"),
        ("profile train.py:monais_lost", "FileNotFoundError"),
        ("preview train.py:workers_lost", "FileNotFoundError"),
        ("profile train.py:lost", "missing: gone.nii"),
        ("profile train.py:ours --batches 1", "--batches"),
        ("profile train.py:ours --bathces 9", "--batches"),
        ("profile train.py:ours --vram-budget 1GB", "not being wrapped"),
        ("profile train.py:monais --vram-budget lots", "'lots'"),
        ("profile train.py:ours --plot p.txt", "must end in a picture format"),
        ("profile train.py:ours --json train.py/p.json", "cannot write a file"),
        ("profile train.py:ours --json .", "cannot write a file"),
        ("plan train.py:generator", "cannot be wrapped"),
        ("plan train.py:ours --vram-budget 1GB", "has its own budget"),
        ("preview train.py:ours --channel 3 --count 1", "channel must be below 1"),
        ("preview train.py:generator", "no 2D or 3D image"),
        ("review", "No such command"),
    ],
)
def test_a_wrong_argument_gets_one_line(command, arguments, message):
    assert message in command(*arguments.split()).refusal()


def test_no_arguments_list_the_commands(command):
    done = command()
    assert re.search(r"\n +doctor +Check.*\n +profile +Show", done.out + done.err, re.DOTALL)
