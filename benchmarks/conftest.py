"""Fixtures for every benchmark file, and the closing table."""

import json
from pathlib import Path

import pytest
from rich.console import Console

from benchmarks import machine
from benchmarks.gpu_check_results import SCOREBOARD
from benchmarks.scoreboard import Scoreboard
from benchmarks.timing import Stopwatch


def pytest_addoption(parser):
    group = parser.getgroup("gpuload benchmarks")
    group.addoption(
        "--size",
        choices=["small", "full"],
        default="full" if machine.ON_GPU else "small",
        help="How many scans each workload has. The default is full on a GPU and small without one.",
    )
    group.addoption("--table-json", type=Path, metavar="PATH", help="Also save the closing table as JSON.")


def pytest_configure(config):
    config.stash[SCOREBOARD] = Scoreboard()


@pytest.fixture(scope="session")
def size(request) -> str:
    return request.config.getoption("size")


@pytest.fixture(scope="session")
def scoreboard(request) -> Scoreboard:
    return request.config.stash[SCOREBOARD]


@pytest.fixture
def stopwatch(benchmark, scoreboard) -> Stopwatch:
    return Stopwatch(benchmark, scoreboard)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    scoreboard = config.stash[SCOREBOARD]
    if not (results := scoreboard.results()):
        return
    run = {"machine": machine.describe(), "size": config.getoption("size")}
    console = Console(width=150, color_system=None)
    with console.capture() as captured:
        console.print(scoreboard.table("{machine}; {size} size".format(**run)))
    terminalreporter.section("gpuload against its targets")
    for line in captured.get().splitlines():
        terminalreporter.write_line(line.rstrip())
    if path := config.getoption("table_json"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run | {"rows": results}, indent=2) + "\n")
