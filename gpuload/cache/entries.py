"""Cached samples, as columns, so that hundreds of batches are looked up without a Python loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import numpy as np
import torch

from gpuload.core.sizes import aligned
from gpuload.primitives.bricks import Packing
from gpuload.primitives.history import Start
from gpuload.primitives.items import Form, Key
from gpuload.primitives.source import ITEM_SIZES, Source, row_major
from gpuload.primitives.structs import Array, Mask, Pointer, compact, i64, spread
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Scope, Traits, Volume

# The numbers that `Entries.cells` holds of each image. PACKED_BYTES and the PALETTE's length are 0 for a plain one.
ADDRESS, FORMAT, EXTENT, PACKED_BYTES, PALETTE, CELL = 0, 1, slice(2, 5), 5, 6, 7


class Tier(IntEnum):
    """Samples that were just computed (FRESH), or READ whole from disk, lie on the device without being cached."""

    VRAM = 0
    HOST = 1
    DISK = 2
    FRESH = 3
    READ = 4
    NOWHERE = 5


@dataclass(frozen=True, eq=False)
class Structure:
    """What samples must share to be traced together. Equal ones are one object. A key with no traits is no image."""

    form: Form
    keys: tuple[Key, ...]
    traits: tuple[Traits | None, ...]

    @staticmethod
    @cache
    def of(form: Form, keys: tuple[Key, ...], traits: tuple[Traits | None, ...]) -> Structure:
        return Structure(form, keys, traits)


@dataclass(eq=False)
class Slab:
    """One allocation with the images of several samples, each sample's within its `bounds`."""

    memory: torch.Tensor
    samples: Array
    bounds: Array


@dataclass
class Entries:
    """Per sample, and in `cells`, `values` and `stored` per key too. The value of an image is its provenance.

    An image on disk has a `stored` object in place of an address.
    """

    structures: Array
    tiers: Array
    slabs: Array
    cells: Array
    values: Array
    stored: Array

    @classmethod
    def blank(cls, samples: int, keys: int) -> Entries:
        return cls(
            np.empty(samples, object),
            np.full(samples, Tier.NOWHERE, np.int8),
            np.empty(samples, object),
            np.zeros((samples, keys, CELL), np.int64),
            np.empty((samples, keys), object),
            np.empty((samples, keys), object),
        )

    @classmethod
    def joined(cls, parts: Sequence[Entries]) -> Entries:
        """The samples of `parts`, which must have one structure."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.tiers)

    @property
    def is_packed(self) -> Mask:
        """For each sample, whether its images are in the packed form."""
        return np.asarray(self.cells[:, :, PACKED_BYTES].any(axis=1))

    @property
    def plain_bytes(self) -> Array:
        """What each sample takes in memory when it is not packed. They must have one structure."""
        channels = np.array([traits.channels if traits else 0 for traits in self.structures[0].traits], np.int64)
        cells = self.cells[:, : len(channels)]
        return np.asarray(aligned(channels * cells[..., EXTENT].prod(2) * ITEM_SIZES[cells[..., FORMAT]]).sum(axis=1))

    def take(self, rows: Array) -> Entries:
        return Entries(*(column.take(rows, axis=0) for column in vars(self).values()))

    def only(self, keys: Sequence[Key]) -> Entries:
        """The same samples, which must have one structure, with fewer keys."""
        structure = self.structures[0]
        kept = [structure.keys.index(key) for key in keys]
        fewer = Structure.of(structure.form, tuple(keys), tuple(structure.traits[column] for column in kept))
        per_key = (values[:, kept] for values in (self.cells, self.values, self.stored))
        return Entries(np.full(len(self), fewer), self.tiers, self.slabs, *per_key)

    def put(self, rows: Array, other: Entries) -> None:
        keys = other.cells.shape[1]
        if keys > self.cells.shape[1]:
            wider = Entries.blank(len(self), keys)
            wider.put(np.arange(len(self)), self)
            vars(self).update(vars(wider))
        self.structures[rows], self.tiers[rows], self.slabs[rows] = other.structures, other.tiers, other.slabs
        self.cells[rows, keys:] = 0
        self.cells[rows, :keys], self.values[rows, :keys], self.stored[rows, :keys] = (
            other.cells,
            other.values,
            other.stored,
        )

    def trace(self, scope: Scope) -> Trace:
        """The samples, which must have one structure, as lazy volumes."""
        structure = self.structures[0]
        owners = tuple(slab.memory for slab in set(self.slabs) if slab is not None)
        in_host = self.tiers == Tier.HOST
        in_host = in_host if scope.setting.device.is_gpu and in_host.any() else None
        on_disk = bool((self.tiers == Tier.DISK).any())
        values: dict[Key, Volume | Array] = {}
        for index, (key, traits) in enumerate(zip(structure.keys, structure.traits, strict=True)):
            values[key] = self.values[:, index]
            if traits is not None:
                cells = np.ascontiguousarray(self.cells[:, index].T)
                data, extent = Pointer(None, cells[ADDRESS], i64(0)), cells[EXTENT]
                if (extent == extent[:, :1]).all():
                    extent = spread(extent[:, :1], extent.shape)
                stored = self.stored[:, index] if on_disk else None
                packed, packing = cells[PACKED_BYTES] > 0, None
                if packed.any():
                    packing = Packing.of(compact(extent), traits.channels, ITEM_SIZES[cells[FORMAT]], cells[PALETTE])
                source = Source(
                    data,
                    row_major(extent),
                    cells[FORMAT],
                    traits.channels,
                    extent,
                    owners=owners,
                    in_host=in_host,
                    stored=stored,
                    packed=None if packing is None else packed,
                    packing=packing,
                )
                values[key] = Volume(scope, source, traits, extent, Start(self.values[:, index]), key)  # type: ignore[arg-type]
        return Trace(scope, structure.form, values)
