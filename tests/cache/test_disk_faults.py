"""Real kills, damaged bytes, full disks and processes that race."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from typer.testing import CliRunner

import gpuload
from gpuload import transforms as T
from gpuload.cli.cache import cache_app
from tests.support import assert_identical, save_nifti, scan_head, volume, write_scans

SCANS = 4
# Only ends a hang. A process may have to build its kernels first, on a busy machine.
PATIENCE = 900
CLASSES = [gpuload.PersistentDataset, gpuload.LMDBDataset]
ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def files(tmp_path):
    return write_scans(tmp_path, SCANS, (44, 40, 36))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


def run(files, folder, kind=gpuload.PersistentDataset, budget=0):
    """Checks the batches against an uncached run, and returns how many samples were decoded."""
    recipe = T.Compose(scan_head(T))
    dataset = kind(files, recipe, folder, progress=False, device="cpu", host_budget=budget)
    assert_identical(
        list(gpuload.DataLoader(dataset)), list(gpuload.DataLoader(gpuload.Dataset(files, recipe, device="cpu")))
    )
    return dataset.cache.stats().decoded


def process(files, folder, before="", kind="PersistentDataset"):
    """Fills the folder in a process of its own, and prints how many samples it decoded."""
    script = f"""
import json, os, resource, signal, sys, gpuload
from gpuload import transforms as T
both = ("image", "label")
head = [T.LoadImaged(both), T.EnsureChannelFirstd(both), T.Orientationd(both, "RAS"),
        T.Spacingd(both, (1.0, 1.0, 1.0), mode=("bilinear", "nearest")), T.NormalizeIntensityd("image")]
files, folder = json.loads(sys.argv[1]), sys.argv[2]
gpuload.Dataset(files, T.Compose(head), device="cpu")[0]  # builds the kernels
dataset = gpuload.{kind}(files, T.Compose(head), folder, progress=False, device="cpu", host_budget=0)
{textwrap.dedent(before)}
dataset.cache.fill()
assert len(list(gpuload.DataLoader(dataset))) == len(files)
print(dataset.cache.stats().decoded)
"""
    command = [sys.executable, "-c", script, json.dumps(files), str(folder)]
    return subprocess.Popen(
        command, cwd=ROOT, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def flip(path, position):
    with open(path, "r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 0x10]))


def rebuilds(caplog):
    return [record for record in caplog.records if "Rebuilding" in record.message]


def command(*arguments):
    return CliRunner().invoke(cache_app, [str(argument) for argument in arguments])


@pytest.mark.parametrize("budget", [0, "1GB"])
@pytest.mark.parametrize("damage", ["magic", "length", "header", "voxel", "last byte", "cut", "emptied", "swapped"])
def test_a_damaged_entry_is_rebuilt_with_one_log_line(files, folder, caplog, damage, budget):
    run(files, folder)
    entry, other, *_ = sorted(folder.rglob("*.entry"))
    size = entry.stat().st_size
    if damage == "swapped":
        shutil.copy(other, entry)
    elif damage in ("cut", "emptied"):
        os.truncate(entry, size // 2 * (damage == "cut"))
    else:
        flip(entry, {"magic": 2, "length": 14, "header": 200, "voxel": size // 2, "last byte": size - 1}[damage])
    assert run(files, folder, budget=budget) == 1
    assert len(rebuilds(caplog)) == 1
    assert run(files, folder) == 0


def test_damage_in_the_middle_of_a_run_is_noticed(files, folder, caplog):
    dataset = gpuload.PersistentDataset(files, T.Compose(scan_head(T)), folder, device="cpu", host_budget=0)
    loader = gpuload.DataLoader(dataset)
    first, _ = list(loader), list(loader)
    flipped, cut, removed, _ = sorted(folder.rglob("*.entry"))
    flip(flipped, flipped.stat().st_size // 2)
    os.truncate(cut, 5000)
    removed.unlink()
    assert_identical(list(loader), first)
    assert len(rebuilds(caplog)) == 2


@pytest.mark.parametrize("damage", ["voxel", "cut", "start"])
def test_a_damaged_lmdb_file_is_rebuilt(files, folder, caplog, damage):
    run(files, folder, gpuload.LMDBDataset)
    database = folder / "samples.gpuload.lmdb"
    if damage == "voxel":
        flip(database, database.read_bytes().index(b"GPULOAD") + 100_000)
    elif damage == "cut":
        os.truncate(database, database.stat().st_size // 2)
    else:
        flip(database, 16)
    assert run(files, folder, gpuload.LMDBDataset) == (1 if damage == "voxel" else SCANS)
    assert len(rebuilds(caplog)) == 1
    assert run(files, folder, gpuload.LMDBDataset) == 0


_KILL_HALFWAY = """
    import pathlib
    real = pathlib.Path.open
    class Dying:
        def __init__(self, file): self.file = file
        def __enter__(self): return self
        def __exit__(self, *_): pass
        def writelines(self, pieces):
            self.file.write(b"".join(pieces)[:50_000]), self.file.flush()
            os.kill(os.getpid(), signal.SIGKILL)
    def opened(path, mode="r", *more, **named):
        return Dying(real(path, mode)) if mode == "xb" else real(path, mode, *more, **named)
    pathlib.Path.open = opened
"""


def test_a_kill_during_a_write_leaves_nothing_that_is_used(files, folder):
    killed = process(files, folder, _KILL_HALFWAY)
    killed.communicate()
    assert killed.returncode == -9 and list(folder.rglob("*.part"))
    assert run(files, folder) == SCANS
    assert command("prune", folder).exit_code == 0
    assert not list(folder.rglob("*.part")) and run(files, folder) == 0


@pytest.mark.parametrize("kind", CLASSES)
def test_processes_that_fill_one_folder_build_each_entry_once(tmp_path, folder, kind):
    files = write_scans(tmp_path, 12, (44, 40, 36))
    ready = f"gpuload.cache.claims._PATIENCE_SECONDS = {PATIENCE}; print(flush=True); input()"
    racers = [process(files, folder, ready, kind.__name__) for _ in range(3)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    outputs = [racer.communicate(timeout=PATIENCE) for racer in racers]
    assert [racer.returncode for racer in racers] == [0] * 3, outputs
    assert sum(int(decoded) for decoded, _ in outputs) == 12
    assert run(files, folder, kind) == 0


def test_a_process_that_hangs_with_a_claim_is_not_waited_for_forever(files, folder, monkeypatch):
    stuck = process(files, folder, "dataset.cache.tiers.disk_cache.disk.claim(0); print(flush=True); input()")
    stuck.stdout.readline()
    monkeypatch.setattr("gpuload.cache.claims._PATIENCE_SECONDS", 0.2)
    try:
        assert run(files, folder) == SCANS
    finally:
        stuck.kill()
        stuck.communicate()


@pytest.mark.parametrize("kind", CLASSES)
def test_a_full_disk_gives_one_warning_and_training_goes_on(files, folder, tmp_path, kind):
    run(files, tmp_path / "roomy", kind)  # builds the kernels, since the limit would hold for the compiler too
    full = process(files, folder, "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))", kind.__name__)
    _, errors = full.communicate(timeout=PATIENCE)
    assert full.returncode == 0, errors
    assert errors.count("No more samples are stored") == 1
    assert not list(folder.rglob("*.part"))
    assert run(files, folder, kind) == SCANS


@pytest.mark.parametrize("kind", CLASSES)
def test_a_folder_that_cannot_be_written_gives_one_warning(files, tmp_path, kind):
    (tmp_path / "a file").touch()
    with pytest.warns(UserWarning, match="No more samples are stored") as caught:
        assert run(files, tmp_path / "a file" / "cache", kind) >= SCANS
    assert len(caught) == 1


def test_nothing_in_a_strangers_folder_is_executed(files, folder, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    run(files, folder)
    for entry in folder.rglob("*.entry"):
        entry.write_bytes(pickle.dumps(Trap()))
    assert command("info", folder).exit_code == 0
    assert run(files, folder) == SCANS
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("kind", CLASSES)
def test_the_command_reports_verifies_and_prunes(files, folder, kind):
    run(files, folder, kind)
    info = command("info", folder).output
    assert "format 2" in info and "4 samples (0 stale)" in info and "LoadImaged + EnsureChannelFirstd" in info
    assert command("verify", folder).exit_code == 0

    save_nifti(files[0]["label"], volume((3, 3, 3)))
    assert "4 samples (1 stale)" in command("info", folder).output
    assert "Would remove 1 entry" in command("prune", folder, "--dry-run").output
    assert "Removed 1 entry" in command("prune", folder).output
    assert run(files[1:], folder, kind) == 0
    assert "Removed 0 entries" in command("prune", folder, "--older-than", 1).output
    assert "1 remain" in command("prune", folder, "--max-size", "600kB").output
    assert "0 remain" in command("prune", folder, "--recipe", info.split("recipe ")[1][:8]).output


def test_verify_finds_a_flipped_voxel(files, folder):
    run(files, folder)
    entry = next(folder.rglob("*.entry"))
    flip(entry, entry.stat().st_size - 100)
    result = command("verify", folder)
    assert result.exit_code == 1 and entry.stem in result.output
    command("prune", folder)
    assert not entry.exists() and command("verify", folder).exit_code == 0


def test_pruning_deletes_only_what_gpuload_wrote(files, folder, tmp_path):
    run(files, folder)
    outside = tmp_path / "outside"
    outside.mkdir()
    shelf = next(name for name in ("00", "01", "02", "03", "04") if not (folder / "entries" / name).exists())
    (folder / "entries" / shelf).symlink_to(outside)
    others = [
        folder / "notes.txt",
        next(folder.rglob("*.entry")).with_name("model.pt"),
        outside / f"{shelf}{'0' * 30}.entry",
    ]
    for path in others:
        path.write_text("mine")
    assert "Removed 4 entries" in command("prune", folder, "--all").output
    assert all(path.read_text() == "mine" for path in others)
    assert isinstance(command("prune", outside, "--all").exception, gpuload.DataError)
