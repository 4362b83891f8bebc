"""`gpuload demo`: caches a segmentation task and trains a small U-Net on it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from gpuload.core.sizes import Budget

if TYPE_CHECKING:
    import torch

    from gpuload.cli.task import Task
    from gpuload.cli.training import Batch, Trainer

_PHANTOMS = 20
_REPORTS = 5
_TIMED_BATCHES = 100


def demo(
    data: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="A task in the Decathlon's format. Without it, CT-like phantoms are used."),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Training steps, each on eight patches.")] = 400,
    cases: Annotated[int | None, typer.Option(min=2, help="Use only this many scans, to shorten a large task.")] = None,
    vram_budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The training cache's share of the GPU: 8GB, 512MiB, 40%, ...")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the phantoms, patches and weights.")] = 0,
) -> None:
    """Cache a segmentation task and train a small 3D U-Net on it, on the GPU if there is one."""
    # Imported here so that --help and the other commands do not wait for them.
    from gpuload.cli.phantoms import write_phantoms
    from gpuload.cli.task import load_task

    try:
        Budget.parse(0 if vram_budget is None else vram_budget, "it")
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--vram-budget") from error
    with ExitStack() as cleanup:
        if data is None:
            data = Path(cleanup.enter_context(TemporaryDirectory(prefix="gpuload-demo-")))
            write_phantoms(data, min(cases or _PHANTOMS, _PHANTOMS), seed)
        task = load_task(data, cases)
        _say(task)
        _run(task, steps, vram_budget, seed)


def _run(task: Task, steps: int, vram_budget: str | None, seed: int) -> None:
    import torch

    from gpuload import CacheDataset, DataLoader, transforms
    from gpuload.cli.recipe import SCANS_PER_BATCH, training_recipe, validation_recipe
    from gpuload.cli.training import Trainer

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
        _say(f"Filled the caches in {time.perf_counter() - started:.1f} s\n")
        _say(loader.plan)
        batches = chain.from_iterable(repeat(loader))
        _train(Trainer(task, steps, device, seed), batches, validation, steps)
        _say(loader.cache.stats())
        _say(f"\nThe loader alone: {_patches_per_second(batches, device):,.0f} patches/s on {device}")


def _train(trainer: Trainer, batches: Iterator[Batch], validation: Iterable[Batch], steps: int) -> None:
    _say(f"\n{'step':>6} {'loss':>7} {'validation Dice':>16} {'patches/s':>10} {'waiting for data':>17}")
    _say(f"{0:>6} {'':>7} {trainer.validate(validation):>16.3f}")
    for done, goal in pairwise(sorted({steps * report // _REPORTS for report in range(_REPORTS + 1)})):
        stretch = trainer.train(islice(batches, goal - done))
        _say(
            f"{goal:>6} {stretch.loss:>7.3f} {trainer.validate(validation):>16.3f} "
            f"{stretch.patches / stretch.seconds:>10,.0f} {stretch.waited / stretch.seconds:>17.1%}"
        )
    _say("")


def _patches_per_second(batches: Iterator[Batch], device: torch.device) -> float:
    import torch

    started = time.perf_counter()
    patches = sum(len(batch["image"]) for batch in islice(batches, _TIMED_BATCHES))
    torch.get_device_module(device).synchronize()
    return patches / (time.perf_counter() - started)


def _say(text: object) -> None:
    """Names from the user's dataset.json must not reach the terminal as control codes."""
    print("".join(c if c == "\n" or c.isprintable() else ascii(c)[1:-1] for c in str(text)), flush=True)
