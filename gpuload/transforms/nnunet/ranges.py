"""The ranges from which nnU-Net draws a parameter."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuload.primitives.structs import Array


class Range(NamedTuple):
    """Uniform from `low` to `high`. With a `median`, half of the draws are uniform on each side of it."""

    low: float
    high: float
    median: float | None = None

    def at(self, unit: Array) -> Array:
        """The parameters for uniform draws from 0 to 1."""
        if self.median is None:
            return self.low + unit * (self.high - self.low)
        return np.asarray(np.interp(unit, (0, 0.5, 1), (self.low, self.median, self.high)))
