"""Gets a loader out of the user's `script.py:function`."""

from __future__ import annotations

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from gpuload.core.errors import DataError, SetupError

_FORM = "script.py:function"

Target = Annotated[
    str,
    typer.Argument(
        metavar=_FORM,
        help="A function that takes no arguments and returns a loader of gpuload's, MONAI's or torch's. "
        'The script is imported, so keep its training under `if __name__ == "__main__":`.',
    ),
]


def refusal(reason: str) -> typer.BadParameter:
    return typer.BadParameter(reason, param_hint=_FORM)


def loader_from(target: str) -> Any:
    file, _, name = target.rpartition(":")
    script = Path(file)
    if script.suffix != ".py" or not name.isidentifier():
        raise refusal(f"{target!r} must name a script and a function in it, as in train.py:make_loader")
    if not script.is_file():
        raise refusal(f"there is no file {file!r}")
    with blamed_on(target):
        members = _imported(script)
    if not callable(function := members.get(name)):
        own = [n for n, member in members.items() if inspect.isfunction(member) and member.__globals__ is members]
        raise refusal(f"{file} has no function {name!r}" + (f". It has: {', '.join(own)}" if own else ""))
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:
        raise refusal(f"{name} must work without arguments ({error})") from error
    with blamed_on(target):
        loader = function()
    if not isinstance(loader, Iterable) or isinstance(loader, Collection):
        raise refusal(f"{name} must return one DataLoader, but returned {type(loader).__name__}")
    return loader


def _imported(script: Path) -> dict[str, Any]:
    """As `python script.py` would see things, and under a name by which worker processes can import it."""
    sys.path.insert(0, str(script.resolve().parent))
    sys.argv = [str(script)]
    name = f"_script_{script.stem}" if script.stem in sys.modules else script.stem
    spec = importlib.util.spec_from_file_location(name, script.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


@contextmanager
def blamed_on(target: str) -> Iterator[None]:
    """For a block that runs the user's code."""
    script = Path(target.rpartition(":")[0])
    try:
        yield
    except (DataError, SetupError, typer.BadParameter):
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while (cause := chain[-1].__cause__) is not None:  # MONAI's own message only names the transform
            chain.append(cause)
        frames = [frame for link in chain for frame in traceback.extract_tb(link.__traceback__)]
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(script.resolve())]
        raise refusal(f"{script}{''.join(lines[-1:])}: {_summary(chain[-1])}") from error


def _summary(error: BaseException) -> str:
    """A worker's error arrives as the text of its tracebacks, with the first cause first."""
    in_worker = re.search(r"^Original Traceback.*\n(?: .*\n)+(.+)", str(error), re.MULTILINE)
    return (
        in_worker[1] if in_worker else " ".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
    )
