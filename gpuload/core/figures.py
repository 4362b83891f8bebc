"""Pictures saved to files. No window opens, and the user's pyplot state is left alone."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gpuload.core.errors import SetupError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]

# Okabe and Ito's colours, which stay apart under colour blindness.
ORANGE, BLUE, GREEN, PINK, YELLOW, SKY, GREY = "#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#BBB"


def picture_path(path: PathLike) -> Path:
    """Refuses what would otherwise fail only on saving, after the work is done."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise SetupError("Drawing needs matplotlib. Install it with: pip install matplotlib") from error
    path = Path(path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{str(path)!r} must end in a picture format, such as .png, .svg or .pdf")
    return path


@contextmanager
def figure(path: PathLike, width: float, height: float) -> Iterator[Figure]:
    """A figure of that many inches, saved when the block ends. Its text is never read as mathematics."""
    path = picture_path(path)
    from matplotlib import style
    from matplotlib.figure import Figure

    look = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
    with style.context(["default", look]):
        drawn = Figure((width, height), layout="constrained")
        yield drawn
        path.parent.mkdir(parents=True, exist_ok=True)
        drawn.savefig(path, dpi=100)
