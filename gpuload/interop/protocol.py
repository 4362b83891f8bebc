"""What gpuload asks of the adapter for another library.

An adapter answers three questions: what does this dataset hold (`contents`), what are these steps in gpuload's terms
(`translate`), and in what form does the loop expect its batch (`batch_form`).
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from gpuload.interop.batch_form import BatchForm
from gpuload.primitives.history import Meta
from gpuload.primitives.items import Key
from gpuload.primitives.steps import Placed
from gpuload.transforms.base import Transform
from gpuload.transforms.compose import Compose
from gpuload.transforms.own import Marked

# An object, and the name of one of its attributes.
Place = tuple[Any, str]
# Takes a function that starts one pass of batches, and the sizes of the batches that the loop expects. Gives those.
Regroup = Callable[[Callable[[], Iterator[Any]], Iterable[int]], Iterator[Any]]


def leaves_of(transform: Any) -> list[Any]:
    """Returns a transform, or a list of them, with all the transforms that it holds."""
    inner: Any = transform.function if isinstance(transform, Marked) else getattr(transform, "transforms", transform)
    entries = inner if isinstance(inner, list | tuple) else [inner] * (inner is not transform)
    return [transform, *(leaf for entry in entries for leaf in leaves_of(entry))]


@dataclass(frozen=True)
class Contents:
    """What a dataset does: it runs `recipes` on the items of `data`.

    `recipes` holds the library's own steps: for the whole item under the key None, or else for each value of a dict.
    With `as_tuple`, those values go to the loop as a tuple.
    """

    data: Any
    recipes: dict[Key, Sequence[Any]]
    as_tuple: bool = False

    # This description is stale once what is at one of the `places` has changed, however deep inside, or once one of
    # the `readers` returns something else.
    places: tuple[Place, ...] = ()
    readers: tuple[Callable[[], object], ...] = ()
    # `set_random_state` on one of these objects decides the draws.
    seeded: tuple[Any, ...] = ()

    # A dataset that caches keeps the result of its first `cached_steps`: in memory for the items that are `kept`, or
    # in a `folder` for all. `filled` has what it holds already, and `threads` is whether it builds on several.
    cached_steps: int = 0
    kept: list[bool] | None = None
    filled: list[Any] | None = None
    folder: Path | None = None
    is_lmdb: bool = False
    progress: bool = True
    threads: bool = False

    # A dataset that ignores its loader's indices, such as a queue of patches, reads its items in the batches of its
    # own `batch_sampler`, and has `regroup` make the loop's batches out of them.
    batch_sampler: Iterable[Sequence[int]] | None = None
    regroup: Regroup | None = None
    # Whether `regroup` takes lists of finished items, and not collated batches.
    regroups_items: bool = False
    # Whether one of its passes can begin in one epoch of the loop and end in the next.
    outlasts_epochs: bool = False
    # It `has_workers` of its own, and `read` makes one of those batches with its own code.
    has_workers: bool = False
    read: Callable[[list[int]], Any] | None = None

    # Items that are no plain tensors have one `form`, whatever `meta` says.
    form: BatchForm | None = None

    def take(self, indices: Sequence[int]) -> Contents:
        """Returns the contents of a Subset."""

        def chosen(values: Any) -> Any:
            return [values[index] for index in indices] if isinstance(values, list) else Subset(values, indices)

        return replace(self, **{name: chosen(values) for name, values in self._per_item().items()})

    def _per_item(self) -> dict[str, Any]:
        return {name: values for name in ("data", "kept", "filled") if (values := getattr(self, name)) is not None}

    def runs_like(self, other: Contents) -> bool:
        """Whether both run the very same steps, and cache them in the same way."""
        ways = [
            (list(one.recipes), one.as_tuple, one.cached_steps, one.folder, one.is_lmdb, one.kept is None, one.regroup)
            for one in (self, other)
        ]
        return ways[0] == ways[1] and all(
            len(mine) == len(theirs) and all(map(operator.is_, mine, theirs))
            for mine, theirs in zip(self.recipes.values(), other.recipes.values(), strict=True)
        )

    def __add__(self, other: Contents) -> Contents:
        """Returns the contents of a ConcatDataset of two that run alike."""

        def both(name: str) -> Any:
            mine, theirs = getattr(self, name), getattr(other, name)
            if mine is None or theirs is None:
                return None
            is_listed = isinstance(mine, list | tuple) and type(mine) is type(theirs)
            return mine + theirs if is_listed else ConcatDataset([mine, theirs])

        return replace(self, **{name: both(name) for name in ("data", "kept", "filled", "places", "readers", "seeded")})

    def from_its_cache(self) -> Contents:
        """If every item is `filled`, the items start as that, and the steps that made them are left out."""
        if not self.filled or any(item is None for item in self.filled):
            return self
        return replace(self, data=self.filled, recipes={None: self.recipes[None][self.cached_steps :]}, cached_steps=0)


class Adapter:
    """This base class knows only gpuload's own transforms, and runs any other step as it is.

    A method that cannot take something over faithfully raises `Unsupported`, and the loader is then passed through.
    """

    def contents(self, dataset: Any, loader: Any) -> Contents | None:
        """Describes a dataset of the library's, which `loader` reads. Returns None for any other."""
        return None

    def owns(self, value: Any) -> bool:
        """Whether a step, a dataset or a value in an item is the library's."""
        return False

    def translate(self, transform: Any, data: Sequence[Any], contents: Contents | None = None) -> Compose:
        """Returns a recipe for `data`. A list of steps gives one entry for each."""
        return Compose(transform, lazy=None)

    def batch_form(self, steps: Sequence[Placed], is_expected: bool) -> BatchForm | None:
        """Returns the library's form if the loop `is_expected` to want it, or if any of `steps` came from there."""
        return None

    # The rest are details of those three. Each has a default that suits a plain library.

    def steps_of(self, transform: Any) -> tuple[Any, ...]:
        """Opens a transform that does no more than run its steps in turn. Any other is one step."""
        return (transform,)

    def connect(self, recipe: Compose, has_workers: bool) -> Compose:
        """Finishes a whole recipe, for steps that need to know their neighbours."""
        return recipe

    def as_input(self, item: Any) -> Any:
        """Returns an item that the library made, as the start of a recipe."""
        return item

    def geometry_of(self, tensor: Any) -> Meta | list[Meta] | None:
        """Returns the geometry that the library's own kind of tensor carries, for one image or for each of a batch."""
        return None

    def is_random(self, step: Any) -> bool:
        """Whether this very step is known to draw."""
        return isinstance(step, Transform) and not step.is_cacheable

    def shares_draws(self, step: Any) -> bool:
        """Whether the nth such step of an image's recipe draws the same as the nth of its mask's."""
        return False

    def arguments(self, step: Any) -> list[Place]:
        """Returns the attributes that the translation of a step rests on."""
        return [(step, name) for name in ("transforms", "weights", "lazy")] if isinstance(step, Compose) else []

    def generators(self, step: Any) -> list[Place]:
        """Returns the attributes that get a new generator when the user seeds a step."""
        return [(step, "_generator")] if isinstance(step, Transform) else []

    def is_seeded(self, step: Any, loader: Any) -> bool:
        """Whether the user has seeded a step's own generator, and that seed decides what `loader` draws."""
        return isinstance(step, Transform) and step._generator is not None

    def loader_defaults(self, dataset: Any) -> dict[str, Any]:
        """Returns the arguments that the library's own loader would add to torch's."""
        return {}

    def reads_on_threads(self, loader: Any) -> bool:
        """Whether a loader's own `__iter__` does no more than run torch's on threads."""
        return False
