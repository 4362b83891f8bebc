"""Where a recipe is cut."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from gpuload.primitives.items import Key
from gpuload.primitives.steps import Placed, Step, keys_written, label_keys_of, segments
from gpuload.primitives.volume import Setting
from gpuload.transforms.compose import Compose
from gpuload.transforms.fusing import Functions, Fused
from gpuload.transforms.own import OwnStep


@dataclass(frozen=True)
class Split:
    """The `head` ends before the first step that may not be cached, and `indexers` prepare its results for the tail.

    Of the tail, `planned` reads the cache and can be worked out for many batches ahead; `rest` follows the first step
    that needs finished samples; `closing` are the steps at the very end that take the collated batch.
    """

    head: list[Placed]
    indexers: list[Placed]
    planned: list[Placed]
    rest: list[Placed]
    closing: list[Placed]
    # The user's functions, once it has been decided which of them run as kernels.
    functions: Functions | None = None

    @classmethod
    def of(cls, recipe: Compose) -> Split:
        return cls._of_steps(recipe.placed())

    @classmethod
    def _of_steps(cls, steps: list[Placed], functions: Functions | None = None) -> Split:
        longest = None if functions is None else functions.fixed_head
        head = list(takewhile(lambda placed: placed.step.is_cacheable, steps[:longest]))
        tail, closing = steps[len(head) :], list[Placed]()
        while tail and isinstance(last := tail[-1].step, OwnStep) and last.is_batched:
            closing.insert(0, tail.pop())
        first = segments(tail)[0] if tail and tail[0].step.lowers else []
        planned = list(takewhile(lambda placed: placed.step.preparation() is None, first))
        indexers = [
            Placed(placed.position, indexer)
            for i, placed in enumerate(planned)
            if (indexer := placed.step.index_step(keys_written(planned[:i]))) is not None
        ]
        return cls(head, indexers, planned, tail[len(planned) :], closing, functions)

    @cached_property
    def has_unread_functions(self) -> bool:
        return self.functions is None and bool(Functions(self.steps))

    def fused(
        self, data: Sequence[Any], setting: Setting, earlier: Split | None = None, keeps_head: bool = False
    ) -> Split:
        """Cuts again, with those of the user's functions as kernels that can be. That builds one sample.

        If it `keeps_head`, the head has the same steps as before, and only the tail is fused.
        """
        functions = Functions(
            self.steps, earlier.functions if earlier else None, len(self.head) if keeps_head else None
        )
        functions.read(data, setting)
        return self._of_steps(functions.steps(), functions)

    def unfused(self) -> Split:
        return self if self.functions is None else self._of_steps(self.functions.original)

    def recut(self) -> Split:
        """Returns itself, unless a function has since left the cache or gone back to Python."""
        return self._of_steps(self.functions.steps(), self.functions) if self.functions and self.is_outdated else self

    @cached_property
    def _fused(self) -> list[Fused]:
        return [step for _, step, _ in self.steps if isinstance(step, Fused)]

    @property
    def is_outdated(self) -> bool:
        return any(step.is_outdated for step in self._fused)

    @cached_property
    def changing(self) -> list[Step]:
        """The steps that read variables of the user's."""
        return [step for _, step, _ in self.steps if step.may_change]

    def state(self) -> list[object]:
        return [step.state() for step in self.changing]

    def caches_like(self, other: Split) -> bool:
        """Whether two cuts of one recipe need the same of the cache."""
        mine, theirs = (
            (
                [(at, type(step)) for at, step, _ in one.head + one.indexers],
                bool(one.head or one.planned or not one.tail),
            )
            for one in (self, other)
        )
        return mine == theirs

    @property
    def tail(self) -> list[Placed]:
        return self.planned + self.rest + self.closing

    @property
    def steps(self) -> list[Placed]:
        return self.head + self.tail

    @property
    def label_keys(self) -> frozenset[Key]:
        return label_keys_of(self.steps)

    @cached_property
    def loaders(self) -> list[Placed]:
        """The steps that are sure to open the paths just as the data list gives them."""
        first = segments(self.steps)[0] if self.steps else []
        return [placed for placed in first if placed.step.preparation() is not None]

    def paths(self, item: Any) -> list[str]:
        return [path for placed in self.loaders for path in placed.step.paths(item)]
