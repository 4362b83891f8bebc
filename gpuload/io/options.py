"""The choices that a user can make about how files are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """`gpuload.read` describes each of these."""

    series: str | None = None
    window: bool = False
    segments: Sequence[int | str] | None = None
    npz_keys: Sequence[str] | None = None
    picture_mode: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.window, bool):
            raise ValueError(f"window must be True or False, since the file gives the window: {self.window!r}")
        if self.picture_mode not in (None, "L", "RGB"):
            raise ValueError(f"picture_mode must be 'L' for grey, or 'RGB': {self.picture_mode!r}")
        for name, kinds in (("segments", (int, str)), ("npz_keys", (str,))):
            if (given := getattr(self, name)) is not None:
                names = tuple(given) if isinstance(given, list | tuple) else (given,)
                if not names or not all(isinstance(entry, kinds) for entry in names):
                    raise ValueError(f"{name} must be a name or a list of names: {given!r}")
                object.__setattr__(self, name, names)


DEFAULTS = ReadOptions()
