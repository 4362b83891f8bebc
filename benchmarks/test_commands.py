"""The commands, each in a fresh process, on the CTs. What they take above importing torch is theirs."""

import csv
import subprocess
import sys
from functools import partial

import pytest

import gpuload
import gpuload.transforms
from benchmarks.machine import CORES
from benchmarks.scoreboard import Beats, Row
from benchmarks.workloads import CT, CT_CROP

ARGUMENTS = {
    "check": ["list.csv"],
    "plan": ["script.py:loader"],
    "preview": ["script.py:loader"],
    "profile": ["script.py:loader"],
    "cache info": ["cache"],
    "cache verify": ["cache"],
    "doctor": [],
}
ROWS = {name: Row(f"gpuload {name}", "s", (Beats("MONAI", 1),) * (name == "check")) for name in ARGUMENTS}

SCRIPT = """
import gpuload
from benchmarks import recipes

def loader():
    steps = recipes.ct_head(gpuload.transforms) + recipes.ct_crop_tail(gpuload.transforms)
    return gpuload.DataLoader(gpuload.CacheDataset(gpuload.datalist("list.csv"), steps), 2, shuffle=True)
"""
# Less than `check` does: it only reads every file.
MONAI_READS = f"""
import csv, monai
dataset = monai.data.Dataset(list(csv.DictReader(open("list.csv"))), monai.transforms.LoadImaged(["image", "label"]))
for _ in monai.data.DataLoader(dataset, num_workers={CORES}, collate_fn=len):
    pass
"""


@pytest.fixture(scope="module")
def python(size, tmp_path_factory, pytestconfig):
    folder, files = tmp_path_factory.mktemp("commands"), CT.files(size)
    with open(folder / "list.csv", "w", newline="") as file:
        csv.writer(file).writerows([files[0].keys(), *(sample.values() for sample in files)])
    (folder / "script.py").write_text(f"import sys\nsys.path.append({str(pytestconfig.rootpath)!r}){SCRIPT}")
    gpuload.PersistentDataset(files, CT_CROP.recipe(gpuload.transforms), folder / "cache", progress=False).cache.fill()
    return lambda *arguments: subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_gpuload(name, python, stopwatch):
    run = partial(python, "-m", "gpuload", *name.split(), *ARGUMENTS[name])
    run()  # compiles its kernels
    stopwatch.per_call([ROWS[name]], "gpuload", run, rounds=2)


def test_monai(python, stopwatch):
    stopwatch.per_call([ROWS["check"]], "MONAI: LoadImaged", partial(python, "-c", MONAI_READS), rounds=2)


def test_limit(python, stopwatch):
    stopwatch.per_call(list(ROWS.values()), "limit: import torch", partial(python, "-c", "import torch"), rounds=3)
