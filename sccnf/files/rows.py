"""A table of any format as a stream of batches of rows."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from sccnf.errors import SccnfError, SccnfWarning
from sccnf.files.annotations import may_close
from sccnf.files.arrow import from_numpy, from_texts
from sccnf.files.cells import MISSING, VALUE
from sccnf.files.headings import folded
from sccnf.files.table import Array

Row = tuple[int, list[str]]  # a line number and its cells
_COMMENT = re.compile(r"#+\s|sep=|```")  # also Excel's hint of the separator, and a Markdown fence


@dataclass(frozen=True)
class Selection:
    """The ``columns`` to read, among them the ``numeric`` ones and the ``id``.

    With ``keeps_places``, a row's place is all that says what it is, so an empty row cannot just be left out.
    """

    columns: Sequence[int]
    numeric: Sequence[int]
    id: int | None = None
    keeps_places: bool = False


@dataclass(frozen=True)
class RowSource:
    """A table that can be read again and again.

    Attributes:
        place: What messages call the table.
        batches: Goes through the selected columns from the first row on, as `as_batch` makes them.
        where: Names a row for a message, given its `line`.
        separator: That of delimited text in which numbers may have decimal commas.
        depths: For each column of lists, how deeply they nest.
        is_typed: It comes from a program, so it has no closing rows.
    """

    place: str
    headings: Sequence[str]
    batches: Callable[[Selection], Iterator[pa.Table]]
    where: Callable[[int], str]
    separator: str | None = None
    depths: Mapping[int, int] = field(default_factory=dict)
    is_typed: bool = False


def as_batch(cells: Mapping[int, pa.Array], lines: Array, faults: Mapping[int, str] | None = None) -> pa.Table:
    """Return columns named by their number, with each row's `line`, and its `fault` or null."""
    reasons = pa.nulls(len(lines), pa.string())
    if faults:
        is_faulty = np.isin(np.arange(len(lines)), list(faults))
        reasons = from_texts(list(faults.values())).take(from_numpy(is_faulty.cumsum() - 1, ~is_faulty))
    return pa.Table.from_arrays([*cells.values(), from_numpy(lines), reasons], [*map(str, cells), "line", "fault"])


def is_comment(cells: Sequence[str]) -> bool:
    return bool(cells and _COMMENT.match(cells[0]))


class RowCleaner:
    """Takes the rows under a header from the top down, and leaves out empty ones, comments and further headers.

    ``order`` says where each of the first header's columns stands under the latest header.
    """

    def __init__(self, place: str, header: Sequence[str], selection: Selection, where: Callable[[int], str]) -> None:
        self._place, self._selection, self._where = place, selection, where
        self._keys = _keys(header)
        self._width = self._least_width = max((k + 1 for k, heading in enumerate(header) if heading), default=1)
        self._has_numbers = any(map(VALUE.match, header))
        self._empty_line = 0
        self.order = list(range(len(header)))

    def batch(self, rows: Iterable[Row]) -> pa.Table:
        """Return the data among these rows. One with too few or too many cells gets a fault."""
        kept, lines, faults = list[list[str]](), [], {}
        for line, cells in rows:
            if not any(cells):
                self._empty_line = self._empty_line or line
            elif order := self._order_in(cells):
                self.order = order
                self._least_width = 1 + max(order[k] for k in range(self._width) if self._keys[k] or not k)
            elif not self._is_comment(line, cells):
                if self._empty_line and self._selection.keeps_places and not may_close(cells):
                    problem = "an empty row may be missing values or not: write NA, or delete it"
                    raise SccnfError(f"{self._place}, {self._where(self._empty_line)}: {problem}")
                if not self._fits(cells):
                    found = "1 cell" if len(cells) == 1 else f"{len(cells)} cells"
                    faults[len(kept)] = f"{self._where(line)} has {found}, but should have {len(self.order)}"
                cells = cells + [""] * (len(self.order) - len(cells))
                kept.append([cells[self.order[k]] for k in self._selection.columns])
                lines.append(line)
        columns = {k: from_texts([row[n] for row in kept]) for n, k in enumerate(self._selection.columns)}
        return as_batch(columns, np.array(lines, np.int64), faults)

    def needs_every_row(self, rows: Sequence[Row]) -> bool:
        """Return whether one of these rows, or an earlier one, changes how the plain rows after it are read."""
        if self._selection.keeps_places and (self._empty_line or not all(any(cells) for _, cells in rows)):
            return True
        return any(self._order_in(cells) not in (None, self.order) for _, cells in rows)

    def _order_in(self, cells: Sequence[str]) -> list[int] | None:
        """Where each column stands, if this row is another header with the same headings, as where files are joined."""
        if not cells or (VALUE.match(cells[-1]) and not self._has_numbers):
            return None
        if cells[0].endswith(" "):  # the mark of a comment, between spaces
            cells = cells[1:]
        count = len(self._keys)
        if any(cells[count:]) or _keys([next(filter(None, cells), "")])[0] not in self._keys:
            return None
        keys = (_keys(cells) + [""] * count)[:count]
        if sorted(keys) != sorted(self._keys):
            return None
        if keys != self._keys and all(VALUE.match(key) for key in keys if key):
            return None  # under headings that are numbers, this is more likely data
        ranks = np.argsort(np.argsort(self._keys, kind="stable"))
        return np.argsort(keys, kind="stable")[ranks].tolist()

    def _fits(self, cells: Sequence[str]) -> bool:
        return len(cells) >= self._least_width and not any(cells[len(self.order) :])

    def _is_comment(self, line: int, cells: Sequence[str]) -> bool:
        """A line that is a whole row of data is data, even if its id is `# 12`."""
        if not is_comment(cells):
            return cells[0].startswith("#") and len(cells) == 1 < self._least_width
        first = self.order.index(0)
        if not self._fits(cells) or first in self._selection.numeric or cells[0].endswith(" "):
            return True
        given = [cell for k in self._selection.numeric if self.order[k] < len(cells) and (cell := cells[self.order[k]])]
        if not given or not (any(map(VALUE.match, given)) or {cell.lower() for cell in given} <= MISSING):
            return True
        if first != self._selection.id:
            message = f"`{cells[0][:40]}` starts a whole row, which is read as data; delete it if it is a comment"
            warnings.warn(f"{self._place}, {self._where(line)}: {message}", SccnfWarning, stacklevel=1)
        return False


def _keys(header: Sequence[str]) -> list[str]:
    return [folded(cell.lstrip("#\ufeff")) for cell in header]
