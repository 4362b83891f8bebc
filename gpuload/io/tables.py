"""Lists of samples in CSV, as spreadsheets and people save them."""

from __future__ import annotations

import csv
import io
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuload.core.errors import DataError
from gpuload.io.formats import is_image_path
from gpuload.io.paths import Sample, read_text, resolve

_DELIMITERS = ",;\t|"
_ROWS_SEARCHED_FOR_HEADER = 50
_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
# A leading zero marks an identifier, which stays text.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"[+-]?((0|[1-9]\d{0,17})([.,]\d+)?|\.\d+)([eE][+-]?\d{1,2})?")
_CLASS_NUMBER = re.compile(r"-?\d{1,18}([.,]00?)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_QUOTED = re.compile("[\"'\u201c\u2018](.+)[\"'\u201d\u2019]")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def samples_in_table(path: str) -> list[Sample]:
    """One sample per row, keyed by the header in lower case. Paths are resolved and numbers converted."""
    base = os.path.dirname(path)
    try:
        header, rows = _header_and_rows(read_text(path), base)
        names = _column_names(header, rows)
        lines = [row.line for row in rows]
        columns = {
            name: _column(name, [(row.cells[at : at + 1] or [""])[0] for row in rows], lines, base)
            for at, name in names.items()
        }
    except DataError as error:
        raise DataError(error.cause, path) from None
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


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
    return quoted[1] if quoted and _looks_like_a_path(quoted[1]) else cell


def _looks_like_a_path(cell: str) -> bool:
    return is_image_path(cell) or "/" in cell or "\\" in cell


def _header_and_rows(text: str, base: str) -> tuple[_Row, list[_Row]]:
    """The delimiter is the one that splits the header into most columns."""
    if "\0" in text:
        raise DataError("it holds NUL bytes, so it is not plain text. Save it again as UTF-8")
    headers = {delimiter: header for delimiter in _DELIMITERS if (header := _header(_rows(text, delimiter), base))}
    if not headers:
        raise DataError("it needs a header row, such as 'image,label', above rows that name image files")
    delimiter = max(headers, key=lambda delimiter: len(headers[delimiter].cells))
    header = headers[delimiter]
    # Tables that were joined end to end repeat the header.
    return header, [row for row in _rows(text, delimiter) if row.line > header.line and row.cells != header.cells]


def _header(rows: Iterator[_Row], base: str) -> _Row | None:
    """The row with a column named `image`, or else the row above the first path. Titles may stand above it."""
    above = None
    for row in itertools.islice(rows, _ROWS_SEARCHED_FOR_HEADER):
        if "image" in map(str.lower, row.cells):
            return row
        if any(_is_path(cell, base) for cell in row.cells):
            return above
        above = row
    return None


def _is_path(cell: str, base: str) -> bool:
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


def _column(name: str, cells: list[str], lines: list[int], base: str) -> list[Any]:
    holds_paths = name == "image" or any(map(is_image_path, cells)) or any(_is_path(cell, base) for cell in cells[:20])
    if holds_paths or name == "label":
        for cell, line in zip(cells, lines, strict=True):
            if cell.lower() in _NO_VALUE:
                raise DataError(f"line {line}: the column {name!r} has no value. Fill it in or remove the row")
    if holds_paths:
        return [_path(cell, line, base) for cell, line in zip(cells, lines, strict=True)]
    if name == "label" and all(map(_CLASS_NUMBER.fullmatch, cells)):
        return [int(re.split("[.,]", cell)[0]) for cell in cells]
    if all(map(_INTEGER.fullmatch, cells)):
        return [int(cell) for cell in cells]
    return _numbers_or_text(name, cells, lines)


def _numbers_or_text(name: str, cells: list[str], lines: list[int]) -> list[Any]:
    present = [(cell, line) for cell, line in zip(cells, lines, strict=True) if cell.lower() not in _NO_VALUE]
    numbers = [(cell, line) for cell, line in present if _DECIMAL.fullmatch(cell)]
    words = [(cell, line) for cell, line in present if not _DECIMAL.fullmatch(cell)]
    # Whole numbers among words may be identifiers (12, 13, 13b). Labels and measurements may not.
    is_quantity = name == "label" or not all(_INTEGER.fullmatch(cell) for cell, _ in numbers)
    if is_quantity and 0 < len(words) < len(numbers):
        cell, line = words[0]
        raise DataError(f"line {line}: {cell!r:.60} in the column {name!r} is not a plain number, as the others are")
    if words or not numbers:
        return cells
    with_comma = [(cell, line) for cell, line in numbers if "," in cell]
    if with_comma and all(_THOUSANDS_OR_DECIMAL.fullmatch(cell) for cell, _ in with_comma):
        cell, line = with_comma[0]
        raise DataError(
            f"line {line}: {cell!r} in the column {name!r} could be {cell.replace(',', '')} or "
            f"{cell.replace(',', '.')}. Write it as one of those"
        )
    return [math.nan if cell.lower() in _NO_VALUE else float(cell.replace(",", ".")) for cell in cells]


def _path(cell: str, line: int, base: str) -> str:
    try:
        path = resolve(cell, base)
    except DataError as error:
        raise DataError(f"line {line}: {error.cause}") from None
    # A missing file is the dataset's to report or skip. Text that is no path at all, such as a total, is not a sample.
    if not (_looks_like_a_path(cell) or os.path.exists(path)):
        raise DataError(f"line {line}: {cell!r:.60} is neither an image's file name nor a folder beside the list")
    return path
