"""Moves samples between the disk tier and the rest of the cache."""

from __future__ import annotations

import logging
import shutil
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gpuload.cache.builder import SLAB_BYTES, Builder
from gpuload.cache.disk.blob import Damaged
from gpuload.cache.disk.images import is_all_packed, read_slab
from gpuload.cache.disk.keys import Recipe
from gpuload.cache.disk.tier import DiskTier
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.fingerprint import digest
from gpuload.cache.identity import Identifier
from gpuload.cache.memory_cache import MemoryCache
from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DataError
from gpuload.core.options import Options
from gpuload.core.own_code import inside_own_code
from gpuload.primitives.items import unpacked
from gpuload.primitives.output import samples_of
from gpuload.primitives.steps import grouped
from gpuload.primitives.structs import Array, Mask

log = logging.getLogger("gpuload")

# Samples and their entries, in any order.
Found = list[tuple[Array, Entries]]

# Of the largest value: what a GPU and a CPU may differ by.
_ROUNDING = 1e-5


@dataclass
class Fetched:
    """`all_kept` is whether memory had room for all; `put_off` are samples that someone else is building."""

    found: Found = field(default_factory=list)
    all_kept: bool = True
    has_built: bool = False
    put_off: list[int] = field(default_factory=list)

    def add(self, entries: Entries, is_kept: bool, samples: Array | None = None) -> None:
        self.found.append((entries.slabs[0].samples if samples is None else samples, entries))
        self.all_kept &= is_kept


def recipe_of(builder: Builder) -> Recipe:
    split, checks = builder.split, builder.check_results
    # A key that only a crop calls a label is resampled as one, so it belongs to the key of the head.
    labels = {key for key in split.label_keys if not is_label_name(key)}
    settings = labels, checks.as_float16, checks.takes_arrays
    return Recipe.of(split.head, split.indexers, settings, builder.setting.device.place)


def _slabs(sizes: Array) -> list[Array]:
    """The rows of each slab, for samples of `sizes`."""
    numbers = (sizes.cumsum() - sizes) // SLAB_BYTES
    return np.split(np.arange(len(sizes)), np.flatnonzero(np.diff(numbers)) + 1)


class DiskCache:
    """Stores what the builder has built, and brings what is stored into memory where that has room."""

    def __init__(self, builder: Builder, memory: MemoryCache, identify: Identifier, options: Options) -> None:
        assert options.store is not None
        self._builder, self._memory, store = builder, memory, options.store()
        self._needs_revalidation = identify.has_own_steps
        self._revalidating = threading.Lock()
        self._built_here = np.zeros(len(builder.data), bool)
        self.revalidated = 0  # the samples that were decoded for that
        budget = None
        if options.disk is not None:
            nearest = next(folder for folder in (store.folder, *store.folder.parents) if folder.exists())
            budget = options.disk.of(shutil.disk_usage(nearest).total)
        self.disk = DiskTier(store, budget, builder.data, identify, recipe_of(builder), builder.setting)

    def put(self, plain: Entries, claims: set[int]) -> list[Entries]:
        """Stores a slab that the head has just built, and returns it with its index."""
        samples, indexers = plain.slabs[0].samples, self._builder.split.indexers
        indexed = self._builder.copied(plain, samples, indexers) if indexers else []
        self._built_here[samples] = True
        handed_over = claims.intersection(samples.tolist())
        self.disk.save(plain, indexed, plain.structures[0].keys, handed_over)
        claims -= handed_over
        return indexed or [plain]

    def take(self, samples: list[int], fetched: Fetched) -> list[int]:
        """Reads into memory what fits there, and leaves the rest to be read crop by crop. Returns what is missing."""
        self._revalidate(samples)
        on_disk = {sample: found for sample in samples if (found := self.disk.look_up(sample))}
        missing = [sample for sample in samples if sample not in on_disk]
        kinds = [(entries.structures[0], has_index) for entries, has_index in on_disk.values()]
        for group in grouped(np.array(list(on_disk)), kinds):
            joined = Entries.joined([on_disk[sample][0] for sample in group])
            for rows in _slabs(joined.plain_bytes):
                members = group[rows]
                try:
                    self._take_slab(joined.take(rows), members, on_disk[members[0]][1], fetched)
                    continue
                except Damaged as fault:
                    self.disk.discard(fault)
                except torch.OutOfMemoryError:
                    if not self._memory.give_way():
                        raise
                missing += self.take(members.tolist(), fetched)
        return missing

    def stays_on_disk(self, samples: Array) -> Mask:
        """Which of `samples` are known to be on disk with their index, and have no room in memory."""
        footprints = self.disk.footprints[samples]
        return np.asarray((footprints > 0) & ((footprints > self._memory.room) | (samples >= self._memory.capacity)))

    def _take_slab(self, entries: Entries, samples: Array, has_index: bool, fetched: Fetched) -> None:
        builder = self._builder
        if has_index and self.stays_on_disk(samples).all():
            builder.check(entries, samples)
            return fetched.add(entries, False, samples)
        with builder.turn(int(entries.plain_bytes.sum())):
            if has_index and self._memory.packs and is_all_packed(entries):
                slabs = [read_slab(entries, samples, builder.setting.device)]
            else:
                slabs = builder.copied(entries, samples, () if has_index else builder.split.indexers)
            if not has_index:
                self.disk.save(None, slabs, entries.structures[0].keys, set())
            builder.setting.device.synchronize_stream()
            for slab in slabs:
                builder.check(slab, slab.slabs[0].samples)
                slab.tiers[:] = Tier.READ
                fetched.add(slab, self._memory.offer(slab))

    def read_whole(self, entries: Entries, samples: Array) -> None:
        """Brings the rows that are on disk to the device."""
        rows = np.flatnonzero(entries.tiers == Tier.DISK)
        for group in grouped(rows, entries.structures[rows]):
            [slab] = self._builder.copied(entries.take(group), samples[group])
            entries.put(group, slab)

    def _revalidate(self, samples: list[int]) -> None:
        """The user's own step may depend on what no key can cover, so the first entry found is built and compared."""
        for sample in samples:
            if not self._needs_revalidation:
                return
            if self._built_here[sample] or (found := self.disk.look_up(sample, with_index=False)) is None:
                continue
            if self._revalidating.acquire(blocking=not inside_own_code()):
                try:
                    self._needs_revalidation = self._needs_revalidation and not self._compare(found[0], sample)
                finally:
                    self._revalidating.release()

    def _compare(self, entries: Entries, sample: int) -> bool:
        """Outdates all entries if this one differs from a new build. Returns False if it was too damaged to tell."""
        try:
            stored = self._item(entries, sample)
            [built] = self._builder.run(*self._builder.decode([sample]), with_index=False)
        except Damaged as fault:
            self.disk.discard(fault)
            return False
        except DataError:  # it comes up again when the sample is built
            built = None
        self.revalidated += 1
        if built is None or not _alike(stored, self._item(built, sample)):
            folder = self.disk.store.folder
            log.warning("Rebuilding the cache in %s: a step of your own now gives other results", folder)
            self.disk.outdate()
        return True

    def _item(self, entries: Entries, sample: int) -> Any:
        return samples_of([self._builder.trace(entries, np.array([sample]), np.arange(1))])[0].item


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray | torch.Tensor) and type(first) is type(second):
        if (first.shape, first.dtype) != (second.shape, second.dtype):
            return False
        if str(first.dtype).removeprefix("torch.").startswith("float") and 0 not in first.shape:
            a, b = torch.as_tensor(first).cpu().double(), torch.as_tensor(second).cpu().double()
            return torch.allclose(a, b, 0, _ROUNDING * float(a.nan_to_num(0, 0, 0).abs().max()), equal_nan=True)
    (form, values), (other_form, others) = unpacked(first), unpacked(second)
    if form is None or form is not other_form:
        return digest(first) == digest(second)
    return list(values) == list(others) and all(_alike(values[key], others[key]) for key in values)
