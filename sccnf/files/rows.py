"""A table of any format as a stream of batches of rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError
from sccnf.files.arrow import from_numpy, from_texts
from sccnf.files.closing import may_close
from sccnf.files.delimited import Row
from sccnf.files.headings import names_among
from sccnf.files.table import Array, Schema

HEADER_WITHIN = 50  # rows
CELLS_AT_ONCE = 2**17


@dataclass(frozen=True)
class RowSource:
    """A table that can be read again and again.

    Attributes:
        batches: The chosen columns from the first row on, as `as_batch` makes them.
        where: Names a row for a message, given its `line`.
        depths: For each column of lists, how deeply they nest.
        is_typed: It comes from a program, so it has no closing rows.
    """

    place: str
    headings: Sequence[str]
    batches: Callable[[Sequence[int]], Iterator[pa.Table]]
    where: Callable[[int], str]
    separator: str = ","
    depths: Mapping[int, int] = field(default_factory=dict)
    is_typed: bool = False


def as_batch(cells: Mapping[int, pa.Array], lines: Array, faults: Mapping[int, str] | None = None) -> pa.Table:
    """Columns named by their number, with each row's `line`, and its `fault` or null."""
    reasons = pa.nulls(len(lines), pa.string())
    if faults:
        is_faulty = np.isin(np.arange(len(lines)), list(faults))
        reasons = from_texts(list(faults.values())).take(from_numpy(is_faulty.cumsum() - 1, ~is_faulty))
    return pa.Table.from_arrays([*cells.values(), from_numpy(lines), reasons], [*map(str, cells), "line", "fault"])


def header_merit(cells: Sequence[str], schema: Schema) -> tuple[int, int]:
    names = names_among(cells, schema)
    return len(set(names)), len(names)


class Body:
    """Tidies the rows of text under a header, in one pass from the top."""

    def __init__(self, place: str, header: list[str], schema: Schema, where: Callable[[int], str]) -> None:
        self._place, self._header, self._where = place, header, where
        self._has_ids = "id" in names_among(header, schema)
        self._width = max((k + 1 for k, heading in enumerate(header) if heading), default=1)
        self._empty_line = 0

    def batch(self, rows: Iterable[Row], chosen: Sequence[int]) -> pa.Table:
        kept, lines, faults = list[list[str]](), [], {}
        for line, cells in rows:
            if not any(cells):
                self._empty_line = self._empty_line or line
            elif cells != self._header:  # as where files were joined
                # Without ids, a row's place is all that says what it is.
                if self._empty_line and not self._has_ids and not may_close(cells):
                    raise SccnfError(
                        f"{self._place}, {self._where(self._empty_line)}: "
                        "an empty row may be missing values or not: write NA, or delete it"
                    )
                if len(cells) < self._width or any(cells[len(self._header) :]):
                    counts = f"{len(cells)} cells, but the header has {len(self._header)}"
                    faults[len(kept)] = f"{self._where(line)} has {counts}"
                kept.append(cells + [""] * (len(self._header) - len(cells)))
                lines.append(line)
        return as_batch({k: from_texts([row[k] for row in kept]) for k in chosen}, np.array(lines, np.int64), faults)

    def may_have_gap(self, rows: Iterable[Row]) -> bool:
        """Whether an empty row, among these or before them, makes it necessary to see every row that follows."""
        return not self._has_ids and (self._empty_line > 0 or not all(any(cells) for _, cells in rows))
