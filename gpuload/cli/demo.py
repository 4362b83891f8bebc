"""`gpuload demo`: caches a segmentation task and trains a small U-Net on it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, islice, pairwise, repeat
from typing import Annotated

import torch
import typer

from gpuload import CacheDataset, DataLoader, transforms
from gpuload.cli.common import Cases, Seed, TaskFolder, VramBudget, opened_task, say
from gpuload.cli.doctor import require_a_usable_gpu
from gpuload.cli.recipe import SCANS_PER_BATCH, training_recipe, validation_recipe
from gpuload.cli.task import Task
from gpuload.cli.training import Batch, Trainer

_REPORTS = 5
_TIMED_BATCHES = 100


def demo(
    data: TaskFolder = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps, each on eight patches.")] = 400,
    cases: Cases = None,
    vram_budget: VramBudget = None,
    seed: Seed = 0,
) -> None:
    """Cache a segmentation task and train a small 3D U-Net on it. Uses the GPU if there is one."""
    require_a_usable_gpu()
    with opened_task(data, cases, seed) as task:
        _run(task, steps, vram_budget, seed)


def _run(task: Task, steps: int, vram_budget: str | None, seed: int) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    patches = CacheDataset(task.training, training_recipe(transforms, task), vram_budget=vram_budget, device=device)
    scans = CacheDataset(task.validation, validation_recipe(transforms, task), device=device)
    with (
        closing(DataLoader(patches, batch_size=SCANS_PER_BATCH, shuffle=True, seed=seed)) as loader,
        closing(DataLoader(scans, batch_size=1)) as validation,
    ):
        started = time.perf_counter()
        patches.cache.fill()
        scans.cache.fill()
        say(f"Filled the caches in {time.perf_counter() - started:.1f} s\n")
        say(loader.plan)
        batches = chain.from_iterable(repeat(loader))
        _train(Trainer(task, steps, device, seed), batches, validation, steps)
        say(loader.cache.stats())
        say(f"\nThe loader alone: {_patches_per_second(batches, device):,.0f} patches/s on {device}")


def _train(trainer: Trainer, batches: Iterator[Batch], validation: Iterable[Batch], steps: int) -> None:
    say(f"\n{'step':>6} {'loss':>7} {'validation Dice':>16} {'patches/s':>10} {'waiting for data':>17}")
    say(f"{0:>6} {'':>7} {trainer.validate(validation):>16.3f}")
    for done, goal in pairwise(sorted({steps * report // _REPORTS for report in range(_REPORTS + 1)})):
        stretch = trainer.train(islice(batches, goal - done))
        say(
            f"{goal:>6} {stretch.loss:>7.3f} {trainer.validate(validation):>16.3f} "
            f"{stretch.patches / stretch.seconds:>10,.0f} {stretch.waited / stretch.seconds:>17.1%}"
        )
    say("")


def _patches_per_second(batches: Iterator[Batch], device: torch.device) -> float:
    started = time.perf_counter()
    patches = sum(len(batch["image"]) for batch in islice(batches, _TIMED_BATCHES))
    torch.get_device_module(device).synchronize()
    return patches / (time.perf_counter() - started)
