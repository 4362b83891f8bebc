"""Draws a profile against time."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpuload.core.figures import BLUE, GREEN, GREY, ORANGE, PINK, PathLike, figure
from gpuload.core.text import format_seconds, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from gpuload.profiling.report import Report

_MOST_BARS = 500
_MOST_EPOCH_LINES = 50
# Each panel's label, its unit's size, and its figures with their legends.
_GPU_PANELS = (
    ("busy, %", 1, {"utilisation": "utilisation"}),
    ("GiB", 2**30, {"memory": "memory"}),
    ("W", 1, {"power": "power"}),
    ("GiB/s", 2**30, {"pcie_rx": "PCIe to the GPU", "pcie_tx": "PCIe from the GPU"}),
)


def plot_timelines(reports: Mapping[str, Report], path: PathLike) -> Path:
    """One below the other, each under its name and verdict."""
    panels = [[panel for panel in _GPU_PANELS if panel[2].keys() & r.gpu_readings.keys()] for r in reports.values()]
    heights = [3.2 + 0.9 * len(each) for each in panels]
    with figure(path, 10, sum(heights)) as drawn:
        parts = drawn.subfigures(len(reports), squeeze=False, height_ratios=heights)[:, 0]
        for part, (name, report), gpu_panels in zip(parts, reports.items(), panels, strict=True):
            ratios = [3] + [1] * len(gpu_panels)
            axes = part.subplots(len(ratios), sharex=True, squeeze=False, height_ratios=ratios)[:, 0]
            part.suptitle(textwrap.fill(printable(f"{name or 'Verdict'}: {report.verdict}"), 135), fontsize=9.5)
            origin = _draw_batches(axes[0], report)
            for below, (label, unit, legends) in zip(axes[1:], gpu_panels, strict=True):
                for colour, (counter, legend) in zip((GREEN, PINK), legends.items(), strict=False):
                    times, values = np.reshape(report.gpu_readings.get(counter, []), (-1, 2)).T
                    below.plot(times - origin, values / unit, ".-", markersize=3, color=colour, label=legend)
                below.set(ylabel=label, ylim=(0, 1.1 * below.get_ylim()[1]))
                below.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
            first = report.first_batch_seconds
            waited = "" if first is None else f", which took {format_seconds(first)}"
            axes[-1].set_xlabel(f"seconds after the first batch{waited}")
    return Path(path)


def _draw_batches(axes: Axes, report: Report) -> float:
    """A bar for each batch after the first, as wide as it took; or for a run of them. Returns the time at zero."""
    axes.set_ylabel("ms per batch")
    if report.batches < 2:
        return 0
    epoch, asked, wait, step = (column[1:] for column in report.timeline[:4])
    origin = float(asked[0])
    firsts = np.arange(0, len(asked), -(-len(asked) // _MOST_BARS))
    counts = np.diff(firsts, append=len(asked))
    waits, steps = (np.add.reduceat(seconds, firsts) for seconds in (wait, step))
    bars = partial(axes.bar, asked[firsts] - origin, width=waits + steps, align="edge", antialiased=False)
    bars(1000 * steps / counts, color=BLUE, label="step")
    bars(1000 * waits / counts, bottom=1000 * steps / counts, color=ORANGE, label="waiting for data")
    starts = asked[epoch != report.timeline.epoch[:-1]] - origin
    if 0 < len(starts) <= _MOST_EPOCH_LINES:
        axes.vlines(starts, 0, 1, GREY, "dotted", label="epoch start", transform=axes.get_xaxis_transform())
    axes.set_xlim(0, asked[-1] + wait[-1] + step[-1] - origin)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return origin
