"""`gpuload.profile`: watches a loop over any iterable."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch

from gpuload.backend import check_device
from gpuload.core import stages
from gpuload.profiling.clock import Clock
from gpuload.profiling.measurements import Measurements, Timeline, caches_of, hits_of
from gpuload.profiling.nvml import GpuSampler
from gpuload.profiling.report import Report
from gpuload.profiling.stage_times import NEXT, Range, StageTimes
from gpuload.profiling.verdict import findings

Batch = TypeVar("Batch")

_END: Any = object()


def _arrays(batch: Any) -> list[Any]:
    if isinstance(batch, torch.Tensor | np.ndarray):
        return [batch]
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if not isinstance(batch, list | tuple) or all(type(value) is str for value in batch):
        return []
    return [array for value in batch for array in _arrays(value)]


class Profiled(Generic[Batch]):
    """Stands in for the loader: it yields the same batches, and passes on `len()` and every other attribute."""

    def __init__(self, loader: Iterable[Batch], device: torch.device | None) -> None:
        self._loader, self._device = loader, device
        self._clock = Clock()
        self._stages = StageTimes(self._clock.now)
        self._sampler = GpuSampler(self._clock.now)
        self._is_entered = False
        self._report: Report | None = None
        # For each batch: its epoch, samples and bytes, and the marks where it was asked for, arrived and was done with.
        self._rows: list[list[int]] = []
        self._epochs = 0
        self._open_steps: dict[int, Range] = {}
        self._shutdowns: dict[int, tuple[int, int]] = {}  # the `next()` that ended an epoch, by the following row
        self._start_up_stages: dict[str, float] = {}
        self._start_up_hits: dict[str, int] = {}

    def __enter__(self) -> Self:
        if self._is_entered or self._report is not None:
            raise RuntimeError("a profile covers one `with` block. Call gpuload.profile again for another.")
        self._is_entered = True
        stages.listeners.append(self._stages)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_entered = False
        stages.listeners.remove(self._stages)
        try:
            for row in list(self._open_steps):
                self._end_step(row)
        finally:
            self._sampler.stop()
        self._report = self._summarise()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "report":
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def report(self) -> Report:
        """Inside the block, the figures so far. Asking waits for the GPU once."""
        return self._report or self._summarise()

    def __iter__(self) -> Iterator[Batch]:
        if self._report is not None:
            return iter(self._loader)
        if not self._is_entered:
            raise RuntimeError("use it as `with gpuload.profile(loader) as profiled:`, and loop inside that block")
        return self._pass()

    def _pass(self) -> Iterator[Batch]:
        epoch, row, batches = self._epochs, -1, None
        self._epochs += 1
        self._stages.passes_running += 1
        try:
            asked = self._clock.mark()
            while self._is_entered:
                with self._stages(NEXT):
                    batches = iter(self._loader) if batches is None else batches
                    held = [next(batches, _END)]
                if held[0] is _END:
                    self._shutdowns[len(self._rows)] = asked, self._clock.mark()
                    return
                row = self._begin_step(epoch, asked, held[0])
                yield held.pop()  # and keep no reference, so that a dropped batch is freed as early as before
                asked = self._end_step(row)
            yield from self._loader if batches is None else batches
        finally:
            self._end_step(row)
            self._stages.passes_running -= 1

    def _begin_step(self, epoch: int, asked: int, batch: Batch) -> int:
        arrays = _arrays(batch)
        with torch._C.DisableTorchFunctionSubclass():  # a MetaTensor would run Python for each attribute
            size = sum(array.nbytes for array in arrays if not getattr(array, "is_sparse", False))
            samples = next((array.shape[0] for array in arrays if array.ndim), 1)
            gpu = self._gpu_of(arrays) if self._clock.gpu is None else None
        if getattr(self._loader, "batch_size", 1) is None and not getattr(self._loader, "batch_sampler", None):
            samples = 1
        arrived = self._clock.mark() if gpu is None else self._clock.follow(gpu)
        if gpu is not None:
            self._sampler.start(str(torch.cuda.get_device_properties(gpu).uuid))
        if not self._rows:
            self._start_up_stages, self._start_up_hits = self._stages.seconds(), hits_of(self._loader)
        self._rows.append([epoch, samples, size, asked, arrived, arrived])
        self._open_steps[len(self._rows) - 1] = Range("step")
        return len(self._rows) - 1

    def _end_step(self, row: int) -> int:
        if (marked := self._open_steps.pop(row, None)) is None:
            return -1
        marked.close()
        done = self._rows[row][-1] = self._clock.mark()
        return done

    def _gpu_of(self, arrays: list[Any]) -> torch.device | None:
        """Never the first to start CUDA, unless a GPU was named."""
        if self._device is not None:
            return self._device if self._device.type == "cuda" else None
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return None
        places = (array.device for array in arrays if getattr(array, "is_cuda", False))
        return next(places, None) or torch.device("cuda", torch.cuda.current_device())

    def _summarise(self) -> Report:
        times = np.array(self._clock.times())
        rows = np.array(self._rows, np.int64).reshape(-1, 6).T
        (epochs, samples, sizes), (asked, arrived, done) = rows[:3], times[rows[3:]]
        waits = np.maximum(arrived - asked, 0)
        for row, (start, end) in self._shutdowns.items():
            waits[row : row + 1] += times[end] - times[start]
            asked[row : row + 1] -= times[end] - times[start]
        is_ours = bool(caches_of(self._loader))
        measured = Measurements(
            Timeline(epochs, asked, waits, np.maximum(done - arrived, 0), samples, sizes),
            gpu=None if self._clock.gpu is None else torch.cuda.get_device_name(self._clock.gpu),
            start_up_stages=self._start_up_stages if is_ours else {},
            stages=self._stages.seconds(self._start_up_stages) if is_ours else {},
            hits={tier: max(0, n - self._start_up_hits.get(tier, 0)) for tier, n in hits_of(self._loader).items()},
            gpu_readings=self._sampler.readings,
            missing=self._sampler.missing,
        )
        return Report(**vars(measured), findings=findings(measured, self._loader))


def profile(loader: Iterable[Batch], *, device: torch.device | str | None = None) -> Profiled[Batch]:
    """Measures where the time of a loop goes. See docs/profiling.md.

        with gpuload.profile(loader) as profiled:
            for batch in profiled:
                step(batch)
        print(profiled.report)

    `device` is where the step runs. By default it is the batches' GPU, or else torch's current one once CUDA is in use.
    """
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise TypeError(f"profile takes a loader or another iterable, got {type(loader).__name__}")
    check_device(device)
    place = None if device is None else torch.device(device)
    if place is not None and place.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was asked for, but torch sees no GPU")
    return Profiled(loader, place)
