"""Looks through torch's Subsets."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import Subset

from gpuload.primitives.structs import Array


def below_subsets(dataset: Any) -> Any:
    return below_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def indices_below_subsets(dataset: Any) -> Array:
    if type(dataset) is not Subset:
        return np.arange(len(dataset))
    return indices_below_subsets(dataset.dataset)[np.asarray(dataset.indices, np.int64)]
