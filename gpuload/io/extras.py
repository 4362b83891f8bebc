"""Importing the libraries that only some formats need."""

from __future__ import annotations

import importlib
from typing import Any

from gpuload.core.errors import SetupError


def import_extra(module: str, purpose: str, packages: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(f"Reading {purpose} needs {module}. Install it with: pip install {packages}") from error
