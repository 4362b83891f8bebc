"""Which samples a loader reads in which epoch, and how far it has come."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler, Subset, SubsetRandomSampler, WeightedRandomSampler

from gpuload.core.draws import derive
from gpuload.interop.monai import datasets_in
from gpuload.loader.schedule import OwnSchedule
from gpuload.loader.seeding import generators_seeded
from gpuload.loader.sharding import Shard, own_share, rank_and_world
from gpuload.primitives.structs import Array
from gpuload.transforms.arguments import require

_TORCH_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_SAMPLER, _WORKERS = 2, 3  # streams beside the schedule's own


def below_subsets(dataset: Any) -> Any:
    return below_subsets(dataset.dataset) if type(dataset) is Subset else dataset


def indices_below_subsets(dataset: Any) -> Array:
    if type(dataset) is not Subset:
        return np.arange(len(dataset))
    return indices_below_subsets(dataset.dataset)[np.asarray(dataset.indices, np.int64)]


def gives_lists(sampler: Any, dataset: Any) -> bool:
    """Looks at the first entry from a copy. A sampler that cannot be copied may give anything."""
    if sampler is None or isinstance(sampler, EpochSampler):
        return False
    try:
        with generators_seeded(0):
            first = next(iter(copy.deepcopy(sampler, {id(part): part for part in datasets_in(dataset)})), 0)
        return isinstance(first, slice) or bool(np.ndim(first))
    except Exception:
        return True


class EpochSampler:
    """A loader's own order, for trainers that look for `loader.sampler`. Iterating shows the next epoch's indices."""

    def __init__(self, dataset: Any, shuffle: bool, shard: Shard, seed: Callable[[], int]) -> None:
        self.dataset, self.shuffle, self.shard = dataset, shuffle, shard
        self.epoch = 0
        self._draw_seed = seed
        self._seed: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = int(epoch)

    @property
    def seed(self) -> int:
        """Drawn at first use, as torch does."""
        if self._seed is None:
            self._seed = self._draw_seed()
        return self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    def key(self) -> int:
        return int(derive(self.seed % 2**64, rank_and_world()[0])[0])

    def share(self) -> Array:
        return own_share(np.arange(len(self.dataset)), self.shard)

    def __len__(self) -> int:
        return len(self.share()) if self.shard else len(self.dataset)

    def indices(self, epoch: int) -> list[int]:
        schedule = OwnSchedule(self.share(), self.key, 1, self.shuffle, False)
        return schedule.samples[schedule.orders(epoch, epoch + 1)[0]].tolist()  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[int]:
        yield from self.indices(self.epoch)


class Order:
    """The loader's `own` sampler counts the epochs. It also chooses the samples, unless the user gave one for that."""

    def __init__(
        self, own: EpochSampler, batch_size: int | None, drop_last: bool, sampler: Any = None, batch_sampler: Any = None
    ) -> None:
        self.own, self.batch_size, self.drop_last = own, int(batch_size or 1), drop_last
        self.is_given = sampler is not None or batch_sampler is not None
        self.sampler = own if sampler is None else sampler
        self.batch_sampler = batch_sampler
        if batch_sampler is None:
            self.batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        candidates = (self.batch_sampler, getattr(self.batch_sampler, "sampler", None))
        self.follow(next((s for s in candidates if hasattr(s, "set_epoch") and s is not own), None))
        # A rank that reads only a part of each epoch fills its cache as it goes, and not with everything first.
        self.reads_a_part = getattr(self._leader, "num_replicas", 1) > 1
        self.progress: tuple[int, int] | None = None  # the epoch, and the batches that were handed out
        self._resume: tuple[int, int] | None = None

    def follow(self, sampler: Any) -> None:
        """The user's calls of its `set_epoch` set the loader's epoch."""
        self._leader, self._leaders_epoch = sampler, getattr(sampler, "epoch", None)

    def set_epoch(self, epoch: int) -> None:
        self.own.set_epoch(epoch)
        self.progress = None
        if self._leader is not None:
            self._leader.set_epoch(epoch)

    def _catch_up(self) -> None:
        if (theirs := getattr(self._leader, "epoch", None)) != self._leaders_epoch:
            self._leaders_epoch = theirs
            self.own.epoch, self.progress = int(theirs or 0), None

    def begin(self) -> tuple[int, int]:
        """Starts a pass: its epoch, and how many of its batches a resumed run has had already."""
        self._catch_up()
        epoch, resume, self._resume = self.own.epoch, self._resume, None
        self.own.epoch += 1
        return epoch, resume[1] if resume is not None and resume[0] == epoch else 0

    def state(self) -> dict[str, int]:
        self._catch_up()
        epoch, batch = self._resume or self.progress or (self.own.epoch, 0)
        # It differs from ours if the user never sets it.
        theirs = {} if self._leaders_epoch is None else {"sampler_epoch": int(self._leaders_epoch)}
        return {"seed": self.own.seed, "epoch": epoch, "batch": batch} | theirs

    def load(self, state: Mapping[str, int]) -> None:
        is_ours = isinstance(state, Mapping) and {"seed", "epoch", "batch"} <= state.keys()
        require(is_ours, f"this is not the state_dict of a gpuload.DataLoader: {state!r:.200}")
        self.set_epoch(state.get("sampler_epoch", state["epoch"]))
        self.follow(self._leader)
        self.own.seed, self.own.epoch = int(state["seed"]), int(state["epoch"])
        self._resume = self.own.epoch, int(state["batch"])

    def generator(self, epoch: int, stream: int = _WORKERS) -> torch.Generator:
        return torch.Generator().manual_seed(int(derive(self.own.key, stream, epoch)[0]))

    def batches(self, epoch: int) -> Iterable[Sequence[int]]:
        if not self.is_given:
            return BatchSampler(self.own.indices(epoch), self.batch_size, self.drop_last)
        given: Any = self.batch_sampler
        sampler = given.sampler if type(given) is BatchSampler else None
        if type(sampler) not in _TORCH_RANDOM_SAMPLERS or sampler.generator is not None:  # type: ignore[union-attr]
            return given  # type: ignore[no-any-return]
        # It would draw from torch's global generator, which a resumed run cannot wind back.
        seeded: Any = copy.copy(sampler)
        seeded.generator = self.generator(epoch, _SAMPLER)
        return BatchSampler(seeded, given.batch_size, given.drop_last)
