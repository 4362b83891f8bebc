"""torch's operators, for tensors that count as being on the GPU.

To torch's C++ every tensor is on the CPU. One counts as being on a card when its storage carries a `DeviceMemory`, so
views, subclasses and autograd need no help.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cuda_stand_in.gpu import GPU, call_site
from tests.cuda_stand_in.memory import REGISTERED, DeviceMemory, Memory
from tests.cuda_stand_in.streams import Stream, current_stream, note_wait

CPU = torch.device("cpu")

# The host must see their results.
_WAITING = {"_local_scalar_dense", "_unique2", "allclose", "bincount", "equal", "masked_select", "nonzero"}
# They take indices from the host too.
_INDEXING = {"_index_put_impl_", "index", "index_put", "index_put_"}
_UNWRITTEN = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The driver takes an upload of pageable memory up to this size without waiting for the stream.
_SMALL_UPLOAD = 64 << 10


def _storage(tensor: torch.Tensor) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            return torch._C.TensorBase.untyped_storage(tensor)
    except (RuntimeError, NotImplementedError):  # such as a sparse tensor
        return None


def device_memory(tensor: torch.Tensor) -> DeviceMemory | None:
    return getattr(_storage(tensor), "on_card", None)


def pinned_memory(tensor: torch.Tensor) -> Memory | None:
    storage = _storage(tensor)
    if hasattr(storage, "pinned") or not REGISTERED or storage is None or storage.device != CPU:
        return getattr(storage, "pinned", None)
    address = storage.data_ptr()
    return next((memory for memory in list(REGISTERED.values()) if memory.start <= address < memory.end), None)


def put_on_card(tensor: torch.Tensor, stream: Stream) -> DeviceMemory:
    storage = _storage(tensor)
    storage.on_card = memory = DeviceMemory(storage.data_ptr(), storage.nbytes(), stream)
    storage.is_undecided = False
    return memory


def pin(tensor: torch.Tensor) -> None:
    if not GPU.contexts:
        GPU.use(GPU.current.card)
    storage = _storage(tensor)
    storage.pinned = Memory(storage.data_ptr(), storage.nbytes())


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """Its first address, and the one after its last."""
    with torch._C.DisableTorchFunction():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


def note_copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    """Accounts for a copy to a card, from one, or on them."""
    sides = [(source, device_memory(source), False), (target, device_memory(target), True)]
    streams = [current_stream(memory.device) for _, memory, _ in sides if memory is not None]
    stream, site, is_pageable = streams[0], call_site(), False
    stream.wait_stream(streams[-1])  # torch puts a copy between two cards in order with both
    stream.enqueue()
    for tensor, on_card, writes in sides:
        if (memory := on_card or pinned_memory(tensor)) is None:
            is_pageable = True
        else:
            memory.touch(stream, writes, *span(tensor), site)
    streams[-1].wait_stream(stream)
    start, end = span(target)
    if len(streams) == 2 or start == end:
        return
    if not non_blocking or (is_pageable and device_memory(target) is None):
        stream.synchronize()
    elif is_pageable and end - start > _SMALL_UPLOAD:
        note_wait("an upload of memory that is not pinned", [stream])


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if _storage(value) is not None:
            yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


class _Schema(NamedTuple):
    name: str
    parameters: list[tuple[str, bool]]  # each with whether it is written
    is_view: bool


@cache
def _schema(operator: Any) -> _Schema:
    name = operator._schema.name.partition("::")[2]
    parameters = [(p.name, bool(p.alias_info and p.alias_info.is_write)) for p in operator._schema.arguments]
    return _Schema(name, parameters, operator.is_view or name in ("_unsafe_view", "set_"))


def _run_on_host(operator: Any, operands: list[tuple[torch.Tensor, bool]], args: Any, kwargs: dict[str, Any]) -> Any:
    for tensor, writes in operands:
        if (memory := pinned_memory(tensor)) is not None:
            memory.touch_from_host(writes, *span(tensor))
    wants_pinning = kwargs.get("pin_memory")
    result = operator(*args, **kwargs | {"pin_memory": False} if wants_pinning else kwargs)
    # Python's bindings always pass `pin_memory`. Without it, C++ is making a tensor beside another, whose device it
    # cannot see. That tensor, and all that comes of such alone, goes to the card of the first that it meets.
    is_undecided = wants_pinning is None and all(getattr(_storage(t), "is_undecided", False) for t, _ in operands)
    for tensor in _tensors(result):
        if wants_pinning:
            pin(tensor)
        elif is_undecided:
            _storage(tensor).is_undecided = True
    return result


def _check_devices(name: str, operands: list[tuple[torch.Tensor, bool]], args: Any, stream: Stream) -> None:
    for tensor, writes in operands:
        memory = device_memory(tensor)
        if memory is None and name in _INDEXING and any(tensor is index for index in args[1]):
            stream.synchronize()
        elif (tensor.ndim or writes) if memory is None else memory.device != stream.device:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{stream.device} and {memory.device if memory else CPU}! (in {name})"
            )


def _note_work(name: str, operands: list[tuple[torch.Tensor, bool]], result: object, stream: Stream) -> None:
    # In deterministic mode, torch launches a fill of the memory that it would have left unwritten.
    fills = torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory()
    launches, site = name not in _UNWRITTEN or fills, call_site()
    if launches:
        stream.enqueue()
    for tensor, writes in operands:
        if (memory := device_memory(tensor)) is not None:
            if writes and memory.end - memory.start != _storage(tensor).nbytes():  # it was resized
                memory = put_on_card(tensor, stream)
            memory.touch(stream, writes, *span(tensor), site)
    for tensor in _tensors(result):
        if device_memory(tensor) is None:
            memory = put_on_card(tensor, stream)
            if launches:
                memory.touch(stream, True, *span(tensor), site)
            else:
                memory.fill_with_junk()


def _run(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name, parameters, is_view = _schema(operator)
    if is_view:
        return operator(*args, **kwargs)
    given = dict(zip((key for key, _ in parameters), args, strict=False)) | kwargs
    operands = [(tensor, writes) for key, writes in parameters for tensor in _tensors(given.get(key))]
    place = next((memory.device for tensor, _ in operands if (memory := device_memory(tensor))), None)
    asked = kwargs.get("device")
    if asked is not None and (asked.type != "cpu" or "pin_memory" in kwargs):
        place = asked
    if name.endswith("_like") or name.startswith("new_"):
        operands = [] if place is not None else operands  # they read only a shape
    if place is None or place.type != "cuda":
        return _run_on_host(operator, operands, args, kwargs)

    stream = current_stream(place)
    if kwargs.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    for tensor, _ in operands:
        if getattr(_storage(tensor), "is_undecided", False):
            put_on_card(tensor, stream)
    if name == "copy_":
        note_copy(args[0], args[1], given.get("non_blocking", False))
        return operator(*args, **kwargs)
    _check_devices(name, operands, args, stream)
    result = operator(*args, **kwargs | {"device": CPU} if asked else kwargs)
    _note_work(name, operands, result, stream)
    if name in _WAITING or (name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1]))):
        stream.synchronize()
    return result


class Operations(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each operator that its thread calls."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise TorchDynamo would refuse to trace."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        if not GPU.is_on:  # in a thread that has outlived its test
            return func(*args, **kwargs or {})
        with torch._C.DisableTorchFunction():
            return _run(func, args, kwargs or {})
