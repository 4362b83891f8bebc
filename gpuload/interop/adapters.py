"""Finds the adapter for an object, and asks all adapters what any of them may know."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from gpuload.interop.batch_form import BatchForm
from gpuload.interop.protocol import Adapter, leaves_of
from gpuload.primitives.items import unpacked
from gpuload.primitives.steps import Placed

PLAIN = Adapter()


def adapters() -> list[Adapter]:
    """Returns those whose library the user has imported. No object can be of any other, so none is imported here."""
    found: list[Adapter] = []
    if "monai" in sys.modules:
        from gpuload.interop.monai.adapter import MONAI

        found.append(MONAI)
    # The translation follows TorchIO's grids and attributes, which its other releases change.
    if re.fullmatch(r"1\.2\.[1-9]\d*", getattr(sys.modules.get("torchio"), "__version__", "")):
        from gpuload.interop.torchio.adapter import TORCHIO

        found.append(TORCHIO)
    return found


def adapter_for(values: Iterable[Any]) -> Adapter:
    """Returns the adapter that owns the first of `values` that any owns."""
    known = adapters()
    return next((adapter for value in values for adapter in known if adapter.owns(value)), PLAIN)


def adopt(transform: Any, data: Sequence[Any] = ()) -> Any:
    """Returns a recipe as gpuload runs it on `data`. One that holds nothing of another library stays as it is."""
    adapter = adapter_for(leaves_of(transform))
    return transform if adapter is PLAIN else adapter.connect(adapter.translate(transform, data), False)


def as_input(item: Any) -> Any:
    """Returns an item that any library made, as the start of a recipe. It shares the item's memory."""
    return adapter_for((item, *unpacked(item)[1].values())).as_input(item)


def holds_random_steps(transform: Any) -> bool:
    """Whether a transform is known to draw."""
    known = [PLAIN, *adapters()]
    return any(adapter.is_random(leaf) for leaf in leaves_of(transform) for adapter in known)


def batch_form(meta: bool | None, steps: Sequence[Placed], expected: Adapter = PLAIN) -> BatchForm | None:
    """Returns the form that the `meta` argument asks for. By default it is that of the library that the steps or the
    items came from, and None stands for plain tensors."""
    if meta is False:
        return None
    forms = (adapter.batch_form(steps, adapter is expected) for adapter in (expected, *adapters()))
    return next(filter(None, forms), BatchForm() if meta else None)
