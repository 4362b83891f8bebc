"""Follows a graph of ATen's operators with symbolic tensors, which leaves a formula in each of its results."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from gpuload.transforms.fusing import symbolic, terms
from gpuload.transforms.fusing.arithmetic import POINTWISE
from gpuload.transforms.fusing.reductions import REDUCING, Reductions
from gpuload.transforms.fusing.symbolic import REARRANGING, Symbolic, as_type, pointwise, whole
from gpuload.transforms.fusing.terms import Refused

_COPYING = frozenset(["_to_copy", "alias", "clone", "contiguous", "detach", "lift_fresh", "lift_fresh_copy"])
# What is left empty may hold anything, and so zeros too.
_FILLS = {"empty": 0, "zeros": 0, "ones": 1, "full": None}
# Python's own arithmetic, on the results of `item()`.
_ON_NUMBERS = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.neg: "neg"}


@dataclass(frozen=True)
class _Count:
    """The number of values that `mask` selects. Dynamo asserts what it has assumed of it."""

    mask: Symbolic


def _type_of(example: Any) -> torch.dtype:
    if isinstance(example, list | tuple):
        return _type_of(example[0])
    if isinstance(example, torch.Tensor):
        return example.dtype
    return torch.float64 if isinstance(example, float | torch.SymFloat) else torch.int64


def _holds(kind: type, value: Any) -> bool:
    return any(_holds(kind, entry) for entry in value) if isinstance(value, list | tuple) else isinstance(value, kind)


class Interpreter:
    """`inputs` has a Symbolic for each image, and the value of anything else. An image that the graph writes into is
    replaced in that list."""

    def __init__(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._module, self.inputs = module, list(inputs)
        self._reductions = Reductions()

    def results(self) -> list[Any]:
        graph = self._module.graph
        places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
        values: dict[torch.fx.Node, Any] = {node: self.inputs[place] for node, place in places.items()}
        for node in graph.nodes:
            arguments: Any = torch.fx.node.map_arg(node.args, values.__getitem__)
            if node.op == "get_attr":
                values[node] = getattr(self._module, node.target)
            elif node.target is torch.ops.aten.copy_.default:
                if not isinstance(arguments[0], Symbolic):
                    raise Refused("changes a tensor outside the sample")
                values[node] = self.inputs[places[node.args[0]]] = symbolic.copy(*arguments)
            elif node.op == "call_function":
                values[node] = self._call(node, arguments, torch.fx.node.map_arg(node.kwargs, values.__getitem__))
        return list(arguments[0])

    def _call(self, node: torch.fx.Node, arguments: Sequence[Any], named: Any) -> Any:
        target: Any = node.target
        if not isinstance(target, torch._ops.OpOverload):
            return _in_python(target, node.meta.get("val"), arguments)
        name = target.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in target.tags:
            raise Refused(f"draws random numbers, with {name}")
        if target.namespace != "aten" or target._schema.is_mutable:
            raise Refused(f"calls {name}")
        if torch.device(named.get("device") or "cpu").type != "cpu":
            raise Refused("moves a tensor to another device")
        if name.removeprefix("new_").removesuffix("_like") in _FILLS:
            return _filled(name, _type_of(node.meta["val"]), arguments)
        if not _holds(Symbolic, [*arguments, *named.values()]):
            if node.meta.get("val") is None and name != "_assert_scalar":
                raise Refused(f"calls {name}")
            return target(*arguments, **named)
        return self._on_images(name, _type_of(node.meta.get("val")), arguments, named)

    def _on_images(self, name: str, dtype: torch.dtype, arguments: Sequence[Any], named: Any) -> Any:
        first, *others = arguments
        if name in _COPYING or name == "scalar_tensor":
            return replace(as_type(first, dtype), is_number=False)
        if name in POINTWISE:
            return POINTWISE[name](dtype, *arguments, **named)
        if name in REARRANGING:
            return REARRANGING[name](whole(first), *others, **named)
        if name in REDUCING:
            return getattr(self._reductions, name)(dtype, *arguments, **named)
        if name in ("cat", "stack"):
            dim, parts = others[0] if others else 0, [whole(as_type(part, dtype)) for part in first]
            return symbolic.cat([symbolic.unsqueeze(part, dim) for part in parts] if name == "stack" else parts, dim)
        if name == "_softmax":
            greatest = self._reductions.amax(dtype, first, others[0], True)
            powers = pointwise(lambda x, most: terms.exp(terms.subtract(x, most)), [first, greatest])
            return pointwise(terms.divide, [powers, self._reductions.sum(dtype, powers, others[0], True)])
        if name == "_local_scalar_dense":
            return replace(as_type(symbolic.view(whole(first), ()), dtype), is_number=True)
        if name == "sym_size":
            return first.shape[others[0]] if first.selected_by is None else _Count(first.selected_by)
        raise Refused("checks the values of an image" if "assert" in name else f"calls {name}")


def _filled(name: str, dtype: torch.dtype, arguments: Sequence[Any]) -> Symbolic:
    fill = _FILLS[name.removeprefix("new_").removesuffix("_like")]
    value = as_type(arguments[-1] if fill is None else fill, dtype)
    if name.endswith("_like"):
        return pointwise(lambda _, term: term, [as_type(arguments[0], arguments[0].dtype), value])
    shape = arguments[name.startswith("new_")]
    if _holds(_Count, shape):
        raise Refused("goes by the shape of what a mask selects")
    return symbolic.filled(shape, value.terms.item())


def _in_python(function: Any, example: Any, arguments: Sequence[Any]) -> Any:
    """One of the functions that Dynamo keeps in a graph for sizes and plain numbers."""
    if function is operator.getitem or not (_holds(Symbolic, arguments) or _holds(_Count, arguments)):
        return function(*arguments)
    if _holds(_Count, arguments):
        if (function, arguments[-1]) in ((operator.ge, 0), (operator.eq, arguments[0])):
            return True
        raise Refused("goes by the shape of what a mask selects")
    if function not in _ON_NUMBERS:
        raise Refused(f"calls {function.__name__} on a number from an image")
    return replace(POINTWISE[_ON_NUMBERS[function]](_type_of(example), *arguments), is_number=True)
