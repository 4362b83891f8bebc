"""The `gpuload` command."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

import typer

from gpuload.cli import cache, check, compare, demo, doctor, inspecting, nnunet
from gpuload.core.errors import DataError, SetupError
from gpuload.core.text import printable

app = typer.Typer(
    help="A GPU-native data loader for medical imaging.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    doctor.doctor,
    check.check,
    inspecting.plan,
    inspecting.preview,
    inspecting.profile,
    compare.compare,
):
    app.command()(command)
app.add_typer(cache.cache_app, name="cache")
app.add_typer(nnunet.nnunet_app, name="nnunet")

# typer exports only this subclass of the usage error, and takes it from click or from a copy, by version.
_UsageError: Any = typer.BadParameter.__base__


def main() -> None:
    try:
        sys.exit(app(standalone_mode=False))
    except (DataError, SetupError) as error:
        _fail(f"gpuload: {error}", 1)
    except typer.Abort:
        _fail("gpuload: aborted", 1)
    except _UsageError as error:
        message = error.format_message()
        is_help = type(error).__name__ == "NoArgsIsHelpError"
        _fail(message if is_help else f"gpuload: {' '.join(message.split())}", error.exit_code)


def _fail(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
