"""Turns whatever a library raises about a file into a DataError that names it.

DamagedFileError is kept for a file that is surely missing, cut short or corrupt. Another reader may well take a file
that raises a plain DataError.
"""

from __future__ import annotations

import contextlib
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from isal import isal_zlib

from gpuload.core.errors import DamagedFileError, DataError, SetupError

# Data that ends early or fails a checksum raises one of these. gzip, bz2 and Pillow use OSError without an errno, and
# Pillow uses SyntaxError for a PNG.
_SIGNS_OF_DAMAGE: Any = (EOFError, OSError, SyntaxError, struct.error, zipfile.BadZipFile, zlib.error, isal_zlib.error)


@contextlib.contextmanager
def faults_of(path: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except DataError as error:
        if error.source is not None:
            raise
        raise _emptiness(path) or type(error)(error.cause, path) from error.__cause__
    except MemoryError as error:
        raise DataError("there is not enough free memory to decode it", path) from error
    except Exception as error:  # the libraries answer a damaged file with errors of every type
        raise _emptiness(path) or _translated(error, path) from error


def describe_os_error(error: OSError) -> str:
    return "no such file or folder" if isinstance(error, FileNotFoundError) else (error.strerror or str(error)).lower()


def _emptiness(path: str) -> DamagedFileError | None:
    return DamagedFileError("the file is empty", path) if os.path.isfile(path) and not os.path.getsize(path) else None


def _translated(error: Exception, path: str) -> DataError:
    if isinstance(error, OSError) and error.filename is not None:
        kind = DamagedFileError if isinstance(error, FileNotFoundError | NotADirectoryError) else DataError
        return kind(describe_os_error(error) + ("" if error.filename == path else f": {error.filename}"), path)
    said = " ".join(str(error).split())[:300] or type(error).__name__
    if isinstance(error, _SIGNS_OF_DAMAGE) and getattr(error, "errno", None) is None:
        return DamagedFileError(f"the file is damaged or truncated ({said})", path)
    return DataError(f"the file is damaged, or of a kind that gpuload does not read ({said})", path)
