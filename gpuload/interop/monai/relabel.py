"""VISTA3D's Relabeld, which maps labels by a table that a text in the sample chooses."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from monai.utils import look_up_option

from gpuload import transforms as T
from gpuload.interop.monai.arguments import arguments_of, require_untouched
from gpuload.interop.refusals import Unsupported
from gpuload.primitives.channels import agreed
from gpuload.primitives.items import Key
from gpuload.primitives.trace import Trace
from gpuload.transforms.base import Transform


def is_relabeld(kind: type) -> bool:
    return kind is getattr(sys.modules.get("monai.apps.vista3d.transforms"), "Relabeld", None)


class Relabeld(Transform):
    """Runs the one of `mappers` that is named at `dataset_key`, or "default" without that key. Other names pass."""

    def __init__(self, mappers: dict[str, T.MapLabelValued], dataset_key: Key) -> None:
        self._mappers, self._dataset_key = mappers, dataset_key

    @property
    def arguments(self) -> dict[str, Any]:
        return {"mappers": self._mappers, "dataset_key": self._dataset_key}

    @property
    def is_cacheable(self) -> bool:
        return True

    def written_keys(self) -> frozenset[Key] | None:
        return frozenset(key for mapper in self._mappers.values() for key in mapper.keys)

    def lower(self, trace: Trace) -> None:
        names: Any = trace.values.get(self._dataset_key, ["default"])
        places = {name: place for place, name in enumerate(self._mappers)}
        if (place := agreed(np.array([look_up_option(name, places, default=-1) for name in names]))) >= 0:
            list(self._mappers.values())[place].lower(trace)


def translated(theirs: Any) -> Relabeld:
    mappers = {}
    for name, mapper in theirs.mappers.items():
        require_untouched(mapper)
        try:
            mappers[name] = T.MapLabelValued(
                theirs.keys, **arguments_of(mapper), allow_missing_keys=theirs.allow_missing_keys
            )
        except (TypeError, ValueError) as error:
            raise Unsupported(str(error)) from None
    return Relabeld(mappers, theirs.dataset_key)
