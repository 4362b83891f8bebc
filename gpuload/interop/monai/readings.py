"""What a dataset gave, in a form that later changes cannot reach and that is quick to compare."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

Reading = list[Any]
_SEQUENCES, _ARRAYS = (tuple, list), (np.ndarray, torch.Tensor)


def spell_out(values: Iterable[Any], reading: Reading, blank: Any = None) -> Reading:
    """Adds the type and the contents of each value. Nothing is asked of `blank`."""
    for value in values:
        kind = type(value)
        if value is blank:
            reading.append(None)
        elif kind is str or kind is int:
            reading += kind, value
        elif issubclass(kind, _SEQUENCES):
            reading += kind, len(value)
            spell_out(value, reading, blank)
        elif issubclass(kind, _ARRAYS):
            reading += kind, value.dtype, repr(value.tolist())  # as text, where NaN equals NaN
        elif kind is dict or issubclass(kind, Mapping):
            reading += kind, len(value), *value
            spell_out(value.values(), reading, blank)
        else:
            reading += kind, value if value == value else None
    return reading
