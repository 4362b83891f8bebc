"""The `gpuload` command."""

from __future__ import annotations

import sys

import typer

from gpuload.cli.check import check
from gpuload.cli.demo import demo
from gpuload.core.errors import DataError, SetupError

app = typer.Typer(
    help="A GPU-native data loader for medical imaging.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, check):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (DataError, SetupError) as error:
        sys.exit(f"gpuload: {error}")
