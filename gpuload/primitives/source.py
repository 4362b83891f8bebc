"""Voxels in memory, and the index maps that can be folded into a read of them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.core.dtypes import DTYPES, FORMATS
from gpuload.primitives.bricks import Packing
from gpuload.primitives.structs import Array, Mask, Pointer, Struct, compact, i32, i64, take, u32

ITEM_SIZES = np.array([dtype.itemsize for dtype in DTYPES])
EYE = np.eye(3, dtype=np.int64)[..., None]
_ZERO = np.zeros((3, 1), np.int64)
_IS_CHANNEL = np.arange(4)[:, None] == 0
_LONGEST_LINE = 1 << 30  # kernels count along an axis in an int
_SPARE_LANES = 3  # a GPU thread also evaluates the lanes of its run that lie beyond the line
_TAPS_AROUND = 2.5  # the two of a cubic, and room for rounding


def product(a: Array, b: Array) -> Array:
    """The matrix product of (i, j, rows) and (j, k, rows)."""
    if b.shape[-1] == 1 and a.shape[-1] == 1:
        return np.asarray((a[..., 0] @ b[..., 0])[..., None])
    return np.asarray(np.einsum("ijr,jkr->ikr", a, b))


@dataclass(frozen=True)
class View:
    """Position p reads origin + matrix @ p, where the matrix only permutes and flips. None stands for no change."""

    origin: Array = field(default_factory=lambda: _ZERO)
    matrix: Array | None = None

    def then(self, outer: View) -> View:
        if self.matrix is None:
            return View(self.origin + outer.origin, outer.matrix)
        origin = self.origin + product(self.matrix, outer.origin[:, None])[:, 0]
        return View(origin, self.matrix if outer.matrix is None else product(self.matrix, outer.matrix))

    def only(self, mask: Mask | None) -> View:
        if mask is None:
            return self
        return View(self.origin * mask, None if self.matrix is None else np.where(mask, self.matrix, EYE))

    def take(self, rows: Array) -> View:
        return View(take(self.origin, rows), None if self.matrix is None else take(self.matrix, rows))

    def box(self, extent: Array) -> Box:
        """What a view of `extent` reads."""
        if self.matrix is None:
            return Box(np.broadcast_to(self.origin, extent.shape), extent)
        reach = product(self.matrix, extent[:, None] - 1)[:, 0]
        return Box(self.origin + np.minimum(reach, 0), np.abs(reach) + 1)

    def as_affine(self) -> Array:
        """(3, 4, rows)."""
        matrix = EYE if self.matrix is None else self.matrix
        rows = max(matrix.shape[-1], self.origin.shape[-1])
        affine = np.empty((3, 4, rows))
        affine[:, :3], affine[:, 3] = matrix, self.origin
        return affine


class Box(NamedTuple):
    """`start` and `size` are (3, rows)."""

    start: Array
    size: Array


def row_major(extent: Array) -> Array:
    """Strides (4, rows), channel first."""
    extent = compact(extent)
    plane = extent[1] * extent[2]
    return np.array([extent[0] * plane, plane, extent[2], np.ones(len(plane), plane.dtype)])


def _kinds_of(formats: Array) -> tuple[str, Array]:
    """The C++ list of the formats that rows have, and each row's place in it."""
    [present] = np.bincount(formats).nonzero()
    kinds = ", ".join(FORMATS[DTYPES[index]] for index in present.tolist())
    return f"Formats<{kinds}>", i32(present.searchsorted(formats) if len(present) > 1 else 0)


@dataclass(frozen=True)
class Source:
    """`extent` voxels, seen through `view`, of arrays at `data` with `strides` in elements.

    `formats` indexes DTYPES, and `owners` keeps plain addresses alive. Rows that are `packed` have a `packing` in
    place of strides. Rows that are `in_host` lie in memory that a GPU should not read at random, and rows with a
    `stored` object are on disk; both are staged before a launch.

    Where a kernel fetches voxels in any order, `gathered` marks the rows that it reads, and `reach` is the box of the
    array that it can touch, if that is known to be less than the view.
    """

    data: Pointer
    strides: Array
    formats: Array
    channels: int
    extent: Array
    view: View = field(default_factory=View)
    owners: tuple[torch.Tensor, ...] = ()
    in_host: Mask | None = None
    stored: Array | None = None
    packed: Mask | None = None
    packing: Packing | None = None
    gathered: Mask | None = None
    reach: Box | None = None

    costly = False

    @property
    def is_direct(self) -> bool:
        """Whether kernels can read every row where it lies, by its strides."""
        return self.in_host is None and self.stored is None and self.packed is None

    def viewed(self, view: View, extent: Array) -> Source:
        return replace(self, view=self.view.then(view), extent=extent)

    def take(self, rows: Array) -> Source:
        per_row: dict[str, Any] = {
            name: take(values, rows)
            for name in ("strides", "formats", "in_host", "stored", "packed", "gathered")
            if (values := getattr(self, name)) is not None
        }
        if self.packing is not None:
            per_row["packing"] = self.packing.take(rows)
        if self.reach is not None:
            per_row["reach"] = Box(*(take(values, rows) for values in self.reach))
        return replace(
            self, data=self.data.take(rows), view=self.view.take(rows), extent=self.extent[:, rows], **per_row
        )

    def folded(self) -> tuple[Pointer, Array]:
        """The first voxel and the strides, with the view folded in."""
        spatial = self.strides[1:]
        offset = self.data.offset + (self.view.origin * spatial).sum(axis=0) * ITEM_SIZES[self.formats]
        if self.view.matrix is not None:
            spatial = product(spatial[None], self.view.matrix)[0]
        strides = np.empty((4, max(spatial.shape[-1], self.strides.shape[-1])), np.int64)
        strides[0], strides[1:] = self.strides[0], spatial
        return Pointer(self.data.buffer, offset, self.data.relative), strides

    def struct(self) -> Struct:
        kinds, kind = _kinds_of(self.formats)
        if self.packed is None or self.packing is None:
            data, strides = self.folded()
            return Struct("Source", kinds, data=data, strides=i64(strides), kind=kind)
        packing = self.packing
        layout = {
            "directory": packing.directory,
            "unit": packing.unit,
            "last_in_palette": np.maximum(packing.palette - 1, 0),
        }
        numbers = {name: u32(values) for name, values in layout.items()}
        origin = i32(self.view.origin)
        bricks = Struct("Bricks", kinds, data=self.data, **numbers, kind=kind, origin=origin, grid=packing.grid())
        if self.view.matrix is not None:
            bricks = _remapped(bricks, View(matrix=self.view.matrix))
        if self.packed.all():
            return bricks
        return Struct("Choice", on=i32(self.packed), chosen=bricks, otherwise=replace(self, packed=None).struct())


Node = Source | Struct

# Nodes that do not care where a voxel is, so that a view or a scattered read passes through them.
_POSITION_FREE = ("Map", "Channels", "EvaluatedIn")


def source_below(node: Node) -> Source | None:
    """The source, if `node` is no more than cheap functions of one's values."""
    while isinstance(node, Struct) and node.name in _POSITION_FREE and not node.costly:
        node = node["inner"]
    return node if isinstance(node, Source) else None


def viewed(node: Node, view: View, extent: Array) -> Node:
    if isinstance(node, Source):
        return node.viewed(view, extent)
    if node.name in _POSITION_FREE:
        return node.but(inner=viewed(node["inner"], view, extent))
    if node.name == "Remap":
        view, node = View(node["origin"], node["matrix"]).then(view), node["inner"]
    return _remapped(node, view)


def _remapped(node: Struct, view: View) -> Struct:
    return Struct("Remap", origin=i32(view.origin), matrix=i32(EYE if view.matrix is None else view.matrix), inner=node)


def reach_of_warp(matrix: Array, shape: Array, extent: Array, is_clamped: bool) -> Box:
    """The box of `extent` that a warp by `matrix` (3, 4, rows) can read for an output of `shape`.

    Positions outside read the nearest edge if it `is_clamped`, and else any voxel along that axis.
    """
    ends = matrix[:, :3] * -_SPARE_LANES, matrix[:, :3] * (shape - 1 + _SPARE_LANES)
    low = np.minimum(*ends).sum(axis=1) + matrix[:, 3] - _TAPS_AROUND
    high = np.maximum(*ends).sum(axis=1) + matrix[:, 3] + _TAPS_AROUND
    is_known = np.isfinite(low + high) & (is_clamped | (low >= 0) & (high < extent))
    first = np.where(is_known, low, 0).clip(0, extent - 1).astype(np.int64)
    return Box(first, np.where(is_known, high, np.inf).clip(0, extent - 1).astype(np.int64) + 1 - first)


def gathered(node: Node, rows: Mask | None, box: Box | None = None) -> Node:
    """Tells the source below `node` that a kernel will fetch its voxels in any order, in `rows` and within `box`."""
    if isinstance(node, Struct):
        return node.but(inner=gathered(node["inner"], rows, box))
    reach = None if box is None else node.view.then(View(box.start)).box(np.broadcast_to(box.size, node.extent.shape))
    return replace(node, gathered=np.ones(1, bool) if rows is None else rows, reach=reach)


def as_one_line(node: Node) -> tuple[Node, Array] | None:
    """With its extent, if the voxels lie back to back and their positions do not matter. Long runs are quicker."""
    source = source_below(node)
    if source is None or source.stored is not None or source.packed is not None:
        return None
    if source.view.matrix is not None or source.view.origin.any():
        return None
    dense = row_major(source.extent)
    if dense[0].max() > _LONGEST_LINE or ((source.strides[1:] != dense[1:]) & (compact(source.extent) > 1)).any():
        return None
    extent = np.ones_like(source.extent)
    extent[2] = dense[0]

    def rebuilt(part: Node) -> Node:
        if isinstance(part, Struct):
            return part.but(inner=rebuilt(part["inner"]))
        return replace(part, extent=extent, strides=np.where(_IS_CHANNEL, part.strides, 1))

    return rebuilt(node), extent


def value_type(dtype: torch.dtype, node: Node) -> str:
    """The C++ type in which `node` is evaluated, so that no value of `dtype` is rounded."""
    if dtype in (torch.int64, torch.uint64) and _only_copies(node):
        return "i64"
    return "double" if dtype.itemsize > 2 and dtype != torch.float32 else "float"


def _only_copies(node: Any) -> bool:
    if not isinstance(node, Struct):
        return True
    return node.name not in ("Map", "Paint", "Zip") and not node.costly and all(map(_only_copies, node.fields.values()))


def store(
    node: Node, dtype: torch.dtype, channels: int, extent: Array, out: Pointer, strides: Array, transposes: bool = False
) -> Struct:
    """The sink that writes `node` to `out`."""
    static = FORMATS[dtype], value_type(dtype, node), str(transposes).lower()
    return Struct(
        "Store", *static, shape=i32(extent), channels=i32(channels), strides=i64(strides), out=out, inner=node
    )
