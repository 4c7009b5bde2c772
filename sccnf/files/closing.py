"""The totals, means and notes that people put under a table."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa

from sccnf.errors import SccnfWarning
from sccnf.files.arrow import list_depth
from sccnf.files.parsing import texts_in

_TAIL = 64  # rows
_SUMMARY = re.compile(r"((grand|overall|column) )?(totals?|sum|mean|average|avg|median)\W*(\(.*\))?", re.IGNORECASE)
# These are also plausible ids, so they count only under a summary.
_STATISTIC = re.compile(r"(sd|se|sem|st(d|andard)?\W*(dev\w*|err\w*)?|%?cv|var\w*|min\w*|max\w*|n|count)\W*", re.I)
_MIDDLE = re.compile(r"mean|average|median", re.IGNORECASE)
_NOTE = re.compile(r"\W*[^\W\d].*[:\s].*", re.DOTALL)


def may_close(cells: Sequence[str]) -> bool:
    """Whether a row reads as a summary or a note, wherever it stands."""
    return bool(_SUMMARY.fullmatch(_label(cells)) or _STATISTIC.fullmatch(_label(cells))) or _is_note(cells)


def without_closing_rows(
    batches: Iterable[pa.Table], id_column: int | None, describe: Callable[[int], str]
) -> Iterator[pa.Table]:
    """Leave them out, with a warning. No batch that comes out is empty."""
    tail = None
    for batch in batches:
        tail = batch if tail is None else pa.concat_tables([tail, batch], promote_options="permissive")
        if len(tail) > _TAIL:
            yield tail[:-_TAIL]
            tail = tail[-_TAIL:]
    if tail is None or not len(tail):
        return
    names = [name for name in tail.column_names[:-2] if not list_depth(tail[name].type)]
    rows = list(zip(*(texts_in(tail[name].combine_chunks()).to_pylist() for name in names), strict=True))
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
        rest = " and what follows it" * (end + 1 < len(tail))
        message = f"skipped the closing row `{_label(rows[end])[:40]}`{rest}; if it is data, give it another name"
        warnings.warn(f"{describe(lines[end])}: {message}", SccnfWarning, stacklevel=1)
    yield tail[:end]


def _label(cells: Sequence[str]) -> str:
    return next(filter(None, cells), "")


def _are_words(rows: Sequence[Sequence[str]]) -> bool:
    return all(re.fullmatch(r"[^\W\d]{2}\D*", _label(cells)) for cells in rows)


def _is_note(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) == 1 and bool(_NOTE.fullmatch(_label(cells)))
