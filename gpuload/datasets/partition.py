"""Splitting a list of samples into sections or between ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

Item = TypeVar("Item")


def partition_dataset(
    data: Sequence[Item],
    ratios: Sequence[float] | None = None,
    num_partitions: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    even_divisible: bool = False,
) -> list[list[Item]]:
    """Cut `data` into runs sized by `ratios`, or deal it out to `num_partitions` lists. The lists are MONAI's.

    With `even_divisible` the dealt lists are equally long: the first samples are dealt a second time, or with
    `drop_last` the last ones are left out.
    """
    order = np.random.RandomState(seed).permutation(len(data)) if shuffle else np.arange(len(data))
    samples = [data[index] for index in order.tolist()]
    if ratios is not None and len(ratios):
        if num_partitions is not None or drop_last or even_divisible:
            raise ValueError("num_partitions, drop_last and even_divisible do not go with ratios")
        return _cut(samples, ratios)
    if num_partitions is None:
        raise ValueError("give either ratios or num_partitions")
    if not 1 <= num_partitions <= len(samples):
        raise ValueError(f"num_partitions must be between 1 and the {len(samples)} samples, got {num_partitions!r}")
    if drop_last and not even_divisible:
        raise ValueError("drop_last needs even_divisible=True")
    if drop_last:
        del samples[len(samples) - len(samples) % num_partitions :]
    elif even_divisible:
        samples += samples[: -len(samples) % num_partitions]
    return [samples[first::num_partitions] for first in range(num_partitions)]


def _cut(samples: list[Item], ratios: Sequence[float]) -> list[list[Item]]:
    total = sum(ratios)
    if min(ratios) < 0 or not 0 < total < np.inf:
        raise ValueError(f"ratios must be finite, not negative and not all zero, got {ratios!r}")
    # Each length is rounded by itself, as MONAI does, so the last samples can be left over.
    ends = accumulate((int(ratio / total * len(samples) + 0.5) for ratio in ratios), initial=0)
    return [samples[start:end] for start, end in pairwise(ends)]
