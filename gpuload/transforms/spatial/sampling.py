"""MONAI's interpolation and padding modes, as the kernels name them."""

from __future__ import annotations

from typing import Any

from gpuload.primitives.resample import Sampler
from gpuload.primitives.volume import Volume
from gpuload.transforms.arguments import option

INTERPOLATIONS = {
    "nearest": "Nearest",
    "bilinear": "Linear",
    "trilinear": "Linear",
    "linear": "Linear",
    "bicubic": "Cubic",
}
PADDINGS = ("zeros", "border", "reflection")


def check_modes(mode: Any, padding_mode: Any) -> None:
    option("mode", "nearest" if mode is None else mode, INTERPOLATIONS)
    option("padding_mode", padding_mode, PADDINGS)


def mode_for(volume: Volume, mode: Any, default: str) -> str:
    """With no mode given, a label is never blended. A mode that is given is obeyed, and the plan points it out."""
    if mode is None:
        return "nearest" if volume.is_label else default
    text = str(getattr(mode, "value", mode)).lower()
    if volume.is_label and not text.startswith("nearest"):
        volume.scope.program.note(
            f"!mode={text!r} blends the classes of {volume.key!r}", frozenset({volume.scope.position})
        )
    return text


def sampler(
    volume: Volume, mode: Any, padding_mode: Any, align_corners: bool = False, precise: bool = False
) -> Sampler:
    mirror = "Mirror<0>" if align_corners else "Mirror<1>"
    padding = {"zeros": "Zeros", "border": "Border", "reflection": mirror}[
        option("padding_mode", padding_mode, PADDINGS)
    ]
    return Sampler(INTERPOLATIONS[mode_for(volume, mode, "bilinear")], padding, precise)
