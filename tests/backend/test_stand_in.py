"""The stand-in for CUDA must find each kind of fault that it is trusted with, and pass the same code without it."""

import gc
import subprocess
import sys
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch

from gpuload.backend import get_device
from gpuload.backend.cuda import CudaDevice
from tests.backend.loading import loader_of, trained_on
from tests.cuda_stand_in import cupy
from tests.cuda_stand_in.plugin import HAS_REAL_GPU
from tests.launching import ROOT

MIB = 1 << 20


def kinds(gpu):
    gc.collect()
    return {finding.partition(":")[0] for finding in gpu.take_findings()}


def nothing(*_):
    pass


@pytest.mark.parametrize(
    ("method", "fault", "tier", "kind"),
    [
        ("record_stream", nothing, "host", "early free"),
        ("wait_event", nothing, "host", "race"),
        ("synchronize_stream", nothing, "none", "race"),
        ("pin", lambda self, memory: torch.from_numpy(memory), "host", "stray address"),
        ("upload", lambda self, values: values, "vram", "stray address"),
    ],
)
def test_a_fault_that_is_planted_in_the_device_is_found(gpu, files, monkeypatch, method, fault, tier, kind):
    monkeypatch.setattr(CudaDevice, method, fault)
    with suppress(Exception):  # a launch that strays is cut short, and leaves junk
        trained_on(loader_of(files, tier), 2)
    assert kind in kinds(gpu)


def test_a_planted_wait_for_the_training_stream_is_found(gpu, files, monkeypatch):
    monkeypatch.setattr(CudaDevice, "wait_event", lambda self, event: self.synchronize_and_trim())
    loader = loader_of(files, "host")
    loader.cache.fill()
    with pytest.raises(AssertionError, match="training stream was waited for"), gpu.never_waiting():
        trained_on(loader, 1)


def test_unpinning_under_a_copy_is_found(gpu):
    memory = np.zeros(4096, np.uint8)
    cupy.hostRegister(memory.ctypes.data, memory.nbytes, 3)
    torch.from_numpy(memory).to("cuda", non_blocking=True)
    cupy.hostUnregister(memory.ctypes.data)
    assert kinds(gpu) == {"early free"}


def test_a_finding_fails_the_test_that_made_it(gpu, tmp_path):
    (tmp_path / "test_racing.py").write_text(
        "import torch\n"
        "def test(gpu):\n"
        "    values = torch.ones(4, device='cuda')\n"
        "    with torch.cuda.stream(torch.cuda.Stream()):\n"
        "        values + 1\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.cuda_stand_in.plugin", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "race: the read on stream" in done.stdout


@pytest.mark.parametrize(
    ("waits", "records", "found"), [(0, 1, {"race"}), (1, 0, {"early free"}), (1, 1, set())], ids=str
)
def test_another_stream_needs_a_wait_and_a_record(gpu, waits, records, found):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if waits:
        side.wait_stream(torch.cuda.current_stream())
    if records:
        values.record_stream(side)
    with torch.cuda.stream(side):
        values + 1
    del values
    assert kinds(gpu) == found


@pytest.mark.parametrize(("start", "found"), [(3, {"race"}), (4, set())])
def test_only_bytes_that_overlap_can_race(gpu, start, found):
    values = torch.empty(8, device="cuda")
    values[:4].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        values[start:].zero_()
    torch.cuda.synchronize()
    assert kinds(gpu) == found


def test_the_host_may_not_read_a_download_before_it_has_waited(gpu):
    downloaded = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    downloaded.numpy()
    assert kinds(gpu) == {"race"}
    torch.cuda.synchronize()
    assert downloaded.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("index", "offset", "problem"), [(3, 0, None), (4, 0, "outside any allocation"), (0, 2, "misaligns")]
)
def test_a_kernel_may_not_stray(gpu, index, offset, problem):
    code = 'extern "C" __global__ void kernel(int* to, long long index) { to[index] = 7; }'
    values = torch.zeros(4, dtype=torch.int32, device="cuda")
    cupy.RawModule(code=code).get_function("kernel")((1, 1, 1), (1, 1, 1), (values.data_ptr() + offset, index))
    assert values.tolist() == [0, 0, 0, 0 if problem else 7]
    assert [problem in finding for finding in gpu.take_findings()] == [True] * bool(problem)


def test_threads_meet_at_barriers_and_in_shuffles(gpu):
    code = """extern "C" __global__ void kernel(int* sums) {
      __shared__ int of_warps[2];
      int sum = threadIdx.x + blockIdx.x;
      for (int offset = 16; offset; offset /= 2) sum += __shfl_down_sync(~0u, sum, offset);
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
      __syncthreads();
      if (threadIdx.x == 0) sums[blockIdx.x] = of_warps[0] + of_warps[1];
    }"""
    sums = torch.empty(2, dtype=torch.int32, device="cuda")
    cupy.RawModule(code=code).get_function("kernel")((2, 1, 1), (64, 1, 1), (sums.data_ptr(),))
    assert sums.tolist() == [sum(range(64)), sum(range(1, 65))]


def test_devices_do_not_mix(gpu):
    gpu.cards = 2
    values = torch.ones(4, device="cuda")
    for other in (torch.ones(4), torch.ones(4, device="cuda:1")):
        with pytest.raises(RuntimeError, match="two devices"):
            values + other
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        values.numpy()
    assert (values * torch.tensor(2)).device == torch.nn.functional.one_hot(values.long()).device == values.device


def test_a_model_trains_on_it(gpu):
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1), torch.nn.InstanceNorm2d(2)).cuda()
    model(torch.rand(2, 1, 3, 3, device="cuda"))[:, 1:].square().mean().backward()
    torch.optim.Adam(model.parameters()).step()
    assert all(parameter.is_cuda and parameter.grad.is_cuda for parameter in model.parameters())


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda values: values + 1, False),
        (lambda values: torch.ones(4).pin_memory().to("cuda", non_blocking=True), False),
        (lambda values: values.sum().item(), True),
        (lambda values: values.cpu(), True),
        (lambda values: values[values > 0], True),
        (lambda values: torch.tensor([1], device="cuda"), True),
        (lambda values: torch.cuda.current_stream().record_event().synchronize(), True),
        (lambda values: torch.cuda.empty_cache(), True),
    ],
)
def test_what_counts_as_a_wait(gpu, action, waits):
    values = torch.ones(4, device="cuda")
    with pytest.raises(AssertionError, match="was waited for") if waits else nullcontext(), gpu.never_waiting():
        action(values)


@pytest.mark.parametrize(("size", "reserved"), [(1000, 2 * MIB), (8 * MIB, 60 * MIB), (11 * MIB, 60 * MIB)])
def test_memory_is_reserved_in_torchs_segments(gpu, size, reserved):
    gpu.leave_free(60 * MIB)
    before = torch.cuda.memory_reserved()
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(5)]
        assert torch.cuda.memory_reserved() - before == reserved
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(59 * MIB, dtype=torch.uint8, device="cuda")
    del blocks
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == before


def test_torchdynamo_still_traces(gpu):
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    def function(values):
        return torch.where(values > 0, values.to(torch.float64), torch.tensor(2.0))

    for place in ("cpu", "cuda"):
        result = torch.compile(function, backend=keep, fullgraph=True)(torch.arange(2, device=place))
        assert result.tolist() == [2, 1] and result.device.type == place
    assert graphs


def test_other_tests_see_torch_as_it_is():
    assert torch.Tensor.to is torch._C.TensorBase.to and torch.tensor is torch._C._VariableFunctions.tensor
    assert isinstance(get_device(), CudaDevice) == HAS_REAL_GPU
