"""Gives the tests a device "cuda": the real one if there is a GPU, and otherwise the stand-in.

A test has it if its `device` is "cuda", or if it is marked `cuda`. The fixture `gpu` always gives the stand-in. Any
finding fails the test. All other tests see torch as it is.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import nullcontext

import pytest
import torch

from tests.cuda_stand_in.gpu import GPU, Gpu
from tests.cuda_stand_in.switch import switched_on

HAS_REAL_GPU = torch.cuda.is_available()
_HAS_STAND_IN = not HAS_REAL_GPU and sys.platform == "linux"


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture
def gpu() -> Gpu:
    if not _HAS_STAND_IN:
        pytest.skip("the stand-in runs on Linux, where there is no real GPU")
    return GPU


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "cuda: runs with a GPU, or else with the stand-in for one")


def pytest_itemcollected(item: pytest.Item) -> None:
    if "gpu" in getattr(item, "fixturenames", ()):
        item.add_marker("cuda")
    if item.get_closest_marker("cuda") and not (HAS_REAL_GPU or _HAS_STAND_IN):
        item.add_marker(pytest.mark.skip(reason="needs a GPU, or Linux for the stand-in"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with switched_on() if _HAS_STAND_IN and item.get_closest_marker("cuda") else nullcontext():
        return (yield)


def _fail_on_findings() -> None:
    if GPU.is_on and (findings := GPU.take_findings()):
        pytest.fail("The CUDA stand-in found:\n" + "\n".join(findings), pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, object, object]:
    try:
        return (yield)
    finally:  # a finding may well be why the test's own assertion failed
        _fail_on_findings()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown() -> Generator[None, object, object]:
    try:
        return (yield)
    finally:
        _fail_on_findings()
