"""MONAI's interpolation and padding modes, as the kernels name them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives import pointwise
from gpuload.primitives.items import Key
from gpuload.primitives.resample import Sampler
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import option, require
from gpuload.transforms.base import ArrayTransform

INTERPOLATIONS = {
    "nearest": "Nearest",
    "bilinear": "Linear",
    "trilinear": "Linear",
    "linear": "Linear",
    "bicubic": "Cubic",
}
PADDINGS = ("zeros", "border", "reflection")

# A whole number as the mode is the order of one of SciPy's splines, which also take SciPy's names for padding.
Mode = str | int | None
_SPLINES = {0: "HalfUp", 1: "Linear"}
_SPLINE_PADDINGS = {
    **dict.fromkeys(("zeros", "constant"), "Bounded"),
    **dict.fromkeys(("border", "nearest"), "Border"),
    **dict.fromkeys(("reflection", "reflect", "grid-mirror"), "Mirror<1>"),
    "mirror": "Mirror<0>",
    "grid-constant": "Zeros",
}


def is_spline(mode: Any) -> bool:
    return type(mode) is int


def check_modes(mode: Any, padding_mode: Any, splines: bool = False) -> None:
    """`splines` says whether the step hands an order to SciPy in MONAI."""
    if splines and is_spline(mode):
        require(mode in _SPLINES, f"of the spline orders, only mode=0 and mode=1 are supported, got {mode}")
        option("padding_mode", padding_mode, _SPLINE_PADDINGS)
    else:
        option("mode", "nearest" if mode is None else mode, INTERPOLATIONS)
        option("padding_mode", padding_mode, PADDINGS)


def spline_shift(volume: Volume, mode: Any) -> Array:
    """For a spline, MONAI's grids take an axis of one voxel for one of two. Returns how far that moves their centre."""
    return np.asarray((volume.shape == 1) * (0.5 if is_spline(mode) else 0.0))


def mode_for(volume: Volume, mode: Any, default: str) -> str:
    """With no mode given, a label is never blended. A mode that is given is obeyed, and the plan points it out."""
    if mode is None:
        return "nearest" if volume.is_label else default
    text = str(getattr(mode, "value", mode)).lower()
    if volume.is_label and not text.startswith(("nearest", "0")):
        volume.scope.program.note(
            f"!mode={text!r} blends the classes of {volume.key!r}", frozenset({volume.scope.position})
        )
    return text


def sampler(
    volume: Volume, mode: Any, padding_mode: Any, align_corners: bool = False, precise: bool = False
) -> Sampler:
    if is_spline(mode):
        padding = _SPLINE_PADDINGS[option("padding_mode", padding_mode, _SPLINE_PADDINGS)]
        return Sampler(_SPLINES[int(mode_for(volume, mode, "1"))], padding, precise)
    mirror = "Mirror<0>" if align_corners else "Mirror<1>"
    padding = {"zeros": "Zeros", "border": "Border", "reflection": mirror}[
        option("padding_mode", padding_mode, PADDINGS)
    ]
    return Sampler(INTERPOLATIONS[mode_for(volume, mode, "bilinear")], padding, precise)


def prepare_to_resample(trace: Trace, keys: Collection[Key]) -> None:
    """Gives the keys the type that they end with, drawn or not, and lets all of them merge lazy warps or none.

    A merged warp sees past the edge that the earlier one left, so a label that merged alone would not fit its image.
    """
    merges = all(trace[key].unwarped for key in keys)
    for key in keys:
        trace[key] = pointwise.cast(trace[key] if merges else replace(trace[key], unwarped=None), torch.float32)


class Resampling(ArrayTransform):
    """For transforms that interpolate. They give float32, and a `dtype` argument is the precision of the positions."""

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        prepare_to_resample(trace, steps)
        super().lower_keys(trace, steps)

    def is_precise(self, volume: Volume) -> bool:
        return self.output_dtype(volume) == torch.float64

    def sampler(self, volume: Volume) -> Sampler:
        """From its `mode`, `padding_mode` and `align_corners`."""
        given = self.arguments
        corners = bool(given.get("align_corners"))
        return sampler(volume, given["mode"], given["padding_mode"], corners, self.is_precise(volume))


def require_plane_or_volume(volume: Volume) -> None:
    volume.require(
        volume.ndim > 1,
        lambda _: "a warp needs a channel axis and 2 or 3 spatial axes. Is EnsureChannelFirst missing?",
    )
