"""The torch loader that gpuload stands in for, and what follows from its settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from gpuload.interop.adapters import adapters
from gpuload.loader.samplers import gives_numbers
from gpuload.plan.report import PassedThrough


class Original:
    """`loader` is the one that was wrapped, or the one that torch would have made of our arguments."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        kind, has_threads = type(loader), any(adapter.reads_on_threads(loader) for adapter in adapters())
        self.iterates_as_torch = (kind.__iter__ is DataLoader.__iter__ or has_threads) and all(
            getattr(kind, name) is getattr(DataLoader, name) for name in ("__len__", "_get_iterator")
        )
        self.takes_order = self.iterates_as_torch and not isinstance(loader.dataset, IterableDataset)
        self.is_batched = loader.batch_sampler is not None
        self.has_workers = bool(loader.num_workers) or has_threads
        # Worker processes get copies of the dataset, so they see no change that is made after they have started.
        self.forks = bool(loader.num_workers) and not getattr(loader, "use_thread_workers", False)

    @property
    def may_read_lists(self) -> bool:
        """Whether the dataset may be asked for a whole list of indices as one item."""
        return self.takes_order and not self.is_batched and not gives_numbers(self.loader.sampler)

    @property
    def reads_lists(self) -> bool:
        return self.may_read_lists and isinstance(self.loader.sampler, BatchSampler | list | tuple)

    def passed_through(self, reason: str, advice: str = "", fallbacks: Sequence[str] = ()) -> PassedThrough:
        return PassedThrough(type(self.loader.dataset).__name__, self.loader.num_workers, reason, advice, fallbacks)
