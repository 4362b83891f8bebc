"""Turns a loader's samplers and seeds into the schedule of its next pass."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from gpuload.core.draws import derive
from gpuload.loader.epochs import Epochs, Stream
from gpuload.loader.samplers import OwnSampler, ShardSampler, is_inert, is_listed, reads_a_part, sampler_with_epoch
from gpuload.loader.schedule import OwnSchedule, SamplerSchedule, Schedule, copy_of
from gpuload.loader.sharding import rank_and_world
from gpuload.primitives.items import detached
from gpuload.transforms.direct import torch_seed

_TORCH_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
# These number the streams beside a schedule's own.
_SAMPLER, _WORKERS, _REPEAT = 2, 3, 4


def seed_of(stream: Stream) -> int:
    """Returns the seed of a stream's epochs on this rank."""
    seed = derive(stream.seed % 2**64, rank_and_world()[0])
    return int((derive(seed, _REPEAT, stream.repeat) if stream.repeat else seed)[0])


def _generator(stream: Stream, purpose: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(derive(seed_of(stream), purpose, stream.epoch)[0]))


@lru_cache(maxsize=8)
def _first_draws(seed: int) -> list[int]:
    generator = torch.Generator().manual_seed(seed)
    return [torch_seed(generator) for _ in range(2)]


def _torch_lookahead(loader: Any) -> int:
    return int((loader.prefetch_factor or 2) * loader.num_workers)


class Pass(NamedTuple):
    """The batches of `schedule` from `start` until `end`, or until it has no more. The first `done` are left out."""

    schedule: Schedule
    start: int
    end: int | None
    done: int
    # The numbers that the pass is counted by, and those that its steps draw from.
    stream: Stream
    draws: Stream
    # A rank that reads another part of the dataset in each epoch fills its cache as it goes.
    reads_a_part: bool = False

    def workers_generator(self) -> torch.Generator:
        """Returns the generator from which torch's workers get their seeds."""
        return _generator(self.draws, _WORKERS)


def epoch_sampler(loader: Any) -> Any:
    """Returns the user's sampler, or other object, whose `set_epoch` sets the epoch of a loader."""
    if isinstance(loader.sampler, ShardSampler):
        return loader.sampler.replaced
    found = sampler_with_epoch(loader.batch_sampler)
    return sampler_with_epoch(loader.sampler) if found is None else found


class Order:
    """With `follows_torch`, torch's generator is used as the loader that was wrapped would use it.

    A script that seeds it alike just before two passes then gets the same order twice, as it did before. On several
    ranks the sampler itself gives the order, since a script may count on the ranks' orders agreeing.
    """

    def __init__(self, epochs: Epochs, follows_torch: bool) -> None:
        self.epochs, self._follows_torch = epochs, follows_torch
        self._streams: dict[int, Stream] = {}
        self._own: tuple[Any, OwnSchedule] | None = None
        self._has_workers_running = False
        # The stream that the user gave the recipe with set_random_state. Without an epoch, it follows the loader's.
        self._seeded: tuple[int, int | None] | None = None

    def seed_draws(self, seed: int, restarts: bool) -> None:
        self._seeded = seed, 0 if restarts else None

    def base_seed(self, loader: Any) -> int | None:
        """Draws what torch draws when a loader's iterator is made. Returns it if the generator has just been seeded."""
        if not self._follows_torch or self._has_workers_running:
            return None
        self._has_workers_running = bool(loader.persistent_workers and loader.num_workers)
        generator, seed = loader.generator, torch_seed(loader.generator)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if self._is_own(sampler) and getattr(sampler, "generator", None) not in (None, loader.generator):
            generator, seed = sampler.generator, torch_seed(sampler.generator)
        self.epochs.offer_seed(seed)
        initial = (generator or torch.default_generator).initial_seed()
        return seed if seed == _first_draws(initial)[0] else None

    def drawn_base_seed(self, loader: Any) -> int | None:
        """Returns what `base_seed` would have, where an iterator of torch's has just drawn it."""
        generator = loader.generator or torch.default_generator
        first, second = _first_draws(generator.initial_seed())
        is_fresh = torch_seed(generator.clone_state()) == second and not loader.persistent_workers
        return first if self._follows_torch and is_fresh else None

    def _is_own(self, sampler: Any) -> bool:
        if not isinstance(sampler, OwnSampler):
            return False
        if isinstance(sampler, RandomSampler):
            return not (sampler.replacement or sampler._num_samples or self._leaves_order_to_sampler())
        return True

    def _leaves_order_to_sampler(self) -> bool:
        return self._follows_torch and rank_and_world()[1] > 1

    def _draws(self, stream: Stream, repeats: bool) -> Stream:
        if self._seeded is None:
            return Stream(stream.seed, 0) if repeats else stream
        seed, passes = self._seeded
        if repeats or passes is None:
            return Stream(seed, 0) if repeats else stream._replace(seed=seed)
        self._seeded = seed, passes + 1
        return Stream(seed, passes)

    def _own_sampler(self, loader: Any) -> Any:
        batches = loader.batch_sampler
        sampler = loader.sampler if batches is None else batches.sampler if type(batches) is BatchSampler else None
        return sampler if self._is_own(sampler) else None

    def open_sampler(self, loader: Any) -> Iterable[Any] | None:
        """With workers, torch starts on a sampler as soon as its iterator is made, even if that is only a probe.

        That matters for a sampler that draws or keeps state. A DistributedSampler waits for its epoch to be set.
        """
        if not (self._follows_torch and loader.num_workers) or self._own_sampler(loader) is not None:
            return None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if self._would_seed(sampler) or getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__:
            return None
        batches = map(copy_of, self._batches(loader, None))
        return chain(list(islice(batches, _torch_lookahead(loader))), batches)

    def begin(
        self,
        loader: Any,
        base_seed: int | None,
        forks: bool,
        repeats_draws: bool,
        given: tuple[Iterable[Any], int | None] | None,
        opened: Iterable[Any] | None,
        size: int,
    ) -> Pass:
        """Starts a pass. Where the original `forks` workers, their seeds, and so its draws, came from `base_seed`.

        Batches that are `given`, with their lookahead, replace the loader's. `opened` is from `open_sampler`. The
        indices count `size` samples.
        """
        self.epochs.follow_sampler(epoch_sampler(loader))
        stream, done = self.epochs.begin()
        order = stream if base_seed is None or done else self._streams.setdefault(base_seed, stream)
        draws = self._draws(order if forks else stream, repeats_draws)
        if given is None and (own := self._own_sampler(loader)) is not None:
            schedule = self._own_schedule(own, loader.batch_sampler, order, draws)
            start = order.epoch * schedule.length
            return Pass(schedule, start, start + schedule.length, min(done, schedule.length), stream, draws)
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        lookahead = None if is_inert(sampler) else _torch_lookahead(loader)
        if given is None:
            batches = opened or self._batches(loader, order)
        else:
            batches, lookahead = self._with_own_generator(given[0], order), given[1]
        batched = SamplerSchedule(np.arange(size), seed_of(draws), draws.epoch, batches, lookahead)
        if given is None and size and is_listed(sampler):
            batched.guess_from(self._batches(loader, None))
        return Pass(
            batched, 0, None, 0 if given and size else done, stream, draws, given is None and reads_a_part(sampler)
        )

    def _own_schedule(self, sampler: Any, batches: Any, order: Stream, draws: Stream) -> OwnSchedule:
        """The last one serves again if it can, so that what was planned ahead into this epoch is not lost."""
        sizes = (1, False) if batches is None else (int(batches.batch_size), batches.drop_last)
        whole = len(sampler.data_source)
        offset = draws.epoch - order.epoch
        basis = order.seed, order.repeat, draws.seed, draws.repeat, offset, rank_and_world(), whole, sizes, id(sampler)
        if self._own is None or self._own[0] != basis:
            order_seed = seed_of(order) if sampler.shuffle else None
            self._own = basis, OwnSchedule(sampler.share(), seed_of(draws), offset, order_seed, *sizes)
        return self._own[1]

    def _would_seed(self, sampler: Any) -> bool:
        """A sampler of torch's would draw from the global generator, which a resumed run cannot wind back."""
        return (
            type(sampler) in _TORCH_RANDOM_SAMPLERS
            and sampler.generator is None
            and not self._leaves_order_to_sampler()
        )

    def _batches(self, loader: Any, order: Stream | None) -> Iterable[Any]:
        if loader.batch_sampler is None:
            return ([detached(index)] for index in self._with_own_generator(loader.sampler, order))
        return self._with_own_generator(loader.batch_sampler, order)

    def _with_own_generator(self, sampler: Any, order: Stream | None) -> Iterable[Any]:
        """Returns a copy that draws from `order`, of a sampler or a batch sampler that would use torch's generator."""
        is_batched = type(sampler) is BatchSampler
        inner = sampler.sampler if is_batched else sampler
        if order is None or not self._would_seed(inner):
            return sampler  # type: ignore[no-any-return]
        inner = copy.copy(inner)
        inner.generator = _generator(order, _SAMPLER)
        return BatchSampler(inner, sampler.batch_size, sampler.drop_last) if is_batched else inner
