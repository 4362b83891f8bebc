"""A dataset's cache, as users see and steer it."""

from __future__ import annotations

import dataclasses
import warnings
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpuload.cache.builder import Builder, missing_files, missing_files_error
from gpuload.cache.engine import Engine, setting_for
from gpuload.cache.entries import Tier
from gpuload.cache.options import Options
from gpuload.core.errors import DataError
from gpuload.core.sizes import Budget, Size, format_size
from gpuload.core.text import table
from gpuload.plan import Split
from gpuload.plan.report import DryRun
from gpuload.primitives.output import Output
from gpuload.primitives.program import NeedsReadBack, Note

_UNCHANGED: Any = object()


@dataclass(frozen=True)
class CacheStats:
    """Bytes, samples and hits for each tier. `misses` counts samples that a batch had to have built.

    `decoded` is how many samples were built from their source files so far. `working_bytes` is the most memory that
    was set aside for building at one time, apart from the budgets. The disk's figures cover the samples of this list
    that have been looked up so far.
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

    def __str__(self) -> str:
        rows = [["tier", "samples", "size", "budget", "hits"]]
        for tier in ("vram", "host", "disk"):
            items, size, hits = (getattr(self, f"{tier}_{what}") for what in ("items", "bytes", "hits"))
            budget = "" if tier == "disk" else format_size(getattr(self, f"{tier}_budget"))
            rows.append([tier, str(items), format_size(size), budget, str(hits)])
        counts = f"{self.samples} samples, {self.decoded} decoded, {self.misses} misses"
        return f"{table(rows)}\n{counts}, {format_size(self.working_bytes)} of working memory"


class Cache:
    """Nothing is chosen or allocated until `engine` is first asked for."""

    def __init__(self, data: Sequence[Any], split: Split, options: Options) -> None:
        self.data, self.split, self.options = data, split, options
        self._engine: Engine | None = None

    @property
    def engine(self) -> Engine:
        if torch.utils.data.get_worker_info() is not None and self._is_on_gpu():
            raise RuntimeError(
                "A gpuload dataset cannot use the GPU inside the worker processes of torch's DataLoader. "
                'Use gpuload.DataLoader, which needs no workers, or build the dataset with device="cpu".'
            )
        if self._engine is None:
            self._engine = Engine(self.data, self.split, self.options)
        return self._engine

    def _is_on_gpu(self) -> bool:
        """Without touching CUDA, which a forked process cannot."""
        device = self.options.device if self._engine is None else self._engine.device
        if device is None:
            return torch.cuda.device_count() > 0
        return bool(getattr(device, "is_gpu", str(device).partition(":")[0] != "cpu"))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None}

    @property
    def skipped(self) -> dict[int, DataError]:
        """With `on_error="skip"`, the index and the fault of each bad sample found so far."""
        return {} if self._engine is None else dict(sorted(self._engine.skipped.items()))

    def fill(self) -> None:
        """Builds samples now, until all are cached or the budgets are full."""
        self.engine.fill(np.arange(len(self.data)), thorough=True)

    def set_budget(self, vram: Size | None = _UNCHANGED, host: Size | None = _UNCHANGED) -> None:
        """Moves samples between tiers at once; the batches stay the same. None is the default budget."""
        given = {Tier.VRAM: ("vram", vram), Tier.HOST: ("host", host)}
        budgets = {
            tier: None if size is None else Budget.parse(size, name)
            for tier, (name, size) in given.items()
            if size is not _UNCHANGED
        }
        if len(self.data) and not self.options.capacity and any(b and b.amount for b in budgets.values()):
            cause = "it is a plain Dataset, or its cache_rate or cache_num is 0"
            warnings.warn(f"This dataset keeps no sample in memory, whatever the budget: {cause}.", stacklevel=2)
        for tier, budget in budgets.items():
            setattr(self.options, given[tier][0], budget)
        if self._engine is not None:
            self._engine.resident.set_budgets(budgets)

    def clear(self) -> None:
        """Frees the memory. The next use starts afresh."""
        if self._engine is not None:
            self._engine.flush()
            deque(self._engine.resident.drain(), maxlen=0)
            self._engine = None

    def replace(self, data: Sequence[Any], split: Split | None = None) -> None:
        """Under the same recipe, samples that are in both lists stay cached."""
        if split is not None:
            self.clear()
        self.data, self.split, old = data, split or self.split, self._engine
        if old is not None:
            old.flush()
            self._engine = Engine(data, self.split, dataclasses.replace(self.options, device=old.device))
            self._engine.take_over(old)

    def stats(self) -> CacheStats:
        engine = self._engine
        if engine is None:
            return CacheStats(len(self.data))
        resident = engine.resident
        items = np.bincount(resident.directory.tiers, minlength=len(Tier)).tolist()
        vram, host = resident.allowances
        engine.flush()
        on_disk = np.zeros((2, 0)) if engine.shelf is None else engine.shelf.disk.sizes
        return CacheStats(
            samples=len(self.data),
            vram_bytes=resident.held[Tier.VRAM],
            host_bytes=resident.held[Tier.HOST],
            vram_items=items[Tier.VRAM],
            host_items=items[Tier.HOST],
            vram_hits=engine.hits[Tier.VRAM],
            host_hits=engine.hits[Tier.HOST],
            disk_hits=engine.hits[Tier.DISK] + engine.hits[Tier.READ],
            disk_bytes=int(on_disk.sum()),
            disk_items=int(np.count_nonzero(on_disk[0])),
            misses=engine.hits[Tier.FRESH],
            decoded=engine.decoded,
            vram_budget=vram.limit,
            host_budget=host.limit,
            working_bytes=engine.head.working_bytes,
        )

    def _summary(self, on_gpu: bool) -> str:
        options = self.options
        disk = "" if options.store is None else f"disk ({options.store().folder})"
        if not options.capacity:
            return disk or "none, so the head runs again for every batch, ahead of the loop"
        defaults = ("half of what the model leaves" if on_gpu else "0 B", "half of the free RAM")
        vram, host = (
            default if budget is None else f"{budget.amount:.0%}" if budget.is_share else format_size(budget.amount)
            for budget, default in zip((options.vram, options.host), defaults, strict=True)
        )
        share = "" if options.capacity >= len(self.data) else f"the first {options.capacity} samples, in "
        return f"{share}vram ({vram}), then host ({host}), then {disk or 'recomputed'}"

    def dry_run(self, meta: bool) -> DryRun:
        """Takes one sample through the recipe. Leaves no trace in the cache, and does not yet choose its device."""
        setting = setting_for(self.data, self.split, self.options) if self._engine is None else self._engine.setting
        head = Builder(self.data, self.split, setting, self.options.as_float16)
        head_notes: list[Note] = []
        tail_notes: list[Note] = []
        reads_back, launches = True, 0
        for sample in range(len(self.data)):
            try:
                if missing_files(self.data, np.array([sample]), self.split) and not self.options.skips_errors:
                    raise missing_files_error(missing_files(self.data, np.arange(len(self.data)), self.split))
                [entries] = head.run(*head.decode([sample]), notes=head_notes)
                head.check(entries, np.array([sample]))
            except DataError:
                if not self.options.skips_errors:
                    raise
                head_notes.clear()
                continue
            with suppress(NeedsReadBack):
                trace = head.dry_run(entries, np.array([sample]), tail_notes, meta or bool(self.split.rest))
                reads_back, launches = False, Output(trace).program.launches
            break
        device = setting.device
        return DryRun(
            device.is_gpu, str(device), head_notes, self._summary(device.is_gpu), tail_notes, reads_back, launches
        )
