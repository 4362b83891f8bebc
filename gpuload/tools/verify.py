"""Runs a dataset's own steps and gpuload's side by side on the user's own samples."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from gpuload.backend import DeviceLike, get_device
from gpuload.cache.cache import Cache
from gpuload.core.conventions import is_label_name
from gpuload.core.errors import DamagedFileError, DataError
from gpuload.core.options import Options
from gpuload.interop.adapters import adapter_for, holds_random_steps
from gpuload.interop.datasets import contents_of
from gpuload.interop.own_datasets import up_to_transform
from gpuload.interop.protocol import Contents
from gpuload.interop.recipes import item_as_before, translation_of
from gpuload.interop.refusals import Unsupported
from gpuload.loader.indexing import CachedItems, cache_of
from gpuload.loader.loader import DataLoader
from gpuload.loader.rebuilt import unwrapped
from gpuload.loader.seeding import generators_seeded
from gpuload.plan import Split
from gpuload.primitives.items import Key, unpacked
from gpuload.transforms.arguments import require, whole_numbers

_ROUNDING = 1e-4  # of an image's largest value
_MOST_CLASSES = 1024


class Difference(NamedTuple):
    """`share` of the values differ by more than rounding. Unequal shapes or types count as infinitely different.

    A label also has the `dice` of its class that agrees least.
    """

    largest: float
    share: float
    sample: int
    remark: str = ""
    dice: float | None = None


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
        """The largest difference in any value but a label's, where one voxel on an edge would outweigh all else."""
        return max((found.largest for found in self.differences.values() if found.dice is None), default=0.0)

    def __str__(self) -> str:
        lines = [f"Largest difference on {len(self.samples)} samples: {self.largest_difference:.3g}"]
        for key, (largest, share, sample, remark, dice) in self.differences.items():
            found = remark or f"{largest:.3g}, with {share:.3%} of its values beyond rounding"
            if dice is not None:
                found = f"Dice {dice:.4f} in its worst class, and {share:.3%} of its voxels differ"
            lines.append(f"  {'image' if key is None else key}: {found} (sample {sample})")
        if self.left_out:
            lines.append(f"Timed but not compared, since the two draw differently: {', '.join(self.left_out)}")
        lines.append(
            f"For one sample: MONAI {1e3 * self.monai_seconds:.2f} ms, gpuload {1e3 * self.gpuload_seconds:.2f} ms"
        )
        return "\n".join([*lines, *(f"Falls back: {fallback}" for fallback in self.fallbacks)])

    __repr__ = __str__


def verify(loader: Any, samples: int = 3, *, device: DeviceLike = None) -> Verification:
    """Compares each stretch of a recipe between its random steps, and times all of it. Print the result."""
    whole_numbers("samples", samples, least=1)
    if not isinstance(loader, torch.utils.data.DataLoader):
        raise TypeError(f"verify takes a DataLoader, got {type(loader).__name__}")
    dataset = unwrapped(loader.dataset)
    differences: dict[Key, Difference] = {}
    try:
        contents = contents_of(dataset, loader, _of_other_dataset)
        require(contents.form is None, f"verify compares MONAI's recipes, and not those of a {type(dataset).__name__}")
        require(len(contents.data), "the dataset is empty")
        chosen = np.unique(np.linspace(0, len(contents.data) - 1, samples).astype(int)).tolist()
        contents = replace(contents, data=[contents.data[index] for index in chosen], cached_steps=0)
        whole = _ours(contents, device)
        with generators_seeded(0):
            for item, sample in zip(contents.data, chosen, strict=True):
                for key, found in _differences(contents, item, sample, whole.cache.split.label_keys, device):
                    differences[key] = max(found, differences.get(key, found), key=_badness)
    except Unsupported as reason:
        raise ValueError(
            f"there is nothing to compare: wrap would run this dataset as it is, because {reason}"
        ) from None
    with generators_seeded(0):
        ours, theirs = DataLoader(whole, seed=0), partial(_read, dataset, contents, chosen)
        seconds = _seconds(theirs, 1), _seconds(lambda: _epoch(ours, device), 10)
    steps = (step for recipe in contents.recipes.values() for step in _one_by_one(recipe))
    left_out = list(dict.fromkeys(type(step).__name__ for step in steps if holds_random_steps(step)))
    return Verification(
        differences, chosen, seconds[0] / len(chosen), seconds[1] / len(chosen), left_out, ours.plan.fallbacks
    )


def _of_other_dataset(dataset: Any) -> Contents:
    """Describes one of gpuload's datasets, or one of the user's own that `cache=True` would cache up to its recipe."""
    if cache_of(dataset) is None:
        return up_to_transform(dataset, is_checked=False)
    transform = dataset.transform
    steps = transform if isinstance(transform, list | tuple) else adapter_for([transform]).steps_of(transform)
    return Contents(list(dataset.data), {None: [step for step in steps if step is not None]})


def _read(dataset: Any, contents: Contents, chosen: list[int]) -> None:
    for row, index in enumerate(chosen):
        dataset[index] if contents.regroup is None else item_as_before(contents, row)


def _one_by_one(steps: Sequence[Any]) -> list[Any]:
    """Opens each Compose that holds a random step, so that its other steps are compared."""
    found = []
    for step in steps:
        inner = adapter_for([step]).steps_of(step) if holds_random_steps(step) else (step,)
        found += [step] if inner and inner[0] is step else _one_by_one(inner)
    return found


def _differences(
    contents: Contents, item: Any, sample: int, labels: Collection[Key], device: DeviceLike
) -> Iterator[tuple[Key, Difference]]:
    """Takes an item through the original's steps. Each stretch of deterministic ones also runs in gpuload, on the same
    input, so that both see the same draws."""
    for part, recipe in contents.recipes.items():
        value = item if part is None else item[part]
        for is_random, steps in groupby(_one_by_one(recipe), holds_random_steps):
            stretch = replace(contents, data=[value], recipes={None: list(steps)}, as_tuple=False)
            value = _first_crop(item_as_before(stretch, 0))
            if is_random:
                continue
            try:
                ours = _first_crop(_ours(stretch, device)[0])
            except DataError as refusal:
                if isinstance(refusal, DamagedFileError):
                    raise
                yield part, Difference(0, 0, sample, f"left to the original, because {refusal.cause}")
                continue
            for key, found in _compared(ours, value, sample, lambda key: is_label_name(key) or key in labels):
                yield key if part is None else part, found


def _first_crop(item: Any) -> Any:
    return _first_crop(item[0]) if isinstance(item, list) and item else item


def _badness(found: Difference) -> tuple[float, ...]:
    return 0 if found.dice is None else 1 - found.dice, found.largest, found.share


def _ours(contents: Contents, device: DeviceLike) -> CachedItems:
    data, recipe, _ = translation_of(contents)
    options = Options(device, capacity=len(data), fills_first=True, is_strict=False)
    return CachedItems(Cache(data, Split.of(recipe), options))


def _epoch(loader: DataLoader, device: DeviceLike) -> None:
    with suppress(DataError):  # The differences have named a sample that is left to the original.
        deque(loader, maxlen=0)
    get_device(device).synchronize_stream()


def _seconds(work: Callable[[], object], rounds: int) -> float:
    work()  # fills the cache and compiles the kernels
    started = time.perf_counter()
    for _ in range(rounds):
        work()
    return (time.perf_counter() - started) / rounds


def _compared(ours: Any, theirs: Any, sample: int, is_label: Callable[[Key], bool]) -> Iterator[tuple[Key, Difference]]:
    mine = unpacked(ours)[1]
    for key, value in unpacked(theirs)[1].items():
        if key not in mine:
            yield key, Difference(np.inf, 1, sample, "gpuload lacks it")
        elif isinstance(value, np.ndarray | torch.Tensor) and getattr(value.dtype, "kind", "f") in "biuf":
            pair = _tensor(mine[key]), _tensor(value)
            found = _difference(*pair, sample)
            holds_classes = is_label(key) or pair[1].dtype in (torch.int64, torch.bool)
            yield key, found._replace(dice=_dice(*pair)) if holds_classes and not found.remark else found


def _dice(ours: torch.Tensor, theirs: torch.Tensor) -> float | None:
    """Returns the lowest of any class but the background, or None for values that are no classes."""
    ours, theirs = ours.double(), theirs.double()
    classes = torch.unique(torch.cat([torch.unique(ours), torch.unique(theirs)]))
    if not ours.ndim or len(classes) > _MOST_CLASSES or (classes != classes.round()).any():
        return None
    masks = ((ours == value, theirs == value) for value in classes if value)
    return min((float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in masks), default=1.0)


def _tensor(value: Any) -> torch.Tensor:
    return torch.as_tensor(value).detach().as_subclass(torch.Tensor).cpu()


def _difference(ours: torch.Tensor, theirs: torch.Tensor, sample: int) -> Difference:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        remark = f"{tuple(ours.shape)} {ours.dtype}, but the original gives {tuple(theirs.shape)} {theirs.dtype}"
        return Difference(np.inf, 1, sample, remark)
    if not ours.numel():
        return Difference(0, 0, sample)
    ours, theirs = ours.double(), theirs.double()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    apart = torch.where(is_same, 0, ours - theirs).abs().nan_to_num(np.inf, np.inf)
    beyond = apart > _ROUNDING * theirs.nan_to_num(0, 0, 0).abs().max()
    return Difference(float(apart.max()), float(beyond.double().mean()), sample)
