"""Datasets that keep the head's results on disk from run to run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpuload.cache.disk.lmdb_store import LmdbStore, import_lmdb
from gpuload.cache.disk.store import Store
from gpuload.datasets.dataset import CacheDataset, Folder
from gpuload.transforms.arguments import require
from gpuload.transforms.compose import Callables

_LMDB_OPTIONS = ("map_size", "max_readers", "readahead", "sync", "metasync", "meminit", "mode")


def _refuse_pickling_options(options: dict[str, Any]) -> None:
    """MONAI's arguments for how entries are named and pickled."""
    theirs = {
        "hash_func",
        "pickle_module",
        "pickle_protocol",
        "hash_transform",
        "reset_ops_id",
        "track_meta",
        "weights_only",
    }
    given = sorted(theirs & options.keys())
    require(
        not given, f"{', '.join(given)}: not supported. Entries hold no pickle, and their keys always cover the recipe."
    )


class PersistentDataset(CacheDataset):
    """A CacheDataset over `cache_dir` that builds each sample when it is first needed. It takes the same options.

    Memory still sits on top of the disk, within the budgets. A `cache_dir` of None keeps samples in memory alone.
    """

    def __init__(self, data: Sequence[Any], transform: Callables, cache_dir: Folder | None, **options: Any) -> None:
        _refuse_pickling_options(options)
        options.setdefault("runtime_cache", True)
        super().__init__(data, transform, cache_dir=cache_dir, **options)


class LMDBDataset(CacheDataset):
    """A CacheDataset whose disk tier is the one LMDB file `db_name` in `cache_dir`, for many small samples.

    The file grows by itself. `lmdb_kwargs` tune `lmdb.open`.
    """

    def __init__(
        self,
        data: Sequence[Any],
        transform: Callables,
        cache_dir: Folder = "cache",
        *,
        db_name: str = "samples",
        lmdb_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        _refuse_pickling_options(options)
        require(cache_dir is not None, "LMDBDataset needs a cache_dir")
        require(db_name and "/" not in db_name, f"db_name must be a plain file name, got {db_name!r}")
        require(set(lmdb_kwargs or ()) <= set(_LMDB_OPTIONS), f"lmdb_kwargs supports {', '.join(_LMDB_OPTIONS)}")
        import_lmdb()
        self._database = db_name, lmdb_kwargs
        super().__init__(data, transform, cache_dir=cache_dir, **options)

    def _store(self, folder: Path) -> Callable[[], Store]:
        return partial(LmdbStore, folder, *self._database)
