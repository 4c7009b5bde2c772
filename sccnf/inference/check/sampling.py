"""A random sample of a user's table, read in pieces so that a huge one takes no more memory than a small one."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.program import Extent
from sccnf.errors import SccnfError
from sccnf.runtime.binding import DataSets, Group

_KEPT, _KEPT_FAULTS = 2000, 3
_MOST_EXTENTS = 24


class _Entry(NamedTuple):
    key: float
    id: str
    extent: Extent
    data: Tensor
    is_observed: bool


@dataclass
class TableSample:
    """The valid data sets with the lowest random keys, lowest first, and counts over the whole table."""

    entries: list[_Entry] = field(default_factory=list)
    data_sets: int = 0
    invalid: int = 0
    faults: list[tuple[str, str]] = field(default_factory=list)
    sizes: Counter[tuple[tuple[str, int], ...]] = field(default_factory=Counter)

    def first(self, count: int = _KEPT) -> DataSets:
        """Each extent costs a run of its own, so only the first few that turn up are used."""
        extents = set(list(dict.fromkeys(entry.extent for entry in self.entries))[:_MOST_EXTENTS])
        chosen, alike = [entry for entry in self.entries if entry.extent in extents][:count], defaultdict(list)
        for row, entry in enumerate(chosen):
            alike[entry.extent, entry.is_observed].append(row)
        groups = [
            Group(extent, np.array(rows), torch.stack([chosen[row].data for row in rows], 1), {}, is_observed)
            for (extent, is_observed), rows in alike.items()
        ]
        return DataSets([entry.id for entry in chosen], groups, {})


def sample_table(pieces: Iterable[DataSets], rng: np.random.Generator) -> TableSample:
    sample = TableSample()
    for piece in pieces:
        sample.data_sets, sample.invalid = sample.data_sets + len(piece.ids), sample.invalid + len(piece.faults)
        sample.faults += [
            (piece.ids[k], piece.faults[k]) for k in sorted(piece.faults)[: _KEPT_FAULTS - len(sample.faults)]
        ]
        keys = rng.random(len(piece.ids))
        highest = sample.entries[-1].key if len(sample.entries) == _KEPT else 1.0
        for group in piece.groups:
            sample.sizes[group.extent.sizes] += len(group.rows)
            for k in np.flatnonzero(keys[group.rows] < highest):
                row, data = group.rows[k], group.data[:, k].clone()
                sample.entries.append(_Entry(keys[row], piece.ids[row], group.extent, data, group.is_observed))
        sample.entries = sorted(sample.entries, key=lambda entry: entry.key)[:_KEPT]
    if not sample.entries:
        raise SccnfError("no data set is valid; in the first, `{}`, {}".format(*sample.faults[0]))
    return sample
