"""Where a recipe is cut."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from gpuload.primitives.items import Key
from gpuload.primitives.steps import Placed, keys_written, label_keys_of, segments
from gpuload.transforms.compose import Compose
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

    @classmethod
    def of(cls, recipe: Compose) -> Split:
        steps = recipe.placed()
        head = list(takewhile(lambda placed: placed.step.is_cacheable, steps))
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
        return cls(head, indexers, planned, tail[len(planned) :], closing)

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
