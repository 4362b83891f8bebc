"""Decides, from what the objects are, how a loader's batches are made: fused from a cache, or passed through."""

from __future__ import annotations

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, IterableDataset, default_collate

from gpuload.backend.compiler import compiler
from gpuload.cache.cache import Cache, share_of
from gpuload.cache.disk.lmdb_store import LmdbStore
from gpuload.cache.disk.store import FileStore
from gpuload.cache.fingerprint import digest
from gpuload.cache.fusing import fused_split
from gpuload.core.options import Options
from gpuload.core.sizes import Budget
from gpuload.interop.adapters import adapter_for, adapters, batch_form, holds_random_steps
from gpuload.interop.batch_form import BatchForm
from gpuload.interop.datasets import contents_of, reads_items_as
from gpuload.interop.own_datasets import require_repeatable, up_to_transform
from gpuload.interop.protocol import Adapter, Contents
from gpuload.interop.recipes import translation_of
from gpuload.interop.refusals import Uncacheable, Unsupported
from gpuload.interop.watch import FileWatch
from gpuload.loader.cached_items import Items, ItemsFetcher
from gpuload.loader.collate import collate_tagged, list_data_collate
from gpuload.loader.concat import ConcatFetcher
from gpuload.loader.delivery import Delivery
from gpuload.loader.fetcher import Fetcher
from gpuload.loader.fused import FusedFetcher
from gpuload.loader.indexing import cache_of
from gpuload.loader.original import Original
from gpuload.loader.passthrough import FurtherSteps, PassThroughFetcher
from gpuload.loader.subsets import below_subsets
from gpuload.plan import Split
from gpuload.plan.report import PassedThrough
from gpuload.primitives.collate import tensors_in
from gpuload.primitives.items import unpacked
from gpuload.primitives.steps import Placed
from gpuload.transforms.arguments import require
from gpuload.transforms.compose import Compose
from gpuload.transforms.fusing import Fused

log = logging.getLogger("gpuload")

_LISTS = "its sampler may give lists of indices, and batch_size is None. Pass such a sampler as batch_sampler"
_CACHE_TRUE = "If its __getitem__ is pure apart from its transform, pass cache=True"


class _Kept(NamedTuple):
    """A cache that was made for a translation, the digest of what it `holds`, and the watch on its files."""

    holds: str
    cache: Cache
    files: FileWatch


@dataclass(frozen=True)
class Decision:
    """`contents` describe the datasets that were translated into `splits`, and `native` are gpuload's own.

    A later decision may keep the `caches`.
    """

    fetcher: Fetcher
    contents: Sequence[Contents] = ()
    splits: Sequence[Split] = ()
    native: Sequence[Any] = ()
    caches: Sequence[_Kept] = field(default=(), repr=False)


@cache
def tell_once(message: str) -> None:
    log.warning(message)


def _given(options: Options, **names: str) -> list[str]:
    """Returns the names of the arguments that were given, out of pairs of argument and option."""
    return [argument for argument, option in names.items() if getattr(options, option) is not None]


def is_your_own(function: Any) -> bool:
    """Whether a function comes from none of the libraries that gpuload knows."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0] not in ("builtins", "gpuload", "monai", "torch", "torchio")


def _first(collate: Callable[[Any], Any], items: list[Any]) -> Any:
    return collate(items[0])


class Dispatcher:
    """Makes one decision. It keeps those of the `earlier` caches that still hold the right thing."""

    def __init__(self, original: Original, options: Options, earlier: Decision | None, items_changed: bool) -> None:
        self._original, self._options, self._items_changed = original, options, items_changed
        self._earlier = list(earlier.caches) if earlier else []
        self._earlier_splits = list(earlier.splits) if earlier else []
        self._contents: list[Contents] = []
        self._splits: list[Split] = []
        self._native: list[Any] = []
        self._caches: list[_Kept] = []

    def decide(self) -> Decision:
        fetcher = self._fetcher()
        if isinstance(fetcher, PassedThrough):
            return Decision(self._passed_through(fetcher))
        return Decision(fetcher, self._contents, self._splits, self._native, self._caches)

    def _fetcher(self) -> Fetcher | PassedThrough:
        original, options = self._original, self._options
        dataset = original.loader.dataset
        if cache_of(below_subsets(dataset)) is not None and original.iterates_as_torch:
            return self._of_native(dataset, options, original.loader.collate_fn)
        if options.cache is False:
            return original.passed_through("cache=False was given")
        if not original.iterates_as_torch:
            require(not options.cache, "cache=True needs a loader that iterates as torch's does")
            return original.passed_through("its loader has code of its own")
        if original.may_read_lists:
            require(not options.cache, f"cache=True does not fit this loader, because {_LISTS}")
            return original.passed_through(_LISTS)
        try:
            return self._of_foreign(dataset)
        except Unsupported as error:
            reason, advice = str(error), "" if isinstance(error, Uncacheable) else _CACHE_TRUE
        if isinstance(dataset, IterableDataset):
            require(not options.cache, "cache=True needs a map-style dataset")
            return original.passed_through(reason)
        return self._of_items(dataset, reason) if options.cache else original.passed_through(reason, advice)

    def _of_foreign(self, dataset: Any) -> Fetcher | PassedThrough:
        try:
            contents = self._contents_of(dataset)
        except Unsupported:
            if not reads_items_as(whole := below_subsets(dataset), ConcatDataset):
                raise
            return self._of_parts(whole)
        collate = list if contents.regroups_items else self._original.loader.collate_fn
        return self._translated(contents, self._options, collate)

    def _contents_of(self, dataset: Any) -> Contents:
        loader = self._original.loader
        return contents_of(dataset, loader, up_to_transform) if self._options.cache else contents_of(dataset, loader)

    def _delivery(
        self, collate: Any, form: BatchForm | None, steps: Sequence[Placed], adapter: Adapter | None
    ) -> Delivery:
        """Leaves out a collate function that the kernels can stand in for. `adapter` is None for gpuload's datasets."""
        loader = self._original.loader
        may_give_lists = adapter is None or any(
            step.fallback or not step.takes_mask for _, step, _ in steps if step.name != "AsTuple"
        )
        is_as_before = adapter is not None and is_your_own(collate)
        if collate is list:  # These items are collated later, with those of other parts or passes.
            return Delivery(list, form, keeps_devices=is_your_own(loader.collate_fn) and adapter is not None)
        if not self._original.is_batched:
            collate = partial(_first, collate)
        elif (
            collate is list_data_collate
            or (collate is default_collate and not may_give_lists)
            or any(one and one.stands_in_for(collate) for one in (form, *(a.batch_form([], True) for a in adapters())))
        ):
            collate = None
        return Delivery(
            collate, form, self._options.output_device, loader.pin_memory, is_as_before and collate is not None
        )

    def _of_native(self, dataset: Any, options: Options, collate: Any) -> FusedFetcher:
        names = {"vram_budget": "vram", "host_budget": "host"} | {
            n: n for n in ("cache_dir", "device", "cache", "transform")
        }
        misplaced = _given(options, **names)
        require(not misplaced, f"a gpuload dataset has a cache and a recipe of its own. Give it {', '.join(misplaced)}")
        require(not self._original.reads_lists, f"this loader cannot read a gpuload dataset, because {_LISTS}")
        base = below_subsets(dataset)
        self._native.append(base)
        steps = base.cache.split.steps
        delivery = self._delivery(collate, batch_form(options.meta, steps), steps, None)
        return FusedFetcher(
            base.cache, delivery, self._original.loader.num_workers, None if base is dataset else dataset
        )

    def _of_parts(self, whole: ConcatDataset[Any]) -> Fetcher | PassedThrough:
        parts, options = list[FusedFetcher](), self._options
        for dataset in whole.datasets:
            share = len(dataset) / max(len(whole), 1)  # type: ignore[arg-type]
            own = replace(options, vram=share_of(options.vram, share), host=share_of(options.host, share))
            if cache_of(below_subsets(dataset)) is not None:
                parts.append(self._of_native(dataset, own, list))
                continue
            contents = self._contents_of(dataset)
            if contents.regroup is not None or not isinstance(contents.data, list):
                raise Unsupported("the parts of the ConcatDataset have different recipes")
            if isinstance(part := self._translated(contents, own, list), PassedThrough):
                return part
            parts.append(part)
        form, loader = parts[0].delivery.form, self._original.loader
        delivery = self._delivery(loader.collate_fn, form, [], None)
        usual = form.collate_fn if form is not None and form.collate_fn else partial(collate_tagged, form)
        whole_delivery = replace(delivery, collate_fn=delivery.collate_fn or usual, form=None)
        return ConcatFetcher(loader.dataset, parts, whole_delivery)

    def _cache_options(self, contents: Contents, options: Options) -> Options:
        """A budget or `cache=True` overrides the dataset's own cache_rate."""
        keeps_all = contents.kept is None or options.cache or options.vram is not None or options.host is not None
        folder = options.cache_dir or contents.folder
        store = (
            None
            if folder is None
            else partial(LmdbStore, folder, "samples", None)
            if contents.is_lmdb
            else partial(FileStore, folder)
        )
        is_listed = isinstance(contents.data, list)
        require(is_listed or folder is None, "cache_dir needs a dataset whose files gpuload can see, to notice changes")
        return replace(
            options,
            store=store,
            capacity=len(contents.data) if keeps_all else sum(contents.kept or ()),
            fills_first=is_listed and (contents.folder is None or contents.is_lmdb),
            progress=contents.progress,
            is_strict=False,
        )

    def _translated(self, contents: Contents, given: Options, collate: Any) -> FusedFetcher | PassedThrough:
        original, options = self._original, self._cache_options(contents, given)
        # Entries on disk are known by their source files, so they have to be made from those.
        start = contents.from_its_cache() if options.cache_dir is None else contents
        cached = len(contents.data) if options.store is not None else options.capacity
        if start.kept is not None and not all(start.kept[:cached]):
            start = replace(start, cached_steps=0)  # A step that the original ran every time may draw.
        data, recipe, adapter = translation_of(start, options.transform, original.has_workers)
        split = self._fused(Split.of(recipe), data if isinstance(data, list) else Items(data), options)
        own = len(recipe.transforms) - (options.transform is not None)
        repeated = [
            placed for placed in (split.steps if cached < len(data) else split.tail) if placed.position[0] < own
        ]
        if not options.cache and (why := self._reason_to_keep_workers(split, repeated, start, contents)):
            return why
        held = next((item for item in contents.filled or () if item is not None), None)
        if held is not None:
            options = self._beside_a_filled_cache(held, options)
        if split.tail and split.tail[0].position[0] < own and (advice := _how_to_cache(split.tail[0].step)):
            log.warning("gpuload: %s ends caching. %s.", split.tail[0].step.name, advice)
        form = contents.form or batch_form(options.meta, split.steps, adapter)
        delivery = self._delivery(collate, form, split.tail, adapter)
        self._contents.append(contents)
        self._splits.append(split)
        if not isinstance(data, list):
            return ItemsFetcher(Cache(Items(data), split, options), delivery)
        kept = self._cache([dict(item) if type(item) is dict else item for item in data], split, options, contents.kept)
        fetcher = FusedFetcher(kept.cache, delivery, split=split)
        if cached and not options.cache and contents.folder is None and not all(contents.kept or [False]):
            fetcher.files = kept.files
        return fetcher

    def _fused(self, split: Split, data: Sequence[Any], options: Options) -> Split:
        earlier = self._earlier_splits.pop(0) if self._earlier_splits else None
        if not split.has_unread_functions:
            return split
        # A trainer may not have set this rank's GPU yet, so the sample is built on the CPU if kernels can run there.
        options = replace(options, device="cpu") if shutil.which(compiler()[0]) else options
        return fused_split(split, data, options, earlier)

    def _reason_to_keep_workers(
        self, split: Split, repeated: list[Placed], start: Contents, contents: Contents
    ) -> PassedThrough | None:
        """`repeated` are the original's steps that would run in every epoch."""
        original, python = self._original, [step for _, step, _ in repeated if step.fallback]
        fallbacks = [f"{step.name}: {step.fallback}" for _, step, _ in split.steps if step.fallback]
        advice = next(filter(None, map(_how_to_cache, python[:1])), "")
        if python and start is contents and len(python) == len(split.steps):
            return original.passed_through("all of its steps run in Python", advice, fallbacks)
        names = [step.name for step in python] + ["collate_fn"] * is_your_own(original.loader.collate_fn)
        if not (names and (original.has_workers or contents.has_workers)):
            return None
        reason = f"its workers run {', '.join(dict.fromkeys(names))} in Python in every epoch"
        cure = "To run that in the loop and cache the rest, pass cache=True"
        return original.passed_through(reason, ". ".join(filter(None, (advice, cure))), fallbacks)

    def _beside_a_filled_cache(self, held: Any, options: Options) -> Options:
        is_in_vram = any(tensor.is_cuda for tensor in tensors_in(held))
        remark = " That cache is in VRAM, so gpuload keeps its copy in host memory, which is slower."
        tell_once(
            "gpuload: MONAI has filled a cache of its own first. To skip that wait and its memory, build the dataset "
            f"with cache_rate=0 and give wrap a vram_budget.{remark if is_in_vram else ''}"
        )
        return replace(options, vram=Budget(0)) if is_in_vram else options

    def _cache(self, data: list[Any], split: Split, options: Options, in_original: list[bool] | None) -> _Kept:
        """A change to the tail keeps the whole cache, and another list keeps the samples that are in both."""
        indexers = [(placed.position, placed.step.arguments) for placed in split.indexers]  # type: ignore[attr-defined]
        is_packed = bool(split.head or split.planned or not split.tail)
        # The cache goes on with its own steps, so those that are fused must rest on the very same translations.
        fused = [id(step.translations) for _, step, _ in split.head if isinstance(step, Fused)]
        holds = digest((split.head, fused, indexers, split.label_keys, is_packed, options.store))
        earlier, files = self._earlier.pop(0) if self._earlier else None, FileWatch(data, split, in_original)
        if earlier is None:
            kept = _Kept(holds, Cache(data, split, options), files)
        elif earlier.holds != holds:  # Any budget that has been set since stays.
            earlier.cache.clear()
            budgets = earlier.cache.options
            kept = _Kept(holds, Cache(data, split, replace(options, vram=budgets.vram, host=budgets.host)), files)
        elif self._items_changed:
            earlier.cache.replace(data, capacity=options.capacity)
            kept = earlier._replace(files=files)
        else:
            kept = earlier
        self._caches.append(kept)
        return kept

    def _of_items(self, dataset: Any, reason: str) -> Fetcher:
        """Caches the finished items of a dataset."""
        require(
            self._options.cache_dir is None, "cache_dir needs a dataset whose files gpuload can see, to notice changes"
        )
        require_repeatable(dataset, reason)
        self._contents[:], self._native[:], self._caches[:] = [Contents(dataset, {})], [], []
        options = replace(self._options, capacity=len(dataset), is_strict=False)
        split = Split.of(Compose(translation_of(Contents([], {None: ()}), options.transform).recipe, lazy=None))
        first, collate = dataset[0] if len(dataset) else None, self._original.loader.collate_fn
        adapter = adapter_for((first, *unpacked(first)[1].values()))
        delivery = self._delivery(collate, batch_form(options.meta, split.steps, adapter), [], adapter)
        if (
            isinstance(first, list) and self._original.is_batched
        ):  # Only the collate knows if it is one item or several.
            delivery = replace(delivery, collate_fn=delivery.collate_fn or collate)
        return ItemsFetcher(Cache(Items(dataset), split, options), delivery)

    def _passed_through(self, why: PassedThrough) -> Fetcher:
        original, options = self._original, self._options
        unused = _given(options, vram_budget="vram", host_budget="host", cache_dir="cache_dir")
        require(options.cache is not False or not unused, f"cache=False does not go with {', '.join(unused)}")
        if why.advice or why.fallbacks or unused:
            advice = f" {why.advice}." if why.advice else ""
            log.warning("gpuload only prefetches this dataset and caches nothing, because %s.%s", why.reason, advice)
        if options.meta is True and options.transform is None:
            log.warning("gpuload: meta=True adds nothing to batches that are only prefetched, as these are.")
        is_plain = original.is_batched and original.iterates_as_torch
        require(
            is_plain or options.transform is None,
            "transform= needs a loader that has a batch_size and iterates as torch's does",
        )
        for earlier in self._earlier:
            earlier.cache.clear()
        return PassThroughFetcher(why, original.takes_order, self.delivery_after_original(), options)

    def delivery_after_original(self) -> Delivery:
        """Returns the delivery for items that the dataset itself has made, with any further steps after them."""
        options, loader = self._options, self._original.loader
        if options.transform is None:
            return Delivery(output_device=options.output_device, pin_memory=loader.pin_memory)
        adapter = adapter_for([below_subsets(loader.dataset)])
        form = batch_form(options.meta, FurtherSteps(options.transform).split.steps, adapter)
        return self._delivery(loader.collate_fn, form, [], adapter)


def _how_to_cache(step: Any) -> str:
    if not step.fallback or step.is_cacheable or holds_random_steps(getattr(step, "function", step)):
        return ""
    return f"If {step.name} always gives the same result, wrap it in gpuload.deterministic"
