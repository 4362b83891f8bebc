"""What decides a sample's result under a head: the values that the head reads, and the files that it opens."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple

from gpuload import io
from gpuload.cache.fingerprint import Digest, texts_in
from gpuload.primitives.items import Form, Key, is_image, unpacked
from gpuload.primitives.steps import Placed, Step, keys_written
from gpuload.transforms.fusing import Fused
from gpuload.transforms.utility.loading import revisions

# A larger folder is no single scan, and would be too slow to list for every sample.
_MOST_FILES = 5000

# A file's path, size, and the times of its last write and last change. The latter cannot be set back.
FileState = tuple[str, int, int, int]


def file_state(path: str | os.PathLike[str]) -> FileState:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return os.path.abspath(path), -1, 0, 0
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Identity(NamedTuple):
    """What decides a sample's result. The `digest` covers the paths, sizes and times of its `files`.

    `passed` are the sample's values that the head never looks at, and `read` has None in their place. `paths` are
    those that the head loads, and `traits` whatever else decides the result.
    """

    digest: str
    files: list[FileState]
    passed: dict[Key, Any]
    form: Form
    read: list[tuple[Key, Any]]
    paths: list[str]
    traits: tuple[Any, ...]

    def path_texts(self) -> list[str]:
        """The loaded paths as the data list spells them, which is how they appear in the results."""
        return [text for _, value in self.read for text in texts_in(value) if self._is_loaded(text)]

    def _is_loaded(self, text: str) -> bool:
        return text in self.paths or os.path.expanduser(text) in self.paths or os.path.abspath(text) in self.paths


def with_texts_replaced(value: Any, new: Mapping[str, str]) -> Any:
    """`value` with other texts and paths in it, at any depth of plain containers."""
    if isinstance(value, str):
        return new.get(value, value)
    if isinstance(value, PurePath):
        return type(value)(new.get(str(value), value))
    if type(value) is dict:
        return {key: with_texts_replaced(inner, new) for key, inner in value.items()}
    return type(value)(with_texts_replaced(inner, new) for inner in value) if type(value) in (list, tuple) else value


def has_reader(step: Step) -> bool:
    """Whether a step loads files by another library's rules."""
    return getattr(step, "arguments", {}).get("reader") is not None


class Identifier:
    """Tells when two samples would give the same result under one head. `guarded` keys are checked for NaN."""

    def __init__(self, head: Sequence[Placed], indexers: Sequence[Placed], guarded: frozenset[Key] | None) -> None:
        self._loaders = [step for _, step, _ in head if step.preparation() is not None]
        self._readers = list(filter(has_reader, self._loaders))
        self.loads_files = bool(self._loaders)
        self.has_own_steps = any(step.fallback for _, step, _ in head)
        self._read = None if self.has_own_steps else keys_written(head)
        if self._read is not None:  # a crop may name keys that hold the user's own lists of centres
            named = (step.arguments.items() for _, step, _ in indexers)  # type: ignore[attr-defined]
            self._read |= {value for pairs in named for name, value in pairs if name.endswith("indices_key")}
        self._guarded = guarded
        self._fuses_whole_items = any(isinstance(step, Fused) and step.written_keys() is None for _, step, _ in head)
        self._copied_from = frozenset() if self.has_own_steps else _keys_before_loading(head)

    def paths(self, item: Any) -> list[str]:
        paths = [path for step in self._loaders for path in step.paths(item)]
        if self._copied_from:
            named = [value for key, value in unpacked(item)[1].items() if key in self._copied_from]
            paths += [path for path in map(os.path.expanduser, texts_in(named)) if _is_further_file(path, paths)]
        return paths

    def passed(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        """Those of a sample's values that the head cannot read."""
        read = self._read
        return {} if read is None else {k: v for k, v in values.items() if k not in read and not is_image(v)}

    def by_values(self, item: Any) -> str:
        """A digest of the values that the head can read. It does not look at the files."""
        (form, values), state = unpacked(item), Digest(of_sample=True)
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
        marks = [mark for step in self._readers for mark in revisions(step, item)]
        name, state = getattr(form, "__name__", None), Digest(of_sample=True)
        state.text(name, files, unguarded)
        state.values(read)
        if marks:
            state.text(marks)
        traits = name, unguarded, marks, *["another reader"] * len(self._readers)
        return Identity(state.hash.hexdigest(), files, passed, form, read, paths, traits)

    def by_content(self, identity: Identity, source_hash: str) -> str:
        """A digest that stays the same when the files are copied, moved or touched. `source_hash` covers their bytes.

        The user's code may read a class from a folder's name, fused or not, so with that the paths still count.
        """
        names, read = [path for path, *_ in identity.files], identity.read
        if not (self.has_own_steps or (self._fuses_whole_items and identity.form is dict)):
            # Of a listed file only the ending matters. Names within a folder may decide the order of its slices.
            listed = set(map(os.path.abspath, identity.paths))
            names = [_endings(path) if path in listed else os.path.basename(path) for path in names]
            numbers = {text: f"\0file {number}" for number, text in enumerate(identity.path_texts())}
            read = with_texts_replaced(read, numbers)
        state = Digest(of_sample=True)
        state.text(source_hash, names, [size for _, size, *_ in identity.files], identity.traits)
        state.values(read)
        return state.hash.hexdigest()


def _keys_before_loading(head: Sequence[Placed]) -> frozenset[Key]:
    """The keys of the steps that may hand a path to a later loader, as CopyItemsd does."""
    found, loaded = frozenset[Key](), frozenset[Key]()
    for _, step, _ in reversed(head):
        keys = step.written_keys() or frozenset()
        if step.preparation() is not None:
            loaded |= keys
        elif keys & (loaded | found):
            found |= keys
    return found


def _is_further_file(path: str, paths: Sequence[str]) -> bool:
    return os.path.exists(path) and os.path.abspath(path) not in map(os.path.abspath, paths)


def _endings(path: str) -> str:
    """The last two suffixes of a file's name, such as ".nii.gz"."""
    return "".join(f".{suffix}" for suffix in os.path.basename(path).lstrip(".").split(".")[1:][-2:])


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
