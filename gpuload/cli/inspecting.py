"""`gpuload profile`, `plan` and `preview`: three looks at the user's own loader."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import gpuload
from gpuload.cli.common import Seed, VramBudget, output_file, output_picture, say, usage_errors
from gpuload.cli.script import Target, blamed_on, loader_from, refusal
from gpuload.core.errors import DataError
from gpuload.loader.preview import draw_batches
from gpuload.loader.seeding import generators_seeded
from gpuload.profiling.report import Report, side_by_side
from gpuload.profiling.timeline import plot_timelines


def profile(
    target: Target,
    batches: Annotated[int, typer.Option(min=2, help="Batches to draw, over as many epochs as that takes.")] = 200,
    step_ms: Annotated[
        int, typer.Option(min=0, max=600_000, help="How long your training step takes. The loop sleeps in its place.")
    ] = 0,
    wrap: Annotated[bool, typer.Option(help="Also profile a MONAI or torch loader after gpuload.wrap.")] = True,
    vram_budget: VramBudget = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", callback=output_picture, help="Save a timeline.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", callback=output_file, help="Save the figures as JSON.")
    ] = None,
) -> None:
    """Show where a loader's time goes, and what to do about it."""
    loader = loader_from(target)
    wraps = wrap and isinstance(loader, torch.utils.data.DataLoader) and not isinstance(loader, gpuload.DataLoader)
    if vram_budget is not None and not wraps:
        raise typer.BadParameter(
            "it is for gpuload.wrap, and this loader is not being wrapped", param_hint="--vram-budget"
        )
    with blamed_on(target):
        reports = {"as given": _profiled(loader, batches, step_ms)}
    if wraps:
        try:
            wrapped = _wrapped(loader, vram_budget)
        except typer.BadParameter as error:
            say(f"{error.message}\n")
        else:
            reports["wrapped"] = _profiled(wrapped, batches, step_ms)
    shown = reports if len(reports) > 1 else {"": reports["as given"]}
    say(side_by_side(shown))
    if not step_ms:
        say("This loop had no step, so it could only wait. Give --step-ms to see whether yours would.")
    if plot is not None:
        say(f"Saved {plot_timelines(shown, plot)}")
    if json_file is not None:
        json_file.parent.mkdir(parents=True, exist_ok=True)
        json_file.write_text(json.dumps({name: report.to_dict() for name, report in reports.items()}))
        say(f"Saved {json_file}")


def plan(target: Target, vram_budget: VramBudget = None) -> None:
    """Show which steps are cached, fused or run in Python. A MONAI or torch loader is wrapped first."""
    loader = loader_from(target)
    if not isinstance(loader, gpuload.DataLoader):
        loader = _wrapped(loader, vram_budget)
    elif vram_budget is not None:
        raise typer.BadParameter("this loader is gpuload's, and has its own budget", param_hint="--vram-budget")
    say(loader.plan)


def preview(
    target: Target,
    out: Annotated[Path, typer.Option(metavar="FILE", callback=output_picture, help="Where to save it.")] = Path(
        "preview.png"
    ),
    count: Annotated[int, typer.Option(min=1, max=64, help="Patches to draw.")] = 6,
    channel: Annotated[int | None, typer.Option(min=0, help="The image's channel. By default the first.")] = None,
    seed: Seed = 0,
) -> None:
    """Draw augmented patches in three planes, with the label overlaid."""
    with generators_seeded(seed):
        loader = loader_from(target)
        with blamed_on(target), usage_errors():
            if isinstance(loader, gpuload.DataLoader):
                loader.preview(out, count=count, channel=channel, seed=seed)
            else:
                recipe = getattr(getattr(loader, "dataset", None), "transform", None)
                if reseed := getattr(recipe, "set_random_state", None):  # MONAI's steps have their own generators
                    reseed(seed)
                draw_batches(_epochs(loader), out, count, channel)
    say(f"Saved {out}")


def _wrapped(loader: Any, vram_budget: str | None) -> gpuload.DataLoader:
    try:
        return gpuload.wrap(loader, vram_budget=vram_budget)
    except DataError:
        raise
    except (TypeError, ValueError) as error:
        raise refusal(f"This loader cannot be wrapped: {error}") from error


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    """One after another, until one is empty."""
    is_empty = False
    while not is_empty:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch


def _profiled(loader: Iterable[Any], batches: int, step_ms: int) -> Report:
    with gpuload.profile(loader) as profiled:
        for _ in islice(_epochs(profiled), batches):
            if step_ms:
                time.sleep(step_ms / 1000)
    return profiled.report
