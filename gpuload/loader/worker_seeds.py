"""Finds out what a loader's `worker_init_fn` does to the generators that a recipe keeps for itself."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from gpuload.interop.protocol import Place
from gpuload.interop.watch import generator_states
from gpuload.loader.dispatch import is_your_own


class WorkerSeeding(NamedTuple):
    """Whether a new worker `replaces` the generators that it inherits, and whether they then `vary` by epoch."""

    replaces: bool
    vary: bool


def worker_seeding(loader: Any, places: Sequence[Place]) -> WorkerSeeding:
    """A function of the user's own is run for real, in two workers that start as two epochs' would and read nothing."""
    function = loader.worker_init_fn
    if function is None or not is_your_own(function):
        return WorkerSeeding(replaces=function is not None, vary=function is not None)
    first, second = (_states_in_a_worker(loader, places, seed) for seed in (0, 1))
    return WorkerSeeding(replaces=first != generator_states(places), vary=first != second)


def _states(places: Sequence[Place], _items: Any) -> list[int | None]:
    return generator_states(places)


def _states_in_a_worker(loader: Any, places: Sequence[Place], seed: int) -> Any:
    trial = DataLoader[Any](
        (),  # type: ignore[arg-type]
        batch_sampler=[[]],
        num_workers=1,
        collate_fn=partial(_states, places),
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator().manual_seed(seed),
    )
    vars(trial)["dataset"] = loader.dataset  # The constructor would refuse a batch sampler for an iterable one.
    (states,) = trial
    return states
