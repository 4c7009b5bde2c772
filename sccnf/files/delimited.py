"""Delimited text as cells, and cells as numbers."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from numpy.typing import NDArray

from sccnf.errors import SccnfError

MISSING = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "<na>"})
COMMENT_MARKS = ("# ", "sep=", "```")
NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]  # a line number and its cells


@contextmanager
def reading_text(path: str | Path) -> Iterator[TextIO]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except OSError as error:
        raise SccnfError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise SccnfError(f"{path} is not UTF-8 text: save it as UTF-8 (in Excel, CSV UTF-8)") from error


def read_text(path: str | Path) -> str:
    with reading_text(path) as file:
        return file.read()


def split_lines(lines: Iterable[str], separator: str) -> Any:
    return csv.reader(map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True)


def split_rows(text: str, separator: str, place: object) -> list[Row]:
    """The rows that hold anything but a comment, Excel's `sep=` hint or a Markdown fence."""
    reader = split_lines(io.StringIO(text), separator)
    try:
        rows = [(reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise SccnfError(f"{place}, line {reader.line_num}: this is not a table: {error}") from error
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(COMMENT_MARKS)]


def has_decimal_commas(columns: Iterable[Sequence[str]], separator: str, place: object) -> bool:
    """A comma marks decimals only where it does not separate cells, and cannot be marking thousands."""
    doubtful = None
    for cell in (cell for column in (columns if separator != "," else ()) for cell in column):
        if "," in cell and NUMBER.fullmatch(cell.lstrip("<>=≤≥\N{MINUS SIGN} ")):
            if separator == ";" or not _MAYBE_THOUSANDS.fullmatch(cell):
                return True
            doubtful = doubtful or cell
    if doubtful:
        raise SccnfError(
            f"{place}: the comma in `{doubtful}` may mark decimals or thousands: "
            "write numbers with a decimal point and no grouping"
        )
    return False


def parse_numbers(cells: Sequence[str], decimal_comma: bool) -> NDArray[np.float64]:
    """NaN for a cell that is no number. Among decimal commas a point may mark thousands, so it is none."""
    if decimal_comma:
        cells = ["" if "." in cell else cell.replace(",", ".") for cell in cells]
    try:
        return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return np.fromiter(map(_number_or_nan, cells), np.float64, len(cells))


def _number_or_nan(cell: str) -> float:
    try:
        return float(cell.replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return np.nan
