"""A clock that the test moves, a GPU whose work queues behind Python, and an NVML."""

import sys
import threading
from collections import Counter
from types import SimpleNamespace

import torch

from gpuload.profiling import clock


class Time:
    """Each thread has a clock of its own, so none sees how they are scheduled. `now` is that of the test's thread."""

    def __init__(self, monkeypatch, per_look=0.0):
        self.now, self._per_look, self._lock = 100.0, per_look, threading.Lock()
        self._loop, self._left_over = threading.current_thread(), set(threading.enumerate())
        self._spent, self._waited_for = Counter(), 0.0
        monkeypatch.setattr(clock, "perf_counter", self._look)

    def _look(self):
        self.spend(self._per_look)
        thread = threading.current_thread()
        return self.now if thread is self._loop else 100.0 + self._spent[thread]

    def spend(self, seconds):
        if (thread := threading.current_thread()) is self._loop:
            self.now += seconds
        elif thread not in self._left_over:
            with self._lock:
                self._spent[thread] += seconds

    def wait_for_workers(self):
        """Spends what the test's workers have spent since the last wait."""
        if threading.current_thread() is self._loop:
            with self._lock:
                total = self._spent.total()
            self.now, self._waited_for = self.now + total - self._waited_for, total


class Slow:
    """A loader whose batches each take `seconds`, and whose epochs take `start` more."""

    def __init__(self, time, seconds, start=0.0, length=10, **attributes):
        self.time, self.seconds, self.start, self.length = time, seconds, start, length
        vars(self).update(attributes)

    def __iter__(self):
        self.time.spend(self.start)
        for _ in range(self.length):
            self.time.spend(self.seconds)
            yield {"image": torch.zeros(4, 1, 5, 5), "label": torch.zeros(4, dtype=torch.int64), "name": ["a"] * 4}


class Gpu:
    """One stream. `launch` returns at once, and an event happens when the work before it is done."""

    def __init__(self, monkeypatch, time):
        self.time, self.busy_until, self.synchronised, self.events = time, 0.0, 0, 0
        for name, value in {
            "is_initialized": lambda: True,
            "current_device": lambda: 0,
            "current_stream": lambda device: self,
            "get_device_name": lambda device: "Stand-in",
            "get_device_properties": lambda device: SimpleNamespace(uuid="1234"),
            "Event": lambda enable_timing: Event(self),
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    def launch(self, seconds):
        self.busy_until = max(self.busy_until, self.time.now) + seconds


class Event:
    def __init__(self, gpu):
        self.gpu = gpu
        gpu.events += 1

    def record(self, stream):
        self.at = max(stream.busy_until, stream.time.now)

    def query(self):
        return self.at <= self.gpu.time.now

    def synchronize(self):
        self.gpu.synchronised += 1
        self.gpu.time.now = max(self.gpu.time.now, self.at)

    def elapsed_time(self, later):
        assert self.query() and later.query(), "CUDA refuses events that have not happened"
        return 1000 * (later.at - self.at)


def install_nvml(monkeypatch, uuid="GPU-1234", refused=(), cuda=13000):
    """Replaces functions of the real pynvml, so that a misspelt one fails. Returns the calls made."""
    import pynvml

    def by_uuid(asked):
        if asked != uuid:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return "handle"

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "999.1",
        "nvmlSystemGetCudaDriverVersion": lambda: cuda,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetUtilizationRates": lambda gpu: pynvml.c_nvmlUtilization_t(gpu=70, memory=5),
        "nvmlDeviceGetMemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(used=3 << 30),
        "nvmlDeviceGetPowerUsage": lambda gpu: 250_000,
        "nvmlDeviceGetPcieThroughput": lambda gpu, way: 2048 if way == pynvml.NVML_PCIE_UTIL_RX_BYTES else 1,
    }
    calls = []
    for name, answer in answers.items():

        def call(*arguments, name=name, answer=answer):
            calls.append(name)
            if name in refused:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
            return answer(*arguments)

        monkeypatch.setattr(pynvml, name, call)
    return calls


def hide_package(monkeypatch, package):
    for name in {package, *(name for name in sys.modules if name.startswith(f"{package}."))}:
        monkeypatch.setitem(sys.modules, name, None)
