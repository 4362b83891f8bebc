"""Moving an image's geometry into a dict beside it, and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from gpuload.primitives.history import Meta, Start
from gpuload.primitives.items import Key, column
from gpuload.primitives.trace import Trace
from gpuload.transforms.arguments import option
from gpuload.transforms.base import ArrayTransform, DictForm


class _MovesMetadata(ArrayTransform):
    @property
    def takes_mask(self) -> bool:
        return False

    def other_written_keys(self, key: Key) -> Sequence[Key]:
        return f"{key}_meta_dict", f"{key}_transforms"


class _FromMeta(_MovesMetadata):
    """Hands an image over as a plain tensor or a NumPy array, with its affine and its file in `<key>_meta_dict`."""

    data_type: str = "tensor"

    def check(self) -> None:
        option("data_type", self.data_type, ("tensor", "numpy"))

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key, step in steps.items():
            volume = trace.raw(key).changed().but(tracked=False)
            origins = map(volume.history.origin, range(trace.scope.count))
            trace[f"{key}_meta_dict"] = column(map(_as_dict, origins, volume.history.affines))
            trace[key] = volume.but(deliver="numpy") if step.data_type.lower() == "numpy" else volume


def _as_dict(origin: Meta, affine: Any) -> dict[str, Any]:
    return {
        "filename_or_obj": origin.source,
        "affine": torch.tensor(affine, device="cpu"),
        "original_affine": np.array(affine if origin.original_affine is None else origin.original_affine),
        "spatial_shape": np.array(origin.original_shape),
    }


class FromMetaTensord(DictForm, form=_FromMeta, per_key="data_type"): ...


class _ToMeta(_MovesMetadata):
    """Gives an image the affine in `<key>_meta_dict`, and drops that dict. It undoes FromMetaTensord."""

    def lower_keys(self, trace: Trace, steps: Mapping[Key, Self]) -> None:
        for key in steps:
            volume, dicts = trace.raw(key).changed().but(tracked=True), trace.values.pop(f"{key}_meta_dict", None)
            if isinstance(dicts, np.ndarray):
                history = volume.history
                rows = (history.origin(row)._replace(records=history.records(row)) for row in range(len(dicts)))
                volume = replace(volume, history=Start(list(map(_with_dict, rows, dicts, history.affines))))
            trace[key] = volume


def _with_dict(meta: Meta, given: Mapping[str, Any], affine: Any) -> Meta:
    affine = np.asarray(torch.as_tensor(given.get("affine", affine)).cpu(), np.float64)
    return meta._replace(
        affine=affine, original_affine=affine if meta.original_affine is None else meta.original_affine
    )


class ToMetaTensord(DictForm, form=_ToMeta): ...
