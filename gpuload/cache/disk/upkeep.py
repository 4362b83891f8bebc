"""Looking through a cache folder from outside a training run."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpuload.cache.disk import blob
from gpuload.cache.disk.hashes import hash_files
from gpuload.cache.disk.lmdb_store import SUFFIX, LmdbStore
from gpuload.cache.disk.store import FileStore, Listed, Store, formats_in
from gpuload.cache.identity import file_state
from gpuload.core.errors import DataError


class Surveyed(NamedTuple):
    """One entry. It has a `fault` if it is damaged, and is `stale` if a file that it was made from has other bytes."""

    store: Store
    key: str
    nbytes: int
    fault: str | None = None
    recipe: str = ""
    steps: str = ""
    source: str = ""
    written: float = 0
    is_index: bool = False
    is_stale: bool = False


def stores_in(folder: Path) -> list[Store]:
    if not folder.is_dir() or not formats_in(folder):
        raise DataError("this is not a gpuload cache folder" if folder.is_dir() else "there is no such folder", folder)
    databases = [path for path in sorted(folder.glob(f"*{SUFFIX}")) if not path.is_symlink()]
    return [FileStore(folder), *(LmdbStore(folder, path.name.removesuffix(SUFFIX)) for path in databases)]


def survey(folder: Path, reads_voxels: bool) -> Iterator[Surveyed]:
    for store in stores_in(folder):
        for entry in store.listed():
            yield _surveyed(store, entry, reads_voxels)


def _is_stale(files: list[tuple[Any, ...]], source_hash: str | None) -> bool:
    """A path that has vanished says nothing, since the same bytes may turn up elsewhere. Format 1 has no hash."""
    now = [file_state(str(path)) for path, *_ in files]
    if now == files or any(size < 0 for _, size, *_ in now):
        return False
    try:
        return source_hash is None or hash_files([path for path, *_ in now]) != source_hash
    except OSError:
        return False


def _surveyed(store: Store, entry: Listed, reads_voxels: bool) -> Surveyed:
    with store.reading(entry.key) as reading:
        if reading is None:
            raise DataError(f"the entry {entry.key} cannot be read. Is it another user's?", store.folder)
        try:
            if reads_voxels and reading.expect:
                reading.expect(0, len(reading.data))
            cpu = torch.device("cpu")
            header = (
                blob.verify(entry.key, reading.data) if reads_voxels else blob.read_header(entry.key, reading.data, cpu)
            )
            about, files = header.about, [tuple(state) for state in header.about["files"]]
            return Surveyed(
                store,
                entry.key,
                entry.nbytes,
                recipe=str(about["recipe"]),
                steps=" + ".join(about["steps"]),
                source=str(files[0][0]) if files else "",
                written=float(about["time"]),
                is_index=bool(about["is_index"]),
                is_stale=_is_stale(files, about.get("hash")),
            )
        except (blob.Damaged, LookupError, TypeError, ValueError) as fault:
            return Surveyed(store, entry.key, entry.nbytes, fault=str(fault))
