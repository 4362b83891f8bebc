"""Puts the stand-in in place of CUDA, and takes it away again."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pytest
import torch

from gpuload.core import threads
from tests.cuda_stand_in import cupy, streams, tensors, torch_cuda
from tests.cuda_stand_in.gpu import GPU, MOST_CARDS, Gpu
from tests.cuda_stand_in.operations import Operations

_run_thread: Any = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]


@contextmanager
def _watching_this_thread() -> Iterator[None]:
    """Entering the mode in the usual way would also set flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(Operations())  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _run_watched_thread(thread: threading.Thread) -> None:
    with _watching_this_thread():
        _run_thread(thread)


@cache
def _let_torch_list_its_functions() -> None:
    """torch makes these tables once, and they must hold its own functions, not the stand-in's."""
    from torch._dynamo import trace_rules
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable
    from torch.utils._device import _device_constructors

    _device_constructors()
    trace_rules.get_torch_obj_rule_map()
    trace_rules.get_tensor_method()
    TorchInGraphFunctionVariable._get_handlers()


@contextmanager
def switched_on() -> Iterator[Gpu]:
    """In here torch sees a GPU, in this thread and in those that are started. Memory lasts from one use to the next."""
    _let_torch_list_its_functions()
    threads._helpers.cache_clear()  # threads that are older would go unwatched
    GPU.reset()
    for card, allocator in zip(range(MOST_CARDS), GPU.allocators, strict=True):
        with GPU.lock:
            GPU.finished.update(streams.everything_on(card))
            allocator.release_unused()
            allocator.reset_peaks()
    replacements: list[tuple[object, dict[str, object]]] = [
        (torch.Tensor, tensors.METHODS),
        (torch, tensors.FUNCTIONS),
        (torch.cuda, torch_cuda.CUDA),
        (torch.accelerator, torch_cuda.ACCELERATOR),
        (torch.version, {"cuda": torch_cuda.VERSION}),
        (threading.Thread, {"_bootstrap_inner": _run_watched_thread}),
        (GPU, {"is_on": True}),
    ]
    with pytest.MonkeyPatch.context() as patch, _watching_this_thread():
        patch.setitem(sys.modules, "cupy", cupy)
        for owner, attributes in replacements:
            for name, value in attributes.items():
                patch.setattr(owner, name, value)
        yield GPU
