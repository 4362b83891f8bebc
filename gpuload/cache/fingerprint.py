"""Digests of Python values, code included, that are the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import os
import pickle
import re
import sys
import sysconfig
import types
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from gpuload.primitives.items import Key, unpacked
from gpuload.primitives.steps import Step
from gpuload.transforms.own import Marked, OwnStep

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_PLAIN = (str, int, float, complex, bool, bytes, type(None), range, slice, torch.dtype, torch.device, np.dtype)
_NUMBERED_GPU = re.compile(r"cuda:\d+")


def _is_library(module: str | None) -> bool:
    """Library code counts by its name alone, so that an upgrade rebuilds nothing."""
    found = sys.modules.get(module or "")
    path = getattr(found, "__file__", None) or ""
    top = (module or "").partition(".")[0]
    return top == "gpuload" or top in sys.stdlib_module_names or path.startswith(_INSTALLED) or "site-packages" in path


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


class Digest:
    """A running hash. A value `of_sample` that cannot be told from others matches none of them."""

    def __init__(self, of_sample: bool = False, own_gpu: torch.device | None = None) -> None:
        self.hash = xxhash.xxh3_128()
        self.other_gpus: set[str] = set()
        self._of_sample, self._own_gpu = of_sample, own_gpu
        self._seen: dict[int, tuple[int, object]] = {}

    def text(self, *parts: object) -> None:
        self.hash.update(ascii(parts).encode())

    def add(self, value: Any) -> None:
        if value is None or type(value) is int or (type(value) is str and not self._own_gpu):  # as below, but sooner
            self.text(value)
        elif type(value) is tuple:
            self._each(value)
        elif isinstance(value, enum.Enum):
            self.add(value.value)
        elif isinstance(value, np.generic):
            self.text(value.item())
        elif self._own_gpu and isinstance(value, str | torch.device) and _NUMBERED_GPU.fullmatch(str(value)):
            is_own = str(value) == str(self._own_gpu)
            self.other_gpus |= set() if is_own else {str(value)}
            self.text("own GPU" if is_own else value)
        elif isinstance(value, _PLAIN):
            self.text(value)
        elif isinstance(value, os.PathLike):
            self.text("path", os.fspath(value))
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._array(value)
        elif isinstance(value, set | frozenset):
            self.text(sorted(map(digest, value)))
        elif id(value) in self._seen:
            self.text("again", self._seen[id(value)][0])
        else:
            self._seen[id(value)] = len(self._seen), value
            self._object(value)

    def values(self, pairs: Iterable[tuple[Key, Any]]) -> None:
        for key, value in pairs:
            self.text(key, value) if type(value) is str else self.add((key, value))

    def _each(self, values: Iterable[Any]) -> None:
        self.text("[")
        for value in values:
            self.add(value)
        self.text("]")

    def _array(self, array: Any) -> None:
        self.text(type(array).__name__, tuple(array.shape), str(array.dtype))
        self.add(getattr(array, "affine", None))
        if isinstance(array, torch.Tensor):
            array = array.detach().as_subclass(torch.Tensor).cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if array.dtype.hasobject:
            self._each(array.flat)
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _object(self, value: Any) -> None:
        if isinstance(value, list | tuple):
            self._each(value)
        elif isinstance(value, Mapping):
            self._each(value.items())
        elif isinstance(value, OwnStep | Marked):
            if isinstance(value, Marked) and value.version is not None:
                self.text("version", value.version)
            self.add(value.function)
        elif isinstance(value, Step) and type(value).__module__.startswith("gpuload."):
            self._step(value)
        elif isinstance(value, types.CodeType):
            self._each((value.co_code, value.co_consts, value.co_names, value.co_varnames))
        elif isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, types.MethodType):
            self._each((value.__func__, value.__self__))
        elif isinstance(value, functools.partial):
            self._each((value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self.add(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, types.ModuleType):
            self.text(value.__name__)
        else:
            self._instance(value)

    def _step(self, step: Any) -> None:
        """Arguments at their defaults are left out, so that a release may add one."""
        defaults = {name: parameter.default for name, parameter in inspect.signature(type(step)).parameters.items()}
        given = {name: value for name, value in step.arguments.items() if digest(value) != digest(defaults.get(name))}
        given.pop("reader", None)  # where a reader changes a file's values, the sample's digest says so
        self._each((step.name, getattr(step, "form", step).version, *sorted(given.items())))

    def _function(self, function: types.FunctionType) -> None:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        if _is_library(function.__globals__.get("__name__")):
            own = function.__module__.startswith("gpuload.")
            self._each((function.__qualname__, getattr(function, "__wrapped__", None), () if own else cells))
            return
        names = list(dict.fromkeys(_names_in(function.__code__)))
        used = [function.__globals__[name] for name in names if name in function.__globals__]
        for value in used:  # grows as modules lead on to modules
            if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
                members = [vars(value)[name] for name in names if name in vars(value)]
                used += [member for member in members if not any(member is other for other in used)]
        self._each((function.__code__, function.__defaults__, function.__kwdefaults__, cells, used))

    def _class(self, kind: type) -> None:
        self.text(kind.__qualname__)
        for base in kind.__mro__:
            if not _is_library(base.__module__):
                members = vars(base).items()
                self._each((k, v) for k, v in members if not k.startswith(("__", "_abc_")) or inspect.isfunction(v))

    def _instance(self, value: Any) -> None:
        self.add(type(value))
        if hasattr(value, "__wrapped__"):
            self.add(value.__wrapped__)
        elif (
            _is_library(type(value).__module__)
            and not callable(value)
            and not dataclasses.is_dataclass(value)
            and (self._of_sample or " at 0x" not in repr(value))
        ):
            self._opaque(value)
        else:
            slots = [name for base in type(value).__mro__ for name in np.atleast_1d(vars(base).get("__slots__", ()))]
            held = getattr(value, "__dict__", None)
            if held and any(base.__module__.startswith("monai.") for base in type(value).__mro__):
                scratch = ("_tracing", "filenames") if _is_library(type(value).__module__) else ("_tracing",)
                held = {name: inner for name, inner in held.items() if name not in scratch}  # left by the last call
            self._each((getattr(value, "__name__", None), held))
            self._each(getattr(value, name, None) for name in slots if not name.startswith("__"))

    def _opaque(self, value: Any) -> None:
        """Neither the repr nor the attributes of a picture or a table show its data. The pickle is only hashed."""
        try:
            self.hash.update(pickle.dumps(value, protocol=5))
        except Exception:  # a sample that cannot be told from others must match none of them
            self.text(uuid.uuid4().hex if self._of_sample else repr(value))


def digest(value: Any) -> str:
    """A digest is the same in every process for equal data and equal code, along with the helpers that it calls."""
    state = Digest()
    state.add(value)
    return state.hash.hexdigest()


def digest_for_any_rank(value: Any, place: torch.device) -> tuple[str, frozenset[str]]:
    """A digest in which the number of the rank's own GPU does not count, and the other GPUs that `value` names."""
    state = Digest(own_gpu=place)
    state.add(value)
    return state.hash.hexdigest(), frozenset(state.other_gpus)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple):
        for inner in unpacked(value)[1].values():
            yield from texts_in(inner)
