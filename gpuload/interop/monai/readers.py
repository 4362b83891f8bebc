"""When gpuload's readers give what MONAI's would."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

import monai.data

from gpuload.interop.origins import Unsupported
from gpuload.io.formats import image_suffix
from gpuload.transforms.arguments import as_tuple

# For other formats, MONAI's axes and values depend on which libraries are installed.
_SAME_AS_OURS = {
    ".nii": monai.data.NibabelReader,
    ".nii.gz": monai.data.NibabelReader,
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp"), monai.data.PILReader),
}


def require_same_reading(loader: Any, values: Iterable[Any] | None) -> None:
    """`values` are what `loader` will be given, or None if that is not known."""
    if values is None:
        raise Unsupported("its files are not named in the data list")
    paths = (path for value in values for path in as_tuple(value))
    examples = {image_suffix(os.fspath(path)) if isinstance(path, str | os.PathLike) else "": path for path in paths}
    for suffix, path in examples.items():
        usual = _SAME_AS_OURS.get(suffix)
        if usual is None:
            raise Unsupported(f"MONAI's own reader is kept for {str(path)[-60:]}")
        chosen = [r for r in loader.readers if not loader.auto_select or r.verify_suffix(os.fspath(path))][-1]
        if type(chosen) is not usual:
            raise Unsupported(f"it reads with {type(chosen).__name__}")
        settings = vars(usual())
        if changed := [name for name, value in settings.items() if getattr(chosen, name) != value]:
            raise Unsupported(f"its {usual.__name__} is given {', '.join(changed)}")


def reads_predictably(loader: Any) -> bool:
    """Whether no code of the user's has a hand in it."""
    return all(
        type(reader).__module__.startswith("monai.") and getattr(reader, "converter", None) is None
        for reader in loader.readers
    )


def has_own_conventions(loader: Any) -> bool:
    """Whether its images may be in LPS space, or have their channels in the middle."""
    return any(
        not getattr(reader, "affine_lps_to_ras", True) or getattr(reader, "channel_dim", None) in (1, 2)
        for reader in loader.readers
    )
