"""Rows of a table that are not data: units under the header, NONMEM's comments, and closing totals and notes.

Each filter takes and gives batches of rows, and warns of what it leaves out. ``describe`` names a line.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import pyarrow as pa

from sccnf.errors import SccnfWarning
from sccnf.files.arrow import from_numpy, list_depth, matches
from sccnf.files.cells import MISSING, VALUE
from sccnf.files.parsing import distinct, texts_in

Describe = Callable[[int], str]

_TAIL = 64  # rows
_SUMMARY = re.compile(r"((grand|overall|column) )?(totals?|sum|mean|average|avg|median)\W*(\(.*\))?", re.IGNORECASE)
# These are also plausible ids, so they count only under a summary.
_STATISTIC = re.compile(r"(sd|se|sem|st(d|andard)?\W*(dev\w*|err\w*)?|%?cv|var\w*|min\w*|max\w*|n|count)\W*", re.I)
_MIDDLE = re.compile(r"mean|average|median", re.IGNORECASE)
_NOTE = re.compile(r"\W*[^\W\d].*[:\s].*", re.DOTALL)
_NO_ID = re.compile(r"\W*(units?)?\W*", re.IGNORECASE)
_NONMEM_MARK = r"^[Cc](\s|$)"


def marks_comments(batches: Iterable[pa.Table], place: str) -> bool:
    """Return whether a first column headed `C` is NONMEM's, which holds nothing but `C` and blanks."""
    has_marks, other = False, None
    for batch in batches:
        for text in distinct(batch["0"])[0]:
            if re.match(_NONMEM_MARK, text):
                has_marks = True
            elif text.lower() not in MISSING and text != "0":
                other = other or text
    if has_marks and other:
        _warn(f"{place}: the column `C` also holds `{other[:40]}`, so rows marked `C` are data, not comments")
    return has_marks and not other


def without_comments(batches: Iterable[pa.Table], describe: Describe) -> Iterator[pa.Table]:
    """Leave out the rows that have NONMEM's `C` in their first column."""
    has_warned = False
    for batch in batches:
        is_marked = matches(texts_in(batch["0"]), _NONMEM_MARK)
        if is_marked.any() and not has_warned:
            has_warned = True
            line = batch["line"][int(is_marked.argmax())].as_py()
            _warn(f"{describe(line)}: skipped this and any other row marked `C`")
        yield batch.filter(from_numpy(~is_marked))


def without_units(
    batches: Iterator[pa.Table], numeric: Sequence[int], id_column: int | None, describe: Describe
) -> Iterator[pa.Table]:
    """Leave out a first row that has words where numbers belong, and no id. No batch that goes in may be empty."""
    for first in islice(batches, 1):
        cells = (texts_in(first[str(k)][:1])[0].as_py() for k in numeric)
        if id_column is None or _NO_ID.fullmatch(texts_in(first[str(id_column)][:1])[0].as_py()):
            given = [cell for cell in cells if cell.lower() not in MISSING]
            if len(given) >= (2 if id_column is None else 1) and not any(map(VALUE.match, given)):
                _warn(f"{describe(first['line'][0].as_py())}: skipped a row of units")
                first = first[1:]
        if len(first):
            yield first
    yield from batches


def may_close(cells: Sequence[str]) -> bool:
    """Return whether a row reads as a summary or a note, wherever it stands."""
    return bool(_SUMMARY.fullmatch(_label(cells)) or _STATISTIC.fullmatch(_label(cells))) or _is_note(cells)


def without_closing_rows(batches: Iterable[pa.Table], id_column: int | None, describe: Describe) -> Iterator[pa.Table]:
    """Leave out the totals, means and notes under a table."""
    tail = None
    for batch in batches:
        tail = batch if tail is None else pa.concat_tables([tail, batch], promote_options="permissive")
        if len(tail) > _TAIL:
            yield tail[:-_TAIL]
            tail = tail[-_TAIL:]
    if tail is None or not len(tail):
        return
    names = [name for name in tail.column_names[:-2] if not list_depth(tail[name].type)]
    rows = list(zip(*(texts_in(tail[name]).to_pylist() for name in names), strict=True))
    lines, faults = tail["line"].to_pylist(), tail["fault"].to_pylist()
    ids = None if id_column is None else [row[names.index(str(id_column))] for row in rows]
    end = len(tail)
    for k in range(len(rows) - 1, 0, -1):
        label = _label(rows[k])
        if (ids and ids[k] not in ("", label)) or any(label in row for row in rows[:k]):
            break
        stands_apart = faults[k] is not None or lines[k] - lines[k - 1] > lines[1] - lines[0]
        if end == len(tail) and not stands_apart and _MIDDLE.fullmatch(label) and _are_words(rows[:k]):
            break  # as in "low, high, average"
        if _SUMMARY.fullmatch(label) or (_is_note(rows[k]) and stands_apart):
            end = k
        elif not may_close(rows[k]):
            break
    if end < len(tail):
        rest = " and what follows it" if end + 1 < len(tail) else ""
        advice = "if it is data, give it another name"
        _warn(f"{describe(lines[end])}: skipped the closing row `{_label(rows[end])[:40]}`{rest}; {advice}")
    yield tail[:end]


def _label(cells: Sequence[str]) -> str:
    return next(filter(None, cells), "")


def _are_words(rows: Sequence[Sequence[str]]) -> bool:
    return all(re.fullmatch(r"[^\W\d]{2}\D*", _label(cells)) for cells in rows)


def _is_note(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) == 1 and bool(_NOTE.fullmatch(_label(cells)))


def _warn(message: str) -> None:
    warnings.warn(message, SccnfWarning, stacklevel=1)
