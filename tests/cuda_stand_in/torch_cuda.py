"""The functions of torch.cuda and torch.accelerator that gpuload, its examples and their trainers call."""

from __future__ import annotations

import uuid
from types import SimpleNamespace
from typing import Any

import torch

from tests.cuda_stand_in import streams
from tests.cuda_stand_in.allocator import Allocator
from tests.cuda_stand_in.gpu import GPU
from tests.cuda_stand_in.streams import DeviceLike, Stream

VERSION = "13.0"


def set_device(device: DeviceLike) -> None:
    GPU.current.card = GPU.card_of(device)
    GPU.use(GPU.current.card)


def current_device() -> int:
    GPU.start()
    return GPU.current.card


class DeviceGuard:
    """Stands in for torch.cuda.device, which switches back without making a context."""

    def __init__(self, device: DeviceLike) -> None:
        self._card = None if device == -1 else GPU.card_of(device)

    def __enter__(self) -> None:
        self._previous = current_device()
        if self._card not in (None, self._previous):
            set_device(self._card)

    def __exit__(self, *_: object) -> None:
        GPU.current.card = self._previous


def set_stream(stream: Stream) -> None:
    set_device(stream.device)
    GPU.current.streams[stream.device_index] = stream.stream_id


def _allocator(device: DeviceLike) -> Allocator:
    return GPU.allocators[GPU.card_of(device)]


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    GPU.use(GPU.card_of(device))
    return GPU.total_memory - _allocator(device).reserved, GPU.total_memory


def empty_cache() -> None:
    for card in list(GPU.contexts):  # cudaFree waits for the whole card
        streams.note_wait("empty_cache", streams.streams_of(card))
    with GPU.lock:
        for allocator in GPU.allocators:
            allocator.release_unused()


def get_device_properties(device: DeviceLike = None) -> Any:
    GPU.start()
    major, minor = GPU.capability
    identity = uuid.UUID(int=GPU.card_of(device))
    return SimpleNamespace(name="CUDA stand-in", total_memory=GPU.total_memory, uuid=identity, major=major, minor=minor)


def _nothing(*_: object, **__: object) -> None:
    """Random numbers on the stand-in come from the CPU's generator, which is seeded and saved along with a card's."""


CUDA: dict[str, object] = {
    "is_available": lambda: True,
    "device_count": lambda: GPU.cards,
    "init": GPU.start,
    "_lazy_init": GPU.start,
    "is_initialized": lambda: GPU.is_started and not GPU.is_forked,
    "_is_in_bad_fork": lambda: GPU.is_forked,
    "current_device": current_device,
    "set_device": set_device,
    "device": DeviceGuard,
    "get_device_properties": get_device_properties,
    "is_bf16_supported": lambda including_emulation=True: True,
    "Stream": Stream,
    "Event": streams.Event,
    "current_stream": streams.current_stream,
    "default_stream": streams.default_stream,
    "set_stream": set_stream,
    "synchronize": streams.synchronize,
    "is_current_stream_capturing": lambda: False,
    "set_sync_debug_mode": lambda mode: setattr(GPU, "forbids_waits", mode == "error"),
    "mem_get_info": mem_get_info,
    "empty_cache": empty_cache,
    "memory_allocated": lambda device=None: _allocator(device).allocated,
    "memory_reserved": lambda device=None: _allocator(device).reserved,
    "max_memory_allocated": lambda device=None: _allocator(device).most_allocated,
    "max_memory_reserved": lambda device=None: _allocator(device).most_reserved,
    "reset_peak_memory_stats": lambda device=None: _allocator(device).reset_peaks(),
    "get_per_process_memory_fraction": lambda device=None: GPU.memory_fraction,
    "set_per_process_memory_fraction": lambda fraction, device=None: setattr(GPU, "memory_fraction", fraction),
    "get_rng_state": lambda device="cuda": torch.zeros(16, dtype=torch.uint8, device="cpu"),
    "get_rng_state_all": list,
    **dict.fromkeys(("manual_seed", "manual_seed_all", "seed_all", "set_rng_state", "set_rng_state_all"), _nothing),
}
ACCELERATOR: dict[str, object] = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": current_device,
    "set_device_index": set_device,
    **{name: CUDA[name] for name in ("is_available", "device_count", "current_stream", "set_stream", "synchronize")},
}
