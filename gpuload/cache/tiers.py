"""The inside of a cache: its tiers in memory and on disk, and the way by which a sample gets into them."""

from __future__ import annotations

import copy
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from gpuload.backend import get_device
from gpuload.cache.builder import MOST_PER_SLAB, SLAB_BYTES, Builder, missing_files, missing_files_error
from gpuload.cache.disk.blob import Damaged
from gpuload.cache.disk_cache import DiskCache, Fetched, Found
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.fingerprint import Identifier, Identity
from gpuload.cache.memory_cache import MemoryCache, Watcher
from gpuload.cache.object_sizes import ValueSizes
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.memory import cores
from gpuload.core.options import Options
from gpuload.core.own_code import inside_own_code
from gpuload.core.stages import stage
from gpuload.plan import Split
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array, Mask
from gpuload.primitives.volume import Setting

log = logging.getLogger("gpuload")
T = TypeVar("T")

# How long to wait for a sample that another process is building, before building it too.
_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.01


def name_sample(data: Sequence[Any], split: Split, sample: int) -> str:
    """Names a sample by its first file, if it has one."""
    if not split.loaders and not isinstance(data, list | tuple):  # reading it again might be slow
        return f"sample {sample}"
    item = data[sample]
    texts = (os.fspath(value) for value in unpacked(item)[1].values() if isinstance(value, str | os.PathLike))
    paths = split.paths(item) or [text for text in texts if "." in text or os.sep in text]
    return paths[0] if paths else f"sample {sample}"


def setting_for(data: Sequence[Any], split: Split, options: Options) -> Setting:
    describe = partial(name_sample, data, split)
    return Setting(get_device(options.device), describe, split.label_keys, is_strict=options.is_strict)


def is_tolerated(error: DataError, options: Options) -> bool:
    """Whether the work goes on without the sample that raised `error`."""
    return options.skips_errors or not (options.is_strict or isinstance(error, DamagedFileError))


class Tiers:
    """The samples of one data list under one head, on one device. A `Cache` makes them at its first use.

    A sample in `skipped` could not be built. Asking for its entry raises its error again.
    """

    def __init__(self, data: Sequence[Any], split: Split, options: Options) -> None:
        self.data, self.split, self.options = data, split, options
        self.setting = setting_for(data, split, options)
        self.device = self.setting.device
        self.device.synchronize_and_trim()  # side streams may read tensors of the data list
        self.builder = Builder(data, split, self.setting, options)
        self.memory = MemoryCache(self.device, len(data), options, ValueSizes(data))
        self.identify = Identifier(split.head, split.indexers, self.builder.check_results.guarded)
        self.disk_cache = (
            None if options.store is None else DiskCache(self.builder, self.memory, self.identify, options)
        )
        # What each sample was when it was built, so that a new list can take it over.
        self._digests = np.empty(options.capacity if isinstance(data, list | tuple) else 0, object)
        self.hits = [0] * len(Tier)
        self.decoded = 0
        self.skipped: dict[int, DataError] = {}
        self._counting = threading.Lock()
        # A fill holds the lock, and marks the samples that it has tried.
        self.filling, self.offered = threading.Lock(), np.zeros(len(data), bool)
        self._looked_for = np.zeros(len(data), bool)

    @property
    def workers(self) -> int:
        return self.options.workers or cores()

    def check_files(self, samples: Array) -> None:
        samples = samples[~self._looked_for[samples]]
        missing = missing_files(self.data, samples, self.split)
        if missing and not self.options.skips_errors:
            raise missing_files_error(missing)
        for sample, paths in missing.items():
            self._skip(sample, DataError("the file is missing", paths[0]))
        self._looked_for[samples] = True

    def _count(self, decoded: int) -> None:
        with self._counting:
            self.decoded += decoded

    def _skip(self, sample: int, error: DataError) -> None:
        if sample not in self.skipped:
            self.skipped[sample] = DataError(error.cause, error.source, error.key)  # without its frames' memory
            if self.options.skips_errors:
                log.warning("Skipping sample %d: %s", sample, error)

    def jobs(self, samples: Array, workers: int) -> list[Array]:
        """`samples` in pieces of about a slab, small enough to give every worker one."""
        if not len(samples):
            return []
        size = min(MOST_PER_SLAB, SLAB_BYTES // self.builder.sample_bytes(int(samples[0])), -(-len(samples) // workers))
        return np.split(samples, range(max(size, 1), len(samples), max(size, 1)))

    def fetch(self, samples: Array, is_patient: bool = True) -> Fetched:
        """Finds samples on disk or builds them, and offers them to the cache. Skipped ones are left out."""
        fetched = Fetched()
        waiting = [sample for sample in samples.tolist() if sample not in self.skipped]
        keepable = [sample for sample in waiting if sample < len(self._digests)]
        self._digests[keepable] = [self._identity(sample).digest for sample in keepable]
        with self.device.side_stream("fill"):
            if self.disk_cache is None:
                self._build_all(waiting, fetched)
            else:
                self._fetch_through(self.disk_cache, waiting, fetched, is_patient)
        return fetched

    def _identity(self, sample: int) -> Identity:
        return self.identify(self.data[sample]) if self.disk_cache is None else self.disk_cache.disk.identity(sample)

    def _fetch_through(self, disk_cache: DiskCache, waiting: list[int], fetched: Fetched, is_patient: bool) -> None:
        """Builds only what it can claim, so that processes which share a folder share the work."""
        deadline = time.monotonic() + (0 if inside_own_code() else _PATIENCE_SECONDS)
        while waiting := self._from_disk(disk_cache, waiting, fetched):
            claims = {sample for sample in waiting if disk_cache.disk.claim(sample)}
            mine = waiting if time.monotonic() > deadline else [sample for sample in waiting if sample in claims]
            waiting = sorted(set(waiting) - set(mine))
            try:
                self._build_all(
                    self._from_disk(disk_cache, mine, fetched), fetched, claims
                )  # it may have just been stored
            finally:
                for sample in claims:
                    disk_cache.disk.release(sample)
            if waiting and not is_patient:
                fetched.put_off += waiting
                return
            if not mine:
                time.sleep(_POLL_SECONDS)

    def _from_disk(self, disk_cache: DiskCache, samples: list[int], fetched: Fetched) -> list[int]:
        """Returns those that are not there."""
        try:
            return disk_cache.take(samples, fetched)
        except DataError as error:  # the tail has changed, and refuses one of them
            if not is_tolerated(error, self.options):
                raise
            if len(samples) == 1:
                self._skip(samples[0], error)
                return []
        return [missing for sample in samples for missing in self._from_disk(disk_cache, [sample], fetched)]

    def _build_all(self, waiting: list[int], fetched: Fetched, claims: set[int] | None = None) -> None:
        while waiting:
            with self.builder.turn(self.builder.sample_bytes(waiting[0])):
                built, done = self._build(waiting, claims or set())
                self.device.synchronize_stream()
                for entries in built:
                    fetched.add(entries, self.memory.offer(entries))
            fetched.has_built, waiting = True, waiting[done:]

    def _build(self, samples: list[int], claims: set[int]) -> tuple[list[Entries], int]:
        """The first slab's worth of `samples`, and how many that was."""
        while True:
            try:
                with stage("decode"):
                    decoded, size = self.builder.decode(samples)
                with stage("head"):
                    built = self.builder.run(decoded, size, with_index=self.disk_cache is None)
                    if self.disk_cache is not None:
                        built = [indexed for plain in built for indexed in self.disk_cache.put(plain, claims)]
                    for entries in built:
                        self.builder.check(entries, entries.slabs[0].samples)
            except torch.OutOfMemoryError:
                if not self.memory.give_way():
                    raise
                continue
            except Exception as error:
                if len(samples) > 1:  # one at a time finds the sample that is to blame
                    some = samples[:MOST_PER_SLAB]
                    return [entries for sample in some for entries in self._build([sample], claims)[0]], len(some)
                if not (isinstance(error, DataError) and is_tolerated(error, self.options)):
                    raise
                self._skip(samples[0], error)
                return [], 1
            self._count(len(decoded))
            return built, len(decoded)

    def take_over(self, old: Tiers) -> None:
        """Keeps what `old` holds of the samples that are in this list too, and whose files have not changed."""
        identities = {sample: self._identity(sample) for sample in range(len(self._digests))}
        places = {identity.digest: sample for sample, identity in reversed(identities.items())}
        for entries in old.memory.drain():
            slab, keys = entries.slabs[0], [structure.keys for structure in entries.structures]
            digests = old._digests[slab.samples] if len(old._digests) else [""] * len(entries)
            samples = np.array([places.pop(digest, len(self.data)) for digest in digests])
            for row in np.flatnonzero(samples < len(self.data)):
                identity = identities[samples[row]]
                self._digests[samples[row]] = identity.digest
                for key, value in identity.passed.items():
                    entries.values[row, keys[row].index(key)] = value
            entries.slabs[:] = replace(slab, samples=samples)
            self.memory.offer(entries)

    def flush(self) -> None:
        """Waits until all that was built is on disk."""
        if self.disk_cache is not None:
            self.disk_cache.disk.writer.flush()

    def holds(self, samples: Array) -> Mask:
        """Which of `samples` are in memory."""
        return self.memory.holds(samples)

    def stays_on_disk(self, samples: Array) -> Mask:
        """Which of `samples` a batch reads from the disk window by window, with nothing to build."""
        return np.zeros(len(samples), bool) if self.disk_cache is None else self.disk_cache.stays_on_disk(samples)

    def structures(self, samples: Array) -> Array:
        """The structure of each of `samples`, which must be in memory."""
        return np.asarray(self.memory.directory.structures[samples])

    @property
    def can_keep_more(self) -> bool:
        return self.disk_cache is not None or bool(self.memory.room)

    @property
    def is_storing(self) -> bool:
        """Whether what is built now goes to the disk."""
        return self.disk_cache is not None and self.disk_cache.disk.writer.is_storing

    def follow_the_model(self) -> None:
        """Lets a VRAM budget that depends on the model's needs move samples between the tiers."""
        self.memory.follow_the_model()

    def watch(self, watcher: Watcher) -> None:
        """Has `watcher` told when samples move, so that it lets go of their old addresses."""
        self.memory.watch(watcher)

    def read_whole(self, entries: Entries, samples: Array) -> None:
        """Brings the rows of `entries` that are on disk to the device."""
        if self.disk_cache is not None:
            self.disk_cache.read_whole(entries, samples)

    def with_entries(self, choose: Callable[[], Array], found: Found, use: Callable[[Entries], T]) -> T:
        """Calls `use` with the entries of the samples that `choose` gives, out of `found` or any tier.

        What is nowhere is built here and now. `choose` is asked again after that, since a sample may have turned out
        to be bad. If `use` meets a damaged entry on disk, it is called again with that sample rebuilt.
        """
        while True:
            samples = choose()
            if self.skipped and (bad := next((s for s in samples.tolist() if s in self.skipped), None)) is not None:
                raise copy.copy(self.skipped[bad])
            entries = self.memory.look_up(samples)
            for built_samples, built in found:
                order = built_samples.argsort()
                at = order[np.minimum(np.searchsorted(built_samples, samples, sorter=order), len(order) - 1)]
                rows = np.flatnonzero(built_samples[at] == samples)
                entries.put(rows, built.take(at[rows]))
            if len(missing := np.unique(samples[entries.tiers == Tier.NOWHERE])):
                found = found + self.fetch(missing).found
                continue
            try:
                return use(entries)
            except Damaged as fault:
                assert self.disk_cache is not None
                self.disk_cache.disk.discard(fault)
                found = [pair for pair in found if pair[1].tiers[0] != Tier.DISK]
