"""Turns whatever a library raises about a file into a DataError that names it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from gpuload.core.errors import DataError, SetupError


@contextlib.contextmanager
def faults_of(path: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except DataError as error:
        if error.source is not None:
            raise
        raise DataError("the file is empty" if _is_empty(path) else error.cause, path) from error.__cause__
    except MemoryError as error:
        raise DataError("there is not enough free memory to decode it", path) from error
    except Exception as error:  # the libraries answer a damaged file with errors of every type
        raise DataError(_cause(error, path), path) from error


def describe_os_error(error: OSError) -> str:
    return "no such file or folder" if isinstance(error, FileNotFoundError) else (error.strerror or str(error)).lower()


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == 0


def _cause(error: Exception, path: str) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return describe_os_error(error) + ("" if error.filename == path else f": {error.filename}")
    if _is_empty(path):
        return "the file is empty"
    return f"the file is damaged or truncated ({' '.join(str(error).split())[:300] or type(error).__name__})"
