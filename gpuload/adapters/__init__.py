"""Translates MONAI's objects in, and its metadata out."""

from typing import Any


def adopt(transform: Any) -> Any:
    """The recipe as gpuload runs it."""
    return transform
