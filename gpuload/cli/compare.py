"""`gpuload compare`: trains the same U-Net from each kind of dataset, and shows what each one costs."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gpuload.cli.common import Cases, Seed, TaskFolder, VramBudget, opened_task, output_picture, say
from gpuload.cli.race import Race, Result, contenders, hardware
from gpuload.core import figures
from gpuload.core.memory import cores
from gpuload.core.text import format_seconds, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLOURS = {
    "Dataset": figures.ORANGE,
    "PersistentDataset": figures.GREEN,
    "LMDBDataset": figures.PINK,
    "CacheDataset": figures.BLUE,
}
_ROW = "{:<27}{:>10}{:>10}{:>13}{:>14}{:>10}{:>7}"


class Library(StrEnum):
    gpuload = "gpuload"
    monai = "monai"


def compare(
    data: TaskFolder = None,
    epochs: Annotated[int, typer.Option(min=1, help="Epochs for each dataset.")] = 30,
    cases: Cases = None,
    only: Annotated[Library | None, typer.Option(help="Race only this library's datasets.")] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="MONAI's processes and gpuload's threads. By default one for each core.")
    ] = None,
    vram_budget: VramBudget = None,
    plot: Annotated[Path, typer.Option(metavar="FILE", callback=output_picture, help="Where to save the picture.")] = (
        Path("race.png")
    ),
    seed: Seed = 0,
) -> None:
    """Race gpuload's datasets and MONAI's on one training run.

    The same U-Net trains from Dataset, PersistentDataset, LMDBDataset and CacheDataset. Prints each one's times and
    final Dice, and draws them.
    """
    if only is Library.monai and vram_budget is not None:
        raise typer.BadParameter("it is for gpuload's datasets, which are not racing", param_hint="--vram-budget")
    entered, absent = contenders(only)
    if not entered:
        raise typer.BadParameter(" ".join(absent), param_hint="--only")
    with opened_task(data, cases, seed) as task:
        race = Race(task, epochs, workers or cores(), vram_budget, seed)
        setting = f"{epochs} epoch{'s' * (epochs > 1)} on {hardware(race.device)}"
        say("\n".join([setting, *absent, ""]))
        say(_ROW.format("", "total", "for data", "first epoch", "later epochs", "set-up", "Dice"))
        results = []
        for contender in entered:
            results.append(result := race.run(contender))
            later = result.epoch_seconds[1:]
            times = result.seconds, result.data_seconds, result.epoch_seconds[0]
            cells = *map(format_seconds, times), format_seconds(sum(later) / len(later)) if later else "-"
            say(_ROW.format(str(contender), *cells, format_seconds(result.set_up_seconds), f"{result.dice:.3f}"))
    draw_race(results, f"{task.name}: {len(task.training)} training scans, {setting}", plot)
    say(f"\nSaved {plot}")


def draw_race(results: Sequence[Result], title: str, path: Path) -> None:
    with figures.figure(path, 11, 4.4) as drawn:
        drawn.suptitle(printable(title))
        bars, curves = drawn.subplots(1, 2, width_ratios=(5, 4))
        _draw_totals(bars, results)
        _draw_epochs(curves, results)
        drawn.legend(*curves.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def _draw_totals(axes: Axes, results: Sequence[Result]) -> None:
    names = [str(result.contender) for result in results]
    data = [result.data_seconds for result in results]
    steps = [result.seconds - result.data_seconds for result in results]
    axes.barh(names, steps, color=figures.GREY)
    ends = axes.barh(names, data, left=steps, color=[_COLOURS[result.contender.kind] for result in results])
    axes.bar_label(ends, [f"{format_seconds(r.seconds)}, Dice {r.dice:.2f}" for r in results], padding=3)
    axes.invert_yaxis()
    axes.set(title="Total time, fill included", xlim=(0, 1.4 * max(result.seconds for result in results)))
    axes.set_xlabel("seconds: training steps in grey, filling and waiting for data in colour")


def _draw_epochs(axes: Axes, results: Sequence[Result]) -> None:
    from matplotlib.ticker import MaxNLocator

    for result in results:
        seconds, contender = result.epoch_seconds, result.contender
        line = ".-" if contender.library == "gpuload" else ".:"
        axes.plot(range(1, len(seconds) + 1), seconds, line, color=_COLOURS[contender.kind], label=str(contender))
    axes.set(title="Time per epoch, without set-up", xlabel="epoch", ylabel="seconds")
    axes.set_ylim(0, 1.05 * max(max(result.epoch_seconds) for result in results))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
