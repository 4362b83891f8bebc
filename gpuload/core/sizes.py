"""Byte sizes as people type and read them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from numbers import Real
from typing import Any

Size = int | float | str

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(%|(?:([kmgt])(i?))?b?)\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Budget:
    """A number of bytes, or a share of a total that is known only once the device is chosen.

    One that `is_auto` follows what training leaves free, and its share is only a ceiling.
    """

    amount: float
    is_share: bool = False
    is_auto: bool = False

    @classmethod
    def parse(cls, size: Size, name: str, may_be_auto: bool = False) -> Budget:
        if may_be_auto and isinstance(size, str) and size.strip().lower() == "auto":
            return cls(0.5, is_share=True, is_auto=True)
        if isinstance(size, Real) and not isinstance(size, bool) and math.isfinite(size):
            if size >= 0 and size == int(size):
                return cls(int(size))
        elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
            number, unit, prefix, binary = match.groups()
            if unit != "%":
                power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
                return cls(round(float(number) * (1024 if binary else 1000) ** power))
            if float(number) <= 100:
                return cls(float(number) / 100, is_share=True)
        auto = "'auto', " if may_be_auto else ""
        raise ValueError(f"{name} must be {auto}whole bytes or text such as '8GB', '512MiB' or '40%', got {size!r}")

    def of(self, total: int) -> int:
        return int(self.amount * total if self.is_share else self.amount)


def rounded_up(size: Any, unit: int) -> Any:
    """To a multiple of `unit`; a number or an array."""
    return -(-size // unit) * unit


def aligned(size: Any) -> Any:
    """A GPU thread stores 16 bytes at once."""
    return rounded_up(size, 16)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
