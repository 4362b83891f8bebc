"""`make gpu-check`: what only a real GPU can show, within a time limit, saved to one JSON file as it comes.

Each stage is a run of pytest, so that a crash or a hang costs only that stage.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import gpu_check_results as results
from benchmarks import machine

ROOT = Path(__file__).resolve().parents[1]
_KERNELS = "tests/backend/test_kernels.py"
_FIRST = (_KERNELS, "tests/backend/test_streams.py", "tests/backend/test_cuda.py")
_OUTPUT_LINES = 60

# Patterns for the benchmarks to run, in this order. Those of gpuload and its limits come before the slow peers.
BENCHMARKS = (
    "*test_batches.py::test_gpuload*ct-*",
    "*test_batches.py::test_*_limit*ct-*",
    "*test_fill.py::test_gpuload*ct*",
    "*test_fill.py::test_memory_held*",
    "*test_heavy.py::test_gpuload*",
    "*test_disk.py::test_gpuload*",
    "*test_training.py::*",
    "*test_nnunet*.py::test_batches*gpuload*",
    "*test_wrap.py::test_wrapped*ct-*",
    "*test_batches.py::test_gpuload*",
    "*test_batches.py::test_*_limit*",
    "*test_fill.py::test_gpuload*",
    "*test_fill.py::test_decoding_limit*",
    "*test_batches.py::test_by_hand*",
    "*test_batches.py::test_monai*",
    "*test_fill.py::test_monai*",
    "*test_disk.py::test_monai*",
)


class Stage(NamedTuple):
    """It must end when this `share` of the whole time has gone. What earlier stages did not need is its to use."""

    name: str
    share: float
    arguments: tuple[str, ...]
    sanitizer_tool: str | None = None


def stages() -> list[Stage]:
    workers = ("-n", str(min(machine.CORES, 8)))
    order = [f"--in-order={pattern}" for pattern in BENCHMARKS]
    others = [f"--ignore={path}" for path in _FIRST]
    return [
        Stage("kernels and streams", 0.15, ("-m", "cuda", *_FIRST)),
        Stage("memcheck", 0.27, (_KERNELS,), "memcheck"),
        Stage("racecheck", 0.37, (_KERNELS, "-k", "vram"), "racecheck"),
        Stage("targets", 0.8, ("benchmarks", "--benchmark-quiet", *order)),
        Stage("other tests on cuda", 1, ("-m", "cuda", *workers, *others, "tests")),
    ]


def find_sanitizer() -> str | None:
    """On the PATH, in the CUDA toolkit, or from pip."""
    toolkits = (os.environ.get("CUDA_HOME", "/usr/local/cuda"), f"{sysconfig.get_path('platlib')}/nvidia/cu13")
    folders = [*os.get_exec_path(), *(f"{toolkit}/bin" for toolkit in toolkits)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def run_stage(stage: Stage, path: Path, seconds: float) -> dict[str, object]:
    command = [sys.executable, "-m", "pytest", "-q", "-p", results.__name__, f"--results={path}", *stage.arguments]
    variables = dict(os.environ)
    if stage.sanitizer_tool:
        if (sanitizer := find_sanitizer()) is None:
            return {"outcome": "not run", "why": "no compute-sanitizer: pip install nvidia-cuda-sanitizer-api"}
        # Libraries probe the driver with calls that are meant to fail.
        command[:0] = [sanitizer, f"--tool={stage.sanitizer_tool}", "--error-exitcode=1", "--report-api-errors=no"]
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # or an overrun would stay inside torch's own block
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=output, start_new_session=True)
        try:
            outcome = "failed" if child.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:  # after Ctrl-C too, and with the stage's own workers
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()
        output.seek(0)
        return {"outcome": outcome, "output": output.read().splitlines()[-_OUTPUT_LINES:]}


def run(planned: list[Stage], path: Path, seconds: float) -> bool:
    """Whether nothing failed. A stage that runs out of time fails only if a test had failed, or none had ended."""
    started, is_clean = time.monotonic(), True
    results.save(path, {"machine": machine.describe(), "cuda": torch.version.cuda, "stages": []})
    for stage in planned:
        print(f"{stage.name}: ", end="", flush=True)
        with results.current_stage(path, new=True) as record:
            record.update(name=stage.name, outcome="running", tests={}, failures={})
        begun = time.monotonic()
        ending = run_stage(stage, path, started + stage.share * seconds - begun)
        with results.current_stage(path) as record:
            record.update(ending, seconds=round(time.monotonic() - begun, 1))
        has_hung = record["outcome"] == "out of time" and not record["tests"]
        is_clean &= record["outcome"] != "failed" and not record["failures"] and not has_hung
        passed = sum(outcome == "passed" for outcome in record["tests"].values())
        print(record.get("why", record["outcome"]), f"({passed} passed, {len(record['failures'])} failed)")
    return is_clean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit")
    parser.add_argument("--rehearse", action="store_true", help="run without a GPU, to try this command itself")
    options = parser.parse_args()
    if not machine.ON_GPU and not options.rehearse:
        sys.exit("torch sees no GPU here. `gpuload doctor` says why.")
    planned = [stage for stage in stages() if machine.ON_GPU or not stage.sanitizer_tool]
    is_clean = run(planned, options.out.resolve(), 60 * options.minutes)
    print(f"The results are in {options.out}")
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
