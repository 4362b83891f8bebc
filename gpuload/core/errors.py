"""The errors that gpuload raises on purpose."""

from __future__ import annotations

from collections.abc import Hashable


class DataError(ValueError):
    """A fault in the user's data. Names the file, the key and the cause."""

    def __init__(self, cause: str, source: object = None, key: Hashable = None) -> None:
        super().__init__(cause, source, key)
        self.cause = cause
        self.source = None if source is None else str(source)
        self.key = key

    def __str__(self) -> str:
        place = [] if self.source is None else [self.source]
        if self.key is not None:
            place.append(f"(key {self.key!r})")
        return f"{' '.join(place)}: {self.cause}" if place else self.cause


class DamagedFileError(DataError):
    """A file is missing, cut short or corrupt. Under `wrap`, this is the only fault that gpuload itself raises."""


class SetupError(RuntimeError):
    """Something that gpuload needs is not installed. The message gives the command that mends it."""
