"""The table that ends a run: each row's figures, their ratios, and whether its targets are met."""

from __future__ import annotations

from dataclasses import dataclass

from rich import box
from rich.table import Table
from rich.text import Text

OURS = "gpuload"
LIMIT = "limit"

# Figures by contender, where less is better. A contender may name its setting after a colon, as in "MONAI: on GPU".
Figures = dict[str, float]


def best(figures: Figures, contender: str) -> float | None:
    return min((value for name, value in figures.items() if name.partition(":")[0] == contender), default=None)


@dataclass(frozen=True)
class Beats:
    """gpuload is at least `factor` times as fast, or as small, as the peer at its best setting."""

    peer: str
    factor: float

    def judge(self, ours: float, figures: Figures) -> bool | None:
        theirs = best(figures, self.peer)
        return None if theirs is None else theirs / ours >= self.factor

    def __str__(self) -> str:
        return f">= {self.factor:g}x {self.peer}"


@dataclass(frozen=True)
class NearLimit:
    """gpuload takes at most `factor` times the physical limit."""

    factor: float

    def judge(self, ours: float, figures: Figures) -> bool | None:
        limit = best(figures, LIMIT)
        return None if limit is None else ours / limit <= self.factor

    def __str__(self) -> str:
        return f"<= {self.factor:g}x {LIMIT}"


@dataclass(frozen=True)
class AtMost:
    """gpuload's own figure, in the row's unit."""

    value: float

    def judge(self, ours: float, figures: Figures) -> bool | None:
        return ours <= self.value

    def __str__(self) -> str:
        return f"<= {self.value:g}"


@dataclass(frozen=True)
class Either:
    """One of two targets is enough."""

    first: Target
    second: Target

    def judge(self, ours: float, figures: Figures) -> bool | None:
        verdicts = self.first.judge(ours, figures), self.second.judge(ours, figures)
        return True if any(verdicts) else None if None in verdicts else False

    def __str__(self) -> str:
        return f"{self.first} or {self.second}"


Target = Beats | NearLimit | AtMost | Either


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    targets: tuple[Target, ...] = ()


class Scoreboard:
    def __init__(self) -> None:
        self._figures: dict[Row, Figures] = {}

    def record(self, row: Row, contender: str, value: float) -> None:
        self._figures.setdefault(row, {})[contender] = float(value)

    def results(self) -> list[dict]:
        """One plain record per row. A target is met, missed, or None where a side of it did not run."""
        return [_result(row, figures) for row, figures in self._figures.items()]

    def table(self, title: str) -> Table:
        headers = ("workload", OURS, "peers", LIMIT, "ratio", "target", "met")
        table = Table(*headers, title=Text(title), box=box.SIMPLE_HEAD, leading=1, pad_edge=False)
        for result in self.results():
            cells = (
                [f"{result['workload']} ({result['unit']})"],
                [] if result[OURS] is None else [_rounded(result[OURS])],
                [f"{_rounded(value)} {name}" for name, value in result["peers"].items()],
                [f"{_rounded(value)} {name.partition(': ')[2]}" for name, value in result[LIMIT].items()],
                [f"{_rounded(ratio)}x {name}" for name, ratio in result["ratios"].items()],
                result["targets"],
                [{True: "yes", False: "NO", None: "not run"}[met] for met in result["targets"].values()],
            )
            table.add_row(*(Text("\n".join(lines)) for lines in cells))
        return table


def _result(row: Row, figures: Figures) -> dict:
    ours = best(figures, OURS)
    sides = {name: name.partition(":")[0] for name in figures}
    peers = {name: figures[name] for name, side in sides.items() if side not in (OURS, LIMIT)}
    ratios = {}
    if ours is not None:
        ratios = {sides[name]: best(figures, sides[name]) / ours for name in peers}
        if (limit := best(figures, LIMIT)) is not None:
            ratios[LIMIT] = ours / limit
    return {
        "workload": row.name,
        "unit": row.unit,
        OURS: ours,
        "peers": peers,
        LIMIT: {name: figures[name] for name, side in sides.items() if side == LIMIT},
        "ratios": ratios,
        "targets": {str(target): None if ours is None else target.judge(ours, figures) for target in row.targets},
    }


def _rounded(value: float) -> str:
    """Two digits, because repeated runs do not agree on a third."""
    return f"{float(f'{value:.2g}'):,g}"
