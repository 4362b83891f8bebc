import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

import gpuload
from gpuload.backend import cuda
from gpuload.backend.host import HostDevice
from gpuload.cli import doctor
from tests.cuda_stand_in import cupy
from tests.launching import ROOT
from tests.profiling.stand_ins import hide_package, install_nvml


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def failure(done, name):
    """What the check found, and its cure."""
    assert done.status == 1
    return re.search(rf"FAIL +{re.escape(name)} +(.*)\n(?: +-> (.*))?", done.out).groups()


def test_this_machine_passes(command):
    done = command("doctor")
    assert done.status == 0
    assert re.search(r"ok +kernel on cpu +right values", done.out)


def test_a_kernel_that_computes_nothing_is_caught(command, no_gpu, monkeypatch):
    install_nvml(monkeypatch, refused={"nvmlInit"})
    monkeypatch.setattr(HostDevice, "kernel", lambda *_: lambda *_: None)
    assert failure(command("doctor"), "kernel on cpu")


def test_no_compiler(command, no_gpu, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert failure(command("doctor"), "C++ compiler") == ("'no-such-compiler' cannot be run", "unset CXX")
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(doctor.shutil, "which", lambda tool: tool == "dnf")
    assert failure(command("doctor"), "C++ compiler")[1] == "sudo dnf install gcc-c++"


def test_a_gpu_that_torch_was_not_built_for(command, no_gpu, monkeypatch):
    install_nvml(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert re.search(
        r"uninstall -y torch && .* install torch && .*cupy-cuda13x\[", failure(command("doctor"), "torch")[1]
    )


def test_a_driver_too_old_for_torch(command, no_gpu, monkeypatch):
    install_nvml(monkeypatch, cuda=12040)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert failure(command("doctor"), "driver")[1] == "sudo apt-get install nvidia-driver-580"


@pytest.mark.parametrize(
    ("driver", "cure"), [(12040, r"torch --index-url \S+/cu126 .*cuda12x\["), (11080, "driver-580")]
)
def test_the_demo_stops_where_torch_cannot_use_the_gpu(command, no_gpu, monkeypatch, driver, cure):
    install_nvml(monkeypatch, cuda=driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    done = command("demo")
    assert done.status == 1 and not done.out
    assert re.search(f"the driver is for CUDA up to {driver // 1000}.x. Run: .*{cure}", done.err)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    doctor.require_a_usable_gpu()


@pytest.mark.parametrize(
    ("cards", "needs_cuda_12"),
    [("550.54.15, 9.0", True), ("580.65.06, 7.0", True), ("580.65.06, 7.5\n580.65.06, 12.0", False), ("Failed", False)],
)
def test_make_installs_a_torch_that_fits_the_driver_and_the_cards(tmp_path, monkeypatch, cards, needs_cuda_12):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    options = subprocess.check_output(ROOT / "scripts/torch-for-driver", text=True)
    assert options.endswith("/cu126\n") if needs_cuda_12 else options == ""


@pytest.mark.parametrize(("capability", "cure"), [((7, 0), "/cu126"), ((3, 7), "CUDA_VISIBLE_DEVICES")])
def test_a_card_that_is_too_old_is_named(command, gpu, capability, cure):
    gpu.capability = capability
    problem = "CUDA stand-in is too old for CUDA 13: its compute capability is {}.{}, and 7.5 is needed".format(
        *capability
    )
    done = command("doctor")
    assert failure(done, "GPU 0")[0] == problem and cure in failure(done, "GPU 0")[1] and "CuPy" not in done.out
    with pytest.raises(gpuload.SetupError, match=f"{problem}. Run: .*{cure}"):
        cuda.CudaDevice(0)


@pytest.mark.parametrize("fault", ["missing", "for CUDA 12"])
def test_cupy_is_mended_for_torchs_cuda(command, gpu, monkeypatch, fault):
    if fault == "missing":
        hide_package(monkeypatch, "cupy")
    else:
        monkeypatch.setattr(cupy.cuda.runtime, "runtimeGetVersion", lambda: 12080)
    done = command("doctor")
    assert failure(done, "CuPy")[1].endswith('pip install "cupy-cuda13x[ctk]"')
    assert "kernel on cuda" not in done.out


def test_a_working_gpu_needs_no_host_compiler(command, gpu, monkeypatch):
    install_nvml(monkeypatch)
    monkeypatch.setattr(
        doctor, "compiler", SimpleNamespace(compiler=lambda: ("no-such-compiler",))
    )  # not the stand-in's
    done = command("doctor")
    assert done.status == 0
    assert re.search(
        r"driver +999.1.*stand-in, 16.0 GiB.*CuPy +14.0.*NVRTC +13.0.*ok +kernel on cuda", done.out, re.DOTALL
    )
