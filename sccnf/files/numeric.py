"""Delimited text as one matrix, where no model says which columns to expect: a field's data, or a constant."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError
from sccnf.files.cells import not_a_number
from sccnf.files.delimited import read_delimited
from sccnf.files.header import default_names
from sccnf.files.parsing import numbers_in, texts_in, uses_decimal_commas
from sccnf.files.paths import InputFile
from sccnf.files.rows import Selection
from sccnf.files.table import Array, Schema


class NumericTable:
    """A table that is read whole. A row with one of the ``expected`` names is its header.

    With ``numbered``, a first row 0, 1, 2, ... may be the header that pandas writes by default.
    """

    def __init__(self, file: InputFile, expected: Sequence[str] = (), numbered: bool = True) -> None:
        schema = Schema(dict.fromkeys(expected, 0), tuple(expected))
        self._source, header = read_delimited(file, schema, bare_row_names=True)
        self._first, self._rows = 0, self._read(range(len(header.headings)))
        columns = [texts_in(self._rows[str(k)]) for k in range(len(header.headings))]
        names = header.headings if header.is_named else None
        if names is None and numbered and _is_numbering([column[:50].to_pylist() for column in columns]):
            self._first, names = 1, [column[0].as_py() for column in columns]
        # An unnamed column is a margin if it is empty, and the row index of pandas or R if it comes first.
        is_filled = [column.nbytes and any(column.unique().to_pylist()) for column in columns]
        if names is None:
            self._kept = [k for k in range(len(columns)) if is_filled[k]]
            self.headings = default_names(len(self._kept))
        else:
            self._kept = [k for k, name in enumerate(names) if name or (k and is_filled[k])]
            self.headings = [names[k] or f"V{k + 1}" for k in self._kept]
        self.is_named = names is not None

    def read(self, chosen: Sequence[int], label: int | None = None, finite: bool = True) -> tuple[Array, list[str]]:
        """Return the ``chosen`` columns as float64, shaped (rows, len(chosen)), and the texts of column ``label``."""
        numeric = [self._kept[k] for k in chosen]
        rows = (self._rows if 0 in numeric else self._read(numeric))[self._first :]  # a label may start with `# `
        columns = [rows[str(k)].combine_chunks() for k in numeric]
        place, separator = self._source.place, self._source.separator
        decimal_comma = separator is not None and uses_decimal_commas(lambda: columns, separator, place)
        values = np.empty((len(rows), len(chosen)))
        for n, (k, column) in enumerate(zip(chosen, columns, strict=True)):
            cells, heading = numbers_in(column, decimal_comma), f"`{self.headings[k]}`"
            values[:, n] = cells.values
            is_bad = (cells.censored != 0) | np.isin(np.arange(len(rows)), list(cells.faults))
            if finite:
                is_bad |= ~np.isfinite(cells.values)
            if is_bad.any():
                row = int(is_bad.argmax())
                problem = f"{heading} is missing or not finite: fill it in or remove the row"
                if row in cells.faults or cells.censored[row]:
                    problem = not_a_number(heading, column[row].as_py().strip())
                if finite and len(cells.faults) == len(rows):
                    problem += ": name this column with --labels, or leave it out with --columns"
                raise SccnfError(f"{place}, line {rows['line'][row]}: {problem}")
        if finite and not self.is_named and _may_be_headings(values[0], values[1:]):
            problem = "may be data or a header, such as years: give the table a header whose names start with a letter"
            raise SccnfError(f"{place}, line {rows['line'][0]} {problem}")
        labels = [] if label is None else texts_in(rows[str(self._kept[label])]).to_pylist()
        if "" in labels:
            raise SccnfError(f"{place}, line {rows['line'][labels.index('')]}: the label is missing")
        return values, labels

    def _read(self, numeric: Sequence[int]) -> pa.Table:
        batches = list(self._source.batches(Selection(range(len(self._source.headings)), numeric)))
        if not sum(map(len, batches)):
            raise SccnfError(f"{self._source.place} has a header but no rows")
        rows = pa.concat_tables(batches)
        if len(faults := rows["fault"].drop_null()):
            raise SccnfError(f"{self._source.place}, {faults[0]}")
        return rows


def _is_numbering(columns: list[list[str]]) -> bool:
    """Whether the first row is 0, 1, 2, ... as a header, rather than data that happens to count up."""
    first = [column[0] for column in columns]
    numbers = first if first[0] else first[1:]
    has_fractions = any(not cell.isdecimal() for column in columns for cell in column[1:])
    counts_up = len(columns[0]) > 1 and numbers == list(map(str, range(len(numbers))))
    return counts_up and (not first[0] or len(first) > 3 or has_fractions)


def _may_be_headings(first: Array, rest: Array) -> bool:
    """Whether a first row rises and is unlike all the rest: far from them, or alone in being whole."""
    if len(first) < 2 or len(rest) < 10 or (np.diff(first) <= 0).any():
        return False
    is_far = np.abs(first - rest.mean(0)) > 2 * np.ptp(rest, axis=0)
    return bool(is_far.all() or ((first % 1 == 0).all() and (rest % 1).any(1).all()))
