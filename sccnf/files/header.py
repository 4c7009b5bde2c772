"""Finding a table's header, and the separator of delimited text."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from sccnf.errors import SccnfError
from sccnf.files.cells import MISSING, NUMBER, VALUE
from sccnf.files.headings import names_among
from sccnf.files.rows import Row, is_comment
from sccnf.files.table import Schema

HEADER_WITHIN = 100  # rows
_SEPARATORS = "\t;|, "  # a comma or a space may well stand inside a cell, so they come last
_NOT_FINITE = MISSING | {"-", "?", "inf", "-inf"}


@dataclass(frozen=True)
class Header:
    """The data follow ``line``. A table that ``is_named`` has its ``headings`` there; any other has V1, V2, ..."""

    line: int
    headings: list[str]
    separator: str = ","
    is_named: bool = True


def default_names(columns: int) -> list[str]:
    """Return V1, V2 and so on, as R names the columns of a table that has no header."""
    return [f"V{k + 1}" for k in range(columns)]


def split_lines(lines: Iterable[str], separator: str, start: int = 0) -> Iterator[Row]:
    """Split lines into stripped cells. A row has the number of its last line, counted on from ``start``."""
    if separator == " ":
        lines = (line.strip().replace("\t", " ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if separator == " " and cells[:1] in (["#"], ["##"], ["###"]):
            cells[0] += " "  # as at the start of any other comment
        yield start + reader.line_num, cells


def sniff(lines: Sequence[str], schema: Schema, place: str, bare_row_names: bool = False) -> Header:
    """Return the header and the separator of delimited text, given its first lines.

    They are the row and the character that yield the most of the schema's names. If none is found, the separator
    is the first that splits most lines, and the header is the row of words above the numbers.
    R gives its row names no heading. They are recognised in quotes, and without them under ``bare_row_names``.
    """
    splits: dict[str, list[Row]] = {}
    for separator in _SEPARATORS:
        with suppress(csv.Error):  # under a wrong separator, a long line is one enormous cell
            splits[separator] = [row for row in split_lines(lines, separator) if any(row[1])]
    if " " in splits:  # a line with a tab is not parted by spaces, if it is the header
        spaced = [(line, cells) for line, cells in splits[" "] if "\t" not in lines[line - 1].strip()]
        splits[" "] = splits[" "] if spaced[:1] == splits[" "][:1] else spaced
    header = header_by_names(splits, schema, place)
    if header is None:
        if not splits or any("\0" in line for line in lines):
            raise SccnfError(f"{place} is not a table of text: give CSV (in UTF-8), TSV, Parquet, xlsx, JSON or npz")
        separator = next((mark for mark, rows in splits.items() if _splits_most(rows, mark)), ",")
        header = replace(header_by_shape(splits.get(separator, []), place), separator=separator)
    below = [row for row in splits[header.separator] if row[0] > header.line]
    if header.is_named and {len(cells) for _, cells in below} == {len(header.headings) + 1}:
        is_quoted = all(lines[line - 1][0] == '"' for line in (header.line, *dict(below)))
        is_quoted = is_quoted and all(cells[0].isdecimal() for _, cells in below)
        if is_quoted or (bare_row_names and header.separator != "," and all(cells[-1] for _, cells in below)):
            return replace(header, headings=["", *header.headings])
    return header


def header_by_names(splits: dict[str, list[Row]], schema: Schema, place: str) -> Header | None:
    """Return the row with the most of the schema's names, under any separator. It may be marked as a comment."""
    needed = {name.casefold() for name in schema.data_names}

    def merit(cells: list[str], is_plain: bool = True) -> tuple[int, bool, int, int]:
        names = names_among(cells, schema)
        return len(needed.intersection(names)), is_plain and bool(names), len(set(names)), len(names)

    best, header = merit([]), None
    for separator in sorted(splits, key=lambda mark: mark != ","):
        for line, cells in splits[separator]:
            is_marked = cells[0].startswith("#")
            spellings = [_unmarked(cells, separator), cells] if is_marked else [cells]
            for headings in map(_rejoin_indices, spellings):
                own = merit(headings, not is_marked)
                if own > best:
                    best, header = own, Header(line, headings, separator)
    if header is None:
        return None
    above = [row for row in splits[header.separator] if row[0] < header.line and not is_comment(row[1])]
    for (line, cells), (_, values) in pairwise(above):
        if len(values) == len(cells) and merit(cells)[0] == best[0] > 0 and NUMBER.fullmatch(values[-1]):
            raise SccnfError(f"{place} has two headers, on lines {line} and {header.line}: give each table a file")
    return header


def header_by_shape(rows: Sequence[Row], place: str) -> Header:
    """Return the last full row of words above the numbers, or numbered headings if there is none."""
    rows = [row for row in rows if any(row[1]) and not is_comment(row[1]) and row[1] != ["#"]]
    if not rows:
        raise SccnfError(f"{place} is empty")
    width = _usual_width(rows)
    later = [cells for _, cells in rows[len(rows) // 2 :] if len(cells) == width]
    numeric = [k for k in range(width) if 2 * sum(bool(NUMBER.fullmatch(cells[k])) for cells in later) > len(later)]

    def is_data(cells: list[str]) -> bool:
        """Also true of a faulty row, such as `NA,2 kg`, which must be reported rather than skipped."""
        given = [cells[k] for k in numeric if k < len(cells) and cells[k]]
        looks_like = VALUE.match if len(given) == len(numeric) else NUMBER.fullmatch
        return bool(given or not numeric) and all(looks_like(cell) or cell.lower() in _NOT_FINITE for cell in given)

    start = next((k for k, (_, cells) in enumerate(rows) if is_data(cells)), len(rows) - 1)
    used = sum(any(cells[k] for cells in later) for k in range(width))
    full = [row for row in rows[:start] if sum(map(bool, row[1])) >= max(used - 1, min(used, 2))]  # unlike a title
    worded = [row for row in full if not any(map(NUMBER.match, row[1]))]
    nearest = [row for row in rows[:start][-1:] if len(row[1]) >= width - 1]
    if candidates := worded[-1:] or full or nearest:
        return Header(*candidates[0])
    return Header(rows[start][0] - 1, default_names(width), is_named=False)


def _splits_most(rows: Sequence[Row], separator: str) -> bool:
    rows = [row for row in rows if not is_comment(row[1])]
    return bool(rows) and _usual_width(rows) > 1 and (separator != " " or any(map(NUMBER.fullmatch, rows[-1][1])))


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(cells) for _, cells in reversed(rows)).most_common(1)[0][0]


def _unmarked(cells: list[str], separator: str) -> list[str]:
    """NumPy writes `# ` before its header, and others `###`. Between spaces that may be a cell of its own."""
    first = cells[0].lstrip("# ").strip('"')
    return cells[1:] if separator == " " and not first else [first, *cells[1:]]


def _rejoin_indices(header: list[str]) -> list[str]:
    """People type `y[0,1]` without the quotes that its comma needs."""
    joined: list[str] = []
    for cell in header:
        if joined and joined[-1].count("[") > joined[-1].count("]") and cell.rstrip("]").isdecimal():
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined
