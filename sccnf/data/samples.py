"""Parts of a bound table, and a sample of one that is too long to hold."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from sccnf.data.binding import DataSets, Group, merged
from sccnf.files.table import Array

_MOST_SETS, _MOST_CELLS = 8192, 2**23
SETS_READ_AT_ONCE = 4096


def take(table: DataSets, rows: Array) -> DataSets:
    """Some rows, given in rising order, as a table of their own."""
    if len(rows) == len(table.ids):
        return table
    groups = [replace(x, rows=np.searchsorted(rows, x.rows)) for x in restricted(table.groups, rows)]
    faults = {k: table.faults[row] for k, row in enumerate(rows.tolist()) if row in table.faults}
    return DataSets([table.ids[row] for row in rows], groups, faults)


def restricted(groups: Sequence[Group], rows: Array) -> list[Group]:
    """Those of the groups' data sets that are among the ``rows``."""
    places = ((group, np.flatnonzero(np.isin(group.rows, rows))) for group in groups)
    return [replace(group, rows=group.rows[kept], data=group.data[:, kept]) for group, kept in places if len(kept)]


def sample_of(pieces: Iterable[DataSets]) -> DataSets:
    """All of a short table. Of a long one, a few thousand random rows and the first of each set of sizes."""
    rng, kept, lots, seen, limit = np.random.default_rng(0), DataSets([], [], {}), np.zeros(0), set[object](), 1.0
    for piece in pieces:
        drawn = rng.random(len(piece.ids))
        for group in piece.groups:
            if group.signature.sizes not in seen:
                seen.add(group.signature.sizes)
                drawn[group.rows[0]] = 0
        kept = _followed_by(kept, take(piece, np.flatnonzero(drawn < limit)))
        lots = np.append(lots, drawn[drawn < limit])
        while _is_too_large(kept) and np.count_nonzero(lots) > 1:
            limit *= 0.75
            kept, lots = take(kept, np.flatnonzero(lots < limit)), lots[lots < limit]
    return kept


def _is_too_large(table: DataSets) -> bool:
    return len(table.ids) > _MOST_SETS or sum(group.data.numel() for group in table.groups) > _MOST_CELLS


def _followed_by(first: DataSets, second: DataSets) -> DataSets:
    shift = len(first.ids)
    groups = merged([*first.groups, *(replace(group, rows=group.rows + shift) for group in second.groups)])
    return DataSets(first.ids + second.ids, groups, first.faults | {shift + k: x for k, x in second.faults.items()})
