"""Sums, means and extremes: across the channels of each voxel, or over whole images."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from gpuload.core.dtypes import WIDE
from gpuload.primitives.formulas import Statistic, Summed, Term
from gpuload.transforms.fusing import symbolic, terms
from gpuload.transforms.fusing.symbolic import Symbolic, as_type, pointwise
from gpuload.transforms.fusing.terms import Refused

Dims = int | Sequence[int] | None

# The members of a summary, in the order of kernels/formulas.h.
_SUM, _SQUARES, _LOW, _HIGH = range(4)


def _listed(x: Symbolic, dim: Dims) -> list[int]:
    """The axes that are reduced. No axis stands for all."""
    given = [] if dim is None or x.selected_by else np.atleast_1d(dim).tolist()
    return sorted({axis % x.ndim for axis in given}) if given and x.ndim else list(range(x.ndim))


def _is_over_space(x: Symbolic, dims: Sequence[int]) -> bool:
    reduced = {dim in dims for dim, axis in enumerate(x.axes) if axis is not None}
    if len(reduced) > 1:
        raise Refused("reduces only some of the spatial axes")
    return reduced == {True}


def _each_group(x: Symbolic, dims: Sequence[int], results: Callable[[list[list[Term]]], list[Term]]) -> Symbolic:
    """The tensor of `results`, which gets the terms of each group that is reduced to one. The `dims` are kept."""
    for dim in dims:
        x = x if x.axes[dim] is not None else x.holding(x.along(dim), dim)
    lengths = [1 if dim in dims else length for dim, length in enumerate(x.terms.shape)]
    groups = np.moveaxis(x.terms, dims, range(-len(dims), 0)).reshape(math.prod(lengths), -1).tolist()
    shape = tuple(1 if dim in dims else length for dim, length in enumerate(x.shape))
    axes = tuple(None if dim in dims else axis for dim, axis in enumerate(x.axes))
    grid = None if _is_over_space(x, dims) else x.grid
    return Symbolic(np.array(results(groups), object).reshape(lengths), shape, axes, grid)


def _folded(x: Symbolic, dims: Sequence[int], combine: Callable[[Term, Term], Term]) -> Symbolic:
    return _each_group(x, dims, lambda groups: [reduce(combine, group) for group in groups])


def _finished(result: Symbolic, x: Symbolic, dims: Sequence[int], keepdim: bool) -> Symbolic:
    if x.selected_by is not None:
        return symbolic.view(result, (1,) * keepdim)
    return result if keepdim or not dims else symbolic.squeeze(result, dims)


class Reductions:
    """The reductions of one graph. All those over the same values share one pass."""

    def __init__(self) -> None:
        self._summed: dict[Any, Summed] = {}

    def _member(self, x: Symbolic, dims: Sequence[int], member: int) -> Symbolic:
        def members(groups: list[list[Term]]) -> list[Term]:
            assert x.grid is not None
            listed = tuple(term for group in groups for term in group)
            summed = self._summed.setdefault((listed, len(groups), x.grid), Summed(listed, len(groups), x.grid.key))
            return [Statistic(torch.float64, summed, 4 * group + member) for group in range(len(groups))]

        return _each_group(x, dims, members)

    def _total(self, x: Symbolic, dims: Sequence[int], squared: bool = False) -> Symbolic:
        """The sum of the values or of their squares: in float64 over space, and else in their own type."""
        if (mask := x.selected_by) is not None:
            x = symbolic.index_put(symbolic.filled(x.shape, terms.number(0, x.dtype)), [mask], x)
        if _is_over_space(x, dims):
            return self._member(x, dims, _SQUARES if squared else _SUM)
        return _folded(pointwise(lambda v: terms.multiply(v, v), [x]) if squared else x, dims, terms.add)

    def _shared_out(self, total: Symbolic, x: Symbolic, dims: Sequence[int], fewer: float = 0) -> Symbolic:
        """`total` divided by the number of values that were reduced, less `fewer`."""
        if x.selected_by is not None:
            count = as_type(self._total(as_type(x.selected_by, torch.float32), dims), total.dtype)
            return pointwise(lambda v, n: terms.divide(v, terms.most(terms.subtract(n, fewer), 0)), [total, count])
        length = max(math.prod(x.shape[dim] for dim in dims) - fewer, 0)
        if length and total.dtype != x.dtype:  # a GPU divides doubles slowly, and the result is rounded anyway
            return pointwise(lambda v: terms.multiply(v, 1 / length), [total])
        return pointwise(lambda v: terms.divide(v, length), [total])

    def sum(self, result: torch.dtype, x: Symbolic, dim: Dims = None, keepdim: bool = False, **_: Any) -> Symbolic:
        x, dims = as_type(x, result), _listed(x, dim)
        return _finished(as_type(self._total(x, dims), result), x, dims, keepdim)

    def mean(self, result: torch.dtype, x: Symbolic, dim: Dims = None, keepdim: bool = False, **_: Any) -> Symbolic:
        x, dims = as_type(x, result), _listed(x, dim)
        return _finished(as_type(self._shared_out(self._total(x, dims), x, dims), result), x, dims, keepdim)

    def var(
        self, result: torch.dtype, x: Symbolic, dim: Dims = None, correction: float | None = None, keepdim: bool = False
    ) -> Symbolic:
        dims = _listed(x, dim)
        if x.dtype in WIDE or x.selected_by is not None or not _is_over_space(x, dims):
            centred = pointwise(terms.subtract, [x, self.mean(result, x, dims, keepdim=True)])
            squares = self._total(centred, dims, squared=True)
        else:  # float64 has digits enough to do it in one pass, but for the exact zero of a constant image
            share = 1 / math.prod(x.shape[dim] for dim in dims)

            def about_mean(total: Term, squares: Term, low: Term, high: Term) -> Term:
                spread = terms.most(terms.subtract(squares, terms.multiply(terms.multiply(total, total), share)), 0)
                return terms.where(terms.equal(low, high), terms.multiply(spread, 0), spread)

            squares = pointwise(about_mean, [self._member(x, dims, member) for member in range(4)])
        variance = self._shared_out(squares, x, dims, 1 if correction is None else correction)
        return _finished(as_type(variance, result), x, dims, keepdim)

    def std(self, *arguments: Any, **named: Any) -> Symbolic:
        return pointwise(terms.root, [self.var(*arguments, **named)])

    def _extreme(self, is_greatest: bool, x: Symbolic, dim: Dims = None, keepdim: bool = False) -> Symbolic:
        dims = _listed(symbolic.whole(x), dim)
        if not _is_over_space(x, dims):
            return _finished(_folded(x, dims, terms.most if is_greatest else terms.least), x, dims, keepdim)
        found = self._member(x, dims, _HIGH if is_greatest else _LOW)
        if x.dtype.is_floating_point:
            squares = self._member(x, dims, _SQUARES)
            found = pointwise(lambda v, nan: terms.where(terms.equal(nan, nan), v, nan), [found, squares])
        return _finished(as_type(found, x.dtype), x, dims, keepdim)

    def amax(self, _: torch.dtype, *arguments: Any, **named: Any) -> Symbolic:
        return self._extreme(True, *arguments, **named)

    def amin(self, _: torch.dtype, *arguments: Any, **named: Any) -> Symbolic:
        return self._extreme(False, *arguments, **named)

    def any(self, result: torch.dtype, x: Symbolic, *arguments: Any, **named: Any) -> Symbolic:
        return as_type(self._extreme(True, as_type(x, torch.bool), *arguments, **named), result)

    def all(self, result: torch.dtype, x: Symbolic, *arguments: Any, **named: Any) -> Symbolic:
        return as_type(self._extreme(False, as_type(x, torch.bool), *arguments, **named), result)

    def _position(self, is_greatest: bool, x: Symbolic, dim: int | None = None, keepdim: bool = False) -> Symbolic:
        """The first channel with the extreme value. A NaN beats every number."""
        if dim is None or _is_over_space(symbolic.whole(x), dims := _listed(x, dim)):
            raise Refused("looks for a position in an image")

        def position(group: list[Term]) -> Term:
            best, found = group[0], terms.number(0, torch.int16)
            for channel, value in enumerate(group[1:], 1):
                loses = terms.at_most(value, best) if is_greatest else terms.at_most(best, value)
                stays = terms.either(loses, terms.unequal(best, best))
                best, found = terms.where(stays, best, value), terms.where(stays, found, channel)
            return terms.cast(found, torch.int64)

        return _finished(_each_group(x, dims, lambda groups: list(map(position, groups))), x, dims, keepdim)

    def argmax(self, _: torch.dtype, *arguments: Any, **named: Any) -> Symbolic:
        return self._position(True, *arguments, **named)

    def argmin(self, _: torch.dtype, *arguments: Any, **named: Any) -> Symbolic:
        return self._position(False, *arguments, **named)

    def max(self, _: torch.dtype, x: Symbolic, *arguments: Any) -> Any:
        values = self._extreme(True, x, *arguments)
        return (values, self._position(True, x, *arguments)) if arguments else values

    def min(self, _: torch.dtype, x: Symbolic, *arguments: Any) -> Any:
        values = self._extreme(False, x, *arguments)
        return (values, self._position(False, x, *arguments)) if arguments else values


# The methods that stand for ATen's operators. Each takes the type of the result, then that operator's arguments.
REDUCING = frozenset(name for name in vars(Reductions) if not name.startswith("_"))
