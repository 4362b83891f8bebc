"""What the translations of TorchIO's transforms share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from gpuload.interop.torchio.subjects import image_names, is_label
from gpuload.primitives import pointwise
from gpuload.primitives.history import History, Meta, Record
from gpuload.primitives.items import Key
from gpuload.primitives.structs import Array, Struct
from gpuload.primitives.trace import Hidden, Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import require
from gpuload.transforms.base import ArrayTransform


class SubjectStep(ArrayTransform):
    """The twin of the TorchIO transform of the same name. Its fields are copies of that transform's attributes.

    `check` raises ValueError for arguments that only TorchIO itself can follow.
    """

    acts_on: ClassVar[Literal["images", "scalars", "labels"]] = "images"
    is_random: ClassVar[bool] = False
    keeps_type: ClassVar[bool] = False  # whether integers stay integers

    _: KW_ONLY
    probability: float = 1
    include: Sequence[str] | None = None
    exclude: Sequence[str] | None = None

    @property
    def is_cacheable(self) -> bool:
        return self.probability == 1 and not self.is_random

    def names(self, trace: Trace) -> list[Key]:
        """The images that it changes."""
        names = [name for name in image_names(trace) if self.include is None or name in self.include]
        names = [name for name in names if self.exclude is None or name not in self.exclude]
        return [n for n in names if self.acts_on == "images" or is_label(trace, n) == (self.acts_on == "labels")]

    def lower(self, trace: Trace) -> None:
        with trace.scope.only(trace.draws.bernoulli(self.probability)):
            types = {name: trace[name].dtype for name in self.names(trace)}
            self.lower_images(trace, list(types))
            for name, dtype in () if self.keeps_type else types.items():
                _note_floats(trace, name, dtype)

    def lower_images(self, trace: Trace, names: list[Key]) -> None:
        for name in names:
            trace[name] = self.changed(trace[name], trace)

    def changed(self, volume: Volume, trace: Trace) -> Volume:
        """One image after the step. `trace` holds the rest of its subject."""
        raise NotImplementedError


def _integer_rows(name: Key) -> Hidden:
    return Hidden((), f"integers in {name}")


def _note_floats(trace: Trace, name: Key, before: torch.dtype) -> None:
    """A step that only some rows drew makes all rows floats, where TorchIO still has integers in the others."""
    earlier: Any = trace.values.pop(_integer_rows(name), None)
    mask = trace.scope.mask
    if mask is not None and (earlier is not None or not before.is_floating_point):
        trace[_integer_rows(name)] = ~mask if earlier is None else ~mask & earlier


def like_input(blended: Volume, before: Volume, trace: Trace) -> Volume:
    """Drops the fractions in the rows where TorchIO has integers, and gives back the type from before."""
    rows: Any = trace.values.get(_integer_rows(before.key))
    if rows is not None or not before.dtype.is_floating_point:
        with trace.scope.only(rows):
            blended = pointwise.apply(blended, Struct("DropFraction"))
    return blended.but(dtype=before.dtype)


def float_type(volume: Volume) -> torch.dtype:
    """The type of its product with a float32 tensor."""
    return torch.promote_types(volume.dtype, torch.float32)


def require_known_interpolation(*modes: str) -> None:
    for mode in modes:
        require(mode in ("nearest", "linear"), f"gpuload has no {mode} interpolation")


@dataclass
class _Regridded(History):
    previous: History
    given: Array

    def _affines(self) -> Array:
        return self.given

    def origin(self, row: int) -> Meta:
        return self.previous.origin(row)

    def records(self, row: int) -> tuple[Record, ...]:
        return self.previous.records(row)


def with_affines(volume: Volume, affines: Array) -> Volume:
    """Gives the rows of the mask exactly these affines (rows, 4, 4). A later step's shape can hang on the last bit."""
    mask = volume.scope.mask
    affines = affines if mask is None else np.where(mask[:, None, None], affines, volume.history.affines)
    return replace(volume, history=_Regridded(volume.history, affines))
