"""A random sample of a user's table, read in pieces so that a huge one takes no more memory than a small one."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from sccnf.data.binding import DataSets, merged
from sccnf.data.samples import sample_of, take
from sccnf.errors import SccnfError
from sccnf.files.table import Array

_KEPT, _KEPT_FAULTS = 2000, 3
_MOST_SIGNATURES = 24


@dataclass
class TableCounts:
    data_sets: int = 0
    invalid: int = 0
    faults: list[tuple[str, str]] = field(default_factory=list)
    sizes: Counter[tuple[tuple[str, int], ...]] = field(default_factory=Counter)

    def count(self, pieces: Iterable[DataSets]) -> Iterator[DataSets]:
        for piece in pieces:
            self.data_sets, self.invalid = self.data_sets + len(piece.ids), self.invalid + len(piece.faults)
            faulty = sorted(piece.faults)[: _KEPT_FAULTS - len(self.faults)]
            self.faults += [(piece.ids[k], piece.faults[k]) for k in faulty]
            for group in piece.groups:
                self.sizes[group.signature.sizes] += len(group.rows)
            yield piece


@dataclass(frozen=True)
class TableSample:
    """``order`` has the sample's usable rows in random order; the ``counts`` are over the whole table."""

    table: DataSets
    order: Array
    counts: TableCounts

    def first(self, count: int = _KEPT) -> DataSets:
        return take(self.table, np.sort(self.order[:count]))


def sample_table(pieces: Iterable[DataSets], rng: np.random.Generator) -> TableSample:
    """Each signature costs a run of its own, so only the first few that turn up in the random order are used."""
    counts = TableCounts()
    table = sample_of(counts.count(pieces))
    if not table.groups:
        raise SccnfError("no data set is valid; in the first, `{}`, {}".format(*counts.faults[0]))
    table, keys = (
        replace(table, groups=merged([replace(x, labels={}) for x in table.groups])),
        rng.random(len(table.ids)),
    )
    used = sorted(table.groups, key=lambda group: keys[group.rows].min())[:_MOST_SIGNATURES]
    rows = np.concatenate([group.rows for group in used])
    return TableSample(table, rows[keys[rows].argsort()], counts)
