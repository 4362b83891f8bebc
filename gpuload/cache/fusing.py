"""Fuses the user's functions in a recipe, without losing what a disk cache of format 1 holds for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuload.cache.builder import Builder
from gpuload.cache.disk.keys import entry_key, generation_of
from gpuload.cache.disk.store import formats_in
from gpuload.cache.disk_cache import recipe_of
from gpuload.cache.identity import Identifier
from gpuload.cache.tiers import setting_for
from gpuload.core.options import Options
from gpuload.plan import Split

# A folder may hold only some of the samples.
_MOST_TRIES = 64


def fused_split(split: Split, data: Sequence[Any], options: Options, earlier: Split | None = None) -> Split:
    """Fusing changes the head and so its keys. Format 1 had none, so a head that has such entries stays as it is."""
    setting = setting_for(data, split, options)
    keeps_head = bool(split.head) and _has_format_1(Builder(data, split, setting, options), options)
    return split.fused(data, setting, earlier, keeps_head)


def _has_format_1(builder: Builder, options: Options) -> bool:
    if options.store is None or 1 not in formats_in((store := options.store()).folder):
        return False
    data, split, recipe = builder.data, builder.split, recipe_of(builder).format_1_digest
    identify = Identifier(split.head, split.indexers, builder.check_results.guarded)
    generation, tried = generation_of(store.folder, recipe), range(0, len(data), len(data) // _MOST_TRIES + 1)
    return any(store.has(entry_key(recipe, generation, identify(data[sample]).digest)) for sample in tried)
