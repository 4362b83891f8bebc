"""Names the bottleneck of a profiled loop, and what to do about it."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from gpuload.cache.cache import Cache, CacheStats
from gpuload.cache.segments import vram_to_hold
from gpuload.core.memory import cores, ram
from gpuload.core.text import format_seconds
from gpuload.loader.loader import DataLoader
from gpuload.profiling.measurements import REBUILT, Measurements, caches_of
from gpuload.profiling.stage_times import LAUNCH, OWN_STEP

_HARMLESS_WAIT = 0.05
_NOTABLE_SHARE = 0.05
_LEADING_SHARE = 0.4
_STALLED_SHARE = 0.25
_NOTABLE_START_SECONDS = 1.0
_BUDGET_MARGIN = 1.1  # samples differ in size, and those that were not seen may be larger
_ROUNDING_MARGIN = 1.1  # the most that `round_up_size` adds
_MOST_OF_FREE_MEMORY = 0.8

# A step's name, and what it is if it ends caching.
_Step = tuple[str, str | None]
_RANDOM = "a random step"

# Deterministic steps that are dear enough to be worth moving, by the names that gpuload and MONAI share.
_DEAR_STEPS = frozenset(
    name + form
    for name in (
        *("LoadImage", "Spacing", "Resize", "ResampleToMatch", "Affine", "Rotate", "Zoom", "CropForeground"),
        *("GaussianSmooth", "HistogramNormalize", "ScaleIntensityRangePercentiles", "ClipIntensityPercentiles"),
    )
    for form in ("", "d")
)
_STAGE_ADVICE = {
    "compile": "kernels are compiled once and kept, so profile a second run",
    "plan": "a larger batch, or samples that are alike in keys and channels, need less planning",
    LAUNCH: "that is the steps which run for every batch, as print(loader.plan) lists them",
}


def findings(measured: Measurements, loader: Any) -> dict[str, str]:
    """The clauses of the verdict, by kind. The first says whether the loop waits."""
    share, caches = measured.wait_share, caches_of(loader)
    if share is None:
        return {"too short": f"the loop took {measured.batches} of the two or more batches that a verdict needs"}
    clauses: dict[str, str | None]
    if share < _HARMLESS_WAIT:
        clauses = {"not the loader": f"the loader is not the bottleneck: the loop waits {share:.1%} of the time"}
    else:
        causes = _own_causes(measured, caches) if caches else _foreign_causes(measured, loader)
        clauses = {"waiting": f"the loop waits {share:.0%} of the time", **causes}
    clauses["start-up"] = _slow_start(measured, caches)
    return {kind: clause for kind, clause in clauses.items() if clause}


def _own_causes(measured: Measurements, caches: list[Cache]) -> dict[str, str | None]:
    total = sum(measured.stages.values())
    stage, seconds = next(iter(measured.stages.items()), (LAUNCH, 0))
    takes = f"takes {seconds / (total or 1):.0%} of the loader's time"
    name = stage.removeprefix(f"{OWN_STEP} ")
    # One of the head runs only for samples that are not cached, and the cure for that is the cache.
    owners = [cache for cache in caches if name != stage and all(p.step.name != name for p in cache.split.head)]
    causes = {
        "fallback": None,
        "tier": _slow_tier(measured, caches),
        "order": next(filter(None, (_misplaced(_own_steps(cache)) for cache in caches)), None),
    }
    if owners and seconds > _LEADING_SHARE * total:
        causes["fallback"] = f"the fallback step {name} {takes}; {_fallback_advice(name, owners[0])}"
    elif stage == "compile" or not any(causes.values()):
        advice = _STAGE_ADVICE.get(stage, "more cores or a larger num_workers would share that work")
        causes["stage"] = f"the stage '{stage}' {takes}; {advice}"
    return causes


def _fallback_advice(name: str, cache: Cache) -> str:
    if cache.split.tail and cache.split.tail[0].step.name == name:
        return "if it always gives the same result, wrap it in gpuload.deterministic and it is cached"
    if any(placed.step.name == name for placed in cache.split.closing):
        return "replace it with a built-in transform, which is fused"
    return "replace it with a built-in transform, or let it take the whole batch with gpuload.batched"


def _own_steps(cache: Cache) -> list[_Step]:
    return [
        (step.name, None if step.is_cacheable else "a fallback step" if step.fallback else _RANDOM)
        for _, step, _ in cache.split.steps
    ]


def _misplaced(steps: list[_Step]) -> str | None:
    tail = list(dropwhile(lambda step: step[1] is None, steps))
    late = next((name for name, _ in tail[1:] if name in _DEAR_STEPS), None)
    if late is None:
        return None
    blocker, kind = tail[0]
    return (
        f"{late} stands after {kind}, so it runs every time; "
        f"move it before {blocker} to have it cached, if the recipe means the same that way"
    )


def _slow_tier(measured: Measurements, caches: list[Cache]) -> str | None:
    hits, origins = measured.hits, {REBUILT: "are rebuilt from their source", "disk": "come from disk"}
    total = sum(hits.values())
    if total and caches[0].tiers.device.is_gpu:
        origins["host"] = "come from host memory"
    tier = next((tier for tier in origins if hits[tier] > _NOTABLE_SHARE * total), None)
    if tier is None:
        return None
    advice = _tier_advice(tier, caches[0]) if len(caches) == 1 else "larger budgets would keep more of them nearer"
    return f"{hits[tier] / total:.0%} of samples {origins[tier]}; {advice}"


def _tier_advice(tier: str, cache: Cache) -> str:
    stats, capacity = cache.stats(), cache.options.capacity
    if tier != "host" and stats.vram_items + stats.host_items >= stats.samples:
        return "the cache was still filling, and now holds them all"
    if tier == REBUILT and stats.disk_items >= stats.samples:
        return "the cache was still filling, and now has them all on disk"
    if not capacity:
        return "a CacheDataset with a cache_rate above 0 would keep them in memory"
    if capacity < stats.samples:
        return f"cache_rate or cache_num keeps only {capacity} of {stats.samples} in memory, so raise it"
    return _budget_advice(tier, cache, stats)


def _budget_advice(tier: str, cache: Cache, stats: CacheStats) -> str:
    device = cache.tiers.device
    if items := stats.vram_items + stats.host_items:
        each = (stats.vram_bytes + stats.host_bytes) / items
    elif stats.disk_items:
        each = stats.disk_bytes / stats.disk_items
    else:
        return "the budgets hold none of them, so raise vram_budget or host_budget"
    needed = each * stats.samples * _BUDGET_MARGIN
    if device.is_gpu:
        memory = device.memory()
        free = _MOST_OF_FREE_MEMORY * (memory.usable - memory.peak) + stats.vram_bytes
        if (enough := vram_to_hold(needed, each)) * _ROUNDING_MARGIN <= free:
            return f"vram_budget='{round_up_size(enough)}' would hold them all, and that much is free"
        most = free / _ROUNDING_MARGIN
        if tier == "host" and most > max(_BUDGET_MARGIN * stats.vram_budget, vram_to_hold(each, each)):
            return f"vram_budget='{round_up_size(most)}' would hold {most / enough:.0%} of them, and that much is free"
    if tier != "host" and needed - stats.vram_bytes <= _MOST_OF_FREE_MEMORY * ram()[1] + stats.host_bytes:
        return f"host_budget='{round_up_size(needed - stats.vram_bytes)}' would hold them all"
    cure = "a cache_dir would keep them on disk" if tier == REBUILT else "cache_dtype='float16' halves float images"
    return f"they need {round_up_size(needed)}, more than is free; {cure}"


def round_up_size(size: float) -> str:
    """Two digits, as a budget is typed."""
    power = min(max(int(math.log10(max(size, 1))) // 3, 1), 4)
    amount = size / 1000**power
    unit = 10 ** (math.floor(math.log10(max(amount, 1))) - 1)
    return f"{math.ceil(amount / unit) * unit:g}{'kMGT'[power - 1]}B"


def _foreign_causes(measured: Measurements, loader: Any) -> dict[str, str | None]:
    causes: dict[str, str | None] = {}
    workers = getattr(loader, "num_workers", None)
    stalled = sum(measured.epoch_start_seconds) / measured.wait_seconds
    starts = len(measured.epoch_start_seconds) / (measured.batches - 1)
    if stalled > max(_STALLED_SHARE, 2 * starts):
        restarts = workers and not getattr(loader, "persistent_workers", False)
        cure = "persistent_workers=True keeps the workers alive" if restarts else "longer epochs would have fewer"
        causes["epoch start"] = f"{stalled:.0%} of that is at the starts of epochs; {cure}"
    elif workers == 0 and cores() > 1:
        causes["workers"] = f"with num_workers=0 nothing is loaded during the step, so try num_workers={cores()}"
    causes["order"] = _misplaced(_foreign_steps(getattr(getattr(loader, "dataset", None), "transform", None)))
    if isinstance(loader, DataLoader):
        causes["wrap"] = "gpuload only prefetches this dataset, and print(loader.plan) says why"
    elif workers is not None:
        causes["wrap"] = "try gpuload.wrap(loader), which caches and fuses the steps that it knows"
    else:
        causes["workers"] = "a DataLoader would load ahead of the step, and gpuload's would name its slow stage"
    return causes


def _foreign_steps(transform: Callable[..., Any] | None) -> list[_Step]:
    """The steps of a MONAI recipe, known by their looks, since MONAI may not be imported here."""
    if type(transform).__name__ == "Compose":
        return [step for inner in getattr(transform, "transforms", ()) for step in _foreign_steps(inner)]
    is_random = any(base.__name__ == "RandomizableTrait" for base in type(transform).__mro__)
    return [(type(transform).__name__, _RANDOM if is_random else None)]


def _slow_start(measured: Measurements, caches: list[Cache]) -> str | None:
    first, stages = measured.first_batch_seconds or 0, measured.start_up_stages
    if first < max(_NOTABLE_START_SECONDS, measured.wait_seconds + measured.step_seconds):
        return None
    clause = f"the first batch took {format_seconds(first)}, longer than all the rest"
    if not stages:
        return clause
    if next(iter(stages)) == "compile":
        return f"{clause}, mostly to compile kernels, which later runs reuse"
    if any(cache.options.fills_first and cache.options.store is None for cache in caches):
        return f"{clause}, to fill the cache; a cache_dir would keep it for the next run"
    return clause
