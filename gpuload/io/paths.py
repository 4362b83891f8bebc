"""Listing folders, and resolving the paths written in a list of samples."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from gpuload.core.errors import DamagedFileError, DataError

FilePath = str | os.PathLike[str]
Sample = dict[str, Any]

_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


def visible_entries(folder: str) -> list[os.DirEntry[str]]:
    """A folder's entries sorted by name, without what operating systems leave behind (`._scan.nii.gz`)."""
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _CLUTTER]
    return sorted(visible, key=lambda entry: entry.name)


def files_under(folder: str) -> list[str]:
    """The visible files of a folder and of its subfolders."""
    found: list[str] = []
    for entry in visible_entries(folder):
        if entry.is_dir(follow_symlinks=False):
            found += files_under(entry.path)
        elif not entry.is_dir():
            found.append(entry.path)
    return found


def resolve(written: str, base: str) -> str:
    """The full path of a file that a list names, relative to `base` and with either kind of slash."""
    written = written.strip()
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", written):
        raise DataError(
            f"{written} is a path on a Windows drive ({PureWindowsPath(written).drive}), which this machine lacks. "
            "Write paths relative to the list's folder"
        )
    return os.path.normpath(os.path.join(base, os.path.expanduser(written.replace("\\", "/"))))


def read_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            return file.read()
    except UnicodeDecodeError as error:
        raise DataError(f"it is not UTF-8 text (see byte {error.start:,}). Save it again as UTF-8", path) from None


def first_few(names: Sequence[object], count: int = 5) -> str:
    shown = ", ".join(map(str, names[:count]))
    return shown if len(names) <= count else f"{shown} and {len(names) - count} more"


def data_file_beside(header_path: str, name: str) -> str:
    """The file of voxels that a detached header names."""
    if name.upper().split()[:1] == ["LIST"] or re.search(r"%\d*d\S*(\s+-?\d+){3}", name):
        raise DataError("its voxels are spread over several data files. Save it again as a single file")
    if not os.path.isfile(path := resolve(name, os.path.dirname(header_path))):
        raise DamagedFileError(f"its data file {name} is missing")
    return path
