"""Counts a loader's epochs and passes, which is all that its randomness depends on beside the seed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuload.transforms.arguments import require


class Stream(NamedTuple):
    """Names the random numbers of one pass: the `repeat`th over `epoch`, from `seed`."""

    seed: int
    epoch: int
    repeat: int = 0


class Epochs:
    """Each pass takes the next epoch, unless a trainer or the user has set another.

    A trainer may set one epoch for many passes, so each pass over an epoch is numbered and draws anew.
    """

    def __init__(self, seed: int | None, draw_seed: Callable[[], int]) -> None:
        self._seed, self._draw_seed = seed, draw_seed
        self.epoch = 0
        self._passes = Counter[int]()
        self._last_set: int | None = None
        self._samplers_epoch = 0
        # The epoch, the pass over it and the batches handed out: of the running pass, and of one that is to go on.
        self.progress: tuple[int, int, int] | None = None
        self._resume: tuple[int, int, int] | None = None

    @property
    def seed(self) -> int:
        """Unless it was given, it is drawn at first use, as torch does."""
        if self._seed is None:
            self._seed = self._draw_seed()
        return self._seed

    def offer_seed(self, seed: int) -> None:
        """Takes `seed` if there is none yet."""
        self._seed = seed if self._seed is None else self._seed

    def follow(self, epoch: int) -> None:
        """Takes the epoch that a trainer has set."""
        self.epoch = self._last_set = int(epoch)
        self.progress = None

    def follow_sampler(self, sampler: Any) -> None:
        """Takes the epoch of the user's sampler, if that has been set since the last look."""
        epoch = getattr(sampler, "epoch", self._samplers_epoch) or 0
        if epoch != self._samplers_epoch:
            self._samplers_epoch = epoch
            self.follow(epoch)

    def replay(self, epoch: int) -> None:
        """Makes the next passes those that `epoch` and the ones after it had the first time."""
        self.epoch, self.progress, self._last_set = int(epoch), None, None
        self._passes = Counter({number: count for number, count in self._passes.items() if number < epoch})

    def begin(self) -> tuple[Stream, int]:
        """Starts a pass. Also returns how many of its batches a resumed run has had already."""
        epoch, resume, self._resume = self.epoch, self._resume, None
        _, repeat, done = resume if resume is not None and resume[0] == epoch else (epoch, self._passes[epoch], 0)
        self._passes[epoch] = repeat + 1
        self.epoch += 1
        return Stream(self.seed, epoch, repeat), done

    def state(self, sampler: Any) -> dict[str, Any]:
        self.follow_sampler(sampler)
        epoch, repeat, batch = self._resume or self.progress or (self.epoch, self._passes[self.epoch], 0)
        state: dict[str, Any] = {"seed": self.seed, "epoch": epoch, "batch": batch}
        if repeat:
            state["pass"] = repeat
        if hasattr(sampler, "epoch"):  # It differs from ours if the user never sets it.
            state["sampler_epoch"] = int(self._samplers_epoch)
        if self._last_set is not None:  # A trainer that cycles this loader will come back to these epochs.
            coming = [[number, count] for number, count in sorted(self._passes.items()) if number >= self._last_set]
            state |= {"passes": coming} if sum(count for _, count in coming) > 1 else {}
        return state

    def load(self, state: Mapping[str, Any], sampler: Any) -> None:
        is_ours = isinstance(state, Mapping) and {"seed", "epoch", "batch"} <= state.keys()
        require(is_ours, f"this is not the state_dict of a gpuload.DataLoader: {state!r:.200}")
        self.replay(state["epoch"])
        self._passes.clear()
        if sampler is not None:
            sampler.set_epoch(state.get("sampler_epoch", self.epoch))
            self._samplers_epoch = getattr(sampler, "epoch", 0) or 0
        self._seed, self._resume = int(state["seed"]), (self.epoch, int(state.get("pass", 0)), int(state["batch"]))
        self._passes.update({int(number): int(count) for number, count in state.get("passes", ())})
        self._last_set = min(self._passes, default=None)
