"""The two transforms that write into MONAI's `*_meta_dict` keys."""

from __future__ import annotations

import os
from typing import Any

import monai.data
import numpy as np
import torch

from gpuload import transforms as T
from gpuload.io.formats import image_suffix
from gpuload.primitives.items import column
from gpuload.primitives.structs import Array
from gpuload.primitives.trace import Trace
from gpuload.transforms.base import DictForm
from gpuload.transforms.utility import loading


def follow_affine(meta: dict[str, Any], affine: Array) -> dict[str, Any]:
    """A copy for an image that now has `affine`."""
    moved = meta | {"affine": torch.tensor(affine)}
    if np.shape(meta.get("pixdim", ())) == (8,):
        moved["pixdim"] = np.array(meta["pixdim"])
        moved["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    return moved


class _LoadWithHeader(loading._LoadKey):
    def _meta_dict(self, decoded: Any) -> dict[str, Any]:
        meta = super()._meta_dict(decoded)
        if self.simple_keys or self.prune_meta_pattern or not image_suffix(decoded.source).startswith(".nii"):
            return meta
        header = monai.data.NibabelReader().read(os.path.expanduser(decoded.source)).header
        fields = {name: np.array(value) for name, value in header.as_byteswapped("<").items()}
        numbers = {name: value for name, value in fields.items() if value.dtype.kind != "S"}
        return numbers | {"original_pixdim": numbers["pixdim"].copy()} | meta


class LoadImaged(DictForm, form=_LoadWithHeader, per_key="reader meta_keys meta_key_postfix"):
    """With `image_only=False`, a NIfTI file's header fields are in its meta dict, as in MONAI."""


class Spacingd(T.Spacingd):
    """As in MONAI, the meta dict of a NIfTI file gets the new affine."""

    def lower(self, trace: Trace) -> None:
        super().lower(trace)
        for key in self.present(trace):
            dicts = trace.values.get(name := f"{key}_meta_dict")
            if isinstance(dicts, np.ndarray) and all(type(meta) is dict and "dim" in meta for meta in dicts):
                trace[name] = column(map(follow_affine, dicts, trace[key].history.affines))
