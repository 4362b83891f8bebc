"""Checks the stand-in's CuPy against the real one, which must be installed. It needs no GPU.

The tests fail if gpuload calls a name that the stand-in lacks. So if the real CuPy has each of the stand-in's names,
with the same parameters, it has all that gpuload calls.
"""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy

from gpuload.backend import cuda, toolkit
from tests.cuda_stand_in import cupy as stand_in

_NAMES = ("cuda", "RawModule.__init__", "RawModule.get_function", "RawKernel.__call__", "cuda.Stream.from_external")


def _find(module: object, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def _real_parameters(path: str) -> list[str]:
    """Cython gives a function's signature only in the first line of its docstring, with C's types."""
    heading = _find(cupy, path.removesuffix(".__init__")).__doc__.splitlines()[0]
    listed = heading[heading.index("(") + 1 : heading.rindex(")")]
    return [name for name in re.findall(r"([\w*]+)(?:=[^,]*)?(?:,|$)", listed) if name not in ("self", "cls")]


def _launch_takes(keyword: str) -> bool:
    """RawKernel hands its keywords to a Function, which has no documented signature. An empty one launches nothing."""
    kind = cupy.cuda.function.Function
    try:
        kind.__new__(kind)((1,), (1,), (), **{keyword: object()})
    except Exception as error:
        return not isinstance(error, TypeError)
    return True


def _differences(path: str) -> Iterator[str]:
    ours, real = _find(stand_in, path), _find(cupy, path)
    if real is None:
        yield f"CuPy has no {path}"
    elif isinstance(ours, SimpleNamespace):
        for name in vars(ours):
            yield from _differences(f"{path}.{name}")
    elif not isinstance(ours, type):
        theirs = _real_parameters(path)
        given = [parameter for parameter in inspect.signature(ours).parameters.values() if parameter.name != "self"]
        by_position = [parameter.name for parameter in given if parameter.kind != parameter.KEYWORD_ONLY]
        by_name = {parameter.name for parameter in given}.difference(by_position)
        has_names = all(name in theirs or ("**kwargs" in theirs and _launch_takes(name)) for name in by_name)
        if by_position != theirs[: len(by_position)] or not has_names:
            yield f"{path} takes {theirs}, and the stand-in {[parameter.name for parameter in given]}"


def differences() -> Iterator[str]:
    for path in _NAMES:
        yield from _differences(path)
    if cupy.cuda.runtime.cudaDevAttrCanUseHostPointerForRegisteredMem != cuda._CAN_USE_HOST_POINTERS:
        yield "the attribute for host pointers has another number"
    major, oldest = cupy.cuda.nvrtc.getVersion()[0], min(cupy.cuda.nvrtc.getSupportedArchs())
    if divmod(oldest, 10) != toolkit.OLDEST_CARDS[major]:
        yield f"the oldest card for NVRTC {major} is sm_{oldest}"


if __name__ == "__main__":
    found = list(differences())
    print(*found or [f"CuPy {cupy.__version__} has all that gpuload calls."], sep="\n")
    sys.exit(bool(found))
