"""Each rank's part of a dataset."""

from __future__ import annotations

import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from gpuload.cache.fingerprint import digest
from gpuload.core.options import Shard
from gpuload.core.sizes import rounded_up
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array

log = logging.getLogger("gpuload")

_PROBES = 64
_PATIENCE = 30  # seconds


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_share(samples: Array, shard: Shard) -> Array:
    """Fixed for the whole run, so that the ranks' caches add up. Unless "exact", a few repeat to even the shares."""
    if not shard:
        return samples
    rank, world = rank_and_world()
    evened = samples if shard == "exact" else np.resize(samples, rounded_up(len(samples), world))
    return evened[rank::world]


def _description(value: Any, root: str) -> Any:
    """Files count by their size and their place below `root`, since nodes may keep them in different folders."""
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        return os.path.relpath(value, root), os.path.getsize(value) * os.path.isfile(value)
    if isinstance(value, dict | list | tuple):
        return [_description(inner, root) for inner in unpacked(value)[1].values()]
    if isinstance(value, np.ndarray | torch.Tensor):
        return tuple(value.shape), value.reshape(-1)[:: max(1, math.prod(value.shape) // _PROBES)].tolist()
    return value if isinstance(value, str | int | float | np.generic) else None


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        yield os.path.abspath(value)
    elif isinstance(value, dict | list | tuple):
        for inner in unpacked(value)[1].values():
            yield from _paths_in(inner)


def list_fingerprint(dataset: Any) -> str:
    """Equal where datasets list the same samples in the same order. It looks at a few, and reads no item."""
    if isinstance(dataset, Subset):
        return digest((np.asarray(dataset.indices, np.int64), list_fingerprint(dataset.dataset)))
    if isinstance(dataset, ConcatDataset):
        return digest([list_fingerprint(part) for part in dataset.datasets])
    held = [value for name, value in getattr(dataset, "__dict__", {}).items() if name == "_data" or name[0] != "_"]
    lists = [
        v for v in (dataset, *held) if isinstance(v, list | tuple | np.ndarray) and getattr(v, "shape", None) != ()
    ]
    probes = [v[:: -(-len(v) // _PROBES)] for v in lists if 0 < len(v) == len(dataset)]
    folders = [os.path.dirname(path) for path in _paths_in([list(probe) for probe in probes])]
    described = _description([list(probe) for probe in probes], os.path.commonpath(folders) if folders else "")
    return digest((len(dataset), described))


class SameListCheck:
    """`shard` takes a share of one list. Ranks compare theirs through the process group's store, with no collective.

    The nth sharded loader of one rank is compared with the nth of another.
    """

    _numbers = itertools.count()

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._number = dataset, next(self._numbers)
        self._own: str | None = None
        self._has_passed = False
        self._publish()  # now, so that a rank which never iterates this loader keeps no other waiting

    def _publish(self) -> Any:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()) or rank_and_world()[1] == 1:
            return None
        store = torch.distributed.distributed_c10d._get_default_store()
        if self._own is None:
            self._own = f"{len(self._dataset)} {list_fingerprint(self._dataset)}"
            store.set(f"gpuload/list/{self._number}/{rank_and_world()[0]}", self._own)
        return store

    def run(self) -> None:
        if self._has_passed or (store := self._publish()) is None:
            return
        other = 0 if rank_and_world()[0] else 1
        key, deadline = f"gpuload/list/{self._number}/{other}", time.monotonic() + _PATIENCE
        while not (is_there := store.check([key])) and time.monotonic() < deadline:
            time.sleep(0.02)
        if not is_there:
            log.warning("gpuload: rank %d has not built this sharded loader, so their lists were not compared", other)
        elif (theirs := store.get(key).decode()) != self._own:
            raise ValueError(
                f"shard splits one list among the ranks, but this rank's list ({len(self._dataset)} samples) is not "
                f"that of rank {other} ({theirs.split()[0]} samples). If the lists are already split by rank, leave "
                "shard out. Otherwise give every rank the same files in the same order."
            )
        self._has_passed = True
