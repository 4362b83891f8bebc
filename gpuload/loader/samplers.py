"""The loader's own samplers, and what may be assumed of the user's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from gpuload.core.draws import derive
from gpuload.core.options import Shard
from gpuload.loader.epochs import Epochs
from gpuload.loader.sharding import own_share, rank_and_world
from gpuload.primitives.structs import Array

# Nothing that a training loop does changes what these give, once a pass has begun. Each is named by the class that
# defines its `__iter__`, and lists the attribute under which it holds another sampler.
_INERT = {
    "builtins.range": None,
    "builtins.tuple": None,
    "torch.SequentialSampler": None,
    "torch.RandomSampler": None,
    "torch.SubsetRandomSampler": None,
    "torch.WeightedRandomSampler": None,
    "torch.DistributedSampler": None,
    "torch.BatchSampler": "sampler",
    "gpuload.ShardSampler": None,
    "monai.DistributedWeightedRandomSampler": None,
    "ignite.DistributedProxySampler": None,
    "accelerate.SeedableRandomSampler": None,
    "accelerate.BatchSamplerShard": "batch_sampler",
    "accelerate.SkipBatchSampler": "batch_sampler",
    "lightning.DistributedSamplerWrapper": None,
    "lightning_fabric.DistributedSamplerWrapper": None,
}


def is_inert(sampler: Any) -> bool:
    """Whether a sampler may be read ahead of the loop. One of the user's can say so with `is_inert = True`."""
    if getattr(sampler, "is_inert", False):
        return True
    kind = next((kind for kind in type(sampler).__mro__ if "__iter__" in vars(kind)), object)
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    return name in _INERT and ((inner := _INERT[name]) is None or is_inert(getattr(sampler, inner)))


def is_listed(sampler: Any) -> bool:
    """Whether reading a sampler has no effect, although the loop may change what it holds."""
    return type(sampler.sampler if type(sampler) is BatchSampler else sampler) in (list, np.ndarray)


def gives_numbers(sampler: Any) -> bool:
    """Whether each entry of a sampler is sure to be one index, and no list of them."""
    if isinstance(sampler, list | tuple | np.ndarray):
        return not any(isinstance(entry, slice) or np.ndim(entry) for entry in sampler)
    return is_inert(sampler) and not isinstance(sampler, BatchSampler)


def sampler_with_epoch(sampler: Any) -> Any:
    """Returns the sampler in or below `sampler` on which the user sets the epoch, if there is one."""
    while sampler is not None and not isinstance(sampler, OwnSampler):
        if hasattr(sampler, "set_epoch") and (hasattr(sampler, "epoch") or not _holds_sampler(sampler)):
            return sampler
        sampler = _holds_sampler(sampler)
    return None


def _holds_sampler(sampler: Any) -> Any:
    inner = getattr(sampler, "batch_sampler", None)
    return getattr(sampler, "sampler", None) if inner is None else inner


def reads_a_part(sampler: Any) -> bool:
    """Whether a sampler gives this rank a different part of the dataset in each epoch."""
    while sampler is not None and not isinstance(sampler, OwnSampler):
        if max(getattr(sampler, "num_replicas", 1), getattr(sampler, "num_processes", 1)) > 1:
            return True
        sampler = _holds_sampler(sampler)
    return False


class OwnSampler:
    """Stands for an order that the loader works out from its seed. A trainer sets the loader's epoch through it.

    Each subclass is one of torch's samplers as well, so that a trainer which replaces or splits it does as it would
    without gpuload.
    """

    epochs: Epochs
    shuffle: bool

    def set_epoch(self, epoch: int) -> None:
        self.epochs.follow(epoch)

    def share(self) -> Array:
        """Returns the indices that this rank reads."""
        return np.arange(len(self))  # type: ignore[arg-type]


class OrderedSampler(OwnSampler, SequentialSampler):
    shuffle = False

    def __init__(self, dataset: Any, epochs: Epochs) -> None:
        self.data_source, self.epochs = dataset, epochs


class ShuffledSampler(OwnSampler, RandomSampler):
    shuffle = True

    def __init__(self, dataset: Any, epochs: Epochs, generator: torch.Generator | None) -> None:
        # torch's constructor refuses an empty dataset.
        self.data_source, self.replacement, self._num_samples, self.generator = dataset, False, None, generator
        self.epochs = epochs


class ShardSampler(OwnSampler, DistributedSampler[int]):
    """Gives a fixed share to each rank. Trainers do not split a DistributedSampler again.

    `replaced` is the user's own DistributedSampler, whose `set_epoch` still counts.
    """

    def __init__(self, dataset: Any, epochs: Epochs, shuffle: bool, shard: Shard, replaced: Any = None) -> None:
        # The ranks are not known yet, so torch's constructor cannot run.
        self.dataset, self.epochs, self.shuffle, self.shard, self.replaced = dataset, epochs, shuffle, shard, replaced
        self.data_source, self._passes = dataset, 0

    rank = property(lambda self: rank_and_world()[0])
    num_replicas = property(lambda self: rank_and_world()[1])

    def share(self) -> Array:
        return own_share(np.arange(len(self.dataset)), self.shard)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.share())

    def __iter__(self) -> Iterator[int]:
        """Serves a loader that was built from this one."""
        share = self.share()
        if self.shuffle:
            self._passes += 1
            order = derive(self.epochs.seed % 2**64, self.epochs.epoch, self._passes, share)
            share = share[order.argsort()]
        return map(int, share)


def own_sampler(dataset: Any, epochs: Epochs, shuffle: bool, shard: Shard, generator: torch.Generator | None) -> Any:
    if shard:
        return ShardSampler(dataset, epochs, shuffle, shard)
    return ShuffledSampler(dataset, epochs, generator) if shuffle else OrderedSampler(dataset, epochs)
