"""Holds Dynamo's imitation of NumPy to NumPy's own rules.

The imitation divides whole numbers in float32, for example. After a cast or a comparison that shows in few voxels, and
perhaps in none of the sample that is compared, so the type of each operation's result is asked of NumPy itself.
"""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from gpuload.core.dtypes import dtype_name
from gpuload.transforms.fusing.terms import Refused

_NUMBERS: dict[type, Any] = {torch.SymBool: True, torch.SymInt: 1, torch.SymFloat: 1.0}


def _original(target: Any) -> Any:
    """What NumPy does for a node's target. None if that is no operation of NumPy's."""
    from torch._dynamo import utils

    if isinstance(target, utils.numpy_operator_wrapper):
        return target.op
    if isinstance(target, utils.numpy_method_wrapper):
        return lambda array, *arguments, **named: getattr(array, target.method)(*arguments, **named)
    return getattr(np, target.f.__name__, None) if isinstance(target, utils.numpy_to_tensor_wrapper) else None


def _small(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return np.ones([1] * value.ndim, dtype_name(value.dtype))
    return _NUMBERS.get(type(value), value)


def _type_in_numpy(function: Any, arguments: Any, named: Any) -> str | None:
    """None where the operation goes by the shape, as indexing does. Those keep their operand's type."""
    arguments, named = map_aggregate((arguments, named), _small)
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(function(*arguments, **named).dtype)
    except Exception:
        return None


def _converted(value: Any, dtype: torch.dtype) -> Any:
    return value.to(dtype) if isinstance(value, torch.Tensor) else torch.zeros((), dtype=dtype, device="cpu") + value


def _is_numpy_scalar(node: Any, value: Any) -> bool:
    from torch._dynamo.source import NumpyTensorSource

    is_numpy = isinstance(getattr(node, "_dynamo_source", None), NumpyTensorSource) or _original(node.target)
    return bool(is_numpy) and isinstance(value, torch.Tensor) and value.ndim == 0


class ByNumPysRules(torch.fx.Interpreter):
    """Runs a graph of Dynamo's. An operation whose type it cannot make NumPy's is refused."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False  # which would be added to a refusal's message

    def fetch_args_kwargs_from_env(self, n: torch.fx.Node) -> tuple[Any, Any]:
        """Torch takes a NumPy scalar for a plain number, so it does not widen an image of whole numbers to float64."""
        values = {node: self.env[node] for node in n.all_input_nodes}
        scalars = [node for node, value in values.items() if _is_numpy_scalar(node, value)]
        others = [value for node, value in values.items() if node not in scalars and isinstance(value, torch.Tensor)]
        if others and not _original(n.target) and not any(value.is_floating_point() for value in others):
            values |= {node: values[node].float() for node in scalars if values[node].dtype == torch.float64}
        return torch.fx.node.map_arg((n.args, n.kwargs), values.__getitem__)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, function = target(*args, **kwargs), _original(target)
        if function is None or not isinstance(result, torch.Tensor):
            return result
        wanted = _type_in_numpy(function, args, kwargs) or dtype_name(result.dtype)
        if wanted != dtype_name(result.dtype) and wanted in ("float32", "float64"):
            first = int(function is np.where)  # its condition stays as it is
            operands = (_converted(value, getattr(torch, wanted)) for value in args[first:])
            result = target(*args[:first], *operands, **kwargs)
        if wanted != dtype_name(result.dtype):
            raise Refused(f"computes in {wanted}, with NumPy's {target.__name__.removeprefix('wrapped_')}")
        if function is np.sign and result.is_floating_point():  # torch gives 0 for NaN
            return torch.where(args[0].isnan(), args[0], result)
        return result
