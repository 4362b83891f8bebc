"""The commands for nnU-Net."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from gpuload.cli.common import usage_errors
from gpuload.core.sizes import Budget
from gpuload.nnunet import command

nnunet_app = typer.Typer(
    help="Train nnU-Net on batches that gpuload makes.", no_args_is_help=True, rich_markup_mode=None
)


def _checked(parameter: typer.CallbackParam, size: str | None) -> str | None:
    if size is not None:
        with usage_errors():
            Budget.parse(size, "it", may_be_auto=parameter.name == "vram_budget")
    return size


def _size_option(text: str) -> Any:
    return typer.Option(metavar="SIZE", callback=_checked, help=text)


@nnunet_app.command(context_settings={"ignore_unknown_options": True})
def train(
    arguments: Annotated[list[str], typer.Argument(help="Those of nnUNetv2_train, which -h lists.")],
    vram_budget: Annotated[str | None, _size_option("The cache's share of each GPU: 8GB, 40%, auto, ...")] = None,
    host_budget: Annotated[str | None, _size_option("The cache's share of RAM: 64GB, 40%, ...")] = None,
    cache_dir: Annotated[Path | None, typer.Option(help="A folder for the cases that memory does not hold.")] = None,
) -> None:
    """Run nnUNetv2_train with gpuload in place of its workers. For example: gpuload nnunet train 4 3d_fullres 0"""
    options = {"vram_budget": vram_budget, "host_budget": host_budget, "cache_dir": cache_dir}
    command.train(arguments, {name: value for name, value in options.items() if value is not None})
