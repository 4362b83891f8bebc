import sys
from typing import NamedTuple

import pytest

from gpuload.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def refusal(self):
        """The one line that a wrong argument gets."""
        assert self.status != 0
        [line] = self.err.splitlines()
        return line


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `gpuload ...` as the shell would, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpuload", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
