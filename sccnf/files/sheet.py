"""Delimited text whose columns are not known in advance, and are mostly numbers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sccnf.errors import SccnfError
from sccnf.files.arrays import Array
from sccnf.files.delimited import MISSING, NUMBER, Row, has_decimal_commas, parse_numbers, read_text, split_rows

_NOT_FINITE = MISSING | {"-", "?", "inf", "-inf"}
_SEPARATORS = "\t;|, "  # a comma or a space may well stand inside a cell, so they come last
_SAMPLE = 200  # lines from which the layout is judged


@dataclass(frozen=True)
class Sheet:
    """The cells of a table as text, column by column. ``names`` is None if it has no header."""

    path: Path
    names: tuple[str, ...] | None
    columns: Sequence[Sequence[str]]
    lines: Sequence[int]
    separator: str

    @property
    def headings(self) -> tuple[str, ...]:
        """The names, or without a header V1, V2 and so on, as in R."""
        return self.names or default_names(len(self.columns))

    def numbers(self, chosen: Sequence[int]) -> Array:
        """The chosen columns as finite float64 numbers, shape ``(rows, len(chosen))``."""
        decimal_comma = has_decimal_commas((self.columns[k] for k in chosen), self.separator, self.path)
        values = np.stack([self._parse(k, decimal_comma) for k in chosen], axis=1)
        if self.names is None and _may_be_headings(values[0], values[1:]):
            raise SccnfError(
                f"{self.path}, line {self.lines[0]} may be data or a header, such as years or wavelengths: "
                "give the table a header whose names start with a letter"
            )
        return values

    def text(self, column: int) -> Sequence[str]:
        for row, cell in enumerate(self.columns[column]):
            if not cell:
                raise self._bad_cell(row, column, "the label is missing")
        return self.columns[column]

    def _parse(self, column: int, decimal_comma: bool) -> Array:
        values = parse_numbers(self.columns[column], decimal_comma)
        bad = np.flatnonzero(~np.isfinite(values))
        if not len(bad):
            return values
        cell = self.columns[column][bad[0]]
        problem = f"`{cell[:40]}` is not a finite number"
        if cell.lower() in MISSING:
            problem = "the value is missing: fill it in or remove the row"
        elif decimal_comma and "." in cell:
            problem = f"`{cell}` has a point, but other numbers have decimal commas"
        elif len(bad) == len(values):
            problem += ": name this column with --labels, or leave it out with --columns"
        raise self._bad_cell(bad[0], column, problem)

    def _bad_cell(self, row: int, column: int, problem: str) -> SccnfError:
        return SccnfError(f"{self.path}, line {self.lines[row]}, column `{self.headings[column]}`: {problem}")


def default_names(columns: int) -> tuple[str, ...]:
    return tuple(f"V{k + 1}" for k in range(columns))


def read_sheet(path: Path, expected: Sequence[str] = ()) -> Sheet:
    """Read a table past titles, comments and empty rows. A row with an ``expected`` name is the header."""
    text = read_text(path).replace("\N{MINUS SIGN}", "-")
    separator = _separator(text, path)
    rows = _split(text, separator, path)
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
    kept = [k for k in range(width) if (header[k] or (k > 0 and any(columns[k])) if header else any(columns[k]))]
    names = None if header is None else tuple(header[k] or f"V{k + 1}" for k in kept)
    return Sheet(path, names, [columns[k] for k in kept], [line for line, _ in rows], separator)


def _split(text: str, separator: str, path: Path) -> list[Row]:
    """Split at spaces, a comment such as NumPy's header starts with a cell of its own."""
    return [row for row in split_rows(text, separator, path) if separator != " " or row[1][0][:1] != "#"]


def _separator(text: str, path: Path) -> str:
    """The first separator that splits most lines. A single column gets a tab, which splits nothing."""
    sample = "\n".join(text.split("\n", _SAMPLE)[:_SAMPLE])
    for separator in _SEPARATORS:
        rows = _split(sample, separator, path)
        if rows and _usual_width(rows) > 1 and (separator != " " or any(map(NUMBER.fullmatch, rows[-1][1]))):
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
    numeric = [k for k in range(width) if 2 * sum(bool(NUMBER.fullmatch(row[k])) for row in later) > len(later)]

    def is_data(cells: list[str]) -> bool:
        """Also true of a faulty row, such as `NA,2 kg`, which must be reported rather than skipped."""
        given = [cells[k] for k in numeric if k < len(cells) and cells[k]]
        looks_like = NUMBER.match if len(given) == len(numeric) else NUMBER.fullmatch
        return bool(given or not numeric) and all(looks_like(cell) or cell.lower() in _NOT_FINITE for cell in given)

    start = next((k for k, cells in enumerate(sample) if is_data(cells)), len(sample))
    # Above the data, a title fills few cells. Of the other rows, prefer the last that is all words.
    used = sum(any(row[k] for row in later) for k in range(width))
    full = [k for k in range(start) if sum(map(bool, sample[k])) >= max(used - 1, min(used, 2))]
    worded = [k for k in full if not any(NUMBER.match(cell) for cell in sample[k])]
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


def _may_be_headings(first: Array, rest: Array) -> bool:
    """Whether a first row rises and is unlike all the rest: far from them, or alone in being whole."""
    if len(first) < 2 or len(rest) < 10 or (np.diff(first) <= 0).any():
        return False
    far = np.abs(first - rest.mean(0)) > 2 * np.ptp(rest, axis=0)
    return bool(far.all() or ((first % 1 == 0).all() and (rest % 1).any(1).all()))
