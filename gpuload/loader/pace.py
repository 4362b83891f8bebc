"""Whether the steps that stay in Python are better left to the original's workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuload import io
from gpuload.cache.builder import bytes_in
from gpuload.cache.fingerprint import texts_in
from gpuload.core.memory import ram
from gpuload.datasets.dataset import CacheDataset
from gpuload.interop import monai as adapters
from gpuload.interop.origins import Unsupported
from gpuload.interop.source import Source
from gpuload.loader.trials import weighted_share

# Workers overlap with the training step, and steps in the loop do not. So these must be far quicker to be no loss.
_IN_THE_LOOP = 4
_SAMPLES_SIZED = 8


class KeepWorkers(Unsupported):
    def __init__(self, reason: str, fallbacks: list[str]) -> None:
        super().__init__(reason)
        self.fallbacks = fallbacks


def _uncached_share(dataset: CacheDataset) -> float:
    """A guess, from a few samples' files, at how much of the dataset will be built again in every epoch."""
    if dataset.cache_dir is not None:
        return 0
    options, (total, free) = dataset.cache.options, ram()
    items = [dataset.cache.data[index] for index in np.linspace(0, len(dataset) - 1, _SAMPLES_SIZED, dtype=int)]
    size = sum(bytes_in(item) + sum(map(io.decoded_size_hint, texts_in(item))) for item in items) // len(items)
    room = free // 2 if options.host is None else options.host.of(total)
    if options.vram is not None:  # a share of a device that is not chosen yet counts for nothing
        room += options.vram.of(0)
    return 1 - min(dataset.cache_num, room // max(size, 1)) / len(dataset)


def require_gain(source: Source, dataset: CacheDataset, workers: int, collate: Callable[[Any], Any] | None) -> None:
    """`dataset` was made from `source`, and `collate` is one of the user's own. Raises KeepWorkers."""
    if not len(dataset):
        return
    split = dataset.cache.split
    in_head, in_tail = ([step for _, step, _ in steps if step.fallback] for steps in (split.head, split.tail))
    uncached = _uncached_share(dataset) if in_head else 0
    repeated = in_head * (uncached > 0) + in_tail
    if not (repeated or collate):
        return
    fallbacks = dataset.plan.fallbacks
    if len(repeated) == len(split.steps) and (uncached == 1 or not in_head) and repeated and not source.filled:
        raise KeepWorkers(f"all of its steps run in Python, from {repeated[0].name} on{_fix(repeated[0])}", fallbacks)

    def weight(step: Any) -> float:
        """Those of the head run one at a time too, but ahead of the loop, and only for what is not cached."""
        in_loop, ahead = (
            adapters.holds_any([getattr(s, "function", s) for s in steps], step) for steps in (in_tail, in_head)
        )
        return _IN_THE_LOOP if in_loop or step is collate else uncached * ahead

    if workers and workers * weighted_share(source, weight, collate) > 1:
        names = ", ".join(dict.fromkeys([step.name for step in repeated] + ["collate_fn"] * (collate is not None)))
        raise KeepWorkers(f"its workers run {names} faster{_fix(repeated[0]) if repeated else ''}", fallbacks)


def _fix(step: Any) -> str:
    if step.is_cacheable or not adapters.may_be_deterministic(step):
        return ""
    return f". If {step.name} always gives the same result, wrap it in gpuload.deterministic"
