"""Runs scripts in processes of their own, which talk over loopback only."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@contextmanager
def reserved_port():
    """The system gives it to nobody else while it is bound. torch's store can share it, as this does not listen."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def run_script(script, *arguments, ranks=None, **variables):
    """Its output. With `ranks`, under torchrun."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] if ranks else []
    loopback = "lo" if sys.platform == "linux" else "lo0"
    on_cpu = {
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": loopback,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT),
    }
    with reserved_port() as port:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        launcher += [f"--{name.lower().replace('_', '-')}={value}" for name, value in meeting.items() if ranks]
        command = [sys.executable, *launcher, str(ROOT / script), *map(str, arguments)]
        done = subprocess.run(
            command, env=os.environ | meeting | on_cpu | variables, capture_output=True, text=True, timeout=600
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
