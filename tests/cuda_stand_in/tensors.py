"""Moving tensors, and asking where they are: the parts of torch that decide in C++, before any operator is called."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import DeviceContext

from tests.cuda_stand_in.gpu import GPU
from tests.cuda_stand_in.operations import CPU, device_memory, note_copy, pin, pinned_memory, put_on_card, span
from tests.cuda_stand_in.streams import Stream, current_stream

_Base: Any = torch._C.TensorBase
_unwatched: Any = torch._C._DisableTorchDispatch
_deepcopy: Any = Tensor.__deepcopy__
_repr: Any = Tensor.__repr__
_function_modes: Any = torch.overrides._get_current_function_mode_stack


def _device(tensor: Tensor) -> torch.device:
    memory = device_memory(tensor)
    return _Base.device.__get__(tensor) if memory is None else memory.device


def _named(device: Any) -> torch.device:
    """With its index, if it is a card."""
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", GPU.card_of(place)) if place.type == "cuda" else place


def _move(tensor: Tensor, target: torch.device, dtype: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    source = _device(tensor)
    if source == target:
        return _Base.to(tensor, dtype or tensor.dtype, **options)
    if {source.type, target.type} not in ({"cuda"}, {"cuda", "cpu"}):
        return _Base.to(tensor, target, dtype, non_blocking, **options)
    with _unwatched():
        moved = _Base.to(tensor, dtype or tensor.dtype, **options | {"copy": True})
    if target.type == "cuda":
        put_on_card(moved, current_stream(target))
    elif non_blocking:  # torch downloads into pinned memory, and does not wait
        pin(moved)
    note_copy(moved, tensor, non_blocking)
    return moved


def to(self: Tensor, *args: Any, **kwargs: Any) -> Any:
    options = {name: kwargs.pop(name) for name in ("copy", "memory_format") if kwargs.get(name) is not None}
    first = args[0] if args else kwargs.pop("device", kwargs.pop("other", None))
    if isinstance(first, Tensor):
        return to(self, _device(first), first.dtype, *args[1:], **kwargs, **options)
    if first is None or isinstance(first, torch.dtype | type):
        return _Base.to(self, *args, **kwargs, **options)
    given = dict(zip(("dtype", "non_blocking", "copy"), args[1:], strict=False))
    return _move(self, _named(first), **given, **kwargs, **options)


def cuda(self: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _move(self, _named("cuda" if device is None else device), None, non_blocking, **options)


def _read_on_host(tensor: Tensor) -> None:
    if (memory := pinned_memory(tensor)) is not None:
        memory.touch_from_host(False, *span(tensor))


def numpy(self: Tensor, *, force: bool = False) -> Any:
    if device_memory(self) is not None:
        if not force:
            raise TypeError(f"can't convert {_device(self)} device type tensor to numpy. Use Tensor.cpu() first.")
        self = _move(self.detach(), CPU)
    _read_on_host(self)
    return _Base.numpy(self, force=force)


def tolist(self: Tensor) -> Any:
    _read_on_host(self)
    return _Base.tolist(self if device_memory(self) is None else _move(self, CPU))


def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    if device_memory(self) is not None:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if pinned_memory(self) is not None:
        return self
    with _unwatched():  # torch keeps the strides, and so raises on an expanded tensor
        pinned = self.new_empty_strided(self.shape, self.stride()).copy_(self)
    pin(pinned)
    return pinned


def record_stream(self: Tensor, stream: Stream) -> None:
    if (memory := device_memory(self)) is None:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")
    memory.recorded.add(stream)


def deepcopy(self: Tensor, memo: dict[Any, Any]) -> Any:
    if (memory := device_memory(self)) is None:
        return _deepcopy(self, memo)
    with _unwatched():
        copy = _deepcopy(self, memo)
    if device_memory(copy) is None:
        put_on_card(copy, current_stream(memory.device))
        note_copy(copy, self, False)
    return copy


def describe(self: Tensor, **options: Any) -> str:
    if (memory := device_memory(self)) is None:
        return str(_repr(self, **options))
    return f"{_repr(_move(self.detach(), CPU), **options)} on {memory.device}"


def _from_data(make: Callable[..., Tensor], is_method: bool = False) -> Callable[..., Any]:
    """Wraps a function such as torch.tensor, which makes its result on the host and then moves it."""

    def made(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return make(*args, **kwargs)
        first = args[0] if args else kwargs.get("data")
        defaults = [mode.device for mode in _function_modes() if isinstance(mode, DeviceContext)]
        choices = [kwargs.get("device"), *([] if is_method else defaults), getattr(first, "device", None)]
        target = _named(next((choice for choice in choices if isinstance(choice, torch.device | str | int)), CPU))
        if target.type != "cuda" and not (isinstance(first, Tensor) and device_memory(first)):
            return make(*args, **kwargs)
        wants_gradients = kwargs.pop("requires_grad", False)
        result = _move(make(*args, **kwargs | {"device": CPU}), target)
        return result.requires_grad_() if wants_gradients else result

    return made


METHODS: dict[str, object] = {
    "device": property(_device),
    "is_cuda": property(lambda self: device_memory(self) is not None),
    "is_cpu": property(lambda self: _device(self).type == "cpu"),
    "get_device": lambda self: memory.device.index if (memory := device_memory(self)) else -1,
    "is_pinned": lambda self, device=None: pinned_memory(self) is not None,
    "cpu": lambda self, **options: _move(self, CPU, **options),
    "type_as": to,
    "new_tensor": _from_data(_Base.new_tensor, is_method=True),
    "__deepcopy__": deepcopy,
    "__repr__": describe,
    **{method.__name__: method for method in (to, cuda, numpy, tolist, pin_memory, record_stream)},
}
FUNCTIONS: dict[str, object] = {name: _from_data(getattr(torch, name)) for name in ("tensor", "as_tensor", "asarray")}
