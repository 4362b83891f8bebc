"""A GPU's own counters, read on a thread because some queries block for 20 ms."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

SECONDS_BETWEEN_READINGS = 0.25

# In percent, bytes, watts and bytes per second. "rx" flows to the GPU.
QUERIES: dict[str, Callable[[Any, Any], float]] = {
    "utilisation": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory": lambda nvml, gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "power": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "pcie_rx": lambda nvml, gpu: nvml.nvmlDeviceGetPcieThroughput(gpu, nvml.NVML_PCIE_UTIL_RX_BYTES) * 1024,
    "pcie_tx": lambda nvml, gpu: nvml.nvmlDeviceGetPcieThroughput(gpu, nvml.NVML_PCIE_UTIL_TX_BYTES) * 1024,
}


def find_gpu(nvml: Any, uuid: str) -> Any:
    """By UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES. torch gives it without the prefix."""
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError:
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


class GpuSampler:
    """Collects (time, value) pairs for each figure. No failure reaches the loop: it becomes the figure's excuse."""

    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._readings: dict[str, list[tuple[float, float]]] = {figure: [] for figure in QUERIES}
        self._excuses = dict.fromkeys(QUERIES, "the loop used no GPU")
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def readings(self) -> dict[str, list[tuple[float, float]]]:
        return {figure: list(pairs) for figure, pairs in self._readings.items() if pairs}

    @property
    def missing(self) -> dict[str, str]:
        return {figure: self._excuses[figure] for figure, pairs in self._readings.items() if not pairs}

    def start(self, uuid: str) -> None:
        self._excuses = dict.fromkeys(QUERIES, "NVML has not answered yet")
        self._thread = threading.Thread(target=self._run, args=(uuid,), name="gpuload-nvml", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread is not None:
            self._thread.join(timeout=2)  # a driver that hangs must not hold the loop

    def _run(self, uuid: str) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            try:
                self._sample(pynvml, find_gpu(pynvml, uuid))
            finally:
                pynvml.nvmlShutdown()
        except Exception as error:
            self._excuses = dict.fromkeys(QUERIES, f"NVML is not available ({error})")

    def _sample(self, nvml: Any, gpu: Any) -> None:
        while True:
            for figure, query in QUERIES.items():
                try:
                    self._readings[figure].append((self._now(), float(query(nvml, gpu))))
                except nvml.NVMLError as error:  # MIG and WSL each refuse some
                    self._excuses[figure] = f"NVML refused ({error})"
            if self._stopping.wait(SECONDS_BETWEEN_READINGS):
                return
