"""Reads the arguments that a MONAI transform was built with back out of its attributes."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from enum import Enum
from typing import Any

import monai.transforms
import numpy as np
import torch

from gpuload.interop.monai.readers import ScriptReaders
from gpuload.interop.refusals import Unsupported

# Arguments that MONAI keeps under another name.
_STORED_AS = {
    "channel_dim": "input_channel_dim",
    "lazy": "_lazy",
    "magnitude_range": "magnitude",
    "prune_meta_pattern": "pattern",
    "prune_meta_sep": "sep",
    "roi_slices": "slices",
}
# Dict forms repeat these for each key.
_PER_KEY = frozenset(
    [
        "align_corners",
        "anti_aliasing",
        "anti_aliasing_sigma",
        "argmax",
        "dtype",
        "factor_key",
        "field_mode",
        "grid_mode",
        "meta_key_postfix",
        "meta_keys",
        "mode",
        "padding_mode",
        "rounding",
        "scale_extent",
        "threshold",
        "to_onehot",
        "use_re",
    ]
)


def is_monai_class(kind: type) -> bool:
    """By identity: users subclass MONAI's transforms, and define their own under its names."""
    homes = monai.transforms, sys.modules.get("monai.apps.auto3dseg.transforms")
    return any(getattr(home, kind.__name__, None) is kind for home in homes)


_INDEXERS = (monai.transforms.FgBgToIndicesd, monai.transforms.ClassesToIndicesd)


def makes_list(transform: Any) -> bool:
    """Whether it gives several crops for an item. Some claim to where they only add keys."""
    claims_to = isinstance(transform, monai.transforms.MultiSampleTrait) and not isinstance(transform, _INDEXERS)
    return claims_to and getattr(transform, "list_output", True)


def _is_transform(value: Any) -> bool:
    """Not all of MONAI's derive from its Transform."""
    return isinstance(value, monai.transforms.Transform) or (callable(value) and is_monai_class(type(value)))


def parts_of(transform: Any) -> Iterator[Any]:
    """The transform, then those that it hands its work to, outermost first."""
    parts = [transform]
    for part in parts:
        yield part
        parts += [inner for inner in vars(part).values() if _is_transform(inner)]


def require_untouched(transform: Any) -> None:
    for part in parts_of(transform):
        if not is_monai_class(type(part)):
            raise Unsupported(f"it holds a {type(part).__name__} of your own")
        if any(inspect.isfunction(getattr(type(part), name, None)) for name in vars(part)):
            raise Unsupported("one of its methods was replaced")


def defaults_of(kind: Any) -> dict[str, Any]:
    named = list(inspect.signature(kind.__init__ if is_monai_class(kind) else kind).parameters.values())
    return {p.name: p.default for p in named if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.generic):
        return value.item()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    return value


def is_default(value: Any, default: Any) -> bool:
    return not isinstance(value, np.ndarray | torch.Tensor) and bool(value == plain(default))


def _place(parts: list[Any], name: str) -> tuple[Any, str] | None:
    places = ((part, attribute) for part in parts for attribute in (name, _STORED_AS.get(name, name)))
    held = ((part, attribute) for part, attribute in places if attribute in vars(part))
    return next((place for place in held if not _is_transform(getattr(*place))), None)


def places_of_arguments(transform: Any) -> list[tuple[Any, str]]:
    """The objects and attributes that a translation rests on."""
    if isinstance(transform, monai.transforms.Compose):
        own = [(transform, name) for name in ("transforms", "weights")]
        return own + [place for entry in transform.transforms for place in places_of_arguments(entry)]
    if not is_monai_class(type(transform)):
        return []
    parts = list(parts_of(transform))
    held = [(part, name) for part in parts for name, inner in vars(part).items() if _is_transform(inner)]
    return [*held, *filter(None, (_place(parts, name) for name in (*defaults_of(type(transform)), "pos_ratio")))]


def _derived(parts: list[Any]) -> dict[str, Any]:
    """The arguments that are not kept as they were given."""
    T, found = monai.transforms, dict[str, Any]()
    for part in parts:
        if isinstance(part, T.LoadImage):
            found["reader"] = ScriptReaders(part)
        elif isinstance(part, T.RandCropByPosNegLabel):
            found |= {"pos": part.pos_ratio, "neg": 1 - part.pos_ratio}
        elif isinstance(part, T.Spacing):
            for name in ("pixdim", "min_pixdim", "max_pixdim"):
                lengths = [None if np.isnan(length) else float(length) for length in getattr(part, name)]
                found[name] = None if lengths == [None] else lengths
        elif isinstance(part, T.SpatialCrop):
            if getattr(parts[0], "_has_str_roi", False):
                raise Unsupported("it takes its box from the sample")
            found |= dict.fromkeys(("roi_center", "roi_size", "roi_start", "roi_end"))
        elif isinstance(part, T.FromMetaTensord):
            found["data_type"] = ["tensor" if is_tensor else "numpy" for is_tensor in part.as_tensor_output]
        elif isinstance(part, T.Affine):
            found["normalized"] = not part.norm_coord
        elif isinstance(part, T.RandSmoothDeform) and part is parts[0]:
            found["field_mode"] = part.sfield.mode
        elif isinstance(part, T.RandShiftIntensity):
            found["safe"] = part._shifter.safe
    return found


def arguments_of(transform: Any) -> dict[str, Any]:
    """By the names in its signature, along with those that it passes on to a padding or a conversion."""
    parts, defaults = list(parts_of(transform)), defaults_of(type(transform))
    derived, arguments = _derived(parts), {}
    for name in defaults:
        if name in derived:
            value = plain(derived[name])
        elif (place := _place(parts, name)) is not None:
            value = plain(getattr(*place))
        else:
            raise Unsupported(f"its argument {name} cannot be read back")
        if name in _PER_KEY and "keys" in defaults and name in vars(transform) and isinstance(value, list | tuple):
            same = value and all(not isinstance(e, list | tuple | np.ndarray) and e == value[0] for e in value)
            value = value[0] if same else value
        arguments[name] = value
    if "prob" in arguments and any(getattr(part, "prob", 1) != 1 for part in parts[1:]):
        raise Unsupported("the probability of a transform inside it was changed")
    for part in parts:
        arguments |= {name: plain(value) for name, value in vars(part).get("kwargs", {}).items()}
    return arguments
