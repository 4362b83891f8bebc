import importlib.util
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from gpuload.backend import get_device
from tests.nvrtc import compile_errors
from tests.simulated_gpu import SIMULATED_GPU

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"

DEVICES = {"cpu": "cpu"}
if torch.cuda.is_available():
    DEVICES["cuda"] = "cuda"
elif sys.platform == "linux":
    DEVICES["simulated"] = SIMULATED_GPU


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    """The CPU, and the GPU or else a simulation of it."""
    return DEVICES[request.param]


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the real files in ../shared are not here")
    return SHARED


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers whatever ran before it. Loaders with no seed take theirs from torch."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    if (transforms := sys.modules.get("monai.transforms")) is not None:
        transforms.Randomizable.R.seed(0)


_checked = set()


@pytest.fixture(autouse=True)
def _kernels_compile_for_cuda():
    """Every kernel that a test builds must pass NVRTC too. CI may not go without it."""
    yield
    if torch.cuda.is_available() or not (importlib.util.find_spec("cuda") or os.environ.get("CI")):
        return
    for variant in {*get_device("cpu")._kernels, *SIMULATED_GPU._kernels} - _checked:
        _checked.add(variant)
        errors = compile_errors(variant.source())
        assert errors is None, f"{variant.row}\n{errors}"
