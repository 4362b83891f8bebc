"""Runs MONAI and gpuload side by side on the user's own samples."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.backend import DeviceLike, get_device
from gpuload.datasets.dataset import CacheDataset
from gpuload.interop.adapters import adapter_for, holds_random_steps
from gpuload.interop.datasets import contents_of
from gpuload.interop.origins import Unsupported
from gpuload.interop.protocol import Contents
from gpuload.interop.recipes import item_as_before, translation_of
from gpuload.loader.loader import DataLoader
from gpuload.loader.seeding import generators_seeded
from gpuload.primitives.items import Key, unpacked
from gpuload.transforms.arguments import require, whole_numbers

_ROUNDING = 1e-4  # of an image's largest value


class Difference(NamedTuple):
    """`share` of the values differ by more than rounding. Unequal shapes or types count as infinitely different."""

    largest: float
    share: float
    sample: int
    remark: str = ""


@dataclass(frozen=True)
class Verification:
    """The seconds are for one sample: from the original dataset as it is set up, and from gpuload's cache."""

    differences: dict[Key, Difference]
    samples: list[int]
    monai_seconds: float
    gpuload_seconds: float
    left_out: list[str]
    fallbacks: list[str]

    @property
    def largest_difference(self) -> float:
        return max((difference.largest for difference in self.differences.values()), default=0.0)

    def __str__(self) -> str:
        lines = [f"Largest difference on {len(self.samples)} samples: {self.largest_difference:.3g}"]
        for key, (largest, share, sample, remark) in self.differences.items():
            found = remark or f"{largest:.3g}, with {share:.3%} of its values beyond rounding"
            lines.append(f"  {'image' if key is None else key}: {found} (sample {sample})")
        if self.left_out:
            lines.append(f"Timed but not compared, since the two draw differently: {', '.join(self.left_out)}")
        lines.append(
            f"For one sample: MONAI {1e3 * self.monai_seconds:.2f} ms, gpuload {1e3 * self.gpuload_seconds:.2f} ms"
        )
        return "\n".join([*lines, *(f"Falls back: {fallback}" for fallback in self.fallbacks)])

    __repr__ = __str__


def verify(loader: Any, samples: int = 3, *, device: DeviceLike = None) -> Verification:
    """Compares the recipe without its random steps, and times all of it. Print the result."""
    whole_numbers("samples", samples, least=1)
    if not isinstance(loader, torch.utils.data.DataLoader | DataLoader):
        raise TypeError(f"verify takes a DataLoader, got {type(loader).__name__}")
    dataset: Any = loader.dataset
    try:
        source = contents_of(dataset)
        require(len(source.data), "the dataset is empty")
        chosen = np.unique(np.linspace(0, len(source.data) - 1, samples).astype(int)).tolist()
        source = source.take(chosen)
        fixed, left_out = _without_random_steps(source)
        whole, compared = _ours(source, device), _ours(fixed, device)
    except Unsupported as reason:
        raise ValueError(
            f"there is nothing to compare: wrap would run this dataset as it is, because {reason}"
        ) from None
    differences: dict[Key, Difference] = {}
    with generators_seeded(0):
        for row, sample in enumerate(chosen):
            for key, found in _compared(compared[row], item_as_before(fixed, row), sample).items():
                differences[key] = max(found, differences.get(key, found))
        compared.cache.clear()
        ours = DataLoader(whole, seed=0)
        seconds = _seconds(lambda: [dataset[index] for index in chosen], 1), _seconds(lambda: _epoch(ours, device), 10)
    return Verification(
        differences, chosen, seconds[0] / len(chosen), seconds[1] / len(chosen), left_out, ours.plan.fallbacks
    )


def _one_by_one(steps: Sequence[Any]) -> list[Any]:
    """Opens each Compose that holds a random step, so that its other steps are compared."""
    found = []
    for step in steps:
        inner = adapter_for([step]).steps_of(step) if holds_random_steps(step) else (step,)
        found += [step] if inner and inner[0] is step else _one_by_one(inner)
    return found


def _without_random_steps(source: Contents) -> tuple[Contents, list[str]]:
    opened = {key: _one_by_one(recipe) for key, recipe in source.recipes.items()}
    names = (type(step).__name__ for steps in opened.values() for step in steps if holds_random_steps(step))
    recipes = {key: [s for s in steps if not holds_random_steps(s)] for key, steps in opened.items()}
    return replace(source, recipes=dict(recipes)), list(dict.fromkeys(names))


def _ours(source: Contents, device: DeviceLike) -> CacheDataset:
    data, recipe, _ = translation_of(source)
    dataset = CacheDataset(data, recipe, progress=False, device=device)
    dataset.cache.options = replace(dataset.cache.options, is_strict=False)
    return dataset


def _epoch(loader: DataLoader, device: DeviceLike) -> None:
    for _ in loader:
        pass
    get_device(device).synchronize_stream()


def _seconds(work: Callable[[], object], rounds: int) -> float:
    work()  # fills the cache and compiles the kernels
    started = time.perf_counter()
    for _ in range(rounds):
        work()
    return (time.perf_counter() - started) / rounds


def _compared(ours: Any, theirs: Any, sample: int) -> dict[Key, Difference]:
    mine, found = unpacked(ours)[1], {}
    for key, value in unpacked(theirs)[1].items():
        if key not in mine:
            found[key] = Difference(np.inf, 1, sample, "gpuload lacks it")
        elif isinstance(value, np.ndarray | torch.Tensor) and getattr(value.dtype, "kind", "f") in "biuf":
            found[key] = _difference(_tensor(mine[key]), _tensor(value), sample)
    return found


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().as_subclass(torch.Tensor).cpu()


def _difference(ours: torch.Tensor, theirs: torch.Tensor, sample: int) -> Difference:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        remark = f"{tuple(ours.shape)} {ours.dtype}, but MONAI gives {tuple(theirs.shape)} {theirs.dtype}"
        return Difference(np.inf, 1, sample, remark)
    if not ours.numel():
        return Difference(0, 0, sample)
    ours, theirs = ours.double(), theirs.double()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    apart = torch.where(is_same, 0, ours - theirs).abs().nan_to_num(np.inf, np.inf)
    beyond = apart > _ROUNDING * theirs.nan_to_num(0, 0, 0).abs().max()
    return Difference(float(apart.max()), float(beyond.double().mean()), sample)
