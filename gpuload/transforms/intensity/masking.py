"""Replacing some values and keeping the rest."""

from __future__ import annotations

import torch

from gpuload.primitives import pointwise
from gpuload.primitives.structs import Struct, f64
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import numbers
from gpuload.transforms.base import ArrayTransform, DictForm


class SignalFillEmpty(ArrayTransform):
    """Replaces NaN by `replacement`, and infinities by the ends of the type's range."""

    replacement: float = 0.0

    def check(self) -> None:
        numbers(replacement=self.replacement)

    @property
    def needs_channel_axis(self) -> bool:
        return False

    def may_mend_nan(self) -> bool:
        return True

    def apply(self, volume: Volume) -> Volume:
        dtype = volume.dtype
        if not dtype.is_floating_point:
            return volume.changed()
        function = Struct("FillNotFinite", replacement=f64(self.replacement), largest=f64(torch.finfo(dtype).max))
        filled = pointwise.apply(volume, function, dtype)
        return filled if volume.scope.mask is not None else filled.but(suspect=False)


class SignalFillEmptyd(DictForm, form=SignalFillEmpty, order="allow_missing_keys replacement"): ...
