"""A lazy volume: one image in every row, as an expression that no kernel has evaluated yet."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from gpuload.backend import Device
from gpuload.core.conventions import is_label_name
from gpuload.core.draws import Draws, Seeds
from gpuload.core.dtypes import DTYPES
from gpuload.core.errors import DataError
from gpuload.core.own_code import OwnCodeLock
from gpuload.primitives.history import History, Moved, Taken
from gpuload.primitives.program import Position, Program
from gpuload.primitives.source import EYE, Node, Source, View, row_major, store, viewed
from gpuload.primitives.staging import staged
from gpuload.primitives.structs import Array, Mask, Pointer, Struct, compact, i32, i64, spread, take

Layout = Literal["first", "last", "none"]

_MOST_NODES = 24


@dataclass(frozen=True)
class Setting:
    """What holds for a whole run of steps."""

    device: Device
    describe: Callable[[int], str] = "sample {}".format  # names a sample, by its file if it has one
    label_keys: frozenset[Hashable] = frozenset()
    guards_values: bool = True  # look for NaN in what is loaded
    guards_grids: bool = True  # compare the affines of what is cropped together
    is_strict: bool = True  # if they differ, an error and not a warning
    keeps_geometry: bool = True  # read back what affines need
    keeps_details: bool = False  # read back the statistics for records
    is_direct: bool = False  # a transform was called on its own
    is_dry_run: bool = False  # only shapes matter; nothing is launched
    warned: set[Hashable] = field(default_factory=set)
    own_code: OwnCodeLock = field(default_factory=OwnCodeLock)  # held while a step of the user's runs

    def warn_once(self, message: str, topic: Hashable = None) -> None:
        if (topic or message) not in self.warned:
            self.warned.add(topic or message)
            warnings.warn(message, stacklevel=2)


class Rows(NamedTuple):
    """Per row: its batch, its place in the trace's input and in the loader's, its dataset index, and seeds for draws.

    Crops of one sample share all but `seeds`; they started from `sample_seeds`.
    """

    batch: Array
    order: Array
    slot: Array
    sample: Array
    seeds: Seeds
    sample_seeds: Seeds

    def take(self, rows: Array) -> Rows:
        return Rows(*(values[rows] for values in self))


@dataclass
class Scope:
    """What the volumes of one trace share. Operations change only the rows in `mask`; None is all."""

    setting: Setting
    program: Program
    rows: Rows
    position: Position = ()
    lazy: bool = False
    mask: Mask | None = None
    switch: Array = field(default_factory=lambda: i32(1))  # the mask, as kernels take it

    def only(self, mask: Mask | None) -> AbstractContextManager[None]:
        if mask is None:
            return nullcontext()
        return self._masked(mask if self.mask is None else mask & self.mask)

    def everywhere(self) -> AbstractContextManager[None]:
        return self._masked(None)

    @contextmanager
    def _masked(self, mask: Mask | None) -> Iterator[None]:
        outer = self.mask, self.switch
        self.mask, self.switch = mask, i32(1 if mask is None else mask)
        try:
            yield
        finally:
            self.mask, self.switch = outer

    @property
    def count(self) -> int:
        return len(self.rows.batch)

    @property
    def may_specialise(self) -> bool:
        """Whether the kernels may be cut to these very rows. A loader's plan keeps one for all samples and draws."""
        return self.program.immediate or self.setting.is_direct

    @property
    def draws(self) -> Draws:
        return Draws(self.rows.seeds, self.position)

    def allocate(self, sizes: Array | int, dtype: torch.dtype = torch.uint8) -> Pointer:
        return self.program.allocate(self.rows.batch, i64(sizes) * (1 if self.mask is None else self.mask), dtype)

    def launch(self, sink: Struct, extent: Array, voxels: Array, entry: Literal["sweep", "gather"] = "sweep") -> None:
        program, batch = self.program, self.rows.batch
        extent, voxels = spread(extent, (3, self.count)), spread(voxels, (self.count,))
        if self.setting.is_dry_run:
            return program.add(entry, sink, batch, extent, voxels, self.mask)
        program.add(entry, sink, batch, extent, voxels, self.mask, lambda s: staged(program, batch, s).struct())


class Traits(NamedTuple):
    """What all rows of a volume share. `layout` is where the user sees the channel axis.

    `deliver` is a device, "numpy" or "indices" where a step asked for one.
    A volume that `may_have_nan` is checked before a step could spread it.
    `loaded_as` is the file's layout, where a step has taken axis 0 for the channels before EnsureChannelFirst.
    "class indices" have a mask for each class as their channels, or else one channel that numbers so many `classes`.
    """

    dtype: torch.dtype
    channels: int
    ndim: int
    layout: Layout = "first"
    deliver: str | None = None
    tracked: bool = True
    may_have_nan: bool = False
    loaded_as: Layout = "first"
    classes: int = 0

    @property
    def is_listed(self) -> bool:
        """Whether the user sees lists of flat indices in place of the voxels."""
        return self.deliver in ("indices", "class indices")

    @property
    def is_tensor(self) -> bool:
        return not self.is_listed and self.deliver != "numpy"


@dataclass(frozen=True)
class Volume:
    """`extent` is (3, rows); an image with fewer axes has leading ones.

    `fastest` is the axis along which a row's voxels lie side by side, if that may not be the last. `steps` are those
    fused into the expression so far. `unwarped` lets a lazy warp start again from before the last one.
    """

    scope: Scope
    node: Node
    traits: Traits
    extent: Array
    history: History
    key: Hashable = None
    fastest: Array | None = None
    steps: frozenset[Position] = frozenset()
    unwarped: Any = None

    @property
    def dtype(self) -> torch.dtype:
        return self.traits.dtype

    @property
    def channels(self) -> int:
        return self.traits.channels

    @property
    def ndim(self) -> int:
        return self.traits.ndim

    @property
    def shape(self) -> Array:
        return self.extent[3 - self.ndim :]

    @property
    def voxels(self) -> Array:
        return spread(self.channels * compact(self.extent).prod(axis=0), self.extent.shape[1:])

    @property
    def is_label(self) -> bool:
        return is_label_name(self.key) or self.key in self.scope.setting.label_keys

    def full_shape(self) -> Array:
        """The shape that the user sees, (axes, rows)."""
        channels = np.full((1, self.scope.count), self.channels)
        parts = {"first": (channels, self.shape), "last": (self.shape, channels), "none": (self.shape,)}
        return np.concatenate(parts[self.traits.layout])

    def on_all_axes(self, values: Array, fill: int) -> Array:
        """(ndim, rows) as (3, rows)."""
        if self.ndim == 3:
            return values
        return np.concatenate([np.full((3 - self.ndim, values.shape[-1]), fill, values.dtype), values])

    def require(self, holds: Mask | np.bool_ | bool, cause: Callable[[int], str]) -> None:
        """Raises DataError for the first row in the mask where `holds` does not."""
        fails = np.logical_not(holds) if self.scope.mask is None else np.logical_not(holds) & self.scope.mask
        if fails.any():
            row = int(fails.argmax())
            raise DataError(cause(row), self.history.origin(row).source, self.key)

    def _copy(self, **changes: Any) -> Volume:
        """As dataclasses.replace, which would take a tenth of all planning."""
        copy = object.__new__(Volume)
        copy.__dict__.update(self.__dict__, **changes)
        return copy

    def but(self, **traits: Any) -> Volume:
        return self._copy(traits=self.traits._replace(**traits))

    def _is_split(self) -> bool:
        """Whether the expression already parts the rows of the mask from the rest."""
        return isinstance(self.node, Struct) and self.node.name == "Choice" and self.node["on"] is self.scope.switch

    @property
    def active(self) -> Node:
        """An expression that need only be right in the rows of the mask."""
        return self.node["chosen"] if self._is_split() else self.node  # type: ignore[index]

    def becomes(self, node: Node, **changes: Any) -> Volume:
        """`node` in the rows of the mask, and unchanged in the rest."""
        if self.scope.mask is not None:
            otherwise = self.node["otherwise"] if self._is_split() else self.node  # type: ignore[index]
            node = Struct("Choice", on=self.scope.switch, chosen=node, otherwise=otherwise)
        return self.changed(node=node, **changes)

    def wrapped(self, name: str, **fields: Any) -> Volume:
        """Inside a node that has a switch of its own, and so needs no Choice."""
        other = {"other": fields.pop("other")} if "other" in fields else {}
        node = Struct(name, on=self.scope.switch, **fields, inner=self.active, **other)
        return self.becomes(node) if self._is_split() else self.changed(node=node)

    def changed(self, **changes: Any) -> Volume:
        """The present step has had a hand in it, so it is a tensor from here on, whatever it came as."""
        traits = self.traits._replace(deliver=None) if self.traits.deliver == "numpy" else self.traits
        return self._copy(**{"steps": self.steps | {self.scope.position}, "traits": traits, "unwarped": None} | changes)

    def moved(self, extent: Array, voxel_map: Callable[[], Array] | None, **details: Any) -> Volume:
        """With a new extent in the rows of the mask, and a record of how it came about."""
        scope = self.scope
        extent = spread(extent, self.extent.shape)
        if extent is self.extent or (compact(extent) == compact(self.extent)).all():
            extent = self.extent
        elif scope.mask is not None:
            extent = np.where(scope.mask, extent, self.extent)
        after = extent[3 - self.ndim :]
        history = Moved(self.history, scope.position, scope.mask, self.shape, after, voxel_map, details)
        return self._copy(extent=extent, history=history)

    def noted(self, **details: Any) -> Volume:
        return self.moved(self.extent, None, **details)

    def in_memory_order(self) -> tuple[Node, Array, Array | None]:
        """The active expression, its extent and the order of its axes, turned so that runs read neighbours."""
        if self.fastest is None or (self.fastest == 2).all():
            return self.active, self.extent, None
        # The last axis comes second, so that the rows of a row-major output stay in the cache while they are filled.
        order = np.array([[1, 2, 0], [0, 2, 1], [0, 1, 2]])[np.broadcast_to(self.fastest, self.scope.count)].T
        extent = np.take_along_axis(self.extent, order, axis=0)
        return viewed(self.active, View(matrix=EYE[:, :, 0][:, order]), extent), extent, order

    def sink(self, out: Pointer, strides: Array, dtype: torch.dtype | None = None) -> tuple[Struct, Array]:
        """What writes the volume to `out`, and the extent to launch it over."""
        node, extent, order = self.in_memory_order()
        if order is not None:
            strides = np.concatenate([strides[:1], np.take_along_axis(strides[1:], order, axis=0)])
        sink = store(node, dtype or self.dtype, self.channels, extent, out, strides, order is not None)
        if self.channels == 1 and self.scope.program.device.is_gpu:
            sink = Struct("OneChannel", sink=sink)
        return sink, extent

    def stored(self, row_major_order: bool = False) -> Volume:
        """Evaluated into working memory, in the rows of the mask."""
        strides = row_major(self.extent)
        _, extent, order = self.in_memory_order()
        if order is not None and not row_major_order:
            strides = np.array(np.broadcast_to(strides, (4, self.scope.count)))
            np.put_along_axis(strides[1:], order, row_major(extent)[1:], axis=0)
        out = self.scope.allocate(self.voxels, self.dtype)
        self.scope.launch(*self.sink(out, strides), self.voxels)
        self.scope.program.note("store", self.steps)
        source = Source(out, strides, i64(DTYPES.index(self.dtype)), self.channels, self.extent)
        return self.becomes(source, steps=frozenset(), fastest=None if row_major_order else self.fastest)

    def cheap(self) -> Volume:
        """Fit to be read more than once."""
        node = self.active
        if not isinstance(node, Struct) or not node.costly:
            return self
        if node.name != "Choice" or node["otherwise"].costly:
            return self.stored()
        with self.scope.only(spread(node["on"] != 0, (self.scope.count,))):  # the other rows are cheap already
            chosen = replace(self, node=node["chosen"]).stored().active
        return self.becomes(
            Struct("Choice", on=node["on"], chosen=chosen, otherwise=node["otherwise"]), steps=frozenset()
        )

    def bounded(self) -> Volume:
        """Stored, if its expression has grown long. A compiler's time grows with the square of a kernel's length."""
        if not isinstance(self.node, Struct) or self.node.nodes < _MOST_NODES or self.scope.mask is not None:
            return self
        return self if self.unwarped else self.stored().but(deliver=self.traits.deliver)

    def take(self, rows: Array, scope: Scope) -> Volume:
        fastest = None if self.fastest is None else take(self.fastest, rows)
        node, history = self.node.take(rows), Taken(self.history, rows)
        return Volume(scope, node, self.traits, self.extent[:, rows], history, self.key, fastest, self.steps)
