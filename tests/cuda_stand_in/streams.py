"""Streams and events. Each stream has a vector clock, which says what work is sure to be done before its next."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from typing import ClassVar, NoReturn

import torch

from tests.cuda_stand_in.gpu import GPU, MOST_CARDS, Clock, Wait, call_site

DeviceLike = torch.device | str | int | None

# An event has happened once it has been asked this often, so that a loop which polls comes to an end.
_POLLS = 3


def _merge(into: Clock, other: Clock) -> None:
    with GPU.lock:
        into.update({stream: count for stream, count in other.items() if count > into.get(stream, 0)})


def _unfinished(clock: Clock) -> set[int]:
    with GPU.lock:
        return {stream for stream, count in clock.items() if count > GPU.finished.get(stream, 0)}


def note_wait(what: str, streams: Iterable[Stream], clock: Clock | None = None) -> None:
    """The caller may block. Only with a `clock` can it rely on that: the work in it is then known to be done."""
    waited = {stream.stream_id for stream in streams} | _unfinished(clock or {})
    GPU.waits.append(Wait(what, frozenset(waited), threading.current_thread().name, call_site()))
    _merge(GPU.finished, clock or {})


class Stream:
    """Stands in for torch.cuda.Stream. The first ones are the cards' default streams."""

    every: ClassVar[list[Stream]] = []

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        with GPU.lock:
            self.stream_id = len(Stream.every)
            is_default = self.stream_id < MOST_CARDS
            self.device_index = self.stream_id if is_default else GPU.card_of(device)
            self.clock: Clock = {}
            Stream.every.append(self)
        self.device = torch.device("cuda", self.device_index)
        self.cuda_stream = 0 if is_default else self.stream_id
        if not is_default:
            GPU.use(self.device_index)

    def __repr__(self) -> str:
        return f"stream {self.stream_id}" if self.cuda_stream else "the default stream"

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle 'Stream' object")

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    @property
    def count(self) -> int:
        """The pieces of work that it has been given."""
        return self.clock.get(self.stream_id, 0)

    def enqueue(self) -> None:
        GPU.use(self.device_index)
        with GPU.lock:
            self.clock[self.stream_id] = self.count + 1

    def comes_after(self, other: Stream, count: int) -> bool:
        return max(self.clock.get(other.stream_id, 0), GPU.finished.get(other.stream_id, 0)) >= count

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        _merge(self.clock, event.clock)

    def wait_stream(self, other: Stream) -> None:
        self.wait_event(other.record_event())

    def query(self) -> bool:
        return not _unfinished(self.clock)

    def is_capturing(self) -> bool:
        return False

    def synchronize(self) -> None:
        GPU.use(self.device_index)
        if GPU.forbids_waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        note_wait(repr(self), [self], self.clock)


class Event:
    """Stands in for torch.cuda.Event."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self.clock: Clock = {}
        self._is_timed, self._time, self._polls = enable_timing, 0.0, 0
        self._streams: list[Stream] = []

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or current_stream()
        GPU.use(stream.device_index)
        with GPU.lock:
            self.clock, self._streams, self._time, self._polls = dict(stream.clock), [stream], time.perf_counter(), 0

    def wait(self, stream: Stream | None = None) -> None:
        (stream or current_stream()).wait_event(self)

    def query(self) -> bool:
        self._polls += 1
        if self._polls >= _POLLS:
            _merge(GPU.finished, self.clock)
        return not _unfinished(self.clock)

    def synchronize(self) -> None:
        note_wait("an event", self._streams if _unfinished(self.clock) else [], self.clock)

    def elapsed_time(self, end: Event) -> float:
        if not (self._is_timed and end._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if _unfinished(self.clock) or _unfinished(end.clock):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


_DEFAULTS = [Stream() for _ in range(MOST_CARDS)]


def default_stream(device: DeviceLike = None) -> Stream:
    return _DEFAULTS[GPU.card_of(device)]


def current_stream(device: DeviceLike = None) -> Stream:
    GPU.start()
    card = GPU.card_of(device)
    return Stream.every[GPU.current.streams.get(card, card)]


def streams_of(card: int) -> list[Stream]:
    return [stream for stream in Stream.every if stream.device_index == card]


def everything_on(card: int) -> Clock:
    return {stream.stream_id: stream.count for stream in streams_of(card)}


def synchronize(device: DeviceLike = None) -> None:
    card = GPU.card_of(device)
    GPU.use(card)
    note_wait("the whole card", streams_of(card), everything_on(card))
