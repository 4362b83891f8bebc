"""All that lasts from pass to pass: the decision, the cache and the epochs. Loaders rebuilt from ours share it."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from gpuload.backend import get_device
from gpuload.core.errors import DataError
from gpuload.core.options import Options
from gpuload.interop.protocol import Contents
from gpuload.interop.watch import ArgumentWatch, ItemWatch, SeedWatch, seed_from
from gpuload.loader.delivery import Delivery, on_device
from gpuload.loader.dispatch import Decision, Dispatcher, tell_once
from gpuload.loader.epochs import Epochs
from gpuload.loader.fetcher import Fetcher
from gpuload.loader.indexing import cache_of
from gpuload.loader.order import Order
from gpuload.loader.original import Original
from gpuload.loader.passthrough import FurtherSteps, as_plain, fetch, variant_of
from gpuload.loader.schedule import Span
from gpuload.loader.sharding import SameListCheck
from gpuload.loader.subsets import below_subsets
from gpuload.loader.worker_seeds import WorkerSeeding, worker_seeding
from gpuload.primitives.collate import map_tensors
from gpuload.transforms.direct import torch_seed

_ORDER = ("sampler", "batch_sampler", "batch_size", "drop_last")


def _peek_seed(generator: torch.Generator | None) -> int:
    return torch_seed((generator or torch.default_generator).clone_state())


class Pipeline:
    """Makes the batches that `reference`, a loader of torch's, would make. It `is_wrapped` if the user built that."""

    def __init__(self, reference: Any, options: Options, is_wrapped: bool) -> None:
        self.reference, self.options, self.is_wrapped = reference, options, is_wrapped
        self.original, self.dataset = Original(reference), reference.dataset
        base, generator = below_subsets(self.dataset), reference.generator
        self.is_native = cache_of(base) is not None and self.original.iterates_as_torch
        draw_seed: Callable[[], int] = partial(_peek_seed if is_wrapped else torch_seed, generator)
        has_generator = (
            self.is_native and generator is None and getattr(base._transform, "_generator", None) is not None
        )
        if self.is_native and generator is None and (has_generator or not is_wrapped):
            draw_seed = base.next_seed
        self.epochs = Epochs(options.seed, draw_seed)
        self.follows_torch = (
            is_wrapped and options.seed is None and self.original.iterates_as_torch and not has_generator
        )
        self.order = Order(self.epochs, self.follows_torch)
        self._same_list = SameListCheck(self.dataset) if options.shard else None
        self._needs_init = self.is_native and not is_wrapped
        self._has_started = self._has_warned = False
        self._decision: Decision | None = None
        self._items: ItemWatch | None = None
        self._seeds: SeedWatch | None = None
        self._decide()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(("_decision", "_items", "arguments", "_seeds"))

    def _decide(self, items_changed: bool = False) -> Decision:
        if self._decision is not None:
            self._decision.fetcher.close()
            items_changed = items_changed or (self._items is not None and self._items.has_changed())
        self._decision = decision = Dispatcher(self.original, self.options, self._decision, items_changed).decide()
        contents, on_trust = decision.contents, bool(self.options.cache)
        self._items = (
            ItemWatch(self.dataset, contents, on_trust) if contents and hasattr(self.dataset, "__len__") else None
        )
        steps = [step for one in contents for recipe in one.recipes.values() for step in recipe]
        self.arguments = ArgumentWatch(steps, decision.splits) if steps else None
        self._splits = [dataset.cache.split for dataset in decision.native]
        seeded = [*(owner for one in contents for owner in one.seeded), *(d._transform for d in decision.native)]
        if self._seeds is not None and self._seeds.watches(seeded):
            self._seeds.follow_steps(decision.splits)
        else:
            self._seeds = SeedWatch(seeded, decision.splits, self.reference)
            if self._seeds.seeded_before is not None and contents and self.follows_torch:
                self._draw_from(self._seeds.seeded_before, restarts=False)
        return decision

    def _draw_from(self, generator: Any, restarts: bool) -> None:
        """Without workers the original would use up the generator, so another loader of the recipe must draw anew."""
        self.order.seed_draws(seed_from(generator, advances=not (self.original.forks or self.is_native)), restarts)

    @property
    def sees_changes(self) -> bool:
        """Workers that persist never see a change to the dataset, so the original would not either."""
        return not (self.is_wrapped and self._has_started and self.original.forks and self.reference.persistent_workers)

    def decision(self) -> Decision:
        """Returns the decision for the dataset as it is now."""
        decision = self._decision or self._decide()
        if not self.sees_changes:
            return decision
        for dataset in decision.native:
            dataset.follow_changes()
        items_changed = self._items is not None and self._items.has_changed()
        has_new_recipe = any(d.cache.split is not split for d, split in zip(decision.native, self._splits, strict=True))
        if items_changed or has_new_recipe or (self.arguments is not None and self.arguments.has_changed()):
            return self._decide(items_changed)
        return decision

    def follow_arguments(self) -> bool:
        """Decides anew if an argument of a step has been set, and returns whether it has."""
        if self.arguments is None or not self.arguments.has_changed():
            return False
        self._decide()
        return True

    @property
    def fetcher(self) -> Fetcher:
        return (self._decision or self._decide()).fetcher

    @property
    def regrouped(self) -> Contents | None:
        """The contents of a dataset that makes its own order, if this is one."""
        return next((one for one in (self._decision or self._decide()).contents if one.regroup), None)

    @property
    def size(self) -> int:
        """The number of samples that the indices of a fused pass count."""
        if (regrouped := self.regrouped) is not None:
            return len(regrouped.data)
        return len(self.dataset) if self.fetcher.is_fused else 0

    def set(self, name: str, value: Any) -> None:
        """Takes over a setting that the script or a trainer has changed on the gpuload loader."""
        self.reference = variant_of(self.reference, **{name: value})
        self.original = Original(self.reference)
        if name == "worker_init_fn":
            vars(self).pop("_worker_seeding", None)
        if name in ("collate_fn", "num_workers", "pin_memory"):
            self._decide()

    def torch_loader(self, loader: Any) -> Any:
        """Returns the original, with any samplers that a trainer has put in the place of its own."""
        changes = {
            name: value for name in _ORDER if (value := getattr(loader, name)) is not getattr(self.reference, name)
        }
        return variant_of(self.reference, **changes) if changes else self.reference

    def prepare(self, loader: Any) -> bool:
        """Does the work before a pass. Returns whether the original dataset has to make that pass's batches."""
        if self._needs_init and loader.worker_init_fn is not None:
            loader.worker_init_fn(0)
        self._needs_init = False
        if self._same_list is not None:
            self._same_list.run()
        self.decision()
        if self.sees_changes:
            self.fetcher.follow_functions()
        needs_original = self._follow_seeds()
        self._has_started = True
        return needs_original

    def _follow_seeds(self) -> bool:
        """Starts the draws again after `set_random_state`. Returns True if only the original can follow that."""
        assert self._seeds is not None
        reseeding, forks = self._seeds.reseeding(), self.is_wrapped and self.original.forks
        if reseeding is None or not self.sees_changes or (forks and self._worker_seeding.replaces):
            return False
        if reseeding.is_whole or forks:  # Workers that inherit the generators start all of them again.
            self._draw_from(reseeding.generator, restarts=True)
            return False
        # gpuload draws for all steps from one seed, so it cannot start some of them again and go on with the others.
        effect = "the original dataset makes this epoch, slowly" if self.may_use_original else "that has no effect"
        tell_once(f"gpuload: only some random steps were seeded, so {effect}. Seed the whole recipe instead.")
        return self.may_use_original

    @cached_property
    def _worker_seeding(self) -> WorkerSeeding:
        assert self._seeds is not None
        return worker_seeding(self.reference, self._seeds.places)

    def repeats_draws(self) -> bool:
        """Whether each epoch's new workers would start from the same state of the recipe's own generators."""
        assert self._seeds is not None
        has_new_workers = self.original.forks and not self.reference.persistent_workers
        may_repeat = self.follows_torch and has_new_workers and self._seeds.has_generators
        if repeats := may_repeat and not self._worker_seeding.vary:
            tell_once(
                "gpuload: nothing seeds the random steps anew in this loader's workers, so they draw the same in every "
                "epoch, as they do without wrap. For fresh draws, use monai.data.DataLoader with no worker_init_fn of "
                "your own, or give wrap a seed."
            )
        return repeats

    @property
    def may_use_original(self) -> bool:
        """Whether the dataset has code of its own that can make any batch."""
        decision = self._decision or self._decide()
        can_read = self.regrouped is None or (self.regrouped.read is not None and self.options.transform is None)
        return bool(decision.contents) and not decision.native and can_read

    def original_batch(self, span: Span) -> Any:
        """Makes the one batch of `span` with the dataset's own code."""
        reference, options, indices = self.reference, self.options, span.samples.tolist()
        if self.regrouped is not None and self.regrouped.read is not None:
            return self.delivered(self.regrouped.read(indices))
        items = fetch(self.dataset, indices) if self.original.is_batched else [self.dataset[indices[0]]]
        if options.transform is None:
            return self.delivered(reference.collate_fn(items if self.original.is_batched else items[0]))
        further, delivery = FurtherSteps(options.transform), self._delivery_after_original()
        return further.tail(get_device(options.device), delivery).finish(further.samples(items, span.seeds.tolist()))

    def refused_batch(self, span: Span, refusal: DataError) -> Any:
        """Has the dataset make a batch of which gpuload has refused a sample."""
        try:
            batch = self.original_batch(span)
        except Exception as error:
            error.add_note(f"gpuload says: {refusal}")
            raise
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{refusal}. Batches with such a sample are made by the original dataset.", stacklevel=4)
        return batch

    def _delivery_after_original(self) -> Delivery:
        return Dispatcher(self.original, self.options, None, False).delivery_after_original()

    def delivered(self, batch: Any) -> Any:
        """Hands the loop a batch that was collated without the kernels."""
        plain = map_tensors(batch, as_plain) if self.options.meta is False else batch
        return self._delivery_after_original().sent(on_device(plain, get_device(self.options.device)))
