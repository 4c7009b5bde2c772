"""From the rows of a wide or long table to data sets."""

import math
import re
import warnings
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.arrow import to_numpy
from sccnf.files.cells import Cells, not_a_number
from sccnf.files.closing import without_closing_rows
from sccnf.files.delimited import MISSING
from sccnf.files.headings import filled_shape, find_columns
from sccnf.files.parsing import distinct, labels_in, numbers_in, texts_in, uses_decimal_commas
from sccnf.files.regroup import by_count, by_id
from sccnf.files.rows import RowSource
from sccnf.files.table import UNLIMITED, Block, Schema, Table

_LABEL_WITHIN = 3  # columns, for the word that marks a closing row
_NO_ID = re.compile(r"\W*(units?)?\W*", re.IGNORECASE)
_HAS_A_VALUE = re.compile(
    r"[-+<>=≤≥\s\N{MINUS SIGN}]*([.,]?\d(?!/)|(inf|true|false)$)", re.IGNORECASE
)  # `1/h` is a unit


class Columns:
    """What holds for a whole table: which columns are used, its layout, and how it writes numbers."""

    def __init__(self, rows: RowSource, schema: Schema) -> None:
        self._rows, self._schema, place = rows, schema, rows.place
        found = find_columns(rows.headings, schema, place)
        self._id = None if "id" in schema.axes else found.pop("id", {}).get(())
        self._lists = {name: indexed[()] for name, indexed in found.items() if indexed.get(()) in rows.depths}
        self._shapes = {
            name: filled_shape(name, x, schema, place) for name, x in found.items() if name not in self._lists
        }
        self._columns = {name: [k for _, k in sorted(found[name].items())] for name in self._shapes}
        self._by_line = frozenset(name for name, shape in self._shapes.items() if len(shape) < schema.axes[name])
        used = {k for indexed in found.values() for k in indexed.values()} | (
            {self._id} if self._id is not None else set()
        )
        self._check_layout(used)
        is_one_set = self._by_line and self._id is None
        spare = range(len(rows.headings))[: None if is_one_set else _LABEL_WITHIN]
        self._spare = [k for k in spare if k not in used and k not in rows.depths]
        self._chosen = sorted([*used, *self._spare])
        self._numeric = [str(k) for name, own in self._columns.items() if name not in schema.labels for k in own]
        self._decimal_comma = uses_decimal_commas(
            lambda: (batch[k].combine_chunks() for batch in self._batches() for k in self._numeric),
            rows.separator,
            place,
        )

    def pieces(self, size: int) -> Iterator[Table]:
        count = 0
        try:
            for piece in self._regrouped(size):
                table = self._long(piece) if self._by_line else self._wide(piece, count)
                count += len(table.ids)
                yield table
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise SccnfError(f"{self._rows.place}: a column holds neither numbers nor text: {error}") from error
        if not count:
            raise SccnfError(f"{self._rows.place} has a header but no rows")

    def _check_layout(self, used: set[int]) -> None:
        rows, axes = self._rows, self._schema.axes
        if self._by_line and (
            self._lists or not self._by_line.intersection(self._schema.required + self._schema.expected)
        ):
            name = min(self._by_line)
            form = "holds lists in it" if self._lists else f"names its columns `{name}[0]`, ..."
            raise SccnfError(f"{rows.place}: `{name}` is an array, so a wide table {form}")
        fitting = {k for name, k in self._lists.items() if rows.depths[k] == axes[name]}
        for k in sorted(used.intersection(rows.depths) - fitting):
            raise SccnfError(f"{rows.place}: the lists in `{rows.headings[k]}` do not have the axes of the model's")

    def _batches(self) -> Iterator[pa.Table]:
        batches = self._rows.batches(self._chosen)
        batches = (
            filter(len, batches) if self._rows.is_typed else without_closing_rows(batches, self._id, self._describe)
        )
        for first in islice(batches, 1):
            if self._is_units(first[:1]):
                self._warn(f"{self._describe(first['line'][0].as_py())}: skipped a row of units")
                first = first[1:]
            if len(first):
                yield first
        yield from batches

    def _is_units(self, row: pa.Table) -> bool:
        """Words where numbers belong, in a row that cannot be a data set of its own."""
        if self._id is None:
            is_nameless = bool(self._by_line) and len(self._numeric) > 1
        else:
            is_nameless = bool(_NO_ID.fullmatch(texts_in(row[str(self._id)].combine_chunks())[0].as_py()))
        cells = (texts_in(row[k].combine_chunks())[0].as_py() for k in self._numeric)
        given = [cell for cell in cells if cell.lower() not in MISSING] if is_nameless else []
        is_enough = len(given) >= (1 if self._id is not None else 2)
        return is_enough and not any(map(_HAS_A_VALUE.match, given))

    def _regrouped(self, size: int) -> Iterator[pa.Table]:
        if not self._by_line:
            return by_count(self._batches(), size)
        if self._id is None or size == UNLIMITED:
            return by_count(self._batches(), UNLIMITED)
        return by_id(self._batches, str(self._id), size)

    def _wide(self, piece: pa.Table, start: int) -> Table:
        lines, faults = self._parse(piece)
        if self._id is None:
            ids = list(map(str, range(start, start + len(piece))))
        else:
            ids = texts_in(piece[str(self._id)].combine_chunks()).to_pylist()
        return Table(ids, self._with_lists(piece, lines, faults) if self._lists else [lines], faults, is_wide=True)

    def _long(self, piece: pa.Table) -> Table:
        """The lines of one id, wherever they stand, are one data set."""
        ids, owners = ["0"], np.zeros(len(piece), np.int64)
        if self._id is not None:
            ids, owners = distinct(piece[str(self._id)].combine_chunks())
        else:
            self._warn_of_unused_ids(piece)
        if "" in ids:
            where = self._where(piece, int((owners == ids.index("")).argmax()))
            raise SccnfError(f"{self._rows.place}, {where}: the id is blank: repeat it on every row")
        lines, line_faults = self._parse(piece)
        faults = {int(owners[line]): fault for line, fault in sorted(line_faults.items(), reverse=True)}
        counts, order = np.bincount(owners), np.argsort(owners, kind="stable")
        starts, blocks = np.cumsum(counts) - counts, []
        for count in np.unique(counts):
            rows = np.flatnonzero(counts == count)
            chosen = order[starts[rows, None] + np.arange(count)]
            block = lines.take(chosen)
            arrays, censored = dict(block.arrays), dict(block.censored)
            for name in (name for name in self._shapes if name not in self._by_line):  # it repeats, or appears once
                values = arrays[name]
                is_given = values != "" if values.dtype == object else ~np.isnan(values)
                first = is_given.argmax(1)[:, None]
                arrays[name] = np.take_along_axis(values, first, 1)[:, 0]
                if name in censored:
                    censored[name] = np.take_along_axis(censored[name], first, 1)[:, 0]
                differs = (is_given & (values != arrays[name][:, None])).reshape(*chosen.shape, -1).any(2)
                for k in np.flatnonzero(differs.any(1)):
                    where = self._where(piece, chosen[k, differs[k].argmax()])
                    faults.setdefault(
                        int(rows[k]), f"{where}: {name} changes within one data set, but the model has one value for it"
                    )
            blocks.append(Block(rows, arrays, censored))
        return Table(ids, blocks, faults, by_line=self._by_line)

    def _warn_of_unused_ids(self, piece: pa.Table) -> None:
        """Pooling many data sets by mistake would give a confident answer to the wrong question."""
        for k in self._spare:
            if 1 < len(set(distinct(piece[str(k)].combine_chunks())[0]) - {""}) <= len(piece) // 2:
                heading = self._rows.headings[k]
                advice = f'if `{heading}` tells data sets apart, use --columns id="{heading}"'
                self._warn(f"{self._rows.place} has no `id`, so its {len(piece):,} rows are one data set; {advice}")
                return

    def _parse(self, piece: pa.Table) -> tuple[Block, dict[int, str]]:
        """Each row's values, and the faults by row."""
        reasons = piece["fault"].combine_chunks()
        faulty = np.flatnonzero(to_numpy(reasons.is_valid(), np.bool_)).tolist()
        arrays, censored, faults = {}, {}, dict(zip(faulty, reasons.drop_null().to_pylist(), strict=True))
        for name, own in self._columns.items():
            parsed = [self._cells(name, piece[str(k)].combine_chunks()) for k in own]
            for k, cells in zip(own, parsed, strict=True):
                for row, text in cells.faults.items():
                    faults.setdefault(row, f"{self._where(piece, row)}: {not_a_number(self._rows.headings[k], text)}")
            arrays[name] = np.stack([cells.values for cells in parsed], 1).reshape(-1, *self._shapes[name])
            if any(cells.censored.any() for cells in parsed):
                censored[name] = np.stack([cells.censored for cells in parsed], 1).reshape(arrays[name].shape)
        return Block(np.arange(len(piece)), arrays, censored), faults

    def _with_lists(self, piece: pa.Table, lines: Block, faults: dict[int, str]) -> list[Block]:
        """Split the rows by the shapes of their lists."""
        unnested = {}
        for name, k in self._lists.items():
            column, owners, heading = piece[str(k)].combine_chunks(), lines.rows, self._rows.headings[k]
            shapes = np.zeros((len(piece), self._rows.depths[k]), np.int64)
            for axis in shapes.T:
                lengths = to_numpy(pc.list_value_length(column), np.int64)
                axis[owners] = lengths
                for row in np.unique(owners[lengths != axis[owners]]).tolist():
                    faults.setdefault(row, f"{self._where(piece, row)}: the rows of `{heading}` differ in length")
                    shapes[row, 0] = 0
                column, owners = pc.list_flatten(column), owners.repeat(lengths)
            cells = self._cells(name, column)
            for at, text in cells.faults.items():
                faults.setdefault(int(owners[at]), f"{self._where(piece, owners[at])}: {not_a_number(heading, text)}")
            unnested[name] = shapes, owners.searchsorted(lines.rows), cells

        kinds = np.unique(np.hstack([shapes for shapes, _, _ in unnested.values()]), axis=0, return_inverse=True)[1]
        blocks, kinds = [], kinds.ravel()
        for kind in range(kinds.max() + 1):
            block = lines.take(np.flatnonzero(kinds == kind))
            arrays, censored = dict(block.arrays), dict(block.censored)
            for name, (shapes, starts, cells) in unnested.items():
                shape = shapes[block.rows[0]].tolist()
                places = (starts[block.rows, None] + np.arange(math.prod(shape))).reshape(len(block.rows), *shape)
                arrays[name], censored[name] = cells.values[places], cells.censored[places]
            blocks.append(Block(block.rows, arrays, censored))
        return blocks

    def _cells(self, name: str, column: pa.Array) -> Cells:
        return labels_in(column) if name in self._schema.labels else numbers_in(column, self._decimal_comma)

    def _warn(self, message: str) -> None:
        warnings.warn(message, SccnfWarning, stacklevel=1)

    def _describe(self, line: int) -> str:
        return f"{self._rows.place}, {self._rows.where(line)}"

    def _where(self, piece: pa.Table, row: int) -> str:
        return self._rows.where(piece["line"][int(row)].as_py())
