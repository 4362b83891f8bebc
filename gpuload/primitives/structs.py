"""Python's side of the structs in kernels/: a tree of them gives both a C++ type and the table that fills it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from gpuload.core.sizes import rounded_up

Array = NDArray[Any]
Mask = NDArray[np.bool_]

_ROW_ALIGNMENT = 16  # as in kernels/launch.h
_C_TYPES = {"int32": "int", "int64": "i64", "uint32": "u32", "uint64": "u64", "float32": "float", "float64": "double"}


def compact(values: Any) -> Any:
    """One row of an array that was broadcast along the rows."""
    return values[..., :1] if isinstance(values, np.ndarray) and values.ndim and not values.strides[-1] else values


def spread(values: Array, shape: tuple[int, ...]) -> Array:
    """As np.broadcast_to, which takes ten times as long to find that there is nothing to do."""
    return values if values.shape == shape else np.broadcast_to(values, shape)


def _typed(dtype: type) -> Callable[[ArrayLike], Array]:
    return lambda values: np.array(compact(values), dtype, copy=None, ndmin=1)


i32, i64, u32, f32, f64 = map(_typed, (np.int32, np.int64, np.uint32, np.float32, np.float64))


def take(values: Array, rows: Array) -> Array:
    return values if values.shape[-1] == 1 else values.take(rows, axis=-1)


@dataclass(eq=False)
class Buffer:
    """Memory that every batch gets anew, of shape `shapes[batch]`. An immediate program allocates it at once."""

    shapes: list[Any]
    dtype: torch.dtype
    tensor: torch.Tensor | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Pointer:
    """Per row, an offset in bytes into `buffer`, or an address where `relative` is 0."""

    buffer: Buffer | None
    offset: Array
    relative: Array

    def take(self, rows: Array) -> Pointer:
        return Pointer(self.buffer, take(self.offset, rows), take(self.relative, rows))


class Part(Protocol):
    """A field that is not a plain number."""

    def take(self, rows: Array) -> Self: ...


class Struct:
    """The C++ struct `name<*static, *types of the fields that are parts>`, with a value for each of its members.

    Fields have the names, the types and the order of the C++ declaration, or the kernel does not compile. The member
    `in` is spelled `inner`, because Python reserves that word.
    """

    __slots__ = ("costly", "fields", "name", "nodes", "static")

    def __init__(self, name: str, /, *static: object, costly: Any = False, **fields: Array | Part) -> None:
        self.name, self.static, self.fields = name, static, fields
        self.costly: bool = costly  # whether it is cheaper to store the result than to evaluate it twice
        self.nodes = int("inner" in fields)  # how many structs in the tree read an input
        for part in fields.values():
            if type(part) is Struct:
                self.costly, self.nodes = self.costly or part.costly, self.nodes + part.nodes

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def but(self, **fields: Array | Part) -> Struct:
        return Struct(self.name, *self.static, costly=self.costly, **{**self.fields, **fields})

    def take(self, rows: Array) -> Struct:
        fields = self.fields.items()
        return self.but(**{name: take(v, rows) if isinstance(v, np.ndarray) else v.take(rows) for name, v in fields})


class Flattened:
    """The C++ type of a tree, its numbers in order, and the buffers that it points into.

    `checks` is C++ that compiles only if `layout` puts every number where the struct's member of that name lies.
    """

    _layouts: dict[tuple[Any, ...], tuple[np.dtype[Any], str]] = {}  # noqa: RUF012

    def __init__(self, root: Struct, resolve: Callable[[Any], Struct]) -> None:
        self.buffers: list[Buffer] = []
        self._numbers: list[Array] = []
        self._spelling: list[Any] = []  # so that every caller's fields are checked, and not only the first one's
        self._resolve = resolve
        self.type, members = self._visit(root)
        key = self.type, *self._spelling
        if key not in self._layouts:
            nested = _c_layout(members)
            self._layouts[key] = _flat_layout(nested), "".join(_checks(nested, "Row", itertools.count()))
        self.layout, self.checks = self._layouts[key]

    def _visit(self, part: Any) -> tuple[str, dict[str, Any]]:
        if isinstance(part, Pointer):
            if part.buffer is not None and part.buffer not in self.buffers:
                self.buffers.append(part.buffer)
            slot = -1 if part.buffer is None else self.buffers.index(part.buffer)
            part = Struct("Pointer", slot, offset=part.offset, relative=part.relative)
        elif not isinstance(part, Struct):
            part = self._resolve(part)
        arguments, members = [str(argument) for argument in part.static], dict(part.fields)
        self._spelling += members
        for name, value in part.fields.items():
            if isinstance(value, np.ndarray):
                self._numbers.append(value)
                self._spelling += value.dtype, value.shape[:-1]
            else:
                argument, members[name] = self._visit(value)
                arguments.append(argument)
        return f"{part.name}<{', '.join(arguments)}>" if arguments else part.name, members

    def table(self, count: int, rows: Array | None) -> Array:
        """`count` rows; `rows` says which, unless it is all of them."""
        common, varying = np.zeros(1, self.layout), []
        for name, values in zip(self.layout.names or (), self._numbers, strict=True):
            if values.shape[-1] == 1:
                common[name] = values.transpose(-1, *range(values.ndim - 1))
            else:
                varying.append((name, values if rows is None else values.take(rows, axis=-1)))
        table = common.view(np.uint8)[None].repeat(count, axis=0).view(self.layout)[:, 0]
        for name, values in varying:
            field = table[name]
            for entry in np.ndindex(values.shape[:-1]):  # along the rows, because NumPy is slow on short inner loops
                field[:, *entry] = values[entry]
        return table


def _c_layout(members: dict[str, Any]) -> np.dtype[Any]:
    if not members:
        return np.dtype("V1")  # an empty C++ struct takes one byte
    formats = [
        _c_layout(part) if isinstance(part, dict) else (part.dtype, part.shape[:-1]) for part in members.values()
    ]
    return np.dtype({"names": list(members), "formats": formats}, align=True)


def _checks(nested: np.dtype[Any], struct: str, numbers: Iterator[int]) -> Iterator[str]:
    """Yields a line for each member. Inner structs get short names, so the text grows only as the tree does."""
    for name, (dtype, offset, *_) in (nested.fields or {}).items():
        member = "in" if name == "inner" else name
        if dtype.base.kind == "V":
            inner = f"Part{next(numbers)}"
            yield f"typedef decltype({struct}::{member}) {inner};\n"
            yield f"CHECK_MEMBER({struct}, {member}, {offset}, {inner});\n"
            yield from _checks(dtype, inner, numbers)
        else:
            lengths = "".join(f"[{length}]" for length in dtype.shape)
            yield f"CHECK_MEMBER({struct}, {member}, {offset}, {_C_TYPES[dtype.base.name]}{lengths});\n"


def _flat_layout(nested: np.dtype[Any]) -> np.dtype[Any]:
    def leaves(dtype: np.dtype[Any], start: int) -> list[tuple[np.dtype[Any], int]]:
        if dtype.fields is None:
            return [] if dtype == np.dtype("V1") else [(dtype, start)]
        return [leaf for inner, offset, *_ in dtype.fields.values() for leaf in leaves(inner, start + offset)]

    formats, offsets = zip(*leaves(nested, 0), strict=True)
    names = [f"f{i}" for i in range(len(formats))]
    size = rounded_up(nested.itemsize, _ROW_ALIGNMENT)
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
