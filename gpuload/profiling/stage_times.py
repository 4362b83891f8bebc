"""Times the loader's stages, and marks them as ranges for Nsight and torch.profiler."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The whole of a `next()`. What its inner stages leave of it goes on launching kernels and collating.
NEXT = "next batch"
LAUNCH = "launch"
OWN_STEP = "own step"
# In these the loop's thread only waits for work that other threads count.
_IDLE = ("fill", "wait for workers")


class Range:
    """Opened and closed by hand, since a training step lies between two calls of a generator."""

    def __init__(self, name: str) -> None:
        self._name = f"gpuload: {name}"
        self._recorded: Any = None
        # Ranges with ids, because pushed ones would pair up wrongly with those that the loop pushes itself.
        self._nvtx = torch.cuda.nvtx.range_start(self._name) if torch.backends.cuda.is_built() else None  # type: ignore[no-untyped-call]
        # Asked first: a record costs ten times the rest of a stage even when no profiler listens.
        if getattr(torch.autograd.profiler, "_is_profiler_enabled", True):
            self._recorded = torch.profiler.record_function(self._name).__enter__()  # type: ignore[no-untyped-call]

    def close(self) -> None:
        if self._recorded is not None:
            self._recorded.__exit__(None, None, None)
        if self._nvtx is not None:
            torch.cuda.nvtx.range_end(self._nvtx)


class _OpenStages(threading.local):
    def __init__(self) -> None:
        self.inner_seconds: list[float] = []
        self.runs_the_loop = False


class StageTimes:
    """A listener for `core.stages`. Sums each stage's host seconds over all threads, less the stages inside it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.passes_running = 0
        self._now = now
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._adding = threading.Lock()
        self._open = _OpenStages()

    @contextmanager
    def __call__(self, stage: str, detail: str = "") -> Iterator[None]:
        thread = self._open
        thread.runs_the_loop |= stage == NEXT
        # Anything else belongs to another loader, such as the one for validation.
        is_ours = stage == NEXT or thread.inner_seconds or (self.passes_running and not thread.runs_the_loop)
        if not is_ours:
            yield
            return
        name = f"{stage} {detail}" if detail else stage
        marked, started = Range(name), self._now()
        thread.inner_seconds.append(0.0)
        try:
            yield
        finally:
            seconds, inner = self._now() - started, thread.inner_seconds.pop()
            marked.close()
            if thread.inner_seconds:
                thread.inner_seconds[-1] += seconds
            if stage not in _IDLE:
                with self._adding:
                    self._seconds[LAUNCH if stage == NEXT else name] += seconds - inner

    def seconds(self, since: dict[str, float] | None = None) -> dict[str, float]:
        """The longest first. `since` is an earlier result, which is left out."""
        with self._adding:
            spent = {name: total - (since or {}).get(name, 0) for name, total in self._seconds.items()}
        return {name: spent[name] for name in sorted(spent, key=spent.__getitem__, reverse=True) if spent[name] > 0}
