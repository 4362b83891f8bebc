import importlib.util
import inspect
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

from gpuload.backend import get_device
from gpuload.loader.dispatch import tell_once
from tests.cuda_stand_in import kernels
from tests.nvrtc import compile_errors

pytest_plugins = ["tests.cuda_stand_in.plugin"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


# Their tests leave the choice of device to gpuload, as users do. So each runs without a GPU, and again with one.
_WITH_AND_WITHOUT_GPU = (
    "tests/loader/",
    "tests/interop/monai/",
    "tests/profiling/",
    "tests/tools/test_verify.py",
    "tests/test_docs.py::test_examples",
)
# A test with these words in it gains nothing by that: it names its device, or works in other processes.
_ON_THE_CPU = (' device="cpu"', "subprocess", "run_script")


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    is_settled = {"device", "gpu"} & set(metafunc.fixturenames) or test.get_closest_marker("cuda")
    if is_settled or not test.nodeid.startswith(_WITH_AND_WITHOUT_GPU):
        return
    if not any(word in inspect.getsource(metafunc.function) for word in _ON_THE_CPU):
        machines = [*["cpu"] * (not torch.cuda.is_available()), pytest.param("cuda", marks=pytest.mark.cuda)]
        metafunc.parametrize("_default_device", machines, indirect=True)


@pytest.fixture(autouse=True)
def _default_device():
    """Only carries the parameter that `pytest_generate_tests` gives some tests."""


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


@pytest.fixture(autouse=True)
def _nothing_told_yet():
    """Some log lines come once in a process, and a test must see them whatever ran before it."""
    tell_once.cache_clear()


_CHECKS_WITH_NVRTC = not torch.cuda.is_available() and bool(importlib.util.find_spec("cuda") or os.environ.get("CI"))
_host_variants, _checked = set(), set()


@pytest.fixture(autouse=True)
def _kernels_compile_for_cuda():
    """Every kernel that a test builds must pass NVRTC too. CI may not go without it."""
    yield
    if _CHECKS_WITH_NVRTC:
        variants = {*get_device("cpu")._kernels} - _host_variants
        _host_variants.update(variants)
        for source in {*(variant.source() for variant in variants), *kernels.SOURCES} - _checked:
            _checked.add(source)
            errors = compile_errors(source)
            assert errors is None, f"{source[source.rfind('typedef') :]}\n{errors}"
