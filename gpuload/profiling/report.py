"""A profile as a table, as JSON and as a picture."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpuload.core.figures import PathLike
from gpuload.core.sizes import format_size
from gpuload.core.text import format_seconds, printable, table
from gpuload.profiling.measurements import Measurements
from gpuload.profiling.timeline import plot_timelines

_GPU_ROWS: dict[str, tuple[str, Callable[[float], str]]] = {
    "utilisation": ("GPU utilisation", "{:.0f}%".format),
    "memory": ("GPU memory", format_size),
    "power": ("GPU power", "{:.0f} W".format),
    "pcie_rx": ("PCIe to the GPU", lambda rate: f"{format_size(rate)}/s"),
    "pcie_tx": ("PCIe from the GPU", lambda rate: f"{format_size(rate)}/s"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Report(Measurements):
    """Print it. `findings` holds the sentences of the verdict, by kind."""

    findings: dict[str, str]

    @property
    def verdict(self) -> str:
        return "; ".join(self.findings.values()) + "."

    def to_dict(self) -> dict[str, Any]:
        figures = (name for name, member in vars(Measurements).items() if isinstance(member, property))
        timeline = {name: column.tolist() for name, column in self.timeline._asdict().items()}
        found = {name: getattr(self, name) for name in ("verdict", *figures)}
        return found | vars(self) | {"timeline": timeline}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def plot(self, path: PathLike) -> Path:
        """Saves a timeline of each batch's wait and step, and of the GPU's counters."""
        return plot_timelines({"": self}, path)

    def __str__(self) -> str:
        return side_by_side({"": self})

    __repr__ = __str__


def _rate(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _shares(amounts: Mapping[str, float], label: str, show: Callable[[Any], str]) -> dict[str, str]:
    total = sum(amounts.values())
    return {f"{label} {name}": f"{show(part)} ({part / total:.0%})" for name, part in amounts.items() if part}


def _sections(report: Report) -> list[dict[str, str]]:
    speed = {"Batches (epochs)": f"{report.batches:,} ({report.epochs})"}
    waits: dict[str, str] = {}
    if report.first_batch_seconds is not None:
        speed["First batch"] = format_seconds(report.first_batch_seconds)
    if (share := report.wait_share) is not None:
        speed["Batches/s"] = _rate(report.batches_per_second or 0)
        speed["Samples/s"] = _rate(report.samples_per_second or 0)
        speed["Bytes/s"] = format_size(report.bytes_per_second or 0)
        waits = {"Waiting for data": f"{share:.1%}", "In the step": f"{1 - share:.1%}"}
        for label, points in (("Wait", report.wait_percentiles), ("Step", report.step_percentiles)):
            waits[f"{label} {' / '.join(points)}, ms"] = " / ".join(_rate(round(s * 1000, 2)) for s in points.values())
    if starts := report.epoch_start_seconds:
        waits["Epoch start, mean / max"] = " / ".join(map(format_seconds, (sum(starts) / len(starts), max(starts))))
    gpu = {
        f"{_GPU_ROWS[figure][0]}, mean / max": " / ".join(map(_GPU_ROWS[figure][1], values.values()))
        for figure, values in report.gpu_figures.items()
    }
    stages, hits = _shares(report.stages, "Stage:", format_seconds), _shares(report.hits, "Samples:", "{:,}".format)
    return [speed, waits, stages, hits, gpu]


def _footnotes(report: Report) -> list[str]:
    lacking = defaultdict(list)
    for figure, excuse in report.missing.items():
        lacking[excuse].append(_GPU_ROWS[figure][0])
    clock = "on the host" if report.gpu is None else f"with CUDA events on {report.gpu}"
    return [
        f"Timed {clock}. Rates and shares leave out the first batch.",
        *(f"Missing, because {excuse}: {', '.join(figures)}." for excuse, figures in lacking.items()),
    ]


def side_by_side(reports: Mapping[str, Report]) -> str:
    """A column for each report, under its name, and then their verdicts."""
    rows = [["", *reports]] if any(reports) else []
    for columns in zip(*map(_sections, reports.values()), strict=True):
        labels = dict.fromkeys(label for column in columns for label in column)
        rows += [[label, *(column.get(label, "-") for column in columns)] for label in labels]
        rows += [[]] * bool(labels)
    notes = dict.fromkeys(note for report in reports.values() for note in _footnotes(report))
    verdicts = [f"Verdict{name and f' ({name})'}: {report.verdict}" for name, report in reports.items()]
    return printable("\n".join([table(rows), *notes, "", *verdicts]))
