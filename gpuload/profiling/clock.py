"""When the loop reached each point, as the device saw it.

Python runs ahead of a GPU, so it may sit in `next()` while the GPU is still busy with the last step, and nothing is
lost. The time between two events on the loop's stream is what the GPU really spent between those points.
"""

from __future__ import annotations

from array import array
from collections import deque
from time import perf_counter
from typing import Any

import torch


class Clock:
    """The host's clock, until it is told to follow a GPU. It waits for the GPU only in `times`."""

    def __init__(self) -> None:
        self.gpu: torch.device | None = None
        self._started = perf_counter()
        self._times = array("d")
        self._pending: deque[Any] = deque()
        self._last_event: Any = None
        self._spare_events: list[Any] = []

    def now(self) -> float:
        """Seconds on the host since the clock was made."""
        return perf_counter() - self._started

    def follow(self, gpu: torch.device) -> int:
        """A mark, after which all are events on that GPU."""
        mark = self.mark()
        self.gpu = gpu
        self._last_event = self._record()
        return mark

    def mark(self) -> int:
        """The index that this point will have in `times`."""
        if self.gpu is None:
            self._times.append(self.now())
        else:
            self._read_finished()
            self._pending.append(self._record())
        return len(self._times) + len(self._pending) - 1

    def times(self) -> array[float]:
        for event in (self._last_event, *self._pending) if self._pending else ():
            event.synchronize()
        self._read_finished()
        return self._times

    def _record(self) -> Any:
        event = self._spare_events.pop() if self._spare_events else torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(torch.cuda.current_stream(self.gpu))
        return event

    def _read_finished(self) -> None:
        # Both are asked, because the loop may have changed streams between them.
        while self._pending and self._pending[0].query() and self._last_event.query():
            event = self._pending.popleft()
            # From one event to the next: CUDA gives float32, too coarse for hours since the first.
            self._times.append(self._times[-1] + self._last_event.elapsed_time(event) / 1000)
            self._spare_events.append(self._last_event)
            self._last_event = event
