"""`cache=True`: what a dataset of the user's own gives, read by its workers, as the data list of a cache."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from gpuload.cache.filling import fill
from gpuload.interop.adapters import as_input
from gpuload.loader.fused import FusedCursor, FusedFetcher
from gpuload.loader.order import Pass
from gpuload.loader.passthrough import variant_of
from gpuload.primitives.items import detached


class Items(Sequence[Any]):
    """Reads through the loader's workers what it was told to expect, and anything else here, one item at a time."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._lock = threading.Lock()
        self._expected: set[int] = set()
        self._coming: Iterator[tuple[int, Any]] = iter(())
        self._arrived: dict[int, Any] = {}

    def __reduce__(self) -> Any:
        return Items, (self._dataset,)

    def __len__(self) -> int:
        return len(self._dataset)

    def expect(self, indices: list[int], loader: Any) -> None:
        """Starts the workers, on the caller's thread: forking from one that fills the cache would not be safe."""
        coming: Any = ()
        if indices:
            reading = {"dataset": self._dataset, "batch_sampler": [[index] for index in indices], "collate_fn": list}
            coming = iter(variant_of(loader, in_order=True, pin_memory=False, persistent_workers=False, **reading))
        with self._lock:
            self._expected, self._arrived = set(indices), {}
            self._coming = zip(indices, chain.from_iterable(coming), strict=False)

    def __getitem__(self, index: Any) -> Any:
        with self._lock:
            try:
                while index in self._expected:
                    arrived, self._arrived[arrived] = next(self._coming)
                    self._expected.remove(arrived)
            except Exception:  # Reading here raises it again, for the item that is to blame.
                self._expected = set()
            # It is copied, since a dataset may reuse its buffer, and a worker's tensor holds a file open.
            item = detached(self._arrived.pop(index) if index in self._arrived else self._dataset[index])
        return as_input(item)


class ItemsFetcher(FusedFetcher):
    """Has the original's workers read the items that a pass will need and that are not cached."""

    uses_torch_loader = True

    def open(self, run: Pass, first: int, loader: Any) -> FusedCursor:
        cursor, items, schedule = super().open(run, first, loader), self.cache.data, run.schedule
        assert isinstance(items, Items)
        tiers, wanted = self.cache.tiers, schedule.samples
        if not loader.num_workers or first == run.end or tiers.holds(wanted).all():
            return cursor
        if schedule.lookahead is None:
            span = schedule.span(first, 4 * len(wanted))  # A sampler may give a sample several times.
            wanted = (span if run.end is None else span.part(0, min(span.batches, run.end - first))).samples
        else:  # What the sampler will ask for is not known, so the cache is filled first.
            wanted = wanted[~tiers.offered[wanted]]
        items.expect(list(dict.fromkeys(wanted[~tiers.holds(wanted)].tolist())), loader)
        cursor.on_close = lambda: items.expect([], loader)
        if schedule.lookahead is not None:
            fill(tiers, wanted)
            cursor.close()
        return cursor
