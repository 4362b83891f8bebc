"""The voxel types that kernels read and write."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

# The names of the formats in kernels/numbers.h.
FORMATS = {
    torch.bool: "Bool",
    torch.uint8: "UInt8",
    torch.int8: "Int8",
    torch.uint16: "UInt16",
    torch.int16: "Int16",
    torch.uint32: "UInt32",
    torch.int32: "Int32",
    torch.uint64: "UInt64",
    torch.int64: "Int64",
    torch.float16: "Float16",
    torch.bfloat16: "BFloat16",
    torch.float32: "Float32",
    torch.float64: "Float64",
}
DTYPES = tuple(FORMATS)

# Types with values that float32 cannot hold.
WIDE = frozenset({torch.uint32, torch.int32, torch.uint64, torch.int64, torch.float64})

_BY_NAME = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_BY_NUMPY = {np.dtype(name): dtype for name, dtype in _BY_NAME.items() if dtype != torch.bfloat16}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def voxel_dtype(dtype: np.dtype[Any] | torch.dtype) -> torch.dtype | None:
    """The torch type of an array's voxels, or None if they are not real numbers."""
    if isinstance(dtype, torch.dtype):
        return dtype if dtype in FORMATS else None
    return _BY_NUMPY.get(dtype) or _BY_NUMPY.get(dtype.newbyteorder("="))


def as_dtype(dtype: Any) -> torch.dtype:
    """Takes a torch type, or anything that NumPy takes for one."""
    try:
        found = _BY_NAME.get(str(dtype).removeprefix("torch.")) or voxel_dtype(np.dtype(dtype))
    except TypeError:
        found = None
    if found is None:
        raise ValueError(f"dtype must be one of {', '.join(_BY_NAME)}, got {dtype!r}")
    return found


def holds(wider: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether every value of `dtype` survives in `wider`."""
    if wider == dtype or dtype == torch.bool:
        return True
    if torch.bfloat16 in (wider, dtype):
        return wider in (torch.float32, torch.float64)
    return bool(np.can_cast(dtype_name(dtype), dtype_name(wider)))
