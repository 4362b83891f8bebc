"""Runs scripts in processes of their own, which talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_script(script, *arguments, ranks=None, **variables):
    """Its output. With `ranks`, under torchrun."""
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] if ranks else []
    launcher += [f"--{name.lower().replace('_', '-')}={value}" for name, value in meeting.items() if ranks]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    on_cpu = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    command = [sys.executable, *launcher, str(ROOT / script), *map(str, arguments)]
    done = subprocess.run(
        command, env=os.environ | meeting | on_cpu | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
