"""Datasets: a list of samples and a recipe, over one cache. The classes differ only in their presets."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from gpuload.backend import DeviceLike, check_device
from gpuload.cache.cache import Cache
from gpuload.cache.disk.store import FileStore, Store
from gpuload.core.dtypes import as_dtype
from gpuload.core.errors import DataError
from gpuload.core.options import Options
from gpuload.core.sizes import Budget, Size
from gpuload.interop.adapters import adopt
from gpuload.interop.watch import ArgumentWatch, Snapshot
from gpuload.io.tables import is_data_frame, rows_of
from gpuload.loader.indexing import CachedItems
from gpuload.plan import Split
from gpuload.plan.report import Plan
from gpuload.transforms.arguments import is_number, option, require, whole_numbers
from gpuload.transforms.compose import Callables, Compose

OnError = Literal["raise", "skip"]
Folder = str | os.PathLike[str]


def _split(transform: Callables, data: Sequence[Any]) -> Split:
    recipe = adopt(transform, data)
    return Split.of(recipe if type(recipe) is Compose else Compose(recipe, lazy=None))


def _samples_in(data: Any) -> Sequence[Any]:
    """The list itself, or a dict for each row of a DataFrame."""
    if is_data_frame(data):
        return rows_of(data)
    if isinstance(data, str | bytes | dict) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise TypeError(f"data must be a list of samples, got {type(data).__name__}. gpuload.datalist makes one.")
    samples: Sequence[Any] = data
    return samples


def _snapshot(data: Sequence[Any]) -> Sequence[Any]:
    """So that a list which the user goes on changing cannot part the cache from its samples."""
    return [dict(item) if type(item) is dict else item for item in data] if isinstance(data, list) else data


class Dataset(CachedItems):
    """Caches nothing: the loader's threads build every sample again, ahead of the loop.

    `device` is where the kernels run and the results arrive; by default torch's current GPU at first use, or the CPU.
    With `on_error="skip"`, a sample with a DataError is listed in `skipped`, and the loader puts another in its place.
    """

    # The options that a subclass adds. It sets them before it calls this constructor.
    _presets: Mapping[str, Any] = {}

    def __init__(
        self,
        data: Sequence[Any],
        transform: Callables = None,
        *,
        device: DeviceLike = None,
        on_error: OnError = "raise",
    ) -> None:
        data = _samples_in(data)
        check_device(device)
        self._data = data
        skips_errors = option("on_error", on_error, ("raise", "skip")) == "skip"
        options = Options(device, capacity=self._capacity(), skips_errors=skips_errors, **self._presets)
        super().__init__(Cache(_snapshot(data), _split(transform, data), options), transform)
        self._watch()

    def _watch(self) -> None:
        # A copy of the list is made only for a plain one, and its arrays are cached as they were.
        self._watches = (
            Snapshot([], True, [self._data] * isinstance(self._data, list)),
            ArgumentWatch([self._transform], [self.cache.split]),
        )

    def follow_changes(self) -> None:
        has_same_items, has_new_recipe = self._watches[0].holds(), self._watches[1].has_changed()
        if has_new_recipe:
            self.transform = self._transform
        if not has_same_items:
            self.set_data(self._data)
        self.cache.follow_functions()

    def _capacity(self) -> int:
        return 0

    @property
    def data(self) -> Sequence[Any]:
        return self._data

    @data.setter
    def data(self, data: Sequence[Any]) -> None:
        self.set_data(data)

    def set_data(self, data: Sequence[Any]) -> None:
        """Swaps the list, from the next epoch on. Samples that are in both lists stay cached."""
        data = _samples_in(data)
        self._data = data
        self.cache.replace(_snapshot(data), capacity=self._capacity())
        self._watch()

    @property
    def transform(self) -> Any:
        return self._transform

    @transform.setter
    def transform(self, transform: Callables) -> None:
        self._transform = transform
        self.cache.replace(self.cache.data, _split(transform, self.cache.data))
        self._watch()

    @property
    def plan(self) -> Plan:
        self.cache.follow_functions()
        return Plan(self.cache.split, partial(self.cache.dry_run, self.cache.split, meta=False))

    @property
    def skipped(self) -> dict[int, DataError]:
        return self.cache.skipped


class CacheDataset(Dataset):
    """Keeps the head's results in VRAM up to `vram_budget`, then in pinned host memory up to `host_budget`.

    Only the first min(cache_num, len * cache_rate) samples are kept in memory. With a `cache_dir`, all are kept on disk
    too, for this run and the next; without one, the rest are built again as they are needed.
    `num_workers` threads fill the cache when a loader first needs it, or sample by sample with `runtime_cache`.
    Batches are always contiguous copies, which satisfies any `copy_cache` and `as_contiguous`.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Callables = None,
        cache_num: int = sys.maxsize,
        cache_rate: float = 1.0,
        num_workers: int | None = None,
        progress: bool = True,
        copy_cache: bool = True,
        as_contiguous: bool = True,
        hash_as_key: bool = False,
        hash_func: Callable[..., bytes] | None = None,
        runtime_cache: bool | str = False,
        *,
        vram_budget: Size | None = None,
        host_budget: Size | None = None,
        cache_dir: Folder | None = None,
        disk_budget: Size | None = None,
        cache_dtype: Any = None,
        device: DeviceLike = None,
        on_error: OnError = "raise",
    ) -> None:
        whole_numbers("cache_num", cache_num, least=0)
        whole_numbers("num_workers", num_workers, least=0, optional=True)
        require(
            is_number(cache_rate) and 0 <= cache_rate <= 1, f"cache_rate must be between 0 and 1, got {cache_rate!r}"
        )
        require(not hash_as_key and hash_func is None, "hash_as_key and hash_func are not supported: leave them out")
        require(
            runtime_cache in (False, True, "threads"),
            f"runtime_cache must be False, True or 'threads': {runtime_cache!r}",
        )
        require(cache_dtype is None or as_dtype(cache_dtype) == torch.float16, "cache_dtype must be None or 'float16'")
        self._cache_num, self.cache_rate = int(cache_num), cache_rate
        require(cache_dir is not None or disk_budget is None, "disk_budget needs a cache_dir")
        self.cache_dir = None if cache_dir is None else Path(cache_dir).expanduser().resolve()
        budgets = {"vram": vram_budget, "host": host_budget, "disk": disk_budget}
        self._presets = {
            **{
                tier: Budget.parse(size, f"{tier}_budget", tier == "vram")
                for tier, size in budgets.items()
                if size is not None
            },
            "store": None if self.cache_dir is None else self._store(self.cache_dir),
            "fills_first": not runtime_cache,
            "workers": None if num_workers is None else max(1, num_workers),
            "progress": progress,
            "as_float16": cache_dtype is not None,
        }
        super().__init__(data, transform, device=device, on_error=on_error)

    def _store(self, folder: Path) -> Callable[[], Store]:
        """Returns what opens the disk tier, at the cache's first use."""
        return partial(FileStore, folder)

    def _capacity(self) -> int:
        return min(self._cache_num, int(len(self._data) * self.cache_rate))

    @property
    def cache_num(self) -> int:
        return self.cache.options.capacity
