"""`gpuload cache`: looks after a cache folder."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from tqdm import tqdm

from gpuload.cache.disk.jobs import jobs_in, last_uses
from gpuload.cache.disk.store import FileStore, formats_in
from gpuload.cache.disk.upkeep import Surveyed, survey
from gpuload.cache.disk.writer import USAGE_FILE
from gpuload.cli.common import say, usage_errors
from gpuload.core.errors import DataError
from gpuload.core.sizes import Budget, format_size

cache_app = typer.Typer(help="Look after a cache folder.", no_args_is_help=True, rich_markup_mode=None)

FolderArgument = Annotated[Path, typer.Argument(help="The dataset's cache_dir.", show_default=False)]

_SHORT_ID = 8


def _tally(entries: Sequence[Surveyed]) -> str:
    size = format_size(sum(entry.nbytes for entry in entries))
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {size}"


def _surveyed(folder: Path, reads_voxels: bool) -> list[Surveyed]:
    try:
        return list(tqdm(survey(folder.resolve(), reads_voxels), unit=" entries", disable=None, leave=False))
    except OSError as error:
        raise DataError(str(error), folder) from error


@cache_app.command()
def info(folder: FolderArgument) -> None:
    """Show what the folder holds, for each recipe. Reads only the headers."""
    entries = _surveyed(folder, reads_voxels=False)
    say(f"{folder}: format {max(formats_in(folder))}, {_tally(entries)}")
    recipes: dict[str, list[Surveyed]] = {}
    for entry in entries:
        if entry.fault is None:
            recipes.setdefault(entry.recipe, []).append(entry)
    for recipe, members in recipes.items():
        samples = [entry for entry in members if not entry.is_index]
        day = time.strftime("%Y-%m-%d", time.localtime(max(entry.written for entry in members)))
        stale = sum(entry.is_stale for entry in samples)
        say(f"\nrecipe {recipe[:_SHORT_ID]}: {members[0].steps or 'no steps'}")
        say(f"  {len(samples)} samples ({stale} stale) in {_tally(members)}, last written {day}")
    if damaged := [entry for entry in entries if entry.fault is not None]:
        say(f"\ndamaged: {_tally(damaged)}")


@cache_app.command()
def verify(folder: FolderArgument) -> None:
    """Check every byte against its checksum. Exits with 1 if an entry is damaged."""
    entries = _surveyed(folder, reads_voxels=True)
    damaged = [entry for entry in entries if entry.fault is not None]
    for entry in damaged:
        say(f"damaged: {entry.key}: {entry.fault}")
    say(f"Checked {_tally(entries)}: {len(damaged)} damaged, {sum(entry.is_stale for entry in entries)} stale.")
    if damaged:
        say("Training rebuilds them, and `gpuload cache prune` removes them.")
        raise typer.Exit(1)


@cache_app.command()
def prune(
    folder: FolderArgument,
    recipe: Annotated[str | None, typer.Option(help="Also remove this recipe's entries, by its id in `info`.")] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, help="Also remove what is older than this many days.")
    ] = None,
    max_size: Annotated[
        str | None, typer.Option(help="Then remove the least recently used, down to a size such as 50GB.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove damaged and unfinished entries, and those whose source files now hold other bytes.

    Files that gpuload did not write are never touched.
    """
    with usage_errors():
        limit = None if max_size is None else Budget.parse(max_size, "--max-size")
    entries = _surveyed(folder, reads_voxels=not everything)
    if recipe is not None and not (recipe and any(entry.recipe.startswith(recipe) for entry in entries)):
        raise typer.BadParameter(f"the folder has no recipe {recipe!r}; `gpuload cache info` lists them")
    room = None if limit is None else limit.of(sum(entry.nbytes for entry in entries))
    oldest = -1 if older_than is None else time.time() - older_than * 86400
    doomed, used = [], last_uses(jobs_in(folder))
    for entry in sorted(entries, key=lambda entry: (-max(entry.written, used.get(entry.key, 0)), -entry.written)):
        is_named = everything or (recipe is not None and entry.recipe.startswith(recipe)) or entry.written < oldest
        if (
            is_named
            or entry.fault is not None
            or entry.is_stale
            or (room is not None and (room := room - entry.nbytes) < 0)
        ):
            doomed.append(entry)
    unfinished = list(FileStore(folder.resolve()).abandoned())
    if not dry_run:
        try:
            for entry in doomed:
                entry.store.remove(entry.key)
            for path in unfinished:
                path.unlink(missing_ok=True)
            (folder / USAGE_FILE).unlink(missing_ok=True)  # running jobs count again
        except OSError as error:
            raise DataError(str(error), folder) from error
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {_tally(doomed)}, and {len(unfinished)} unfinished. {len(entries) - len(doomed)} remain.")
