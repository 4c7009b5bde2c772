"""Delimited text whose columns are not known in advance, and are mostly numbers."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sccnf.errors import SccnfError
from sccnf.files.arrays import Array

_MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"})
_NOT_FINITE = _MISSING | {"inf", "-inf"}
_SEPARATORS = "\t;|, "  # a comma or a space may well stand inside a cell, so they come last
_SAMPLE = 200  # lines from which the layout is judged
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]  # a line number and its cells


@dataclass(frozen=True)
class Sheet:
    """The cells of a table as text, column by column. ``names`` is None if it has no header."""

    path: Path
    names: tuple[str, ...] | None
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]
    separator: str

    def numbers(self, chosen: Sequence[int]) -> Array:
        """The chosen columns as finite float64 numbers, shape ``(rows, len(chosen))``."""
        commas = [cell for k in chosen for cell in self.columns[k] if "," in cell and _NUMBER.fullmatch(cell)]
        decimal_comma = bool(commas) and self.separator != ","
        if decimal_comma and self.separator != ";" and all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
            raise SccnfError(
                f"{self.path}: the comma in `{commas[0]}` may mark decimals or thousands: "
                "write numbers with a decimal point and no grouping"
            )
        return np.stack([self._parse(k, decimal_comma) for k in chosen], axis=1)

    def text(self, column: int) -> Sequence[str]:
        for row, cell in enumerate(self.columns[column]):
            if not cell:
                raise self._bad_cell(row, column, "the label is missing")
        return self.columns[column]

    def _parse(self, column: int, decimal_comma: bool) -> Array:
        values = np.empty(len(self.lines))
        for row, cell in enumerate(self.columns[column]):
            if decimal_comma and "." in cell:
                raise self._bad_cell(
                    row, column, f"`{cell}` has a point, but other numbers have decimal commas"
                )
            try:
                values[row] = float(cell.replace(",", ".") if decimal_comma else cell)
            except ValueError:
                values[row] = np.nan
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            cell = self.columns[column][bad[0]]
            if cell.lower() in _MISSING:
                raise self._bad_cell(bad[0], column, "the value is missing: fill it in or remove the row")
            hint = ": name this column with --labels, or leave it out with --columns" * (
                len(bad) == len(values)
            )
            raise self._bad_cell(bad[0], column, f"`{cell}` is not a finite number{hint}")
        return values

    def _bad_cell(self, row: int, column: int, problem: str) -> SccnfError:
        name = f"`{self.names[column]}`" if self.names else column + 1
        return SccnfError(f"{self.path}, line {self.lines[row]}, column {name}: {problem}")


def read_sheet(path: Path, expected: Sequence[str] = ()) -> Sheet:
    """Read a table past titles, comments and empty rows. A row with an ``expected`` name is the header."""
    try:
        text = path.read_text(encoding="utf-8-sig").replace("\N{MINUS SIGN}", "-")
        separator = _separator(text)
        rows = _split(text, separator)
    except UnicodeDecodeError as error:
        raise SccnfError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from error
    except csv.Error as error:
        raise SccnfError(f"{path} is not a table: {error}") from error
    if not rows:
        raise SccnfError(f"{path} is empty")
    header, rows = _find_header(rows, {name.casefold() for name in expected})
    if not rows:
        raise SccnfError(f"{path} has a header but no rows")
    width = _usual_width(rows)
    if header is not None and len(header) == width - 1 and all(len(cells) == width for _, cells in rows):
        if separator == ",":
            raise SccnfError(
                f"{path}, line {rows[0][0]}: rows have more cells than the header has names: "
                "name every column, and use decimal points"
            )
        header = ["", *header]  # R's write.table gives its row names no heading
    width = width if header is None else len(header)
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise SccnfError(f"{path}, line {line}: expected {width} cells, but found {len(cells)}")
    columns = [[cells[k] for _, cells in rows] for k in range(width)]
    # Unnamed and empty is a margin; unnamed and first is the row index that pandas and R write.
    kept = [
        k for k in range(width) if (header[k] or (k > 0 and any(columns[k])) if header else any(columns[k]))
    ]
    names = None if header is None else tuple(header[k] or f"column {k + 1}" for k in kept)
    return Sheet(path, names, [columns[k] for k in kept], [line for line, _ in rows], separator)


def _split(text: str, separator: str) -> list[Row]:
    """The rows that hold anything but a comment or Excel's `sep=` hint."""
    lines = map(str.strip, io.StringIO(text)) if separator == " " else io.StringIO(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    remarks = ("#" if separator == " " else "# ", "sep=")
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(remarks)]


def _separator(text: str) -> str:
    """The first separator that splits most lines. A single column gets a tab, which splits nothing."""
    sample = "\n".join(text.split("\n", _SAMPLE)[:_SAMPLE])
    for separator in _SEPARATORS:
        rows = _split(sample, separator)
        if rows and _usual_width(rows) > 1 and (separator != " " or any(map(_NUMBER.fullmatch, rows[-1][1]))):
            return separator
    return "\t"


def _usual_width(rows: list[Row]) -> int:
    return Counter(len(cells) for _, cells in reversed(rows[:_SAMPLE])).most_common(1)[0][0]


def _find_header(rows: list[Row], expected: set[str]) -> tuple[list[str] | None, list[Row]]:
    """The header if there is one, and the rows of data."""
    sample, width = [cells for _, cells in rows[:_SAMPLE]], _usual_width(rows)
    for k, cells in enumerate(sample):
        if expected & {cell.casefold() for cell in cells}:
            return cells, rows[k + 1 :]
    later = [cells for cells in sample[len(sample) // 2 :] if len(cells) == width]
    numeric = [
        k for k in range(width) if 2 * sum(bool(_NUMBER.fullmatch(row[k])) for row in later) > len(later)
    ]

    def is_data(cells: list[str]) -> bool:
        """Also true of a faulty row, such as `NA,2 kg`, which must be reported rather than skipped."""
        given = [cells[k] for k in numeric if k < len(cells) and cells[k]]
        looks_like = _NUMBER.match if len(given) == len(numeric) else _NUMBER.fullmatch
        return bool(given or not numeric) and all(
            looks_like(cell) or cell.lower() in _NOT_FINITE for cell in given
        )

    start = next((k for k, cells in enumerate(sample) if is_data(cells)), len(sample))
    # Above the data, a title fills few cells. Of the other rows, prefer the last that is all words.
    used = sum(any(row[k] for row in later) for k in range(width))
    full = [k for k in range(start) if sum(map(bool, sample[k])) >= max(used - 1, min(used, 2))]
    worded = [k for k in full if not any(_NUMBER.match(cell) for cell in sample[k])]
    full = full or [k for k in range(start) if len(sample[k]) >= width - 1 and k == start - 1]
    if full:
        k = worded[-1] if worded else full[0]
        return sample[k], rows[k + 1 :]
    if start < len(sample) and _is_numbering(sample[start], later):
        return sample[start], rows[start + 1 :]
    return None, rows[start:]


def _is_numbering(cells: list[str], later: list[list[str]]) -> bool:
    """Whether a row is pandas' default header, 0, 1, 2…, rather than data that happens to count up."""
    numbers = cells[1:] if cells[0] == "" else cells
    counts = numbers == [str(k) for k in range(len(numbers))]
    fractions = any(not cell.isdecimal() for row in later for cell in row)
    return counts and (cells[0] == "" or len(cells) > 3 or fractions)
