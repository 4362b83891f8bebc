"""What a dataset does, taken apart into lists and recipes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpuload.interop.monai.readings import Reading
from gpuload.primitives.items import Key


@dataclass(frozen=True)
class Source:
    """`recipes` has the user's steps: for the whole sample under the key None, or else for each value of a dict.

    The first `trusted` steps are those that the dataset's class caches. `kept` says which samples it keeps in memory,
    and `filled` has what it already holds of each. The description may be stale once `owners` have changed, or
    one of the `readers` gives something else.
    """

    data: Sequence[Any]
    recipes: dict[Key, Sequence[Any]]
    owners: list[Any] = field(default_factory=list)
    as_tuple: bool = False
    trusted: int = 0
    kept: list[bool] | None = None
    filled: list[Any] | None = None
    folder: Path | None = None
    is_lmdb: bool = False
    progress: bool = True
    readers: list[Callable[[], Reading]] = field(default_factory=list)

    def take(self, indices: Sequence[int], owner: Any) -> Source:
        def chosen(values: Any) -> Any:
            return None if values is None else [values[index] for index in indices]

        lists = {name: chosen(getattr(self, name)) for name in ("data", "kept", "filled")}
        return replace(self, owners=[*self.owners, owner], **lists)

    def from_its_cache(self) -> Source:
        """If every sample is `filled`, they start as that, and the steps that made it are left out."""
        if not self.filled or any(item is None for item in self.filled):
            return self
        return replace(self, data=self.filled, recipes={None: self.recipes[None][self.trusted :]}, trusted=0)

    def joins(self, other: Source) -> bool:
        """Whether both run the very same steps, and cache them in the same way."""
        ways = [(list(s.recipes), s.as_tuple, s.trusted, s.folder, s.is_lmdb, s.kept is None) for s in (self, other)]
        return ways[0] == ways[1] and all(
            len(mine) == len(theirs) and all(map(operator.is_, mine, theirs))
            for mine, theirs in zip(self.recipes.values(), other.recipes.values(), strict=True)
        )

    def __add__(self, other: Source) -> Source:
        def both(name: str) -> Any:
            mine, theirs = getattr(self, name), getattr(other, name)
            return None if mine is None or theirs is None else [*mine, *theirs]

        return replace(self, **{name: both(name) for name in ("data", "kept", "filled", "owners", "readers")})
