"""Digests of what a cached result depends on: the head's steps, the sample, and its files."""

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
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from gpuload import io
from gpuload.primitives.items import Key, is_image, unpacked
from gpuload.primitives.steps import Placed, Step, keys_written
from gpuload.transforms.own import Marked, OwnStep
from gpuload.transforms.utility.loading import revisions

_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib"))
_PLAIN = (str, int, float, complex, bool, bytes, type(None), range, slice, torch.dtype, torch.device, np.dtype)
# A larger folder is no single scan, and would be too slow to list for every sample.
_MOST_FILES = 5000
_NUMBERED_GPU = re.compile(r"cuda:\d+")

# A file's path, size, and the times of its last write and last change. The latter cannot be set back.
FileState = tuple[str, int, int, int]


def file_state(path: str | os.PathLike[str]) -> FileState:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.path.abspath(path), -1, 0, 0
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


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


class _Digest:
    def __init__(self, of_sample: bool = False, own_gpu: torch.device | None = None) -> None:
        self.hash = xxhash.xxh3_128()
        self.other_gpus: set[str] = set()
        self._of_sample, self._own_gpu = of_sample, own_gpu
        self._seen: dict[int, tuple[int, object]] = {}

    def text(self, *parts: object) -> None:
        self.hash.update(ascii(parts).encode())

    def add(self, value: Any) -> None:
        if isinstance(value, enum.Enum):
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
        elif type(value) is tuple:
            self._each(value)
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
    state = _Digest()
    state.add(value)
    return state.hash.hexdigest()


def digest_for_any_rank(value: Any, place: torch.device) -> tuple[str, frozenset[str]]:
    """A digest in which the number of the rank's own GPU does not count, and the other GPUs that `value` names."""
    state = _Digest(own_gpu=place)
    state.add(value)
    return state.hash.hexdigest(), frozenset(state.other_gpus)


class Identity(NamedTuple):
    """What decides a sample's result. The `digest` covers the paths, sizes and times of its `files`.

    `passed` are the sample's values that the head never looks at, and `read` has None in their place. `paths` are
    those that the head loads, and `traits` whatever else decides the result.
    """

    digest: str
    files: list[FileState]
    passed: dict[Key, Any]
    read: list[tuple[Key, Any]]
    paths: list[str]
    traits: tuple[Any, ...]

    def path_texts(self) -> list[str]:
        """The loaded paths as the data list spells them, which is how they appear in the results."""
        texts = (text for _, value in self.read for text in texts_in(value))
        loaded = set(map(os.path.abspath, self.paths))
        return [text for text in texts if {os.path.abspath(text), os.path.abspath(os.path.expanduser(text))} & loaded]


def with_texts_replaced(value: Any, new: Mapping[str, str]) -> Any:
    """`value` with other texts and paths in it, at any depth of plain containers."""
    if isinstance(value, str):
        return new.get(value, value)
    if isinstance(value, PurePath):
        return type(value)(new.get(str(value), value))
    if type(value) is dict:
        return {key: with_texts_replaced(inner, new) for key, inner in value.items()}
    return type(value)(with_texts_replaced(inner, new) for inner in value) if type(value) in (list, tuple) else value


class Identifier:
    """Tells when two samples would give the same result under one head. `guarded` keys are checked for NaN."""

    def __init__(self, head: Sequence[Placed], indexers: Sequence[Placed], guarded: frozenset[Key] | None) -> None:
        self._loaders = [step for _, step, _ in head if step.preparation() is not None]
        self.loads_files = bool(self._loaders)
        self.has_own_steps = any(step.fallback for _, step, _ in head)
        self._read = None if self.has_own_steps else keys_written(head)
        if self._read is not None:  # a crop may name keys that hold the user's own lists of centres
            named = (step.arguments.items() for _, step, _ in indexers)  # type: ignore[attr-defined]
            self._read |= {value for pairs in named for name, value in pairs if name.endswith("indices_key")}
        self._guarded = guarded

    def paths(self, item: Any) -> list[str]:
        return [path for step in self._loaders for path in step.paths(item)]

    def passed(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        """Those of a sample's values that the head cannot read."""
        read = self._read
        return {} if read is None else {k: v for k, v in values.items() if k not in read and not is_image(v)}

    def by_values(self, item: Any) -> str:
        """A digest of the values that the head can read. It does not look at the files."""
        (form, values), state = unpacked(item), _Digest(of_sample=True)
        passed = self.passed(values)
        state.values([(None, form), *((key, None if key in passed else value) for key, value in values.items())])
        return state.hash.hexdigest()

    def __call__(self, item: Any) -> Identity:
        (form, values), paths = unpacked(item), self.paths(item)
        files = [file_state(file) for path in paths for file in io.source_files(path)]
        if self.has_own_steps:  # they may open any path
            files += [file_state(path) for text in texts_in(item) for path in _files_at(text)]
        passed = self.passed(values)
        read = [(key, None if key in passed else value) for key, value in values.items()]
        images = [] if self._guarded is None else [key for key, value in values.items() if is_image(value)]
        unguarded = [key for key in images if key not in (self._guarded or ())]
        marks = [mark for step in self._loaders for mark in revisions(step, item)]
        name, state = getattr(form, "__name__", None), _Digest(of_sample=True)
        state.text(name, files, unguarded)
        state.values(read)
        if marks:
            state.text(marks)
        return Identity(state.hash.hexdigest(), files, passed, read, paths, (name, unguarded, marks))

    def by_content(self, identity: Identity, source_hash: str) -> str:
        """A digest that stays the same when the files are copied, moved or touched. `source_hash` covers their bytes.

        A step of the user's own may read a class from a folder's name, so with one of those the paths still count.
        """
        names, read = [path for path, *_ in identity.files], identity.read
        if not self.has_own_steps:
            # Of a listed file only the ending matters. Names within a folder may decide the order of its slices.
            listed = set(map(os.path.abspath, identity.paths))
            names = ["".join(PurePath(p).suffixes[-2:]) if p in listed else os.path.basename(p) for p in names]
            numbers = {text: f"\0file {number}" for number, text in enumerate(identity.path_texts())}
            read = with_texts_replaced(read, numbers)
        state = _Digest(of_sample=True)
        state.text(source_hash, names, [size for _, size, *_ in identity.files], identity.traits)
        state.values(read)
        return state.hash.hexdigest()


def _files_at(path: str) -> list[str]:
    """The file itself, or those directly in a folder, such as the slices of a series."""
    try:
        with os.scandir(path) as listing:
            found = list(islice(listing, _MOST_FILES + 1))
    except (OSError, ValueError):
        return [path] if os.path.isfile(path) else []
    if len(found) > _MOST_FILES:
        return []
    return sorted(entry.path for entry in found if entry.is_file() and not entry.name.startswith("."))


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, Mapping | list | tuple):
        for inner in unpacked(value)[1].values():
            yield from texts_in(inner)
