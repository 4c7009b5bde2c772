"""Parts of a bound table, and a sample of one that is too long to hold."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sccnf.data.binding import DataSets, Group, merged
from sccnf.files.table import Array

SETS_READ_AT_ONCE = 4096


@dataclass(frozen=True)
class SampleLimits:
    """The most data sets, and the most values in all, that the sample of a table holds."""

    sets: int = 8192
    cells: int = 2**23

    def admit(self, table: DataSets) -> bool:
        return len(table.ids) <= self.sets and sum(group.data.numel() for group in table.groups) <= self.cells


_DEFAULT_LIMITS = SampleLimits()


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


def sample_of(blocks: Iterable[DataSets], limits: SampleLimits = _DEFAULT_LIMITS, seed: int = 0) -> DataSets:
    """All of a short table. Of a long one, a uniform sample and the first data set of each combination of sizes.

    Every data set draws a uniform priority, and those below a threshold are kept. The threshold falls
    whenever the sample passes the ``limits``, so the table is read only once.
    """
    rng = np.random.default_rng(seed)
    kept, kept_priorities = DataSets([], [], {}), np.zeros(0)
    sizes_seen: set[object] = set()
    threshold = 1.0
    for block in blocks:
        priorities = rng.random(len(block.ids))
        for group in block.groups:
            if group.signature.sizes not in sizes_seen:
                sizes_seen.add(group.signature.sizes)
                priorities[group.rows[0]] = 0
        kept = _followed_by(kept, take(block, np.flatnonzero(priorities < threshold)))
        kept_priorities = np.append(kept_priorities, priorities[priorities < threshold])
        while not limits.admit(kept) and np.count_nonzero(kept_priorities) > 1:
            threshold *= 0.75
            kept = take(kept, np.flatnonzero(kept_priorities < threshold))
            kept_priorities = kept_priorities[kept_priorities < threshold]
    return kept


def _followed_by(first: DataSets, second: DataSets) -> DataSets:
    shift = len(first.ids)
    groups = merged([*first.groups, *(replace(group, rows=group.rows + shift) for group in second.groups)])
    return DataSets(first.ids + second.ids, groups, first.faults | {shift + k: x for k, x in second.faults.items()})
