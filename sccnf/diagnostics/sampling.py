"""A random sample of a user's table, read in blocks so that a huge one takes no more memory than a small one."""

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
    """Counts over a whole table, with its first few ``faults`` as pairs of an id and a reason."""

    data_sets: int = 0
    invalid: int = 0
    faults: list[tuple[str, str]] = field(default_factory=list)
    sizes: Counter[tuple[tuple[str, int], ...]] = field(default_factory=Counter)

    def count(self, blocks: Iterable[DataSets]) -> Iterator[DataSets]:
        for block in blocks:
            self.data_sets, self.invalid = self.data_sets + len(block.ids), self.invalid + len(block.faults)
            faulty = sorted(block.faults)[: _KEPT_FAULTS - len(self.faults)]
            self.faults += [(block.ids[k], block.faults[k]) for k in faulty]
            for group in block.groups:
                self.sizes[group.signature.sizes] += len(group.rows)
            yield block


@dataclass(frozen=True)
class TableSample:
    """A sample of a table, with ``counts`` over all of it. ``order`` has its usable rows in random order."""

    table: DataSets
    order: Array
    counts: TableCounts

    def first(self, count: int = _KEPT) -> DataSets:
        return take(self.table, np.sort(self.order[:count]))


def sample_table(blocks: Iterable[DataSets], rng: np.random.Generator) -> TableSample:
    """Draw a sample of a table that comes in consecutive blocks.

    Each shape signature costs a run of its own, so only the first few that turn up in the random order are used.
    """
    counts = TableCounts()
    table = sample_of(counts.count(blocks))
    if not table.groups:
        raise SccnfError("no data set is valid; in the first, `{}`, {}".format(*counts.faults[0]))
    table, keys = (
        replace(table, groups=merged([replace(x, labels={}) for x in table.groups])),
        rng.random(len(table.ids)),
    )
    used = sorted(table.groups, key=lambda group: keys[group.rows].min())[:_MOST_SIGNATURES]
    rows = np.concatenate([group.rows for group in used])
    return TableSample(table, rows[keys[rows].argsort()], counts)
