"""Torch's arithmetic on single values, as terms of a formula."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from gpuload.core.dtypes import FORMATS, dtype_name
from gpuload.primitives.formulas import Number, Operation, Term

# The types in which kernels compute just as torch does. Any other may only be converted to and from.
_COMPUTED = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)


class Refused(Exception):
    """A function cannot become a kernel. The message says why, as the end of a sentence about the function."""


def number(value: float, dtype: torch.dtype) -> Term:
    if dtype == torch.bool:
        return Number(dtype, bool(value))
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        if not max(limits.min, -(2**53)) <= value <= min(limits.max, 2**53):
            raise Refused(f"uses the number {value} with the type {dtype_name(dtype)}")
        return Number(dtype, math.trunc(value))
    return Number(dtype, value) if dtype in _COMPUTED else cast(Number(torch.float64, value), dtype)


def cast(term: Term, dtype: torch.dtype) -> Term:
    if dtype not in FORMATS:
        raise Refused(f"uses the type {dtype_name(dtype)}")
    return term if term.dtype == dtype else Operation(dtype, f"To<{FORMATS[dtype]}>", term.dtype, (term,))


def _operation(name: str, operands: tuple[Term | float, ...], result: torch.dtype | None = None) -> Term:
    """The terms among `operands` have one type, which the plain numbers take too."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Term))
    if dtype not in _COMPUTED:
        raise Refused(f"computes in {dtype_name(dtype)}")
    terms = tuple(operand if isinstance(operand, Term) else number(operand, dtype) for operand in operands)
    return Operation(result or dtype, name, dtype, terms)


def _closed(name: str) -> Callable[..., Term]:
    """An operation whose result is always a value of its operands' type."""
    return lambda *operands: _operation(name, operands)


def _wrapping(name: str) -> Callable[..., Term]:
    """An operation whose whole results wrap around."""

    def apply(*operands: Term | float) -> Term:
        term = _operation(name, operands)
        if term.dtype.is_floating_point or term.dtype == torch.int64:
            return term
        return Operation(term.dtype, f"To<{FORMATS[term.dtype]}>", term.dtype, (term,))

    return apply


def _comparison(name: str) -> Callable[..., Term]:
    return lambda *operands: _operation(name, operands, torch.bool)


add, subtract, multiply, negate = map(_wrapping, ("Add", "Subtract", "Multiply", "Negate"))
divide, least, most, both, either, xor = map(_closed, ("Divide", "Least", "Most", "And", "Or", "Xor"))
root, exp, log, floor = map(_closed, ("Root", "Exp", "Log", "Floor"))
equal, unequal, less, at_most = map(_comparison, ("Equal", "Unequal", "Less", "LessOrEqual"))


def named(name: str, *operands: Term | float) -> Term:
    """A function of the maths library, by its name in kernels/formulas.h."""
    return _operation(name, operands)


def where(holds: Term, chosen: Term | float, otherwise: Term | float) -> Term:
    term = _operation("Where", (chosen, otherwise))
    assert isinstance(term, Operation)
    return Operation(term.dtype, term.name, term.taken_as, (holds, *term.operands))


def truth(x: Term) -> Term:
    return cast(x, torch.bool)


def absolute(x: Term) -> Term:
    return named("Absolute", x) if x.dtype.is_floating_point else where(less(x, 0), negate(x), x)


def invert(x: Term) -> Term:
    if x.dtype == torch.bool:
        return equal(x, 0)
    return xor(x, 255 if x.dtype == torch.uint8 else -1)


def sign(x: Term) -> Term:
    return x if x.dtype == torch.bool else subtract(cast(less(0, x), x.dtype), cast(less(x, 0), x.dtype))


def ceil(x: Term) -> Term:
    return negate(floor(negate(x)))


def trunc(x: Term) -> Term:
    return where(less(x, 0), ceil(x), floor(x))


def power(x: Term, exponent: Term) -> Term:
    """Torch multiplies and takes roots where it can, which gives other results at zero and infinity."""
    known = exponent.value if isinstance(exponent, Number) else None
    if known in (1, 2, 3):
        return x if known == 1 else multiply(x, x) if known == 2 else multiply(multiply(x, x), x)
    if not x.dtype.is_floating_point:
        raise Refused("raises whole numbers to a power above 3")
    if known in (0.5, -0.5):
        return root(x) if known > 0 else divide(1, root(x))
    return named("Power", x, exponent)


def truncated_remainder(x: Term, divisor: Term) -> Term:
    """Torch raises an error for a whole divisor of zero, which a kernel cannot."""
    if x.dtype.is_floating_point:
        return named("Remainder", x, divisor)
    if not isinstance(divisor, Number) or divisor.value in (0, -1):
        raise Refused("divides whole numbers by what may be zero")
    return subtract(x, multiply(named("Quotient", x, divisor), divisor))


def _is_rounded_up(rest: Term, divisor: Term) -> Term:
    """Whether the quotient that was truncated, leaving `rest`, lies above the true one."""
    return both(unequal(rest, 0), xor(less(rest, 0), less(divisor, 0)))


def remainder(x: Term, divisor: Term) -> Term:
    rest = truncated_remainder(x, divisor)
    return where(_is_rounded_up(rest, divisor), add(rest, divisor), rest)


def floor_divide(x: Term, divisor: Term) -> Term:
    rest = truncated_remainder(x, divisor)
    above = cast(_is_rounded_up(rest, divisor), x.dtype)
    if not x.dtype.is_floating_point:
        return subtract(named("Quotient", x, divisor), above)
    quotient = named("Round", subtract(divide(subtract(x, rest), divisor), above))
    return where(equal(divisor, 0), divide(x, divisor), quotient)
