"""The options and the output that several commands share."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from gpuload.cli.phantoms import write_phantoms
from gpuload.cli.task import Task, load_task
from gpuload.core.errors import DataError
from gpuload.core.figures import picture_path
from gpuload.core.sizes import Budget
from gpuload.core.text import printable

_PHANTOMS = 20


def say(text: object) -> None:
    print(printable(text), flush=True)


@contextmanager
def usage_errors(option: str | None = None) -> Iterator[None]:
    """For a block whose only ValueError is a refused argument."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from error


def _budget(size: str | None) -> str | None:
    if size is not None:
        with usage_errors():
            Budget.parse(size, "it", may_be_auto=True)
    return size


def output_file(path: Path | None) -> Path | None:
    """Checked at the start, so that no long run ends in a file that cannot be written."""
    if path is not None:
        existing = next(place for place in (path.absolute(), *path.absolute().parents) if os.path.exists(place))
        if existing.is_dir() == (existing == path.absolute()) or not os.access(existing, os.W_OK):
            raise typer.BadParameter(f"cannot write a file at {str(path)!r}")
    return path


def output_picture(path: Path | None) -> Path | None:
    with usage_errors():
        return None if path is None else output_file(picture_path(path))


TaskFolder = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="A task in the Decathlon's format. Without it, CT-like phantoms are used."),
]
Cases = Annotated[int | None, typer.Option(min=2, help="Use only this many scans, to shorten a large task.")]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds everything that is random.")]
VramBudget = Annotated[
    str | None,
    typer.Option(metavar="SIZE", callback=_budget, help="The cache's share of the GPU: 8GB, 512MiB, 40% or auto."),
]


@contextmanager
def opened_task(folder: Path | None, cases: int | None, seed: int) -> Iterator[Task]:
    """The task in `folder`, or one of phantoms that lasts as long as the block. Describes it to the user."""
    with ExitStack() as cleanup:
        if folder is None:
            folder = Path(cleanup.enter_context(TemporaryDirectory(prefix="gpuload-phantoms-")))
            write_phantoms(folder, min(cases or _PHANTOMS, _PHANTOMS), seed)
        task = load_task(folder, cases)
        say(task)
        yield task
