"""Each rank's part of a dataset."""

from __future__ import annotations

import os
from typing import Literal

import numpy as np
import torch

from gpuload.primitives.structs import Array

Shard = bool | Literal["exact"]


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_share(samples: Array, shard: Shard) -> Array:
    """Fixed for the whole run, so that the ranks' caches add up. Unless "exact", a few repeat to even the shares."""
    if not shard:
        return samples
    rank, world = rank_and_world()
    evened = samples if shard == "exact" else np.resize(samples, -(-len(samples) // world) * world)
    return evened[rank::world]
