"""Memory that a GPU can reach. Each allocation remembers the unfinished work on it, and reports what conflicts."""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple
from weakref import WeakValueDictionary

from tests.cuda_stand_in import kernels
from tests.cuda_stand_in.gpu import GPU, call_site
from tests.cuda_stand_in.streams import Stream

_JUNK, _MOST_JUNK = 0x7F, 64 << 20


class Access(NamedTuple):
    """The `number`th piece of work on `stream` touched the addresses from `start` up to `end`."""

    stream: Stream
    number: int
    writes: bool
    start: int
    end: int
    site: str

    def __str__(self) -> str:
        return f"the {'write' if self.writes else 'read'} on {self.stream} at {self.site}"

    @property
    def is_finished(self) -> bool:
        return GPU.finished.get(self.stream.stream_id, 0) >= self.number

    def conflicts(self, writes: bool, start: int, end: int) -> bool:
        return (writes or self.writes) and start < self.end and self.start < end


class Memory:
    """Pinned host memory, and the base of memory on a card. Kernels may touch it for as long as this object lives."""

    def __init__(self, start: int, size: int) -> None:
        self.start, self.end, self.site = start, start + size, call_site(3)
        self._accesses: list[Access] = []
        if size:
            with GPU.lock:
                REACHABLE[start] = self
                kernels.allow(start, self.end)

    def __del__(self) -> None:
        if sys.is_finalizing():
            return
        with GPU.lock:
            if self.end > self.start and REACHABLE.get(self.start, self) is self:  # or a newer one has its address
                kernels.forbid(self.start)

    def unfinished(self) -> list[Access]:
        self._accesses = [access for access in self._accesses if not access.is_finished]
        return self._accesses

    def touch(self, stream: Stream, writes: bool, start: int, end: int, site: str) -> None:
        """The latest work on `stream` reads or writes these addresses."""
        new = Access(stream, stream.count, writes, start, end, site)
        with GPU.lock:
            kept = []
            for old in self.unfinished():
                is_ordered = stream.comes_after(old.stream, old.number)
                if not is_ordered and old.conflicts(writes, start, end):
                    GPU.report(f"race: {new} does not wait for {old}")
                if old.stream is stream and not writes and not old.writes:  # one record serves a stream's reads
                    new = new._replace(start=min(new.start, old.start), end=max(new.end, old.end))
                elif not (is_ordered and writes and start <= old.start and old.end <= end):
                    kept.append(old)
            self._accesses = [*kept, new]

    def touch_from_host(self, writes: bool, start: int, end: int) -> None:
        with GPU.lock:
            for old in self.unfinished():
                if old.conflicts(writes, start, end):
                    GPU.report(f"race: the host {'writes' if writes else 'reads'} at {call_site()} during {old}")


class DeviceMemory(Memory):
    """A block from torch's allocator, which hands it out again on `stream` as soon as it is dropped."""

    def __init__(self, start: int, size: int, stream: Stream) -> None:
        super().__init__(start, size)
        self.stream, self.device, self._block = stream, stream.device, None
        self.recorded: set[Stream] = set()
        GPU.use(stream.device_index)
        if size:
            with GPU.lock:
                limit = int(GPU.total_memory * GPU.memory_fraction)
                self._block = GPU.allocators[stream.device_index].allocate(size, stream.stream_id, limit)
                # The work that is queued on the stream may still use the block, for its last owner.
                self._accesses.append(Access(stream, stream.count, True, start, self.end, f"or before {self.site}"))

    def fill_with_junk(self) -> None:
        """So that a voxel which nothing writes shows. A large block is more likely to stand for a model."""
        if self._block is not None and self.end - self.start <= _MOST_JUNK:
            ctypes.memset(self.start, _JUNK, self.end - self.start)

    def __del__(self) -> None:
        super().__del__()
        if self._block is None or sys.is_finalizing():
            return
        with GPU.lock:
            GPU.allocators[self.stream.device_index].free(self._block)
            for access in self.unfinished():
                if access.stream not in self.recorded and not self.stream.comes_after(access.stream, access.number):
                    GPU.report(f"early free: memory of {self.stream} from {self.site} goes back during {access}")


# By their first addresses: all that a kernel may touch, and the part of it that cudaHostRegister has pinned.
REACHABLE: WeakValueDictionary[int, Memory] = WeakValueDictionary()
REGISTERED: dict[int, Memory] = {}
