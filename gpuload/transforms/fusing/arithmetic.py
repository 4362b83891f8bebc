"""ATen's operators that work on each value by itself."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from gpuload.primitives.formulas import Term
from gpuload.transforms.fusing import terms
from gpuload.transforms.fusing.symbolic import Symbolic, as_type, pointwise
from gpuload.transforms.fusing.terms import Refused

# It takes the type of the result, then the operator's own arguments.
Operator = Callable[..., Symbolic]


def _in_result_type(function: Callable[..., Term]) -> Operator:
    """Torch converts the operands of most operators to the type of the result first."""
    return lambda result, *operands: pointwise(function, [as_type(operand, result) for operand in operands])


def _common_type(first: Any, second: Any) -> torch.dtype:
    def like(value: Any) -> Any:
        if not isinstance(value, Symbolic):
            return value
        example = torch.zeros([1] * min(value.ndim, 1), dtype=value.dtype, device="cpu")
        return example.item() if value.is_number else example

    return torch.result_type(like(first), like(second))


def _comparing(function: Callable[..., Term]) -> Operator:
    return lambda _, x, y: _in_result_type(function)(_common_type(x, y), x, y)


def _rounding(function: Callable[[Term], Term]) -> Operator:
    return _in_result_type(lambda x: function(x) if x.dtype.is_floating_point else x)


def _summing(function: Callable[..., Term]) -> Operator:
    def apply(result: torch.dtype, x: Any, y: Any, alpha: float = 1) -> Symbolic:
        return _in_result_type(function)(result, x, y if alpha == 1 else POINTWISE["mul"](result, y, alpha))

    return apply


def _div(result: torch.dtype, x: Any, y: Any, rounding_mode: str | None = None) -> Symbolic:
    if rounding_mode == "trunc":
        raise Refused("divides with rounding_mode='trunc'")
    return _in_result_type(terms.floor_divide if rounding_mode else terms.divide)(result, x, y)


def _clamp(result: torch.dtype, x: Any, min: Any = None, max: Any = None) -> Symbolic:
    x = as_type(x, result) if min is None else POINTWISE["maximum"](result, x, min)
    return x if max is None else POINTWISE["minimum"](result, x, max)


def _where(result: torch.dtype, holds: Any, x: Any, y: Any) -> Symbolic:
    return pointwise(terms.where, [as_type(holds, torch.bool), as_type(x, result), as_type(y, result)])


def _nan_to_num(
    result: torch.dtype, x: Symbolic, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Symbolic:
    if not result.is_floating_point:
        return x

    def mended(value: Term) -> Term:
        limits = torch.finfo(result)
        finite = terms.where(terms.equal(value, torch.inf), limits.max if posinf is None else posinf, value)
        finite = terms.where(terms.equal(value, -torch.inf), limits.min if neginf is None else neginf, finite)
        return terms.where(terms.equal(value, value), finite, nan or 0)

    return pointwise(mended, [x])


def _isin(_: torch.dtype, x: Any, listed: Any, assume_unique: bool = False, invert: bool = False) -> Symbolic:
    if isinstance(listed, Symbolic):
        raise Refused("looks for values in an image")
    dtype = _common_type(x, listed)
    values = list(as_type(listed, dtype).terms.flat)
    found = pointwise(lambda v: reduce(terms.either, (terms.equal(v, other) for other in values)), [as_type(x, dtype)])
    return pointwise(terms.invert, [found]) if invert else found


def _round(result: torch.dtype, x: Any, decimals: int = 0) -> Symbolic:
    if decimals:
        raise Refused("rounds to decimals")
    return _rounding(partial(terms.named, "Round"))(result, x)


_IN_RESULT_TYPE: dict[str, Callable[..., Term]] = {
    **{name.lower(): partial(terms.named, name) for name in ["Cos", "Expm1", "Log10", "Log1p", "Log2", "Sin", "Tanh"]},
    **dict.fromkeys(("bitwise_and", "logical_and"), terms.both),
    **dict.fromkeys(("bitwise_or", "logical_or"), terms.either),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), terms.xor),
    **dict.fromkeys(("bitwise_not", "logical_not"), terms.invert),
    **dict.fromkeys(("maximum", "clamp_min"), terms.most),
    **dict.fromkeys(("minimum", "clamp_max"), terms.least),
    **dict.fromkeys(("sign", "sgn"), terms.sign),
    "abs": terms.absolute,
    "exp": terms.exp,
    "floor_divide": terms.floor_divide,
    "fmod": terms.truncated_remainder,
    "log": terms.log,
    "mul": terms.multiply,
    "neg": terms.negate,
    "pow": terms.power,
    "reciprocal": lambda x: terms.divide(1, x),
    "relu": lambda x: terms.most(x, 0),
    "remainder": terms.remainder,
    "rsqrt": lambda x: terms.divide(1, terms.root(x)),
    "sigmoid": lambda x: terms.divide(1, terms.add(1, terms.exp(terms.negate(x)))),
    "sqrt": terms.root,
}
_COMPARING: dict[str, Callable[..., Term]] = {
    "eq": terms.equal,
    "ne": terms.unequal,
    "lt": terms.less,
    "le": terms.at_most,
    "gt": lambda x, y: terms.less(y, x),
    "ge": lambda x, y: terms.at_most(y, x),
}
POINTWISE: dict[str, Operator] = {
    **{name: _in_result_type(function) for name, function in _IN_RESULT_TYPE.items()},
    **{name: _comparing(function) for name, function in _COMPARING.items()},
    "add": _summing(terms.add),
    "ceil": _rounding(terms.ceil),
    "clamp": _clamp,
    "div": _div,
    "fill": lambda result, x, value: pointwise(lambda _, term: term, [x, as_type(value, result)]),
    "floor": _rounding(terms.floor),
    "hardtanh": lambda result, x, low=-1, high=1: _clamp(result, x, low, high),
    "isin": _isin,
    "isinf": lambda _, x: _in_result_type(lambda v: terms.equal(terms.absolute(v), torch.inf))(torch.float64, x),
    "isnan": lambda result, x: POINTWISE["ne"](result, x, x),
    "masked_fill": lambda result, x, mask, value: _where(result, mask, value, x),
    "nan_to_num": _nan_to_num,
    "round": _round,
    "rsub": lambda result, x, y, alpha=1: POINTWISE["sub"](result, y, x, alpha),
    "sub": _summing(terms.subtract),
    "trunc": _rounding(terms.trunc),
    "where": _where,
    "zero": lambda result, x: POINTWISE["fill"](result, x, 0),
}
