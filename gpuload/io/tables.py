"""Lists of samples from tables: a CSV, or a pandas DataFrame."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuload.core.errors import DataError
from gpuload.io.csv_files import is_path, lack_of_files, looks_like_a_path, read_csv
from gpuload.io.formats import is_image_path
from gpuload.io.paths import Sample, first_few, resolve
from gpuload.io.patterns import FIELD, filled

Groups = Mapping[str, Sequence[str]]

_NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "null"}
# A leading zero marks an identifier, which stays text.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,17})")
_DECIMAL = re.compile(r"[+-]?((0|[1-9]\d{0,17})([.,]\d+)?|\.\d+)([eE][+-]?\d{1,2})?")
_CLASS_NUMBER = re.compile(r"-?\d{1,18}([.,]00?)?")
_THOUSANDS_OR_DECIMAL = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_WHOLE_WITH_DECIMALS = re.compile(r"(\d+)[.,]0+")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d+")
_TRUTHS = {"true": "1", "false": "0"}
_MISSING_FILES_EXAMINED = 20
_LONGEST_PADDED_ID = 16


class _Table(NamedTuple):
    """`cells` are text, by column in lower case. `places` name the rows in errors, and paths start at `base`.

    A DataFrame also has `values`, whose types are kept.
    """

    cells: dict[str, list[str]]
    places: list[str]
    base: str
    values: dict[str, list[Any]] | None = None


def is_data_frame(value: object) -> bool:
    """pandas is not imported for this: a program that holds a DataFrame has done so."""
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def rows_of(frame: Any) -> list[Sample]:
    """A dict for each row of a DataFrame. An index that has a name counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if not frame.columns.is_unique:
        raise DataError(f"two columns are named {frame.columns[frame.columns.duplicated()][0]!r}", "the DataFrame")
    rows: list[Sample] = (frame.reset_index(named) if named else frame).to_dict("records")
    return rows


def samples_in_csv(path: str, patterns: dict[str, list[str]], groups: Groups) -> list[Sample]:
    """One sample per row, keyed by the header in lower case. Paths are resolved and numbers converted."""
    fields = [field.lower() for listed in patterns.values() for pattern in listed for field in FIELD.findall(pattern)]
    try:
        cells, lines = read_csv(path, {*fields, *(field.rpartition(":")[0] or field for field in fields)})
        return _samples(_Table(cells, [f"line {line}" for line in lines], os.path.dirname(path)), patterns, groups)
    except DataError as error:
        raise DataError(error.cause, path) from None


def samples_in_frame(frame: Any, patterns: dict[str, list[str]], groups: Groups) -> list[Sample]:
    """As for a CSV, except that values keep their types, and paths start at the working directory."""
    if not (rows := rows_of(frame)):
        return []
    values = {str(name).strip().lower(): [row[name] for row in rows] for name in rows[0]}
    try:
        if len(values) < len(rows[0]):
            raise DataError("the names of two columns differ only in case")
        cells = {name: list(map(_as_text, column)) for name, column in values.items()}
        return _samples(_Table(cells, [f"row {at}" for at in frame.index], os.getcwd(), values), patterns, groups)
    except DataError as error:
        raise DataError(error.cause, "the DataFrame") from None


def _as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # pandas makes floats of whole numbers when one is missing
    if isinstance(value, list | tuple | np.ndarray):
        return _as_text(value[0]) if len(value) else ""  # the first of several channels tells what they are
    return "" if value is None or value is sys.modules["pandas"].NA else str(value).strip()


def _samples(table: _Table, patterns: dict[str, list[str]], groups: Groups) -> list[Sample]:
    made: dict[str, list[Any]] = {}
    ids: dict[str, list[Any]] = {}
    for key, listed in patterns.items():
        channels = [_paths_by(table, pattern, ids) for pattern in listed]
        made[key] = channels[0] if len(channels) == 1 else list(map(list, zip(*channels, strict=True)))
    made |= {key: _vectors(table, names) for key, names in groups.items()}
    names = [name for name in table.cells if name not in made and name not in ids]
    paths = {name for name in names if _holds_paths(table, name, bool(patterns))}
    if not paths and not patterns and table.places:
        raise DataError(lack_of_files(list(table.cells)))
    own = {name: _column(table, name, name in paths) for name in names} | ids
    columns = {name: own[name] for name in table.cells if name in own} | made
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _cells_of(table: _Table, name: str) -> list[str]:
    """A column in which every row must have a value."""
    if (cells := table.cells.get(name)) is None:
        raise DataError(f"it has no column named {name!r}, only {first_few(list(table.cells), 30)}")
    for cell, place in zip(cells, table.places, strict=True):
        if cell.lower() in _NO_VALUE:
            raise DataError(f"{place}: the column {name!r} has no value. Fill it in or remove the row")
    return cells


def _paths_by(table: _Table, pattern: str, ids: dict[str, list[Any]]) -> list[str]:
    """Each row's path. The columns that it uses are added to `ids`, as text."""
    parts, fields = FIELD.split(pattern), []
    if len(parts) == 1 or "*" in pattern:
        raise DataError(f"for a table, a pattern has a column's name in braces, and no star: {pattern!r}")
    for field in parts[1::2]:
        name, spec = (field, "") if field.lower() in table.cells or ":" not in field else field.rsplit(":", 1)
        name = name.strip().lower()
        ids[name] = [_id(cell, name, place) for cell, place in zip(_cells_of(table, name), table.places, strict=True)]
        fields.append([_formatted(cell, spec, place) for cell, place in zip(ids[name], table.places, strict=True)])
    paths, examined = [], 0
    for place, *values in zip(table.places, *fields, strict=True):
        paths.append(path := resolve(filled(parts, values), table.base))
        if examined < _MISSING_FILES_EXAMINED and any(map(str.isdecimal, values)) and not os.path.exists(path):
            _refuse_lost_zeros(parts, values, table.base, place)
            examined += 1
    numbered = [any(map(str.isdecimal, "".join(values))) for values in zip(*fields, strict=True)]
    if numbered[1:] and all(numbered[:-1]) and not numbered[-1] and not os.path.exists(paths[-1]):
        raise DataError(f"{table.places[-1]}: {fields[0][-1]!r:.60} is no id like the others. Remove a row of totals")
    return paths


def _id(cell: str, name: str, place: str) -> str:
    if _ROUNDED.fullmatch(cell):
        raise DataError(
            f"{place}: {cell!r} in the column {name!r} is a long id that a spreadsheet has rounded. "
            "Export the table again, with that column as text"
        )
    return whole[1] if (whole := _WHOLE_WITH_DECIMALS.fullmatch(cell)) else cell


def _formatted(cell: str, spec: str, place: str) -> str:
    try:
        return format(int(cell), spec) if spec else cell
    except ValueError:
        raise DataError(f"{place}: {cell!r:.60} cannot be written as a whole number with the format {spec!r}") from None


def _refuse_lost_zeros(parts: list[str], values: list[str], base: str, place: str) -> None:
    """A spreadsheet saves the id 0042 as 42, and the files would then be reported missing with no cause."""
    for field, value in zip(parts[1::2], values, strict=True):
        for width in range(len(value) + 1, _LONGEST_PADDED_ID + 1) if value.isdecimal() else ():
            padded = [other.zfill(width) if other == value else other for other in values]
            if os.path.exists(path := resolve(filled(parts, padded), base)):
                raise DataError(
                    f"{place}: the id {value} has lost the leading zeros that {os.path.relpath(path, base)} has, as "
                    f"happens in a spreadsheet. Write {{{field.partition(':')[0]}:0{width}}} in the pattern"
                )


def _vectors(table: _Table, names: Sequence[str]) -> list[Any]:
    if isinstance(names, str) or not len(names):
        raise TypeError(f'col_groups must map keys to lists of columns, as in {{"label": ["a", "b"]}}, got {names!r}')
    columns = []
    for name in (str(name).strip().lower() for name in names):
        cells = [_TRUTHS.get(cell.lower(), cell) for cell in _cells_of(table, name)]
        for cell, place in zip(cells, table.places, strict=True):
            if not _DECIMAL.fullmatch(cell):
                raise DataError(f"{place}: {cell!r:.60} in the column {name!r} is not a plain number")
        columns.append(_numbers_or_text(name, cells, table.places))
    return list(np.ascontiguousarray(np.array(columns, np.float32).T))


def _holds_paths(table: _Table, name: str, has_patterns: bool) -> bool:
    cells = table.cells[name]
    if any(map(is_image_path, cells)) or any(is_path(cell, table.base) for cell in cells[:20]):
        return True
    return name == "image" and not has_patterns


def _column(table: _Table, name: str, holds_paths: bool) -> list[Any]:
    cells = _cells_of(table, name) if holds_paths or name == "label" else table.cells[name]
    if holds_paths:
        given = cells if table.values is None else table.values[name]
        return [_path(value, name, place, table.base) for value, place in zip(given, table.places, strict=True)]
    if table.values is not None:
        return table.values[name]
    if name == "label" and all(map(_CLASS_NUMBER.fullmatch, cells)):
        return [int(re.split("[.,]", cell)[0]) for cell in cells]
    if all(map(_INTEGER.fullmatch, cells)):
        return [int(cell) for cell in cells]
    return _numbers_or_text(name, cells, table.places)


def _numbers_or_text(name: str, cells: list[str], places: list[str]) -> list[Any]:
    present = [(cell, place) for cell, place in zip(cells, places, strict=True) if cell.lower() not in _NO_VALUE]
    numbers = [(cell, place) for cell, place in present if _DECIMAL.fullmatch(cell)]
    words = [(cell, place) for cell, place in present if not _DECIMAL.fullmatch(cell)]
    # Whole numbers among words may be identifiers (12, 13, 13b). Labels and measurements may not.
    is_quantity = name == "label" or not all(_INTEGER.fullmatch(cell) for cell, _ in numbers)
    if is_quantity and 0 < len(words) < len(numbers):
        cell, place = words[0]
        raise DataError(f"{place}: {cell!r:.60} in the column {name!r} is not a plain number, as the others are")
    if words or not numbers:
        return cells
    with_comma = [(cell, place) for cell, place in numbers if "," in cell]
    if with_comma and all(_THOUSANDS_OR_DECIMAL.fullmatch(cell) for cell, _ in with_comma):
        cell, place = with_comma[0]
        raise DataError(
            f"{place}: {cell!r} in the column {name!r} could be {cell.replace(',', '')} or "
            f"{cell.replace(',', '.')}. Write it as one of those"
        )
    return [math.nan if cell.lower() in _NO_VALUE else float(cell.replace(",", ".")) for cell in cells]


def _path(value: Any, name: str, place: str, base: str) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_path(channel, name, place, base) for channel in value]
    cell = _as_text(value) if type(value) is not str else value
    try:
        path = resolve(cell, base)
    except DataError as error:
        raise DataError(f"{place}: {error.cause}") from None
    # A missing file is the dataset's to report or skip. Text that is no path at all, such as a total, is not a sample.
    if not (looks_like_a_path(cell) or os.path.exists(path)):
        raise DataError(
            f"{place}: {cell!r:.60} is neither an image's file name nor a folder beside the list. If the column holds "
            f'ids, say where the files are, as in paths={{"{name}": "images/{{{name}}}.png"}}'
        )
    return path
