"""From the rows of a wide or long table to data sets."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.annotations import marks_comments, without_closing_rows, without_comments, without_units
from sccnf.files.arrow import from_numpy, from_texts, text_scalar, to_numpy
from sccnf.files.cells import VALUE, Cells, not_a_number
from sccnf.files.headings import filled_shape, find_columns, folded
from sccnf.files.parsing import distinct, labels_in, numbers_in, texts_in, uses_decimal_commas
from sccnf.files.regroup import by_count, by_id
from sccnf.files.rows import RowSource, Selection
from sccnf.files.table import UNLIMITED, Array, Block, Limits, Schema, Table

_LABEL_WITHIN = 3  # columns, for the word that marks a closing row


class TableReader:
    """Turns a table's rows into data sets.

    It first settles what holds for the whole table: which columns are used, whether the table is wide, long or has
    a data set in each column, and how it writes numbers.
    """

    def __init__(self, rows: RowSource, schema: Schema, limits: Limits) -> None:
        self._rows, self._schema, self._limits = rows, schema, limits
        found = find_columns(rows.headings, schema, rows.place)
        used = {k for indexed in found.values() for k in indexed.values()}
        self._id = None if "id" in schema.axes else found.pop("id", {}).get(())
        numeric = sorted({k for name in found.keys() - schema.labels for k in found[name].values()} - set(rows.depths))
        # Columns that are data sets get stacked into the first of them.
        self._stacks = {name: list(found[name].values()) for name in schema.by_column}
        found |= {name: {(): own[0]} for name, own in self._stacks.items()}
        self._lists = {name: indexed[()] for name, indexed in found.items() if indexed.get(()) in rows.depths}
        self._shapes = {
            name: filled_shape(name, x, schema, rows.place) for name, x in found.items() if name not in self._lists
        }
        self._columns = {name: [k for _, k in sorted(found[name].items())] for name in self._shapes}
        self._by_line = frozenset(name for name, shape in self._shapes.items() if len(shape) < schema.axes[name])
        self._check_layout(used)

        is_one_set = self._by_line and self._id is None and not self._stacks
        spare = range(len(rows.headings))[: None if is_one_set else _LABEL_WITHIN]
        self._spare = [k for k in spare if k not in used and k not in rows.depths]
        self._selection = Selection(sorted([*used, *self._spare]), numeric, self._id, keeps_places=self._id is None)
        may_have_comments = rows.headings[0].upper() == "C" and 0 in self._spare
        self._has_comments = may_have_comments and marks_comments(rows.batches(self._selection), rows.place)
        self._decimal_comma = rows.separator is not None and uses_decimal_commas(
            lambda: (batch[str(k)].combine_chunks() for batch in self._batches() for k in numeric),
            rows.separator,
            rows.place,
        )

    def chunks(self, size: int) -> Iterator[Table]:
        """Read consecutive chunks of ``size`` data sets."""
        count = 0
        try:
            for chunk in self._regrouped(size):
                table = self._long(chunk) if self._by_line else self._wide(chunk, count)
                count += len(table.ids)
                yield table
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise SccnfError(f"{self._rows.place}: a column holds neither numbers nor text: {error}") from error
        if not count:
            raise SccnfError(f"{self._rows.place} has a header but no rows")

    def _check_layout(self, used: set[int]) -> None:
        rows, axes = self._rows, self._schema.axes
        if len(set(map(len, self._stacks.values()))) > 1:
            counts = ", ".join(f"`{name}` has {len(own)}" for name, own in self._stacks.items())
            raise SccnfError(f"{rows.place}: --by-column needs as many columns for each name, but {counts}")
        stacked = Counter(k for own in self._stacks.values() for k in own)
        if repeated := [k for k, count in stacked.items() if count > 1]:
            raise SccnfError(f"{rows.place}: --by-column names the column `{rows.headings[repeated[0]]}` twice")
        if self._by_line and (self._lists or self._by_line.isdisjoint(self._schema.data_names)):
            name = min(self._by_line)
            form = "holds lists in it" if self._lists else f"names its columns `{name}[0]`, ..."
            raise SccnfError(f"{rows.place}: `{name}` is an array, so a wide table {form}")
        fitting = {k for name, k in self._lists.items() if rows.depths[k] == axes[name]}
        if misfits := used.intersection(rows.depths) - fitting:
            heading = rows.headings[min(misfits)]
            raise SccnfError(f"{rows.place}: the lists in `{heading}` do not have the axes of the model's")

    def _batches(self) -> Iterator[pa.Table]:
        """The rows that are data. No batch is empty."""
        batches = self._rows.batches(self._selection)
        if self._has_comments:
            batches = without_comments(batches, self._describe)
        if not self._rows.is_typed:
            batches = without_closing_rows(batches, self._id, self._describe)
        batches = filter(len, batches)
        if self._id is None and not self._by_line:  # then any row can be a data set, if a faulty one
            return batches
        return without_units(batches, self._selection.numeric, self._id, self._describe)

    def _regrouped(self, size: int) -> Iterator[pa.Table]:
        if self._stacks:
            whole = list(by_count(self._batches(), UNLIMITED))
            return by_id(lambda: (x for table in whole for x in self._stacked(table)), "id", size, self._limits)
        if not self._by_line:
            return by_count(self._batches(), size)
        if self._id is None or size == UNLIMITED:
            return by_count(self._batches(), UNLIMITED)
        return by_id(self._batches, str(self._id), size, self._limits)

    def _stacked(self, table: pa.Table) -> Iterator[pa.Table]:
        """A long table for each column that is a data set. Its `id` is the heading, after the row's own id if any."""
        self._refuse_other_headers(table, self._faulty_rows(table))
        prefixes, owners = [""], np.zeros(len(table), np.int64)
        if self._id is not None:
            ids, owners = self._ids(table, str(self._id))
            prefixes = [f"{name}:" for name in ids]
        stacked = {str(k) for own in self._stacks.values() for k in own}
        shared = table.drop_columns(list(stacked))
        is_mixed = len({table[k].type for k in stacked}) > 1
        for columns in zip(*self._stacks.values(), strict=True):
            ids = [prefix + self._rows.headings[columns[0]] for prefix in prefixes]
            rows = shared.append_column("id", from_texts(ids).take(from_numpy(owners)))
            for own, k in zip(self._stacks.values(), columns, strict=True):
                rows = rows.append_column(str(own[0]), texts_in(table[str(k)]) if is_mixed else table[str(k)])
            yield rows

    def _wide(self, chunk: pa.Table, start: int) -> Table:
        lines, faults = self._parse(chunk)
        if self._id is None:
            ids = list(map(str, range(start, start + len(chunk))))
        else:
            ids = texts_in(chunk[str(self._id)]).to_pylist()
        blocks = self._with_lists(chunk, lines, faults) if self._lists else [lines]
        return Table(ids, blocks, faults, is_wide=True, has_ids=self._id is not None)

    def _long(self, chunk: pa.Table) -> Table:
        """The lines of one id, wherever they stand, are one data set."""
        lines, line_faults = self._parse(chunk)
        if self._stacks or self._id is not None:
            ids, owners = self._ids(chunk, "id" if self._stacks else str(self._id))
        else:
            ids, owners = ["0"], np.zeros(len(chunk), np.int64)
            self._warn_of_unused_ids(chunk)
        faults = {int(owners[line]): fault for line, fault in sorted(line_faults.items(), reverse=True)}
        counts, order = np.bincount(owners), np.argsort(owners, kind="stable")
        starts, blocks = np.cumsum(counts) - counts, []
        for count in np.unique(counts):
            rows = np.flatnonzero(counts == count)
            chosen = order[starts[rows, None] + np.arange(count)]
            block = lines.take(chosen)
            arrays, censored = dict(block.arrays), dict(block.censored)
            for name in self._shapes:
                if name in self._by_line:
                    continue
                values = arrays[name]  # it repeats on the lines of a data set, or appears once
                is_given = values != "" if values.dtype == object else ~np.isnan(values)
                first = is_given.argmax(1)[:, None]
                arrays[name] = np.take_along_axis(values, first, 1)[:, 0]
                if name in censored:
                    censored[name] = np.take_along_axis(censored[name], first, 1)[:, 0]
                differs = (is_given & (values != arrays[name][:, None])).reshape(*chosen.shape, -1).any(2)
                for k in np.flatnonzero(differs.any(1)):
                    where = self._where(chunk, chosen[k, differs[k].argmax()])
                    faults.setdefault(
                        int(rows[k]), f"{where}: {name} changes within one data set, but the model has one value for it"
                    )
            blocks.append(Block(rows, arrays, censored))
        return Table(ids, blocks, faults, by_line=self._by_line)

    def _ids(self, chunk: pa.Table, column: str) -> tuple[list[str], Array]:
        ids, owners = distinct(chunk[column])
        if "" in ids:
            where = self._where(chunk, int((owners == ids.index("")).argmax()))
            raise SccnfError(f"{self._rows.place}, {where}: the id is blank: repeat it on every row")
        return ids, owners

    def _warn_of_unused_ids(self, chunk: pa.Table) -> None:
        """Pooling many data sets by mistake would give a confident answer to the wrong question."""
        if any(folded(heading) == "id" for heading in self._rows.headings):
            return  # the model reads that column, as a rule for its groups, so it is meant to pool them
        for k in self._spare:
            if 1 < len(set(distinct(chunk[str(k)])[0]) - {""}) <= len(chunk) // 2:
                heading = self._rows.headings[k]
                problem = f"{self._rows.place} has no `id`, so its {len(chunk):,} rows are one data set"
                advice = f'if `{heading}` tells data sets apart, use --columns id="{heading}"'
                warnings.warn(f"{problem}; {advice}", SccnfWarning, stacklevel=1)
                return

    def _faulty_rows(self, table: pa.Table) -> list[int]:
        columns = (table[str(k)].combine_chunks() for k in self._selection.numeric)
        return sorted({row for column in columns for row in numbers_in(column, self._decimal_comma).faults})

    def _refuse_other_headers(self, chunk: pa.Table, faulty: list[int]) -> None:
        """A header that was not followed is a faulty row with two headings. The rows under it would be misread."""
        rows = chunk.take(from_numpy(np.array(faulty, np.int64)))
        headings = [heading.lower() for heading in self._rows.headings]
        words = from_texts([heading for heading in headings if heading and not VALUE.match(heading)])
        found, is_moved = [], np.zeros(len(rows), bool)
        for k in set(self._selection.columns) - set(self._rows.depths):
            cells = pc.utf8_lower(texts_in(rows[str(k)]))
            found.append(to_numpy(pc.index_in(cells, words), np.int64, missing=-1))
            if k not in self._spare:
                is_moved |= to_numpy(pc.not_equal(cells, text_scalar(headings[k])), np.bool_)
        if not found:
            return
        last = np.max(found, axis=0)
        has_two = np.any([(own >= 0) & (own != last) for own in found], axis=0)
        if len(headers := np.flatnonzero(has_two & is_moved)):
            problem = "is a second header, with other columns or another order: give each table a file"
            raise SccnfError(f"{self._rows.place}, {self._where(rows, headers[0])} {problem}")

    def _parse(self, chunk: pa.Table) -> tuple[Block, dict[int, str]]:
        """Each row's values, and the faults by row."""
        reasons = chunk["fault"].combine_chunks()
        faulty = np.flatnonzero(to_numpy(reasons.is_valid(), np.bool_)).tolist()
        arrays, censored = {}, {}
        faults = dict(zip(faulty, reasons.drop_null().to_pylist(), strict=True))
        for name, own in self._columns.items():
            parsed = [self._cells(name, chunk[str(k)].combine_chunks()) for k in own]
            for k, cells in zip(own, parsed, strict=True):
                heading = name if name in self._stacks else self._rows.headings[k]
                for row, text in cells.faults.items():
                    faults.setdefault(row, f"{self._where(chunk, row)}: {not_a_number(heading, text)}")
            arrays[name] = np.stack([cells.values for cells in parsed], 1).reshape(-1, *self._shapes[name])
            if any(cells.censored.any() for cells in parsed):
                censored[name] = np.stack([cells.censored for cells in parsed], 1).reshape(arrays[name].shape)
        if faults and not self._stacks:
            self._refuse_other_headers(chunk, sorted(faults))
        return Block(np.arange(len(chunk)), arrays, censored), faults

    def _with_lists(self, chunk: pa.Table, lines: Block, faults: dict[int, str]) -> list[Block]:
        """Split the rows by the shapes of their lists."""
        unnested = {}
        for name, k in self._lists.items():
            column, owners, heading = chunk[str(k)].combine_chunks(), lines.rows, self._rows.headings[k]
            shapes = np.zeros((len(chunk), self._rows.depths[k]), np.int64)
            for axis in shapes.T:
                lengths = to_numpy(pc.list_value_length(column), np.int64)
                axis[owners] = lengths
                for row in np.unique(owners[lengths != axis[owners]]).tolist():
                    faults.setdefault(row, f"{self._where(chunk, row)}: the rows of `{heading}` differ in length")
                    shapes[row, 0] = 0
                column, owners = pc.list_flatten(column), owners.repeat(lengths)
            cells = self._cells(name, column)
            for at, text in cells.faults.items():
                faults.setdefault(int(owners[at]), f"{self._where(chunk, owners[at])}: {not_a_number(heading, text)}")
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

    def _describe(self, line: int) -> str:
        return f"{self._rows.place}, {self._rows.where(line)}"

    def _where(self, chunk: pa.Table, row: int) -> str:
        return self._rows.where(chunk["line"][int(row)].as_py())
