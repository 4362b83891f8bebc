"""The conversions that move MONAI's metadata about and leave the voxels alone."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from monai.data import get_track_meta

from gpuload import transforms as T
from gpuload.interop.monai.meta_tensors import MetaTensors, from_meta_tensors
from gpuload.interop.origins import originals_of
from gpuload.primitives.history import Provenance, Start
from gpuload.primitives.items import Key, Known, Sample, column, detached
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.base import DictForm


class OnMetadata(DictForm):
    """Runs MONAI's own transform on tensors that have the images' shapes and metadata, and no voxels."""

    context: MetaTensors

    def _row(self, theirs: Any, trace: Trace, volumes: dict[Key, Volume], row: int) -> tuple[Any, dict[Key, Known]]:
        scope, keys = trace.scope, self.written_keys() or ()
        item: dict[Key, Any] = {k: detached(v[row]) for k, v in trace.values.items() if k in keys and k not in volumes}  # type: ignore[index]
        item |= {key: torch.empty(v.full_shape()[:, row].tolist(), device="meta") for key, v in volumes.items()}
        known = {key: Known(Provenance(volume.history, row), volume.traits) for key, volume in volumes.items()}
        crop = row - int(scope.rows.order.searchsorted(scope.rows.order[row]))
        given = self.context.item(Sample(item, 0, 0, 0, 0, known, trace.is_cropped), crop, scope.position)
        return from_meta_tensors(theirs(given), known, scope.position, to_store=True)

    def lower(self, trace: Trace) -> None:
        volumes = {key: trace.raw(key) for key in self.present(trace)}
        theirs = copy.copy(next(iter(originals_of(self).values())))
        theirs.as_tensor_output = (True,) * len(theirs.keys)  # a tensor with no voxels cannot become an array
        items, known = zip(*(self._row(theirs, trace, volumes, row) for row in range(trace.scope.count)), strict=True)
        for key in (self.written_keys() or frozenset()) - items[0].keys():
            trace.values.pop(key, None)
        for key in items[0]:
            if key not in volumes:
                trace[key] = column(item[key] for item in items)
                continue
            volume = replace(volumes[key].changed(), history=Start([of_row[key].meta for of_row in known]))
            is_array = getattr(self.steps[key], "data_type", "tensor") != "tensor"
            trace[key] = volume.but(tracked=known[0][key].traits.tracked, **{"deliver": "numpy"} if is_array else {})


class FromMetaTensord(OnMetadata, T.FromMetaTensord): ...


class ToMetaTensord(OnMetadata, T.ToMetaTensord): ...


class ToTensord(T.ToTensord):
    """With `track_meta=False` it notes itself in `<key>_transforms`, where MONAI's `inverse` looks."""

    def written_keys(self) -> frozenset[Key] | None:
        return frozenset([*self.keys, *(f"{key}_transforms" for key in self.keys)])

    def lower(self, trace: Trace) -> None:
        super().lower(trace)
        theirs = next(iter(originals_of(self).values()))
        for key in self.present(trace) if get_track_meta() and theirs.tracing else ():
            values, name = trace.values[key], f"{key}_transforms"
            shapes = values.full_shape().T.tolist() if isinstance(values, Volume) else map(np.shape, values)
            notes = (theirs.get_transform_info() | {"orig_size": tuple(shape[1:]), "lazy": False} for shape in shapes)
            earlier: Any = trace.values.get(name, [()] * trace.scope.count)
            trace[name] = column([*before, note] for before, note in zip(earlier, notes, strict=True))
