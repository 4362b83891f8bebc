"""What a profile measured, and the figures that follow from it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuload.cache.cache import Cache
from gpuload.loader.loader import DataLoader

REBUILT = "rebuilt"


def caches_of(loader: object) -> list[Cache]:
    """Several for a ConcatDataset, and none unless gpuload itself makes the batches."""
    if not isinstance(loader, DataLoader):
        return []
    whole = loader.cache
    return [cache for cache in getattr(whole, "parts", [whole]) if len(cache.data)]


def hits_of(loader: Any) -> dict[str, int]:
    if not caches_of(loader):
        return {}
    stats = loader.cache.stats()
    return {"vram": stats.vram_hits, "host": stats.host_hits, "disk": stats.disk_hits, REBUILT: stats.misses}


class Timeline(NamedTuple):
    """One value for each batch. Times are in seconds, and `asked` counts from the making of the profile."""

    epoch: NDArray[np.int64]
    asked: NDArray[np.float64]
    wait: NDArray[np.float64]
    step: NDArray[np.float64]
    samples: NDArray[np.int64]
    bytes: NDArray[np.int64]


def _percentiles(seconds: NDArray[np.float64]) -> dict[str, float]:
    points = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: float(np.percentile(seconds, point)) for name, point in points.items() if len(seconds)}


@dataclass(frozen=True, eq=False, repr=False)
class Measurements:
    """The first batch fills the cache and warms the model up, so rates, shares, `stages` and `hits` leave it out.

    A figure that needs a second batch is None without one. `missing` says why each absent GPU figure is absent.
    """

    timeline: Timeline
    gpu: str | None
    start_up_stages: dict[str, float]
    stages: dict[str, float]
    hits: dict[str, int]
    gpu_readings: dict[str, list[tuple[float, float]]]
    missing: dict[str, str]

    @property
    def batches(self) -> int:
        return len(self.timeline.wait)

    @property
    def epochs(self) -> int:
        return len(np.unique(self.timeline.epoch))

    @property
    def first_batch_seconds(self) -> float | None:
        return float(self.timeline.wait[0]) if self.batches else None

    @property
    def wait_seconds(self) -> float:
        return float(self.timeline.wait[1:].sum())

    @property
    def step_seconds(self) -> float:
        return float(self.timeline.step[1:].sum())

    def _per_second(self, amount: Any) -> float | None:
        seconds = self.wait_seconds + self.step_seconds
        return float(amount) / seconds if seconds else None

    @property
    def wait_share(self) -> float | None:
        return self._per_second(self.wait_seconds)

    @property
    def batches_per_second(self) -> float | None:
        return self._per_second(self.batches - 1)

    @property
    def samples_per_second(self) -> float | None:
        return self._per_second(self.timeline.samples[1:].sum())

    @property
    def bytes_per_second(self) -> float | None:
        return self._per_second(self.timeline.bytes[1:].sum())

    @property
    def wait_percentiles(self) -> dict[str, float]:
        return _percentiles(self.timeline.wait[1:])

    @property
    def step_percentiles(self) -> dict[str, float]:
        return _percentiles(self.timeline.step[1:])

    @property
    def epoch_start_seconds(self) -> list[float]:
        """The wait for the first batch of each epoch but the first, with the wait for the end of the one before."""
        starts: list[float] = self.timeline.wait[1:][np.diff(self.timeline.epoch) != 0].tolist()
        return starts

    @property
    def gpu_figures(self) -> dict[str, dict[str, float]]:
        values = {figure: [value for _, value in pairs] for figure, pairs in self.gpu_readings.items()}
        return {figure: {"mean": sum(each) / len(each), "max": max(each)} for figure, each in values.items()}
