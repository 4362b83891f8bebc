"""A dataset's cache, as users see and steer it."""

from __future__ import annotations

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.cache.budgets import DEFAULT_VRAM, host_budget, vram_budget
from gpuload.cache.builder import Builder, missing_files, missing_files_error
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.filling import fill
from gpuload.cache.fusing import fused_split
from gpuload.cache.identity import Identifier
from gpuload.cache.packing_rule import packed_if_smaller, room_for_plain
from gpuload.cache.shared_rows import SharedRows
from gpuload.cache.tiers import Tiers, is_tolerated, setting_for
from gpuload.core.errors import DataError
from gpuload.core.options import Options
from gpuload.core.sizes import Budget, Size, format_size
from gpuload.core.text import table
from gpuload.plan import Split
from gpuload.plan.report import DryRun
from gpuload.primitives.output import Output
from gpuload.primitives.program import NeedsReadBack, Note
from gpuload.primitives.steps import StepChanged

T = TypeVar("T")

_UNCHANGED: Any = object()


@dataclass(frozen=True)
class CacheStats:
    """Bytes, samples and hits for each tier. `misses` counts samples that a batch had to have built.

    `decoded` is how many samples were built from their source files so far. `working_bytes` is the most memory that
    was set aside for building at one time, apart from the budgets. The disk's figures cover the samples of this list
    that have been looked up so far. `packed_items` of the samples in memory are packed, and `plain_bytes` is what the
    images of all in memory would take if none were.
    """

    samples: int = 0
    vram_bytes: int = 0
    host_bytes: int = 0
    disk_bytes: int = 0
    vram_items: int = 0
    host_items: int = 0
    disk_items: int = 0
    vram_hits: int = 0
    host_hits: int = 0
    disk_hits: int = 0
    misses: int = 0
    decoded: int = 0
    vram_budget: int = 0
    host_budget: int = 0
    working_bytes: int = 0
    packed_items: int = 0
    plain_bytes: int = 0

    def __str__(self) -> str:
        rows = [["tier", "samples", "size", "budget", "hits"]]
        for tier in ("vram", "host", "disk"):
            items, size, hits = (getattr(self, f"{tier}_{what}") for what in ("items", "bytes", "hits"))
            budget = "" if tier == "disk" else format_size(getattr(self, f"{tier}_budget"))
            rows.append([tier, str(items), format_size(size), budget, str(hits)])
        counts = f"{self.samples} samples, {self.decoded} decoded, {self.misses} misses"
        lines = [table(rows), f"{counts}, {format_size(self.working_bytes)} of working memory"]
        if self.packed_items:
            lines.append(f"{self.packed_items} are packed; all plain would take {format_size(self.plain_bytes)}")
        return "\n".join(lines)


def share_of(budget: Budget | None, share: float) -> Budget | None:
    """The part of a budget that goes to a part of a dataset. All caches share an automatic one anyway."""
    return budget if budget is None or budget.is_auto else dataclasses.replace(budget, amount=budget.amount * share)


def _described(budget: Budget, on_gpu: bool) -> str:
    if budget.is_auto:
        automatic = "up to 5% of the card" if budget == DEFAULT_VRAM else "half of what the model leaves"
        return automatic if on_gpu else "0 B"
    return f"{budget.amount:.0%}" if budget.is_share else format_size(budget.amount)


class Cache:
    """Holds the results of a recipe's head. Nothing is chosen or allocated until its `tiers` are first asked for.

    The cache of a ConcatDataset whose parts have different recipes holds nothing itself, and acts on its `parts`.
    """

    def __init__(self, data: Sequence[Any], split: Split, options: Options, parts: Sequence[Cache] = ()) -> None:
        self.data, self.split, self.options, self._parts = data, split, options, parts
        self._tiers: Tiers | None = None

    @property
    def parts(self) -> Sequence[Cache]:
        return self._parts or [self]

    @property
    def tiers(self) -> Tiers:
        if torch.utils.data.get_worker_info() is not None and self._is_on_gpu():
            raise RuntimeError(
                "A gpuload dataset cannot use the GPU inside the worker processes of torch's DataLoader. "
                'Use gpuload.DataLoader, which needs no workers, or build the dataset with device="cpu".'
            )
        if self._tiers is None:
            self._tiers = Tiers(self.data, self.split, self.options)
        return self._tiers

    def _is_on_gpu(self) -> bool:
        """Answers without touching CUDA, which a forked process cannot."""
        device = self.options.device if self._tiers is None else self._tiers.device
        if device is None:
            return torch.cuda.device_count() > 0
        return bool(getattr(device, "is_gpu", str(device).partition(":")[0] != "cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tiers": None, "split": self.split.unfused()}

    def follow_functions(self) -> None:
        """Fuses the user's functions at first use, and cuts the recipe again when one of them has changed."""
        # A worker process would read them anew in every epoch.
        if self.split.has_unread_functions and torch.utils.data.get_worker_info() is None:
            self.take_split(fused_split(self.split, self.data, self.options))
        if self.split.functions is not None:
            self.split.functions.data = self.data
            self.split.state()
            self.take_split(self.split.recut())

    def take_split(self, split: Split) -> None:
        """Takes another cut of the same recipe. What is cached stays, if that has the same head."""
        if split is not self.split and not split.caches_like(self.split):
            self.clear()
        self.split = split

    def settled(self, work: Callable[[], T]) -> T:
        """Does `work` on the recipe as it stands, and again whenever a step turns out to need another look."""
        while True:
            self.follow_functions()
            try:
                return work()
            except StepChanged as change:
                change.settle()

    @property
    def skipped(self) -> dict[int, DataError]:
        """With `on_error="skip"`, the index and the error of each bad sample found so far."""
        return {} if self._tiers is None else dict(sorted(self._tiers.skipped.items()))

    def fill(self) -> None:
        """Builds samples now, until all are cached or the budgets are full."""
        for part in self.parts:
            part.settled(lambda part=part: fill(part.tiers, np.arange(len(part.data)), thorough=True))  # type: ignore[misc]

    def set_budget(self, vram: Size | None = _UNCHANGED, host: Size | None = _UNCHANGED) -> None:
        """Moves samples between tiers at once; the batches stay the same. None is the default budget."""
        given = {name: size for name, size in (("vram", vram), ("host", host)) if size is not _UNCHANGED}
        budgets = {
            name: None if size is None else Budget.parse(size, name, may_be_auto=name == "vram")
            for name, size in given.items()
        }
        total = sum(len(part.data) for part in self.parts)
        for part in self.parts:
            share = len(part.data) / total if total else 1
            part._set_budgets({name: share_of(budget, share) for name, budget in budgets.items()})

    def _set_budgets(self, budgets: dict[str, Any]) -> None:
        if len(self.data) and not self.options.capacity and any(b and b.amount for b in budgets.values()):
            cause = "it is a plain Dataset, or its cache_rate or cache_num is 0"
            warnings.warn(f"This dataset keeps no sample in memory, whatever the budget: {cause}.", stacklevel=3)
        self.options = dataclasses.replace(self.options, **budgets)
        if self._tiers is not None:
            self._tiers.memory.set_budgets({Tier[name.upper()]: budget for name, budget in budgets.items()})

    def clear(self) -> None:
        """Frees the memory. The next use starts afresh."""
        for part in self.parts:
            if part._tiers is not None:
                part._tiers.flush()
                deque(part._tiers.memory.drain(), maxlen=0)
                part._tiers = None

    def replace(self, data: Sequence[Any], split: Split | None = None, capacity: int | None = None) -> None:
        """Takes another list or recipe. Under the same recipe, samples whose files are unchanged stay cached."""
        if split is not None:
            self.clear()
        if capacity is not None:
            self.options = dataclasses.replace(self.options, capacity=capacity)
        self.data, self.split, old = data, split or self.split, self._tiers
        if old is not None:
            old.flush()
            self._tiers = Tiers(data, self.split, dataclasses.replace(self.options, device=old.device))
            self._tiers.take_over(old)

    def stats(self) -> CacheStats:
        each = [dataclasses.astuple(part._own_stats()) for part in self.parts]
        return CacheStats(*map(sum, zip(*each, strict=True)))

    def _own_stats(self) -> CacheStats:
        tiers = self._tiers
        if tiers is None:
            return CacheStats(len(self.data))
        memory = tiers.memory
        items = np.bincount(memory.directory.tiers[tiers.rows.owners], minlength=len(Tier)).tolist()
        vram, host = memory.tiers.budgets
        tiers.flush()
        on_disk = np.zeros((2, len(self.data))) if tiers.disk_cache is None else tiers.disk_cache.disk.sizes
        return CacheStats(
            samples=len(self.data),
            vram_bytes=memory.tiers.held[Tier.VRAM],
            host_bytes=memory.tiers.held[Tier.HOST],
            vram_items=items[Tier.VRAM],
            host_items=items[Tier.HOST],
            vram_hits=tiers.hits[Tier.VRAM],
            host_hits=tiers.hits[Tier.HOST],
            disk_hits=tiers.hits[Tier.DISK] + tiers.hits[Tier.READ],
            disk_bytes=int(on_disk.sum()),
            disk_items=int(np.count_nonzero(on_disk[0, tiers.rows.owners])),
            misses=tiers.hits[Tier.FRESH],
            decoded=tiers.decoded + (0 if tiers.disk_cache is None else tiers.disk_cache.revalidated),
            vram_budget=vram.limit,
            host_budget=host.limit,
            working_bytes=tiers.builder.working_bytes,
            packed_items=int(memory.directory.is_packed[tiers.rows.owners].sum()),
            plain_bytes=int(memory.packing.plain_bytes[memory.directory.tiers != Tier.NOWHERE].sum()),
        )

    def _summary(self, on_gpu: bool) -> str:
        options = self.options
        disk = "" if options.store is None else f"disk ({options.store().folder})"
        if not options.capacity:
            return disk or "none, so the head runs again for every batch, ahead of the loop"
        vram = _described(options.vram or DEFAULT_VRAM, on_gpu)
        host = "half of the free RAM" if options.host is None else _described(options.host, on_gpu)
        share = "" if options.capacity >= len(self.data) else f"the first {options.capacity} samples, in "
        return f"{share}vram ({vram}), then host ({host}), then {disk or 'recomputed'}"

    def _sizes(self, entries: Entries, identify: Identifier, device: Device) -> str:
        """What the samples would take in memory if all were like the one in `entries`."""
        count = int(SharedRows(self.data, identify).distinct.searchsorted(self.options.capacity))
        if not count or not (plain := int(entries.slabs[0].bounds[-1])):
            return ""
        room = room_for_plain(device, (vram_budget(self.options.vram, device), host_budget(self.options.host)))
        is_packed = self._tiers.memory.packs if self._tiers and self._tiers.decoded else plain * count > room
        size = int(packed_if_smaller(entries, device).slabs[0].bounds[-1]) if is_packed else plain
        form = f" packed ({format_size(plain)} plain)" if size < plain else ""
        return f"\nsize: a sample takes {format_size(size)}{form}, and {count} like it {format_size(size * count)}"

    def dry_run(self, split: Split, meta: bool) -> DryRun:
        """Takes one sample through `split`. That leaves no trace in the cache, and does not yet choose its device."""
        while True:
            try:
                return self._dry_run(split.recut(), meta)
            except StepChanged as change:
                change.settle()

    def _dry_run(self, split: Split, meta: bool) -> DryRun:
        setting = setting_for(self.data, split, self.options) if self._tiers is None else self._tiers.setting
        builder = Builder(self.data, split, setting, self.options)
        head_notes: list[Note] = []
        tail_notes: list[Note] = []
        reads_back, launches, sizes = True, 0, ""
        for sample in range(len(self.data)):
            try:
                if missing_files(self.data, np.array([sample]), split) and not self.options.skips_errors:
                    raise missing_files_error(missing_files(self.data, np.arange(len(self.data)), split))
                [entries] = builder.run(*builder.decode([sample]), notes=head_notes)
                builder.check(entries, np.array([sample]))
            except DataError as error:
                if not is_tolerated(error, self.options):
                    raise
                head_notes.clear()
                continue
            sizes = self._sizes(entries, Identifier(split.head, split.indexers, None), setting.device)
            with suppress(NeedsReadBack):
                trace = builder.dry_run(entries, np.array([sample]), tail_notes, meta or bool(split.rest))
                reads_back, launches = False, Output(trace).program.launches
            break
        device = setting.device
        return DryRun(
            device.is_gpu,
            str(device),
            head_notes,
            self._summary(device.is_gpu) + sizes,
            tail_notes,
            reads_back,
            launches,
        )
