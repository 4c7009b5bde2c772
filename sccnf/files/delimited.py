"""The reader of delimited text: CSV, TSV and their kin."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, from_texts, matches, to_numpy
from sccnf.files.header import HEADER_WITHIN, Header, sniff, split_lines
from sccnf.files.paths import InputFile
from sccnf.files.rows import Row, RowCleaner, RowSource, Selection, as_batch
from sccnf.files.table import Array, Schema

_PADDING = re.compile(r"[ \t]+")
_AFTER_THE_END = "\0\n"  # only an open quote makes this part of a row


def read_delimited(file: InputFile, schema: Schema, bare_row_names: bool = False) -> tuple[RowSource, Header]:
    """Return a text file's rows, and the header that `sniff` finds above them."""
    with file.text() as stream:
        # Few lines of a very wide table, since each is split under every separator.
        lines = [*stream.readlines(file.limits.sample_bytes // 16), *islice(stream, 2)]
        sample = "".join(lines) + stream.read(file.limits.sample_bytes // 4)
    header = sniff(lines[:HEADER_WITHIN], schema, file.name, bare_row_names)
    where = "line {}".format

    def batches(selection: Selection) -> Iterator[pa.Table]:
        cleaner, line = RowCleaner(file.name, header.headings, selection, where), header.line
        with file.text() as stream:
            for _ in range(header.line):
                stream.readline()
            while text := stream.read(file.limits.characters) + stream.readline():
                text = text.removesuffix("\n") + "\n"
                split = _split_by_arrow(text, header, {k: cleaner.order[k] for k in selection.columns}, line)
                if split is None or cleaner.needs_every_row(split[1]):
                    rows = list(_split_by_python(text, stream, header.separator, line, file.name))
                    line = rows[-1][0]
                    yield cleaner.batch(_without_spacing(rows, header))
                else:
                    line += text.count("\n")
                    batch = pa.concat_tables([split[0], cleaner.batch(split[1])])
                    yield batch.take(pc.sort_indices(batch["line"])) if len(batch) > len(split[0]) else split[0]

    # Between commas a decimal comma needs quotes, and a search for them takes a pass through the whole file.
    has_commas = header.separator != "," or ('"' in sample and matches(from_texts([sample]), r'[\d"],\d[-+\deE]*"')[0])
    return RowSource(file.name, header.headings, batches, where, header.separator if has_commas else None), header


def _split_by_arrow(text: str, header: Header, places: dict[int, int], start: int) -> tuple[pa.Table, list[Row]] | None:
    """Return the lines that are plainly full rows of data as a batch, and the others as rows.

    ``places`` says where each wanted column stands. The result is None for text that Arrow would split otherwise
    than `csv` does, or in which a row takes several lines.
    """
    if header.separator == " " and any(mark in f"\n{text}" for mark in ("  ", "\n ", " \n", "\t")):
        if '"' in text:
            return None
        text = _PADDING.sub(" ", text).lstrip(" ").replace("\n ", "\n").replace(" \n", "\n")
    if text[0] == "\ufeff" or (header.separator != " " and '"' in text and ' "' in text):
        return None
    data = (text + "\n").encode()  # an open quote swallows the added line
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    names, wanted = list(map(str, range(len(header.headings)))), sorted({0, *places.values()})
    misfits: list[int] = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        misfits.append(row.number - 1)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=header.separator, ignore_empty_lines=False, invalid_row_handler=set_aside),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), include_columns=[names[k] for k in wanted]
        ),
    )
    if len(table) + len(misfits) != len(ends):
        return None
    cells = {k: table[names[k]].combine_chunks()[:-1] for k in wanted}
    numbers = np.delete(np.arange(len(ends) - 1), misfits)
    is_doubtful = _may_not_be_data(list(cells.values()), header.headings)
    plain = as_batch({k: cells[place] for k, place in places.items()}, start + 1 + numbers)
    others, starts = np.union1d(numbers[is_doubtful], np.array(misfits, int)), np.append(0, ends + 1)
    split = split_lines((data[starts[k] : ends[k]].decode() for k in others), header.separator)
    rows = [(start + 1 + k, row) for k, (_, row) in zip(others.tolist(), split, strict=True)]
    return plain.filter(from_numpy(~is_doubtful)) if is_doubtful.any() else plain, _without_spacing(rows, header)


def _may_not_be_data(columns: Sequence[pa.Array], headings: Sequence[str]) -> Array:
    """Return which rows may be empty, a comment or another header, going by the first of the ``columns``."""
    first = pc.utf8_trim_whitespace(columns[0])
    filled = first
    for column in columns[1:]:
        is_empty = pc.invert(pc.binary_length(filled).cast(pa.bool_()))
        if not pc.any(is_empty).as_py():
            break
        filled = pc.if_else(is_empty, pc.utf8_trim_whitespace(column), filled)
    spellings = [spell(heading) for heading in headings for spell in (str, str.lower, str.upper, str.title)]
    marks = [pc.starts_with(first, mark) for mark in ("#", "sep=", "```", "\ufeff")]
    return to_numpy(reduce(pc.or_, marks, pc.is_in(filled, from_texts(["", *spellings]))), np.bool_)


def _split_by_python(text: str, rest: Iterable[str], separator: str, start: int, place: str) -> Iterator[Row]:
    """Split the rows that begin in ``text``, numbered on from ``start``. A quoted cell may run into the ``rest``."""
    end, line = start + text.count("\n"), start
    rows = split_lines(chain(io.StringIO(text), rest, [_AFTER_THE_END]), separator, start)
    try:
        while line < end:
            last, cells = next(rows)
            if cells and cells[-1].endswith("\0"):
                raise csv.Error
            line = last
            yield line, cells
    except csv.Error:
        raise SccnfError(f"{place}, line {line + 1}: a quote is never closed, or this is not text") from None


def _without_spacing(rows: Iterable[Row], header: Header) -> list[Row]:
    """A bare empty line is only spacing, except in a single column."""
    return [(line, cells) for line, cells in rows if any(cells) or len(cells) > 1 or len(header.headings) == 1]
