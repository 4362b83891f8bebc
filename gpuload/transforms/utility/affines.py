"""Mending the place of an image whose header is wrong."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from gpuload.primitives.history import History, Meta, Record
from gpuload.primitives.items import Key
from gpuload.primitives.program import NeedsReadBack
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.base import ArrayTransform, DictForm


@dataclass
class _Relocated(History):
    """The history of an image that takes the affines of `source`, as if its file had had a header to match."""

    previous: History
    source: History

    def _affines(self) -> Array:
        return self.source.affines

    def origin(self, row: int) -> Meta:
        origin, affine = self.previous.origin(row), self.affines[row]
        if self.source.origin(row).original_affine is None:
            return origin._replace(original_affine=None)
        if origin.original_affine is None or np.array_equal(origin.original_affine, self.previous.affines[row]):
            return origin._replace(original_affine=affine)
        return origin._replace(
            original_affine=affine @ np.linalg.solve(self.previous.affines[row], origin.original_affine)
        )

    def records(self, row: int) -> tuple[Record, ...]:
        return self.previous.records(row)


class _CopyAffineKey(ArrayTransform):
    """Gives images the affine of the one at `source_key`, which has their shape. No voxel moves.

    It mends a label whose voxels match those of its image while its header does not.
    """

    _: KW_ONLY
    source_key: Key

    @property
    def takes_mask(self) -> bool:
        return False

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return (self.source_key,)

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        if trace.scope.setting.is_direct and not trace.scope.program.immediate:
            raise NeedsReadBack  # a kept plan follows each image from its own affine only
        source = trace.raw(self.source_key)
        for key in steps:
            trace[key] = self._relocated(trace.raw(key), source)

    def _relocated(self, volume: Volume, source: Volume) -> Volume:
        volume.require(
            (volume.extent == source.extent).all(axis=0) & (volume.ndim == source.ndim),
            lambda row: (
                f"its shape is {volume.shape[:, row].tolist()}, but {source.key!r} has "
                f"{source.shape[:, row].tolist()}, so their voxels cannot match. Resample it with ResampleToMatchd."
            ),
        )
        return replace(volume, history=_Relocated(volume.history, source.history))


class CopyAffined(DictForm, form=_CopyAffineKey, order="source_key"): ...
