import pytest

from tests.support import write_scans


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    return write_scans(tmp_path_factory.mktemp("scans"), 8)
