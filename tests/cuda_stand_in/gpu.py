"""The state that all parts of the stand-in share, and what a test can set and ask."""

from __future__ import annotations

import gc
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch

from tests.cuda_stand_in.allocator import Allocator

# For each stream's number, how many of its pieces of work come before some point.
Clock = dict[int, int]

MOST_CARDS = 2
_LIBRARIES = (os.path.dirname(__file__), os.path.dirname(torch.__file__), "<")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def call_site(depth: int = 5) -> str:
    """The innermost callers outside the stand-in, torch and the standard library."""
    callers: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and len(callers) < depth:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and (not path.startswith(_STANDARD_LIBRARY) or "site-packages" in path):
            callers.append(f"{'/'.join(path.rsplit('/', 2)[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(callers)


class Wait(NamedTuple):
    """A thread blocked until the streams with these numbers had caught up."""

    what: str
    streams: frozenset[int]
    thread: str
    site: str


class _Lock:
    """Holds off the garbage collector too: a finaliser that waited for another thread in here would deadlock."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._was_collecting: list[bool] = []

    def __enter__(self) -> None:
        self._lock.acquire()
        self._was_collecting.append(gc.isenabled())
        gc.disable()

    def __exit__(self, *_: object) -> None:
        if self._was_collecting.pop():
            gc.enable()
        self._lock.release()


class _Current(threading.local):
    """Each thread starts on card 0 and its default stream."""

    def __init__(self) -> None:
        self.card = 0
        self.streams: dict[int, int] = {}
        self.finished: Clock = {}  # what this thread alone has seen to be done


class Gpu:
    """A test may set the attributes that `reset` lists first. They hold until the test ends."""

    def __init__(self) -> None:
        self.lock, self.current = _Lock(), _Current()
        self.allocators = [Allocator() for _ in range(MOST_CARDS)]
        self.finished: Clock = {}  # the work that the host has seen to be done
        self.findings: list[str] = []
        self.is_on = self.is_forked = False
        self.reset()
        os.register_at_fork(after_in_child=self._forget_the_parent)

    def reset(self) -> None:
        self.cards = 1
        self.total_memory = 16 << 30
        self.capability = (9, 0)
        self.refuses_pinning = False
        self.reads_host_addresses = True

        self.contexts: dict[int, str] = {}  # the cards that have one, and the call that made it
        self.waits: list[Wait] = []
        self.launches = 0
        self.is_started = self.forbids_waits = False
        self.memory_fraction = 1.0
        self.current.card, self.current.streams = 0, {}

    def _forget_the_parent(self) -> None:
        self.lock, self.is_forked = _Lock(), self.is_started

    def start(self) -> None:
        if self.is_forked:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
        self.is_started = True

    def use(self, card: int) -> None:
        """A card's first use makes a context on it, which takes hundreds of megabytes."""
        self.start()
        if card not in self.contexts:
            self.contexts[card] = call_site()

    def card_of(self, device: torch.device | str | int | None) -> int:
        if isinstance(device, str | torch.device):
            if (device := torch.device(device)).type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = device.index
        if device is None:
            return self.current.card
        if device >= self.cards:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return device

    def report(self, finding: str) -> None:
        if finding not in self.findings:
            self.findings.append(finding)

    def take_findings(self) -> list[str]:
        """Those that are left when a test ends fail it."""
        findings, self.findings = self.findings, []
        return findings

    def leave_free(self, size: int) -> None:
        """Shrinks the card until `size` bytes are free, whatever earlier tests have left on it."""
        gc.collect()
        torch.cuda.empty_cache()
        self.total_memory = torch.cuda.memory_reserved() + size

    @contextmanager
    def never_waiting(self) -> Iterator[None]:
        """Fails if a thread waits for the current stream in here: itself, by way of another, or with the whole card.

        The thread that gives memory back to the driver may, because nobody waits for that thread.
        """
        stream, earlier = torch.cuda.current_stream().stream_id, len(self.waits)
        yield
        waits = {
            f"{wait.thread} waited for {wait.what} at {wait.site}"
            for wait in self.waits[earlier:]
            if stream in wait.streams and wait.thread != "gpuload-release"
        }
        assert not waits, "The training stream was waited for:\n" + "\n".join(sorted(waits))


GPU = Gpu()
