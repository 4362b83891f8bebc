"""Runs a program on the stand-in: `python -m tests.cuda_stand_in script.py ...`, or `... -m module ...`."""

import gc
import runpy
import sys
from pathlib import Path

from tests.cuda_stand_in.switch import switched_on

with switched_on() as gpu:
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        run = runpy.run_module
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        run = runpy.run_path  # type: ignore[assignment]
    try:
        run(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    gc.collect()
    print(*gpu.findings, f"CUDA stand-in: {gpu.launches} launches, {len(gpu.findings)} findings", sep="\n")
    sys.exit(bool(gpu.findings))
