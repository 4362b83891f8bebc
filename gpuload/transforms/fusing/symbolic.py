"""Tensors whose values are terms of a formula, and the operations that rearrange them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.primitives.formulas import Term, Voxel
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array
from gpuload.primitives.volume import Layout
from gpuload.transforms.fusing import terms
from gpuload.transforms.fusing.terms import Refused

MOST_CHANNELS = 256


class Grid(NamedTuple):
    """The spatial axes of the image at `key`."""

    key: Key
    lengths: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A tensor of `shape`, with a term for each of its channels.

    `axes` says which of the grid's axes each of its own is. `terms` has the length 1 along those, and along any other
    axis on which all values are alike. An axis of length 1 never counts as spatial.
    The result of `x[mask]` is kept as all of `x`, `selected_by` the mask. `is_number` marks the result of `item()`.
    """

    terms: Array
    shape: tuple[int, ...]
    axes: tuple[int | None, ...]
    grid: Grid | None = None
    selected_by: Symbolic | None = None
    is_number: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.terms.flat[0].dtype  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def along(self, dim: int) -> Array:
        """The terms, with one for each index along `dim`."""
        if self.axes[dim] is not None or self.shape[dim] > MOST_CHANNELS:
            raise Refused("works along a spatial axis")
        lengths = list(self.terms.shape)
        lengths[dim] = self.shape[dim]
        return np.broadcast_to(self.terms, lengths)

    def holding(self, held: Array, dim: int) -> Symbolic:
        """The same tensor with other terms, and their number as its length along `dim`."""
        shape = list(self.shape)
        shape[dim] = held.shape[dim]
        if not 0 < held.size <= MOST_CHANNELS:
            raise Refused(f"makes an image with no channels or more than {MOST_CHANNELS}")
        return replace(self, terms=held, shape=tuple(shape))


def image(key: Key, shape: Sequence[int], dtype: torch.dtype, layout: Layout) -> Symbolic:
    dim = {"first": 0, "last": len(shape) - 1, "none": None}[layout]
    spatial = [axis for axis in range(len(shape)) if axis != dim]
    count = 1 if dim is None else shape[dim]
    if count > MOST_CHANNELS:
        raise Refused(f"is given an image with more than {MOST_CHANNELS} channels")
    held = np.array([Voxel(dtype, key, channel) for channel in range(count)], object)
    axes = tuple(spatial.index(axis) if axis != dim and length > 1 else None for axis, length in enumerate(shape))
    grid = Grid(key, tuple(shape[axis] for axis in spatial))
    return Symbolic(held.reshape([count if axis == dim else 1 for axis in range(len(shape))]), tuple(shape), axes, grid)


def filled(shape: Sequence[int], term: Term) -> Symbolic:
    return Symbolic(np.full([1] * len(shape), term, object), tuple(shape), (None,) * len(shape))


def as_type(value: Any, dtype: torch.dtype) -> Symbolic:
    """Takes a plain number or a small tensor too."""
    if isinstance(value, Symbolic):
        return value if value.dtype == dtype else pointwise(lambda term: terms.cast(term, dtype), [value])
    if not isinstance(value, torch.Tensor):
        return filled((), terms.number(value, dtype))
    if not 0 < value.numel() <= MOST_CHANNELS:
        raise Refused(f"uses a tensor of {value.numel()} numbers")
    held = np.array([terms.number(entry, dtype) for entry in value.flatten().tolist()], object)
    return Symbolic(held.reshape(value.shape), tuple(value.shape), (None,) * value.ndim)


def whole(value: Any) -> Symbolic:
    """The operand of an operation that goes by the shape, which is not known for what a mask selects."""
    value = as_type(value, value.dtype)
    if value.selected_by is not None:
        raise Refused("goes by the shape of what a mask selects")
    return value  # type: ignore[no-any-return]


def _common_axes(values: Sequence[Symbolic], ndim: int) -> tuple[tuple[int | None, ...], Grid | None]:
    """The spatial axes and the grid of values that are broadcast together."""
    grids = [value.grid for value in values if value.grid is not None]
    if len({grid.lengths for grid in grids}) > 1:
        raise Refused("combines images of different sizes")
    axes: list[int | None] = []
    for dim in range(-ndim, 0):
        present = [value for value in values if value.ndim >= -dim]
        spatial = {value.axes[dim] for value in present} - {None}
        if len(spatial) + any(value.terms.shape[dim] > 1 for value in present) > 1:
            raise Refused("pairs a spatial axis with another axis")
        axes.append(spatial.pop() if spatial else None)
    return tuple(axes), grids[0] if grids else None


def pointwise(function: Callable[..., Term], values: Sequence[Symbolic]) -> Symbolic:
    mask = next((value.selected_by for value in values if value.selected_by is not None), None)
    if mask is not None and any(
        v.selected_by is not mask and (v.selected_by or v.shape not in ((), (1,))) for v in values
    ):
        raise Refused("combines what a mask selects with something else")
    shape = np.broadcast_shapes(*(value.shape for value in values))
    axes, grid = _common_axes(values, len(shape))
    together = np.broadcast(*(value.terms for value in values))
    if together.size > MOST_CHANNELS:
        raise Refused(f"makes an image with more than {MOST_CHANNELS} channels")
    held = np.array([function(*operands) for operands in together], object).reshape(together.shape)
    return Symbolic(held, shape, axes, grid, mask)


def permute(x: Symbolic, dims: Sequence[int]) -> Symbolic:
    shape, axes = tuple(x.shape[dim] for dim in dims), tuple(x.axes[dim] for dim in dims)
    return Symbolic(x.terms.transpose(dims), shape, axes, x.grid)


def transpose(x: Symbolic, first: int, second: int) -> Symbolic:
    dims = list(range(x.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return permute(x, dims)


def view(x: Symbolic, size: Sequence[int]) -> Symbolic:
    """It may add and drop axes of length 1, and regroup the channel axes that come before all spatial ones."""
    rest = math.prod(x.shape) // abs(math.prod(size))
    shape = tuple(rest if length == -1 else length for length in size)
    old = [dim for dim, length in enumerate(x.shape) if length > 1]
    new = [dim for dim, length in enumerate(shape) if length > 1]
    came_from = {}
    while old and new and x.shape[old[-1]] == shape[new[-1]]:
        came_from[new.pop()] = old.pop()
    if any(x.axes[dim] is not None for dim in old):
        raise Refused("reshapes an image")
    for dim in old:
        x = x.holding(x.along(dim), dim)
    lengths = [x.terms.shape[came_from[dim]] if dim in came_from else length for dim, length in enumerate(shape)]
    axes = tuple(x.axes[came_from[dim]] if dim in came_from else None for dim in range(len(shape)))
    return Symbolic(x.terms.reshape(lengths), shape, axes, x.grid)


def unsqueeze(x: Symbolic, dim: int) -> Symbolic:
    dim %= x.ndim + 1
    return view(x, (*x.shape[:dim], 1, *x.shape[dim:]))


def squeeze(x: Symbolic, dim: int | Sequence[int] | None = None) -> Symbolic:
    dims = range(x.ndim) if dim is None else [d % max(x.ndim, 1) for d in np.atleast_1d(dim)]
    return view(x, [length for axis, length in enumerate(x.shape) if length > 1 or axis not in dims])


def expand(x: Symbolic, size: Sequence[int], implicit: bool = False) -> Symbolic:
    x = view(x, (1,) * (len(size) - x.ndim) + x.shape)
    return replace(x, shape=tuple(old if new == -1 else new for old, new in zip(x.shape, size, strict=True)))


def take(x: Symbolic, dim: int, indices: Any) -> Symbolic:
    if isinstance(indices, Symbolic):
        raise Refused("looks values up by an image")
    return x.holding(x.along(dim).take(np.atleast_1d(indices), dim), dim)


def select(x: Symbolic, dim: int, index: int) -> Symbolic:
    return squeeze(take(x, dim, [index]), dim)


def sliced(x: Symbolic, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Symbolic:
    indices = range(x.shape[dim])[start:end:step]
    return x if len(indices) == x.shape[dim] else take(x, dim, np.array(indices, int))


def split(x: Symbolic, sizes: int | Sequence[int], dim: int = 0) -> list[Symbolic]:
    ends = np.arange(sizes, x.shape[dim] + sizes, sizes) if isinstance(sizes, int) else np.cumsum(sizes)
    return [sliced(x, dim, int(start), int(end)) for start, end in zip([0, *ends], ends, strict=False)]


def cat(parts: Sequence[Symbolic], dim: int = 0) -> Symbolic:
    held, dim = [part.along(dim) for part in parts], dim % parts[0].ndim
    axes, grid = _common_axes(parts, parts[0].ndim)
    columns = np.broadcast_arrays(*(piece for each in held for piece in np.split(each, each.shape[dim], dim)))
    return replace(parts[0], axes=axes, grid=grid).holding(np.concatenate(columns, dim), dim)


def repeat(x: Symbolic, repeats: Sequence[int]) -> Symbolic:
    x = view(x, (1,) * (len(repeats) - x.ndim) + x.shape)
    for dim, times in enumerate(repeats):
        x = x if times == 1 else take(x, dim, np.tile(np.arange(x.shape[dim]), times))
    return x


def flip(x: Symbolic, dims: Sequence[int]) -> Symbolic:
    for dim in dims:
        x = take(x, dim, np.arange(x.shape[dim])[::-1])
    return x


def copy(x: Symbolic, source: Any, non_blocking: bool = False) -> Symbolic:
    return pointwise(lambda _, term: term, [x, whole(as_type(source, x.dtype))])


def slice_scatter(
    x: Symbolic, source: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Symbolic:
    indices, source = range(x.shape[dim])[start:end:step], whole(as_type(source, x.dtype))
    if len(indices) == x.shape[dim]:
        return copy(x, source)
    pieces = [take(source, dim, indices.index(i)) if i in indices else take(x, dim, i) for i in range(x.shape[dim])]
    return cat(pieces, dim)


def select_scatter(x: Symbolic, source: Any, dim: int, index: int) -> Symbolic:
    index %= x.shape[dim]
    return slice_scatter(x, unsqueeze(whole(source), dim), dim, index, index + 1)


def _only_index(indices: Sequence[Any]) -> tuple[int, Any]:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise Refused("indexes with several tensors at once")
    return given[0]


def index(x: Symbolic, indices: Sequence[Any]) -> Symbolic:
    dim, by = _only_index(indices)
    if isinstance(by, torch.Tensor) and by.ndim == 1:
        return take(x, dim, np.arange(x.shape[dim])[by.numpy()])
    if by.dtype != torch.bool or tuple(by.shape) != x.shape:
        raise Refused("indexes an image with what is neither a list of channels nor a mask of its shape")
    return replace(pointwise(lambda term, _: term, [x, whole(by)]), selected_by=whole(by))


def index_put(x: Symbolic, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Symbolic:
    dim, mask = _only_index(indices)
    new = as_type(values, x.dtype)
    if accumulate or mask.dtype != torch.bool or (new.selected_by is not mask and math.prod(new.shape) > 1):
        raise Refused("assigns what is neither one number nor selected by the same mask")
    new = replace(new, selected_by=None) if new.selected_by is mask else view(whole(new), ())
    return pointwise(terms.where, [view(whole(mask), (*mask.shape, *[1] * (x.ndim - dim - mask.ndim))), new, x])


# By the names of ATen's operators. Each takes that operator's arguments.
REARRANGING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "_unsafe_view", "reshape"), view),
    **dict.fromkeys(("split", "split_with_sizes"), split),
    "copy": copy,
    "expand": expand,
    "flip": flip,
    "index": index,
    "index_put": index_put,
    "index_select": take,
    "permute": permute,
    "repeat": repeat,
    "select": select,
    "select_scatter": select_scatter,
    "slice": sliced,
    "slice_scatter": slice_scatter,
    "squeeze": squeeze,
    "transpose": transpose,
    "unbind": lambda x, dim=0: [select(x, dim, index) for index in range(x.shape[dim])],
    "unsqueeze": unsqueeze,
}
