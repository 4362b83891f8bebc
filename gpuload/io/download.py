"""Downloads and unpacks that can be cut off at any moment: a final name only ever holds a finished thing."""

from __future__ import annotations

import hashlib
import shutil
import tarfile
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, cast

from gpuload.core.errors import DataError

_CHUNK_BYTES = 1 << 16
_SILENCE_SECONDS = 60
_LOCK_SECONDS = 24 * 3600  # the holder may be fetching 30 GB over a slow line
_FRUITLESS_ATTEMPTS = 3
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_PAUSES = (2, 4, 8, 16, 32)  # seconds before each new try, where a busy server does not say how long to wait
_LONGEST_PAUSE = 300
_UNPACKED_MARK = ".gpuload-unpacked"


def download(url: str, target: Path, md5: str, progress: bool = True) -> None:
    """Make `target` the file at `url`, with this MD5, and fetch only the bytes that are not there yet."""
    if target.is_file() and _md5(target) == md5:
        return
    with _sole_writer(target):
        partial = _beside(target, "part")
        if target.is_file():
            if _md5(target) == md5:  # another process finished while this one waited
                return
            target.replace(partial)  # other tools leave a cut-off download under its final name
        resumed = partial.exists()
        _fetch_the_rest(url, partial, progress)
        found = _md5(partial)
        if found != md5 and resumed:  # the bytes that were there may be the bad ones
            partial.unlink()
            _fetch_the_rest(url, partial, progress)
            found = _md5(partial)
        if found != md5:
            partial.unlink()
            raise DataError(f"the download from {url} has the MD5 {found}, not {md5}, so it was deleted", target)
        partial.replace(target)


def download_and_unpack(url: str, archive: Path, md5: str, folder: Path, progress: bool = True) -> None:
    """Make `folder` the top-level folder of that name in the tar at `url`, which is kept as `archive`."""
    # A folder with no archive beside it was put there by the user; with one, another tool may have stopped halfway.
    if (folder / _UNPACKED_MARK).exists() or (folder.is_dir() and not archive.exists()):
        return
    download(url, archive, md5, progress)
    with _sole_writer(folder):
        if not (folder / _UNPACKED_MARK).exists():
            _unpack(archive, folder, progress)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


@contextmanager
def _sole_writer(path: Path) -> Iterator[None]:
    """Ranks that start together take turns. The system frees the lock of a process that dies."""
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(_beside(path, "lock"), timeout=_LOCK_SECONDS):
            yield
    except OSError as error:
        raise DataError(f"cannot be written: {error}", path) from error


def _fetch_the_rest(url: str, partial: Path, progress: bool) -> None:
    """Reconnect for as long as the file keeps growing: archives of 30 GB rarely arrive over one connection."""
    import requests

    partial.touch()
    furthest, fruitless, pauses = partial.stat().st_size, 0, list(_PAUSES)
    while True:
        try:
            return _append_response(url, partial, progress)
        except requests.RequestException as error:
            size = partial.stat().st_size
            if pauses and error.response is not None and error.response.status_code in _BUSY:
                time.sleep(_pause(error.response.headers.get("Retry-After"), pauses.pop(0)))
                continue
            fruitless += 1
            if size > furthest:
                furthest, fruitless, pauses = size, 0, list(_PAUSES)
            if fruitless == _FRUITLESS_ATTEMPTS or isinstance(error, requests.HTTPError):
                raise DataError(
                    f"the download stopped after {size} bytes; a new try resumes it: {error}", url
                ) from error


def _pause(retry_after: str | None, usual: float) -> float:
    """The seconds that a busy server asks for, as a number or a date, or else `usual`."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return min(Retry().parse_retry_after(retry_after or ""), _LONGEST_PAUSE)
    except InvalidHeader:
        return usual


def _append_response(url: str, partial: Path, progress: bool) -> None:
    import requests
    from tqdm import tqdm

    start = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=_SILENCE_SECONDS) as response:
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # nothing is left to send, and the MD5 decides
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        length = response.headers.get("Content-Length", "")
        total = start + int(length) if length.isdecimal() else None
        with (
            partial.open("ab" if start else "wb") as file,
            tqdm(
                desc="Downloading", initial=start, total=total, unit="B", unit_scale=True, disable=not progress
            ) as bar,
        ):
            for chunk in response.iter_content(_CHUNK_BYTES):
                bar.update(file.write(chunk))


def _unpack(archive: Path, folder: Path, progress: bool) -> None:
    staging = _beside(folder, "unpacking")
    shutil.rmtree(staging, ignore_errors=True)  # what a killed unpack left
    try:
        _extract_missing(archive, folder, staging, progress)
        if folder.exists():
            _complete(folder, staging)
        else:
            staging.rename(folder)
        (folder / _UNPACKED_MARK).touch()
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _extract_missing(archive: Path, folder: Path, staging: Path, progress: bool) -> None:
    """Write under `staging` each file of the archive that `folder` lacks, or holds fewer bytes of."""
    from tqdm import tqdm

    has_folder = False
    try:
        with (
            tarfile.open(archive) as tar,
            tqdm(desc="Unpacking", unit="B", unit_scale=True, disable=not progress) as bar,
        ):
            for member in tar:
                parts = _checked_parts(member, archive)
                if not member.isfile() or parts[0] != folder.name or any(part.startswith(".") for part in parts):
                    continue
                has_folder = True
                present, staged = folder.joinpath(*parts[1:]), staging.joinpath(*parts[1:])
                if not present.exists() or present.stat().st_size < member.size:
                    # Only bytes are taken, no owner, mode or link, so no Python version's tar filter matters.
                    staged.parent.mkdir(parents=True, exist_ok=True)
                    with cast(IO[bytes], tar.extractfile(member)) as source, staged.open("wb") as file:
                        shutil.copyfileobj(source, file)
                bar.update(member.size)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise DataError(f"is not a whole tar archive: {error}", archive) from error
    if not has_folder:
        raise DataError(f"holds no folder named {folder.name!r}", archive)


def _checked_parts(member: tarfile.TarInfo, archive: Path) -> tuple[str, ...]:
    as_windows = PureWindowsPath(member.name)  # splits at both slashes and knows drives, so it is the stricter reading
    if as_windows.anchor or ".." in as_windows.parts:
        raise DataError(f"the member {member.name!r} would land outside the folder", archive)
    if not (member.isfile() or member.isdir()):
        raise DataError(f"the member {member.name!r} is a link or a device, not a file", archive)
    return PurePosixPath(member.name).parts or (".",)


def _complete(folder: Path, staging: Path) -> None:
    """Add missing files and finish cut-off ones. A file that the user edited is neither, and stays."""
    for staged in [path for path in staging.rglob("*") if path.is_file()]:
        present = folder / staged.relative_to(staging)
        if not present.exists() or _starts_with(staged, present.read_bytes()):
            present.parent.mkdir(parents=True, exist_ok=True)
            staged.replace(present)


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start
