"""Slices whose gaps are not all alike: when they pass as they are, and when they are resampled."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuload.io.limits import check_size

Heights = NDArray[np.float64]

# Scanners round positions, some to a tenth of a millimetre. Gaps within this share of each other are equal.
_EQUAL = 0.15
_SHORTEST_RUN = 3


def usual_gap(gaps: Heights) -> float:
    return float(np.sort(gaps)[(len(gaps) - 1) // 2])


def pass_as_even(heights: Heights) -> bool:
    """Whether no gap is far from the usual one, and the mean gap puts no slice more than half a gap from its place."""
    even, gap = np.linspace(heights[0], heights[-1], len(heights), retstep=True)
    return _are_near_usual(np.diff(heights)) and bool(np.abs(heights - even).max() <= gap / 2)


def finest_gap(heights: Heights) -> float | None:
    """The gap to resample to, or None where a slice is missing or far away, which no resampling can mend."""
    gaps = np.diff(heights)
    if _are_near_usual(gaps):
        return float(gaps.min())
    runs = np.split(gaps, np.flatnonzero(np.abs(np.diff(gaps)) > _EQUAL * np.minimum(gaps[1:], gaps[:-1])) + 1)
    for before, run, after in zip([gaps[:0], *runs[:-1]], runs, [*runs[1:], gaps[:0]], strict=True):
        if len(run) < _SHORTEST_RUN and not _joins(before, run, after):
            return None
    return min(float(run.mean()) for run in runs if len(run) >= _SHORTEST_RUN)


def _are_near_usual(gaps: Heights) -> bool:
    return bool(np.abs(gaps - usual_gap(gaps)).max() < usual_gap(gaps) / 2)


def _joins(before: Heights, gap: Heights, after: Heights) -> bool:
    """Where thin slices meet thick ones, one gap often has a size of its own, which is not above theirs."""
    if len(gap) > 1 or min(len(before), len(after)) < _SHORTEST_RUN:
        return False
    thin, thick = sorted([before[-1], after[0]])
    return bool(thick > (1 + _EQUAL) * thin and gap[0] < thick)


def resampled(values: NDArray[Any], heights: Heights, gap: float) -> NDArray[np.float32]:
    """(time, slice, ...) at even steps of `gap` from the first slice, by linear interpolation."""
    count = int((heights[-1] - heights[0]) / gap + 1e-3) + 1
    check_size(4 * count * values[:, 0].size)
    result = np.empty((len(values), count, *values.shape[2:]), np.float32)
    for index, place in enumerate(np.interp(heights[0] + gap * np.arange(count), heights, np.arange(len(heights)))):
        below = min(int(place), len(heights) - 2)
        share = np.float32(place - below)
        result[:, index] = values[:, below] * (1 - share) + values[:, below + 1] * share
    return result
