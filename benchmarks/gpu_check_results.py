"""The file of `make gpu-check`, and the pytest plugin that adds each test's result to it as soon as there is one."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest

from benchmarks.scoreboard import Scoreboard

SCOREBOARD = pytest.StashKey[Scoreboard]()


def save(path: Path, results: dict[str, Any]) -> None:
    """The file is whole at every moment, even if the process is killed."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


@contextmanager
def current_stage(path: Path, new: bool = False) -> Iterator[dict[str, Any]]:
    """The last stage's record, which is saved after the block."""
    results = json.loads(path.read_text())
    if new:
        results["stages"].append({})
    yield results["stages"][-1]
    save(path, results)


class _Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            with current_stage(self._config.getoption("results")) as stage:
                stage["tests"][report.nodeid] = report.outcome
                if report.failed:
                    stage["failures"][report.nodeid] = report.longreprtext.splitlines()
                if scoreboard := self._config.stash.get(SCOREBOARD, None):
                    stage["rows"] = scoreboard.results()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--results", type=Path, help="The JSON file, to whose last stage each result is added.")
    parser.addoption("--in-order", action="append", help="Run only the tests that match these patterns, in turn.")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to the main process
        config.pluginmanager.register(_Recorder(config))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    ordered: dict[pytest.Item, None] = {}
    for pattern in config.getoption("in_order") or ["*"]:
        matching = [item for item in items if fnmatchcase(item.nodeid, pattern)]
        if not matching:
            raise pytest.UsageError(f"no test matches {pattern}")
        ordered.update(dict.fromkeys(matching))
    items[:] = ordered
