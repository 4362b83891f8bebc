"""Text for the terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest


def printable(text: object) -> str:
    """Names from the user's files and code must not reach the terminal as control codes."""
    return "".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in str(text))


def table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them to the left, the others to the right."""
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip_longest(*cells, fillvalue="")]
    return "\n".join(
        "  ".join(f"{cell:{'<' if i < left else '>'}{widths[i]}}" for i, cell in enumerate(row)).rstrip()
        for row in cells
    )


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds * 1000:.3g} ms" if seconds >= 1e-4 else f"{seconds * 1000:.3f} ms"
