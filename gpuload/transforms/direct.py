"""A transform called on its own, outside any dataset."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from enum import Enum
from functools import lru_cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from gpuload.backend import Device, get_device
from gpuload.primitives.items import Sample, unpacked
from gpuload.primitives.replay import Replayer, layout_of
from gpuload.primitives.steps import Placed, Step, borrowed, label_keys_of, run_samples
from gpuload.primitives.tags import tags_in
from gpuload.primitives.volume import Setting

_MOST_PLANS = 256
_CONSTANTS = (type(None), str, int, float, np.generic, slice, Enum, type, np.dtype, torch.dtype, torch.device)
_LISTS: WeakKeyDictionary[Step, list[Any] | None] = WeakKeyDictionary()


def torch_seed(generator: torch.Generator | None = None) -> int:
    place = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=place).random_(generator=generator))


def _coming_seeds(generator: torch.Generator | None, count: int) -> list[int]:
    """What `torch_seed` will give if nothing else draws in between. The generator stays as it is."""
    copy = (generator or torch.default_generator).clone_state()
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=copy).tolist()


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list | tuple) else isinstance(value, _CONSTANTS)


def _lists_in(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [found for entry in value for found in _lists_in(entry)]
    return [value] if isinstance(value, list) else []


def _state(step: Any) -> str | None:
    """What may change from call to call: the lists among its arguments. None if an array or the user's code may."""
    if not type(step).__module__.startswith("gpuload.transforms.") or not step.lowers:
        return None
    if step not in _LISTS:
        given = tuple(step.arguments.values())
        _LISTS[step] = _lists_in(given) if step.preparation() is None and _is_constant(given) else None
    return None if (lists := _LISTS[step]) is None else repr(lists)


def _setting(steps: Sequence[Placed], device: Device) -> Setting:
    return Setting(device, lambda _: "the input", label_keys_of(steps), guards_values=False, is_direct=True)


@lru_cache(_MOST_PLANS)
def _replayer(steps: tuple[Placed, ...], device: Device, *_assumed: Hashable) -> Replayer:
    return Replayer(steps, _setting(steps, device))


def call(steps: Sequence[Placed], items: Sequence[Any], generator: torch.Generator | None) -> list[Sample]:
    """Runs on the first GPU that holds any of the images, or else on the CPU."""
    tensors = (v for item in items for v in unpacked(item)[1].values() if isinstance(v, torch.Tensor))
    device = get_device(
        next((tensor.device for tensor in tensors if tensor.is_cuda and tensor.ndim), torch.device("cpu"))
    )
    is_random = not all(placed.step.is_cacheable for placed in steps)
    seeds = [torch_seed(generator) if is_random else 0 for _ in items]
    samples = [Sample(item, i, i, seeds[i], seeds[i], tags_in(item)) for i, item in enumerate(items)]
    if len(samples) == 1 and None not in (states := [_state(placed.step) for placed in steps]):
        replayer = _replayer(tuple(steps), device, id(device.stream()), layout_of(samples[0]), *states)
        coming: Callable[[int], list[int]] = partial(_coming_seeds, generator) if is_random else lambda _: []
        if (results := replayer.run(samples[0], coming)) is not None:
            return results
    return run_samples(borrowed(samples, steps), steps, _setting(steps, device), torch.get_num_threads())
