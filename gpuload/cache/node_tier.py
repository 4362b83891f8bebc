"""The host tier that the ranks of a node share, so that each sample is decoded once and held once for all of them."""

from __future__ import annotations

import collections
import io
import logging
import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import numpy as np
import torch

from gpuload.cache.budgets import accounts_lock
from gpuload.cache.entries import ADDRESS, Entries, Slab, Structure, Tier
from gpuload.cache.fingerprint import digest
from gpuload.cache.identity import Identity
from gpuload.cache.memory_tiers import SMALL_VALUE_BYTES, MemoryTiers, relocated
from gpuload.cache.node_memory import NodeMemory, Record, record_bytes
from gpuload.cache.shared_rows import put_values
from gpuload.primitives.history import Meta, Provenance
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Traits

log = logging.getLogger("gpuload")

# Launchers give all ranks of one job the same values in these.
_JOB_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID")
# Ranks run the same script, so the nth cache of one kind on a rank belongs with the nth on the others.
_joined: collections.Counter[str] = collections.Counter()


class SharedSlab(Slab):
    """A slab in the node's memory. While it lives, all of that memory does."""


class _Pickler(pickle.Pickler):
    """Only the job's own ranks read what it writes. They get their own GPU wherever the writer had its own."""

    def __init__(self, file: io.BytesIO, place: torch.device) -> None:
        super().__init__(file, protocol=5)
        self._own_gpu = str(place) if place.type == "cuda" else None

    def persistent_id(self, value: Any) -> str | None:
        return "own GPU" if type(value) is str and value == self._own_gpu else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Provenance):
            return Meta, tuple(value.meta)
        if isinstance(value, Structure):
            return _structure, tuple(getattr(value, field.name) for field in fields(value))
        if isinstance(value, torch.Tensor) and value.is_cuda:
            raise pickle.PicklingError("a tensor on a GPU belongs to one rank")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, place: torch.device) -> None:
        super().__init__(io.BytesIO(data))
        self._place = place

    def persistent_load(self, _: str) -> str:
        return str(self._place)


def _structure(form: type | None, keys: tuple[Key, ...], traits: tuple[Traits | None, ...]) -> Structure:
    return Structure.of(form, keys, traits)


class NodeTier:
    """Writes slabs into the node's memory, and finds those that other ranks wrote.

    A sample is known by its place in the list and by its digest, so ranks with different lists or files share nothing.
    """

    def __init__(self, memory: NodeMemory, tiers: MemoryTiers, identify: Callable[[int], Identity]) -> None:
        self._memory, self._tiers, self._device, self._identify = memory, tiers, tiers.device, identify
        self.claims = memory.claims
        # These hold the samples that this rank has written or adopted, and are under the lock on the accounts.
        self.directory = Entries.blank(tiers.value_bytes.shape[1], 0)
        self.slabs: dict[Slab, Entries] = {}
        self.written_bytes = 0
        self._written: list[Entries] = []
        self._is_open = True
        self._unfinished: list[Record] = []
        self._places: dict[int, list[tuple[str, Record, int]]] = {}
        self._opened: dict[Record, Entries] = {}
        self._copy_costs: dict[Record, int] = {}
        self._guard = threading.Lock()

    @classmethod
    def join(cls, kind: str, tiers: MemoryTiers, identify: Callable[[int], Identity]) -> NodeTier | None:
        """`kind` covers the head and the length of the list. Returns None where the system allows no sharing."""
        _joined[kind] += 1
        try:
            name = digest((kind, _joined[kind], [os.environ.get(name) for name in _JOB_VARIABLES]))
            return cls(NodeMemory.join(name), tiers, identify)
        except OSError as error:
            log.warning("This rank keeps a host tier of its own, since it cannot share the node's: %s", error)
            return None

    @property
    def is_usable(self) -> bool:
        """A forked worker has no region of its own, and no budget."""
        return self._is_open and self._memory.process == os.getpid()

    def keep(self, entries: Entries, first: int, end: int) -> Array:
        """Writes as many of these rows of a slab as this rank's host budget has room for. Returns their samples."""
        source, tiers = entries.slabs[0], self._tiers
        sizes = source.bounds[first + 1 : end + 1] - source.bounds[first]
        count = int(sizes.searchsorted(tiers.room(Tier.HOST), side="right"))
        while count and (header := self._header(entries, first, first + count)) is not None:
            size = record_bytes(len(header), max(int(sizes[count - 1]), 1))
            size += self._copy_cost(source.samples[first : first + count])
            if not self._charge(size):  # the header takes room too
                count = min(count - 1, count * tiers.room(Tier.HOST) // size) * self._is_open
                continue
            try:
                slab = self._write(header, source, first, first + count)
            except (MemoryError, OSError) as error:
                self._refused(error)
                break
            self._written.append(written := relocated(entries, first, first + count, Tier.HOST, slab))
            return self._enter(written, np.arange(count))
        return np.zeros(0, np.int64)

    def _copy_cost(self, samples: Array) -> int:
        """Each rank holds the values beside the images for itself, and pays for those that are not small."""
        sizes = self._tiers.value_bytes[Tier.HOST, samples]
        return int(sizes[sizes > SMALL_VALUE_BYTES].sum())

    def _charge(self, size: int) -> bool:
        with accounts_lock():
            is_charged = self._is_open and self._tiers.charge_host(size)
            self.written_bytes += size * is_charged
        return is_charged

    def adopt(self, samples: list[int]) -> Array:
        """Maps those of `samples` that other ranks have written. Their images cost this rank's budget nothing."""
        adopted = [np.zeros(0, np.int64)]
        try:
            adopted += [self._enter(entries, np.array(rows)) for entries, rows in self._find(samples)]
        except (MemoryError, OSError) as error:
            self._refused(error)
        return np.concatenate(adopted)

    def _enter(self, entries: Entries, rows: Array) -> Array:
        samples: Array = entries.slabs[0].samples[rows]
        with accounts_lock():
            self.slabs[entries.slabs[0]] = entries
            self.directory.put(samples, entries.take(rows))
        return samples

    def _refused(self, error: Exception) -> None:
        self._is_open = False
        self._tiers.refused(Tier.HOST, error)

    def leave(self) -> list[Entries]:
        """Gives this rank's bytes back to its budget, and returns the slabs that it wrote."""
        with accounts_lock():
            self._tiers.charge_host(-self.written_bytes)
            self._is_open, self.written_bytes = False, 0
        return self._written

    def _header(self, entries: Entries, first: int, end: int) -> bytes | None:
        """Describes some rows of a slab's entries. Returns None if their values cannot go to another process."""
        slab, rows = entries.slabs[0], entries.take(np.arange(first, end))
        rows.cells[:, :, ADDRESS] -= slab.memory.data_ptr() + int(slab.bounds[first])
        rows.slabs[:], rows.tiers[:] = None, Tier.HOST
        samples, digests = slab.samples[first:end], []
        for row, identity in enumerate(map(self._identify, samples.tolist())):
            put_values(rows, row, dict.fromkeys(identity.passed))  # each rank has its own
            digests.append(identity.digest)
        file = io.BytesIO()
        pickle.dump((self._copy_cost(samples), list(zip(samples.tolist(), digests, strict=True))), file)
        try:
            _Pickler(file, self._device.place).dump((rows, samples, slab.bounds[first : end + 1] - slab.bounds[first]))
        except Exception:  # pickle raises almost any type
            return None
        return file.getvalue()

    def _write(self, header: bytes, source: Slab, first: int, end: int) -> SharedSlab:
        """Copies rows of a slab into the node's memory."""
        start, size = int(source.bounds[first]), int(source.bounds[end] - source.bounds[first])
        record = self._memory.append(header, max(size, 1))
        memory = self._device.pin(self._memory.data(record))
        with self._device.side_stream("fill"):
            memory[:size].copy_(source.memory[start : start + size])
            self._device.synchronize_stream()
        self._memory.commit(record)
        return SharedSlab(memory, source.samples[first:end], source.bounds[first : end + 1] - start)

    def _read_on(self) -> None:
        waiting, self._unfinished = [*self._unfinished, *self._memory.new_records()], []
        for record in waiting:
            if not self._memory.is_committed(record):  # a rank that was killed leaves it so for good
                self._unfinished.append(record)
                continue
            self._copy_costs[record], listed = pickle.loads(self._memory.header(record))
            for row, (sample, its_digest) in enumerate(listed):
                self._places.setdefault(sample, []).append((its_digest, record, row))

    def _open(self, record: Record) -> Entries:
        if record not in self._opened:
            header = io.BytesIO(self._memory.header(record))
            pickle.load(header)
            entries, samples, bounds = _Unpickler(header.read(), self._device.place).load()
            memory = self._device.pin(self._memory.data(record))
            entries.cells[:, :, ADDRESS] += memory.data_ptr()
            entries.slabs[:] = SharedSlab(memory, samples, bounds)
            self._opened[record] = entries
        return self._opened[record]

    def _find(self, samples: list[int]) -> list[tuple[Entries, list[int]]]:
        """The slabs of other ranks that hold some of `samples`, and their rows."""
        found: dict[Record, list[int]] = {}
        with self._guard:
            self._read_on()
            for sample in filter(self._places.__contains__, samples):
                identity = self._identify(sample)
                for _, record, row in [place for place in self._places[sample] if place[0] == identity.digest][:1]:
                    cost = 0 if record in self._opened else self._copy_costs[record]
                    if not cost or self._charge(cost):
                        put_values(self._open(record), row, identity.passed)
                        found.setdefault(record, []).append(row)
            return [(self._opened[record], rows) for record, rows in found.items()]
