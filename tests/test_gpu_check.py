"""`make gpu-check`, as far as it can be tried without a GPU."""

import json
import subprocess
import sys

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage
from tests.launching import ROOT

_TESTS = """
import os, signal, time
def test_fails(): assert 1 == 2
def test_passes(): assert os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == os.environ.get("SANITIZED")
def test_crashes(): os.kill(os.getpid(), signal.SIGKILL)
def test_hangs(): time.sleep(600)
"""


def run(tmp_path, monkeypatch, *stages):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "test_some.py").write_text(_TESTS)
    planned = [
        Stage(tests, share, (str(tmp_path), *(f"--in-order=*{test}" for test in tests.split())), *tool)
        for tests, share, *tool in stages
    ]
    is_clean = gpu_check.run(planned, tmp_path / "results.json", 300)
    return is_clean, json.loads((tmp_path / "results.json").read_text())["stages"]


def test_results_outlast_a_crash_and_later_stages_still_run(tmp_path, monkeypatch):
    is_clean, (crashed, hung, last) = run(
        tmp_path, monkeypatch, ("passes fails crashes", 1), ("hangs", 0.001), ("passes", 1)
    )
    assert not is_clean
    assert [stage["outcome"] for stage in (crashed, hung, last)] == ["failed", "out of time", "passed"]
    assert list(crashed["tests"].values()) == ["passed", "failed"]
    assert "assert 1 == 2" in "\n".join(*crashed["failures"].values())


def test_a_stage_that_ends_no_test_in_time_fails(tmp_path, monkeypatch):
    assert not run(tmp_path, monkeypatch, ("hangs", 0.001))[0]


def test_what_the_sanitizer_finds_fails_the_check(tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\ntool=$1; shift 3; SANITIZED=1 "$@"; echo "$tool: 1 error"; exit 1\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    is_clean, [stage] = run(tmp_path, monkeypatch, ("passes", 1, "memcheck"))
    assert not is_clean and list(stage["tests"].values()) == ["passed"]
    assert stage["output"][-1] == "--tool=memcheck: 1 error"


def test_each_pattern_names_a_benchmark():
    [targets] = [stage for stage in gpu_check.stages() if stage.name == "targets"]
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check_results", "--collect-only", "-q"]
    done = subprocess.run([*command, *targets.arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("benchmarks/test_batches.py::test_gpuload[ct-crop")
