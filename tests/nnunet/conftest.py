import pytest

from tests.nnunet.folders import environment


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The folder that holds nnU-Net's three."""
    for name, value in environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    return tmp_path
