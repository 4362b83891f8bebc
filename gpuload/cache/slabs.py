"""The end of the head: checks its results, and writes them into one slab as narrowly as loses nothing."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch

from gpuload.cache.entries import ADDRESS, EXTENT, FORMAT, Entries, Slab, Structure, Tier
from gpuload.core.dtypes import DTYPES, WIDE
from gpuload.core.sizes import aligned
from gpuload.primitives import pointwise
from gpuload.primitives.history import Provenance
from gpuload.primitives.items import Key, column, is_image
from gpuload.primitives.reduce import audit, require_finite
from gpuload.primitives.source import ITEM_SIZES, Source, row_major
from gpuload.primitives.steps import Step
from gpuload.primitives.structs import Array, Buffer, Pointer, i64
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume


def _formats_key(key: Key) -> Hidden:
    return Hidden((), f"formats of {key!r}")


@dataclass(frozen=True)
class CheckResults(Step):
    """Makes every image a checked volume, and chooses its format.

    `guarded` are the keys that may hold no NaN (None for all); if it `defers_nan_check`, they are only marked.
    The `indexed` keys will be read in row-major order, for the centres of crops.
    """

    guarded: frozenset[Key] | None
    defers_nan_check: bool
    takes_arrays: bool
    as_float16: bool
    indexed: frozenset[Key]

    @property
    def name(self) -> str:
        return "check the results"

    def lower(self, trace: Trace) -> None:
        scope = trace.scope
        scope.setting = replace(scope.setting, guards_values=False)
        for key, value in list(trace.values.items()):
            has_geometry = key in trace.known and all(trace.known[key])  # which only a volume keeps in the cache
            if isinstance(value, Volume) or ((self.takes_arrays or has_geometry) and all(map(is_image, value))):
                trace[key], trace[_formats_key(key)] = self._checked(trace.raw(key))

    def _checked(self, volume: Volume) -> tuple[Volume, Array]:
        transposed = volume.fastest is not None and (volume.fastest != 2).any()
        # A cheap expression is evaluated again to be written. A wide one would lose digits on its way to a narrow type.
        is_worth_storing = volume.node.costly or volume.dtype in WIDE or volume.key in self.indexed
        if is_worth_storing and (transposed or not isinstance(volume.node, Source)):
            volume = volume.stored(row_major_order=True).but(deliver=volume.traits.deliver)
        formats = np.full(volume.scope.count, DTYPES.index(volume.dtype))
        if volume.dtype.itemsize == 1:
            return volume.but(may_have_nan=False), formats
        found = audit(volume)
        guarded = self.guarded is None or volume.key in self.guarded
        if guarded and not self.defers_nan_check:
            require_finite(volume, found.not_finite)
        if self.as_float16 and volume.dtype in (torch.float32, torch.float64):
            formats[:] = DTYPES.index(torch.float16)
        for narrow in (torch.int16, torch.uint8):
            fits = (
                (found.fractional == 0)
                & (found.low >= torch.iinfo(narrow).min)
                & (found.high <= torch.iinfo(narrow).max)
            )
            if narrow.itemsize < volume.dtype.itemsize:
                formats[fits] = DTYPES.index(narrow)
        halved = (formats == DTYPES.index(torch.float16)) & (volume.dtype != torch.float16)
        if halved.any():
            largest = np.maximum(-found.low, found.high)
            with volume.scope.only(halved):
                volume.require(
                    (largest <= torch.finfo(torch.float16).max) | np.isinf(largest),
                    lambda row: f"its value {largest[row]:g} would overflow cache_dtype='float16'. Scale it first.",
                )
                volume = pointwise.cast(volume, torch.float16).but(deliver=volume.traits.deliver)
        return volume.but(may_have_nan=guarded and bool(found.not_finite.any())), formats


def write_slab(trace: Trace) -> Entries:
    """Evaluates the images of a trace into one new slab on the device, as plain arrays."""
    scope = trace.scope
    chosen: dict[Key, Array] = {}
    for key, value in list(trace.values.items()):
        if isinstance(value, Volume):
            present = value.node.formats if isinstance(value.node, Source) else DTYPES.index(value.dtype)
            chosen[key] = trace.values.pop(_formats_key(key), np.broadcast_to(present, scope.count))  # type: ignore[assignment]
    volumes = {key: value for key, value in trace.values.items() if isinstance(value, Volume)}
    sizes = np.zeros((scope.count, len(volumes) + 1), np.int64)
    for index, (key, volume) in enumerate(volumes.items()):
        sizes[:, index] = aligned(volume.voxels * ITEM_SIZES[chosen[key]])
    offsets = sizes.cumsum().reshape(sizes.shape) - sizes
    bounds = np.append(0, offsets[:, -1])
    memory = scope.setting.device.allocate_cache(max(int(bounds[-1]), 1))

    entries, keys = Entries.blank(scope.count, len(trace.values)), tuple(trace.values)
    for index, key in enumerate(keys):
        if key not in volumes:
            entries.values[:, index] = trace.values[key]
            continue
        volume, offset = volumes[key], offsets[:, list(volumes).index(key)]
        out = Pointer(Buffer([len(memory)], torch.uint8, memory), offset, i64(1))
        formats = np.unique(chosen[key])
        for stored_as in formats:
            with scope.only(None if len(formats) == 1 else chosen[key] == stored_as):
                scope.launch(*volume.sink(out, row_major(volume.extent), DTYPES[stored_as]), volume.voxels)
        cells = entries.cells[:, index]
        cells[:, ADDRESS], cells[:, FORMAT], cells[:, EXTENT] = memory.data_ptr() + offset, chosen[key], volume.extent.T
        entries.values[:, index] = column(Provenance(volume.history, row) for row in range(scope.count))
    if steps := frozenset().union(*(volume.steps for volume in volumes.values())):
        scope.program.note("store", steps)
    traits = tuple(volumes[key].traits if key in volumes else None for key in keys)
    entries.structures[:], entries.tiers[:] = Structure.of(trace.form, keys, traits), Tier.FRESH
    entries.slabs[:] = Slab(memory, scope.rows.sample, bounds)
    return entries
