import re
import sys
from types import SimpleNamespace

import pytest
import torch

from gpuload.backend.host import HostDevice
from gpuload.cli import doctor
from tests.profiling.stand_ins import hide_package, install_nvml


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def gpu(monkeypatch):
    install_nvml(monkeypatch)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    card = SimpleNamespace(name="Stand-in", total_memory=8 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(doctor, "_self_test", lambda device, _: doctor.Check("ok", f"kernel on {device}", ""))


def install_cupy(monkeypatch, runtime):
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(runtimeGetVersion=lambda: runtime), nvrtc=SimpleNamespace(getVersion=lambda: (13, 1))
    )
    module = SimpleNamespace(get_function=lambda name: None)
    monkeypatch.setitem(
        sys.modules, "cupy", SimpleNamespace(__version__="14.0", cuda=cuda, RawModule=lambda code: module)
    )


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
    assert failure(command("doctor"), "torch")[1] == "pip uninstall -y torch && pip install torch"


def test_a_driver_too_old_for_torch(command, no_gpu, monkeypatch):
    install_nvml(monkeypatch, cuda=12040)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert failure(command("doctor"), "driver")[1] == "sudo apt-get install nvidia-driver-580"


@pytest.mark.parametrize("fault", ["missing", "for CUDA 12"])
def test_cupy_is_mended_for_torchs_cuda(command, gpu, monkeypatch, fault):
    hide_package(monkeypatch, "cupy") if fault == "missing" else install_cupy(monkeypatch, 12080)
    done = command("doctor")
    assert failure(done, "CuPy")[1].endswith('pip install "cupy-cuda13x[ctk]"')
    assert "kernel on cuda" not in done.out


def test_a_working_gpu_needs_no_compiler(command, gpu, monkeypatch):
    install_cupy(monkeypatch, 13000)
    monkeypatch.setenv("CXX", "no-such-compiler")
    done = command("doctor")
    assert done.status == 0
    assert re.search(r"driver +999.1.*CuPy +14.0.*NVRTC +13.1.*Stand-in, 8.0 GiB.*kernel on cuda", done.out, re.DOTALL)
