"""The wheel has every package. They are listed by hand, because the kernels lie outside `gpuload/`."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("gpuload/**/__init__.py")}
    assert set(listed) == found | {"gpuload.kernels"}
