"""Which of another library's objects a translated step stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

from gpuload.primitives.items import Key

T = TypeVar("T")


def standing_for(step: T, originals: Mapping[Key, Any]) -> T:
    """Notes an original for each key that a step acts on. A step without keys has the one key None."""
    object.__setattr__(step, "originals", originals)
    return step


def originals_of(step: object) -> Mapping[Key, Any]:
    return getattr(step, "originals", {})
