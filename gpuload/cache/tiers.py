"""The inside of a cache: its tiers in memory and on disk, and the way by which a sample gets into them."""

from __future__ import annotations

import copy
import logging
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import torch

from gpuload.backend import get_device
from gpuload.cache.builder import MOST_PER_SLAB, SLAB_BYTES, Builder, missing_files, missing_files_error
from gpuload.cache.claims import Claims, share_work
from gpuload.cache.disk.blob import Damaged
from gpuload.cache.disk_cache import DiskCache, Fetched, Found, recipe_of
from gpuload.cache.entries import Entries, Tier
from gpuload.cache.fingerprint import digest
from gpuload.cache.identity import Identifier, Identity
from gpuload.cache.memory_cache import MemoryCache, Watcher
from gpuload.cache.node_tier import NodeTier
from gpuload.cache.shared_rows import SharedRows, put_values
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.memory import cores, ranks_on_node
from gpuload.core.options import Options
from gpuload.core.stages import stage
from gpuload.plan import Split
from gpuload.primitives.items import unpacked
from gpuload.primitives.structs import Array, Mask
from gpuload.primitives.volume import Setting

log = logging.getLogger("gpuload")
T = TypeVar("T")

_KEPT_IDENTITIES = 4096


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
        self.identify = identify = Identifier(split.head, split.indexers, self.builder.check_results.guarded)
        self.rows = SharedRows(data, identify)
        distinct = int(self.rows.distinct.searchsorted(options.capacity))
        self.memory = MemoryCache(self.builder, distinct, options)
        self.disk_cache = None if options.store is None else DiskCache(self.builder, self.memory, identify, options)
        self._identity: Callable[[int], Identity]
        if self.disk_cache is None:
            self._identity = lambda sample: identify(data[sample])
        else:
            self._identity = self.disk_cache.disk.identity
            self.disk_cache.disk.key.needed = self.rows.distinct
        self._claims = Claims()
        self._join_node()
        # What each sample was when it was built, so that a new list can take it over.
        self._digests = np.empty(options.capacity if isinstance(data, list | tuple) else 0, object)
        self.hits = [0] * len(Tier)
        self.decoded = 0
        self.skipped: dict[int, DataError] = {}
        self._counting = threading.Lock()
        # A fill holds the lock, and marks the samples that it has tried.
        self.filling, self.offered = threading.Lock(), np.zeros(len(data), bool)
        self._looked_for = np.zeros(len(data), bool)

    def _join_node(self) -> None:
        """Shares the host tier with the node's other ranks. The items of a lazy sequence cannot be told apart."""
        can_share = self.options.capacity and isinstance(self.data, list | tuple) and self.memory.tiers.room(Tier.HOST)
        if can_share and ranks_on_node() > 1 and torch.utils.data.get_worker_info() is None:
            self._identity = lru_cache(_KEPT_IDENTITIES)(self._identity)
            recipe = recipe_of(self.builder)
            kind = digest((recipe.digest, recipe.index, recipe.index_positions, len(self.data), self.device.is_gpu))
            self.memory.node = NodeTier.join(kind, self.memory.tiers, self._identity)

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
            bare = DataError(error.cause, error.source, error.key)  # without its frames' memory
            self.skipped.update(dict.fromkeys(self.rows.sharing_with(sample), bare))
            if self.options.skips_errors:
                log.warning("Skipping sample %d: %s", sample, error)

    def jobs(self, samples: Array, workers: int) -> list[Array]:
        """Cuts `samples` into pieces of about a slab, small enough to give every worker one."""
        if not len(samples := self.rows.distinct_owners(samples)):
            return []
        size = min(MOST_PER_SLAB, SLAB_BYTES // self.builder.sample_bytes(int(samples[0])), -(-len(samples) // workers))
        return np.split(samples, range(max(size, 1), len(samples), max(size, 1)))

    def fetch(self, samples: Array, is_patient: bool = True) -> Fetched:
        """Finds samples with another rank or on disk, or builds them, and offers them to the memory tiers.

        Skipped ones are left out. Unless `is_patient`, so are those that someone else is building.
        """
        fetched = Fetched()
        waiting = [sample for sample in self.rows.distinct_owners(samples).tolist() if sample not in self.skipped]
        keepable = [sample for sample in waiting if sample < len(self._digests) and self._digests[sample] is None]
        self._digests[keepable] = [self._identity(sample).digest for sample in keepable]
        node = self.memory.usable_node
        claims = self._claims if node is None else node.claims

        def claim(sample: int) -> bool:  # nobody should wait for what cannot be kept
            return sample >= len(self._digests) or not self.memory.room or claims.take(self._digests[sample])

        def release(sample: int) -> None:
            claims.release(self._digests[sample] if sample < len(self._digests) else "")

        def get(mine: list[int], _: set[int] | None = None) -> None:
            self._from_disk_or_source(mine, fetched, is_patient)

        with self.device.side_stream("fill"):
            if node is None and not self.rows.is_shared:
                get(waiting)
            else:
                put_off = share_work(waiting, self.memory.missing, claim, release, get, is_patient)
                fetched.put_off += put_off
        return fetched

    def _from_disk_or_source(self, waiting: list[int], fetched: Fetched, is_patient: bool) -> None:
        if self.disk_cache is None:
            return self._build_all(waiting, set(), fetched)
        disk, missing = self.disk_cache.disk, partial(self._from_disk, self.disk_cache, fetched=fetched)
        build = partial(self._build_all, fetched=fetched)
        fetched.put_off += share_work(waiting, missing, disk.claim, disk.release, build, is_patient)

    def _from_disk(self, disk_cache: DiskCache, samples: list[int], fetched: Fetched) -> list[int]:
        """Takes `samples` from the disk, and returns those that are not there."""
        try:
            return disk_cache.take(samples, fetched)
        except DataError as error:  # the tail has changed, and refuses one of them
            if not is_tolerated(error, self.options):
                raise
            if len(samples) == 1:
                self._skip(samples[0], error)
                return []
        return [missing for sample in samples for missing in self._from_disk(disk_cache, [sample], fetched)]

    def _build_all(self, waiting: list[int], claims: set[int], fetched: Fetched) -> None:
        while waiting:
            with self.builder.turn(self.builder.sample_bytes(waiting[0])):
                built, done = self._build(waiting, claims)
                self.device.synchronize_stream()
                for entries in built:
                    fetched.add(entries, self.memory.offer(entries))
            fetched.has_built, waiting = True, waiting[done:]

    def _build(self, samples: list[int], claims: set[int]) -> tuple[list[Entries], int]:
        """Builds the first slab's worth of `samples`. Returns the entries, and how many samples that was."""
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
        owners = self.rows.distinct[self.rows.distinct < len(self._digests)].tolist()
        identities = {sample: self._identity(sample) for sample in owners}
        places = {identity.digest: sample for sample, identity in reversed(identities.items())}
        with self.memory.beside(old.memory):
            for entries in old.memory.drain():
                slab = entries.slabs[0]
                digests = old._digests[slab.samples] if len(old._digests) else [""] * len(entries)
                samples = np.array([places.pop(digest, len(self.data)) for digest in digests])
                for row in np.flatnonzero(samples < len(self.data)).tolist():
                    identity = identities[samples[row]]
                    self._digests[samples[row]] = identity.digest
                    put_values(entries, row, identity.passed)
                entries.slabs[:] = replace(slab, samples=samples)
                self.memory.offer(entries)
        self.memory.rebalance()

    def flush(self) -> None:
        """Waits until all that was built is on disk."""
        if self.disk_cache is not None:
            self.disk_cache.disk.writer.flush()

    def holds(self, samples: Array) -> Mask:
        """Which of `samples` are in memory."""
        return self.memory.holds(self.rows.owners_of(samples))

    def stays_on_disk(self, samples: Array) -> Mask:
        """Which of `samples` a batch reads from the disk window by window, with nothing to build."""
        if self.disk_cache is None:
            return np.zeros(len(samples), bool)
        return self.disk_cache.stays_on_disk(self.rows.owners_of(samples))

    def structures(self, samples: Array) -> Array:
        """The structure of each of `samples`, which must be in memory."""
        return np.asarray(self.memory.directory.structures[self.rows.owners_of(samples)])

    @property
    def can_keep_more(self) -> bool:
        return self.disk_cache is not None or self.memory.node is not None or bool(self.memory.room)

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
            rows = choose()
            samples = self.rows.owners_of(rows)
            if self.skipped and (bad := next((s for s in samples.tolist() if s in self.skipped), None)) is not None:
                raise copy.copy(self.skipped[bad])
            entries = self.memory.look_up(samples)
            for built_samples, built in found:
                order = built_samples.argsort()
                at = order[np.minimum(np.searchsorted(built_samples, samples, sorter=order), len(order) - 1)]
                among = np.flatnonzero(built_samples[at] == samples)
                entries.put(among, built.take(at[among]))
            if len(missing := np.unique(samples[entries.tiers == Tier.NOWHERE])):
                found = found + self.fetch(missing).found
                continue
            self.rows.restore_values(entries, rows)
            try:
                return use(entries)
            except Damaged as fault:
                assert self.disk_cache is not None
                self.disk_cache.disk.discard(fault)
                found = [pair for pair in found if pair[1].tiers[0] != Tier.DISK]
