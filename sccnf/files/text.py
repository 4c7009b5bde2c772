"""CSV, TSV and their kin as rows. The model's names settle the header and the separator."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, reduce
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, text_scalar, to_numpy
from sccnf.files.delimited import COMMENT_MARKS, Row, reading_text, split_lines, split_rows
from sccnf.files.rows import HEADER_WITHIN, Body, RowSource, as_batch, header_merit
from sccnf.files.table import Array, Schema

_SEPARATORS = ",;\t| "
_CHARACTERS_AT_ONCE = 2**20
_ROW_NAME = re.compile(r'"\d+"')
_AFTER_THE_END = "\0\n"  # only an open quote makes this part of a row


def text_rows(path: Path, schema: Schema) -> RowSource:
    header_line, header, separator = _find_header(path, schema)
    where = "line {}".format

    def batches(chosen: Sequence[int]) -> Iterator[pa.Table]:
        body, line = Body(str(path), header, schema, where), header_line
        with reading_text(path) as file:
            for _ in range(header_line):
                file.readline()
            while text := file.read(_CHARACTERS_AT_ONCE) + file.readline():
                text = text.removesuffix("\n") + "\n"
                split = _split_quickly(text, header, separator, chosen, line)
                if split is not None and not body.may_have_gap(others := list(_kept(split[1], header))):
                    line += text.count("\n")
                    yield _in_order_of_lines(split[0], body.batch(others, chosen))
                else:
                    rows = list(_any_rows(text, file, separator, path, line))
                    line = rows[-1][0]
                    yield body.batch(_kept(rows, header), chosen)

    return RowSource(str(path), header, batches, where, separator)


def _find_header(path: Path, schema: Schema) -> tuple[int, list[str], str]:
    """The header is the row, and the separator the character, that yields the most of the model's names."""
    with reading_text(path) as file:
        lines = list(islice(file, HEADER_WITHIN))
    sample = "".join(line.removeprefix("# ") for line in lines)  # NumPy writes its header as a comment
    rows, refusal = [], SccnfError(f"{path} is empty")
    for separator in _SEPARATORS:
        try:
            rows += [(line, _rejoin_indices(cells), separator) for line, cells in split_rows(sample, separator, path)]
        except SccnfError as error:  # under a wrong separator, a long line is one enormous cell
            refusal = error
    if not rows:
        raise refusal

    def merit(row: tuple[int, list[str], str]) -> tuple[int, ...]:
        line, cells, separator = row
        (names, count), is_plain = header_merit(cells, schema), not lines[line - 1].startswith("# ")
        words = 0 if names else sum(cell[:1].isalpha() for cell in cells)  # to pick a row for the message
        return is_plain and names > 0, names, count, is_plain, separator != " ", words

    line, header, separator = max(rows, key=merit)
    widths = {len(cells) for below, cells, own in rows if below > line and own == separator}
    if widths == {len(header) + 1} and lines[line - 1][0] == '"' and all(map(_ROW_NAME.match, lines[line:])):
        header = ["", *header]  # R's write.table gives its row names no heading
    return line, header, separator


def _rejoin_indices(header: list[str]) -> list[str]:
    """People type `y[0,1]` without the quotes that its comma needs."""
    joined: list[str] = []
    for cell in header:
        if joined and joined[-1].count("[") > joined[-1].count("]") and cell.rstrip("]").isdecimal():
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
    return joined


def _split_quickly(
    text: str, header: list[str], separator: str, chosen: Sequence[int], start: int
) -> tuple[pa.Table, list[Row]] | None:
    """The lines that are plainly full rows of data as a batch, by Arrow, and the others as rows.

    None for text that Arrow would read otherwise than `csv`, or in which a row takes several lines.
    """
    is_padded = separator == " " and any(mark in f"\n{text}" for mark in ("  ", "\n ", " \n", "\t"))
    if is_padded or text[0] == "\ufeff" or ('"' in text and separator != " " and ' "' in text):
        return None
    names, data = list(map(str, range(len(header)))), (text + "\n").encode()  # an open quote swallows the last line
    ends, misfits = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")), []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row.number - 1)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False, invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), include_columns=[names[k] for k in chosen]
        ),
    )
    if len(table) + len(misfits) != len(ends):
        return None
    cells = {k: table[names[k]].combine_chunks()[:-1] for k in chosen}
    places, is_doubtful = np.delete(np.arange(len(ends) - 1), misfits), _may_not_be_data(cells, header)
    regular, starts = as_batch(cells, places + start + 1), np.append(0, ends + 1)
    others = np.union1d(places[is_doubtful], np.array(misfits, int))
    others = others if len(header) == 1 else others[ends[others] > starts[others]]
    rows = split_lines((data[starts[k] : ends[k]].decode() for k in others), separator)
    unusual = [(start + k + 1, list(map(str.strip, row))) for k, row in zip(others.tolist(), rows, strict=True)]
    return regular.filter(from_numpy(~is_doubtful)) if is_doubtful.any() else regular, unusual


def _may_not_be_data(cells: dict[int, pa.Array], header: list[str]) -> Array:
    """Which rows may be empty, a comment or the header again. The first column is always among the cells."""
    trimmed = cache(lambda k: pc.utf8_trim_whitespace(cells[k]))
    is_empty = np.ones(len(cells[0]), bool)
    for k in cells:
        if is_empty.any():
            is_empty &= to_numpy(pc.binary_length(trimmed(k)), np.int64) == 0
    named = next((k for k in cells if header[k]), 0)
    marked = [pc.starts_with(trimmed(0), mark) for mark in COMMENT_MARKS]
    return is_empty | to_numpy(reduce(pc.or_, marked, pc.equal(trimmed(named), text_scalar(header[named]))), np.bool_)


def _in_order_of_lines(regular: pa.Table, others: pa.Table) -> pa.Table:
    both = pa.concat_tables([regular, others])
    return both.take(pc.sort_indices(both["line"])) if len(others) else regular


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


def _kept(rows: Iterable[Row], header: list[str]) -> Iterator[Row]:
    """A bare empty line is only spacing, except in a single column."""
    for line, cells in rows:
        if not cells[0].startswith(COMMENT_MARKS) if any(cells) else len(cells) > 1 or len(header) == 1:
            yield line, cells
