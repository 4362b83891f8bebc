"""The cells of a CSV, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpuload.core.errors import DataError
from gpuload.io.formats import is_image_path
from gpuload.io.paths import first_few, read_text

_DELIMITERS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50
_QUOTED = re.compile("[\"'\u201c\u2018](.+)[\"'\u201d\u2019]")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_csv(path: str, wanted: set[str]) -> tuple[dict[str, list[str]], list[int]]:
    """The cells by column, named in lower case, and each row's line. `wanted` are columns that the header has."""
    header, rows = _header_and_rows(read_text(path), os.path.dirname(path), wanted)
    names = _column_names(header, rows)
    columns = {name: [(row.cells[at : at + 1] or [""])[0] for row in rows] for at, name in names.items()}
    return columns, [row.line for row in rows]


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    table = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in table:
            if any(cells := [_unquoted(cell.strip()) for cell in cells]):
                yield _Row(table.line_num, cells)
    except csv.Error as error:
        raise DataError(f"line {table.line_num}: {error}. Look for an unclosed quote above it") from None


def _unquoted(cell: str) -> str:
    """File managers copy a path with quotes around it, which a spreadsheet then saves as part of the value."""
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1] if quoted and looks_like_a_path(quoted[1]) else cell


def looks_like_a_path(cell: str) -> bool:
    return is_image_path(cell) or "/" in cell or "\\" in cell


def _header_and_rows(text: str, base: str, wanted: set[str]) -> tuple[_Row, list[_Row]]:
    """The delimiter is the one that splits the header into most columns."""
    if "\0" in text:
        raise DataError("it holds NUL bytes, so it is not plain text. Save it again as UTF-8")
    headers = {d: header for d in _DELIMITERS if (header := _header(_rows(text, d), base, wanted))}
    if not headers:
        raise DataError(_why_no_header(text, base, wanted))
    delimiter = max(headers, key=lambda delimiter: len(headers[delimiter].cells))
    header = headers[delimiter]
    # Tables that were joined end to end repeat the header.
    return header, [row for row in _rows(text, delimiter) if row.line > header.line and row.cells != header.cells]


def _why_no_header(text: str, base: str, wanted: set[str]) -> str:
    rows = [row for d in _DELIMITERS for row in itertools.islice(_rows(text, d), _ROWS_SEARCHED_FOR_HEADER)]
    names = max((list(filter(None, row.cells)) for row in rows), key=len, default=[])
    if not names or any(is_path(cell, base) for cell in names):
        return "it needs a header row, such as 'image,label', above rows that name image files"
    if wanted:
        return f"it has no column named {first_few(sorted(wanted))}. Its header seems to be {first_few(names, 30)}"
    return lack_of_files(names)


def lack_of_files(columns: list[str]) -> str:
    return (
        f"none of its columns ({first_few(columns, 30)}) names image files. If one holds ids, say where the files "
        f'are, as in paths={{"image": "images/{{{columns[0]}}}.dcm"}}'
    )


def _header(rows: Iterator[_Row], base: str, wanted: set[str]) -> _Row | None:
    """The row that has the `wanted` columns. Titles may stand above it.

    If none are wanted, it is the row with a column named `image`, or else the row above the first path.
    """
    above = None
    for row in itertools.islice(rows, _ROWS_SEARCHED_FOR_HEADER):
        if (wanted or {"image"}).intersection(map(str.lower, row.cells)):
            return row
        if not wanted and any(is_path(cell, base) for cell in row.cells):
            return above
        above = row
    return None


def is_path(cell: str, base: str) -> bool:
    # A DICOM folder has no suffix. Without the slash, a class named like a folder would pass for one.
    relative = cell.replace("\\", "/")
    return is_image_path(cell) or ("/" in relative.strip("/") and os.path.exists(os.path.join(base, relative)))


def _column_names(header: _Row, rows: list[_Row]) -> dict[int, str]:
    names = {at: name.lower() for at, name in enumerate(header.cells) if name}
    for name in names.values():
        if list(names.values()).count(name) > 1:
            raise DataError(f"line {header.line}: two columns are named {name!r}")
    for row in rows:
        # An unnamed first column is the row index that pandas writes.
        if stray := [cell for at, cell in enumerate(row.cells) if cell and at > 0 and at not in names]:
            raise DataError(
                f"line {row.line}: {stray[0]!r:.60} is in a column with no name. "
                "Name the column, or put quotes around values that hold the delimiter"
            )
        if any("\n" in cell and is_image_path(line) for cell in row.cells for line in re.split(r"[\r\n,;]", cell)):
            raise DataError(f"line {row.line}: a value spans several rows. Look for an unclosed quote above it")
    return names
