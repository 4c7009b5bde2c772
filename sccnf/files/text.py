"""CSV, TSV and their kin as rows. The model's names settle the header and the separator."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sccnf.errors import SccnfError
from sccnf.files.arrow import text_scalar, to_numpy
from sccnf.files.delimited import COMMENT_MARKS, Row, reading_text, split_lines, split_rows
from sccnf.files.rows import HEADER_WITHIN, Body, Rows, as_batch, header_merit
from sccnf.files.table import Schema

_SEPARATORS = ",;\t| "
_CHARACTERS_AT_ONCE = 2**20
_AFTER_THE_END = "\0\n"  # only an open quote makes this part of a row


def text_rows(path: Path, schema: Schema) -> Rows:
    header_line, header, separator = _find_header(path, schema)
    where = "line {}".format

    def batches(chosen: Sequence[int]) -> Iterator[pa.Table]:
        body, line = Body(str(path), header, schema, where), header_line
        with reading_text(path) as file:
            for _ in range(header_line):
                file.readline()
            while text := file.read(_CHARACTERS_AT_ONCE) + file.readline():
                text = text.removesuffix("\n") + "\n"
                if (cells := _regular_cells(text, header, separator, chosen)) is not None:
                    body.check_no_gap()
                    lines = np.arange(len(cells[chosen[0]])) + line + 1
                    line += len(lines)
                    yield as_batch(cells, lines)
                else:
                    rows = list(_any_rows(text, file, separator, path, line))
                    line = rows[-1][0]
                    yield body.batch((row for row in rows if _counts(row[1], header)), chosen)

    return Rows(str(path), header, batches, where, separator)


def _find_header(path: Path, schema: Schema) -> tuple[int, list[str], str]:
    """The header is the row, and the separator the character, that yields the most of the model's names."""
    with reading_text(path) as file:
        sample = "".join(islice(file, HEADER_WITHIN))
    rows, refusal = [], SccnfError(f"{path} is empty")
    for separator in _SEPARATORS:
        try:
            rows += [(line, _rejoin_indices(cells), separator) for line, cells in split_rows(sample, separator, path)]
        except SccnfError as error:  # under a wrong separator, a long line is one enormous cell
            refusal = error
    if not rows:
        raise refusal

    def merit(row: tuple[int, list[str], str]) -> tuple[int, int, bool, int]:
        _, cells, separator = row
        words = sum(cell[:1].isalpha() for cell in cells)
        names, count = header_merit(cells, schema)
        return names, count, separator != " ", 0 if names else words

    return max(rows, key=merit)


def _rejoin_indices(header: list[str]) -> list[str]:
    """People type `y[0,1]` without the quotes that its comma needs."""
    joined: list[str] = []
    for cell in header:
        if joined and joined[-1].count("[") > joined[-1].count("]") and cell.rstrip("]").isdecimal():
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def _regular_cells(text: str, header: list[str], separator: str, chosen: Sequence[int]) -> dict[int, pa.Array] | None:
    """The fast way, for text in which every line is one full row of data. For any other, None."""
    if separator == " " or text[0] == "\ufeff" or ('"' in text and ' "' in text):
        return None
    names, data = list(map(str, range(len(header)))), (text + "\n").encode()  # an open quote swallows the last line
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                include_columns=[names[k] for k in chosen],
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")):
        return None
    cells = {k: table[names[k]].combine_chunks()[:-1] for k in chosen}
    return cells if _are_all_data(cells, header) else None


def _are_all_data(cells: dict[int, pa.Array], header: list[str]) -> bool:
    """Whether no row may be a comment, the header again, or empty. The first column is always among the cells."""
    trimmed = cache(lambda k: pc.utf8_trim_whitespace(cells[k]))
    named = next((k for k in cells if header[k]), 0)
    suspects = [pc.starts_with(trimmed(0), mark) for mark in COMMENT_MARKS]
    if any(pc.any(x).as_py() for x in (*suspects, pc.equal(trimmed(named), text_scalar(header[named])))):
        return False
    is_empty = np.ones(len(cells[0]), bool)
    for k in cells:
        is_empty &= to_numpy(pc.binary_length(trimmed(k)), np.int64) == 0
        if not is_empty.any():
            return True
    return False


def _any_rows(text: str, rest: Iterable[str], separator: str, path: Path, start: int) -> Iterator[Row]:
    """The rows that begin in ``text``, numbered on from ``start``. A quoted cell may run on into the ``rest``."""
    end, line = start + text.count("\n"), start
    reader = split_lines(chain(io.StringIO(text), rest, [_AFTER_THE_END]), separator)
    try:
        while line < end:
            cells = next(reader)
            if cells and cells[-1].rstrip().endswith("\0"):
                raise csv.Error
            line = start + reader.line_num
            yield line, list(map(str.strip, cells))
    except csv.Error:
        raise SccnfError(f"{path}, line {line + 1}: a quote is never closed, or this is not text") from None


def _counts(cells: list[str], header: list[str]) -> bool:
    """A bare empty line is only spacing, except in a single column."""
    if any(cells):
        return not cells[0].startswith(COMMENT_MARKS)
    return len(cells) > 1 or len(header) == 1
