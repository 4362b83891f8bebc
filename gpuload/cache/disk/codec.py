"""Python values as JSON, with their types. Nothing that is read back can name code to run."""

from __future__ import annotations

import base64
from pathlib import Path, PosixPath
from typing import Any

import numpy as np
import torch

from gpuload.core.dtypes import as_dtype, dtype_name, voxel_dtype

_CONTAINERS = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Unstorable(TypeError):
    """A value that only pickle could write."""


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def encoded(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return [encoded(inner) for inner in value]
    if kind in _CONTAINERS.values():
        return {kind.__name__: [encoded(inner) for inner in value]}
    if kind is dict:
        return {"dict": [[encoded(key), encoded(inner)] for key, inner in value.items()]}
    if kind is bytes:
        return {"bytes": _text(value)}
    if kind is PosixPath:
        return {"path": str(value)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSU":
        return {"array" if kind is np.ndarray else "scalar": [value.dtype.str, value.shape, _text(value.tobytes())]}
    if kind is torch.Tensor and voxel_dtype(value.dtype):
        data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return {"tensor": [dtype_name(value.dtype), list(value.shape), _text(data), value.is_cuda]}
    raise Unstorable(f"a value of type {kind.__name__}")


def decoded(value: Any, place: torch.device) -> Any:
    """`place` takes the tensors that were on a GPU."""
    if isinstance(value, list):
        return [decoded(inner, place) for inner in value]
    if not isinstance(value, dict):
        return value
    [(kind, body)] = value.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decoded(body, place))
    if kind == "dict":
        return dict(decoded(body, place))
    if kind == "bytes":
        return base64.b64decode(body)
    if kind == "path":
        return Path(body)
    data = bytearray(base64.b64decode(body[2]))
    if kind == "tensor":
        dtype = as_dtype(body[0])
        tensor = (
            torch.frombuffer(data, dtype=dtype).view(body[1]) if data else torch.empty(0, dtype=dtype).view(body[1])
        )
        return tensor.to(place) if body[3] else tensor
    array = np.frombuffer(data, body[0]).reshape(body[1])  # refuses object types
    return array[()] if kind == "scalar" else array
