"""Reading a table once, before any inference, into pieces that are each answered on their own.

So a fault of the whole file shows at once, and the columns of the results and the time left are known.
The pieces depend on the data and the request alone, never on the file's format or the number of workers.
"""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch

from sccnf.backends.batching import slices
from sccnf.batch.answerer import Request
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Binder, DataSets, Group
from sccnf.data.samples import SETS_READ_AT_ONCE, take
from sccnf.errors import SccnfWarning
from sccnf.files.data import Data
from sccnf.files.table import Array, Headings
from sccnf.process_group import current_group
from sccnf.progress import progress_bar
from sccnf.results.shapes import Shapes
from sccnf.results.store import Store, fingerprint, pack, unpack

_WORK_IN_A_PIECE, _FEWEST_SETS = 2**19, 16
_DRAWN_IN_A_PIECE = 2**24  # numbers
_GPU_FACTOR = 16


class Spool:
    """``counts`` has each piece's number of data sets; ``digest`` stands for all their contents."""

    def __init__(self, binder: Binder, store: Store, request: Request) -> None:
        self._binder, self._store, self._request, self._names = binder, store, request, list[str]()
        self._hash = hashlib.sha256()
        self._factor = 1 if binder.runtime.device.type == "cpu" else _GPU_FACTOR
        self.counts: list[int] = []
        self.valid = 0

    def read(self, data: Data, columns: Headings | None, progress: bool) -> Shapes:
        def groups() -> Iterator[Group]:
            with progress_bar("reading", progress, unit=" data sets", delay=2) as bar:
                for table in self._binder.pieces(data, SETS_READ_AT_ONCE * self._factor, columns=columns):
                    for part in slices(len(table.ids), self._piece_size(table)):
                        self._keep(take(table, np.arange(part.start, part.stop)))
                    _warn_of_twins(table.ids, "ids")
                    bar.update(len(table.ids))
                    yield from table.groups

        shapes = Shapes.of(self._binder, groups())
        for labels in shapes.labels.values():
            _warn_of_twins(labels, "groups")
        return shapes

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def parcel(self, index: int) -> bytes:
        return self._store.read(self._names[index])

    def __iter__(self) -> Iterator[DataSets]:
        return (from_parcel(self.parcel(k), self._binder.runtime.device) for k in range(len(self.counts)))

    def clear(self) -> None:
        self._store.remove(self._names)

    def _keep(self, table: DataSets) -> None:
        parcel = _to_parcel(table)
        self._hash.update(parcel)
        # Named by content, so that another run in this folder can never stand in for it.
        self._names.append(f"data-{fingerprint(self.digest, self._request, current_group().rank)}")
        self._store.put(self._names[-1], parcel)
        self.counts.append(len(table.ids))
        self.valid += sum(len(group.rows) for group in table.groups)

    def _piece_size(self, table: DataSets) -> int:
        """A piece takes some seconds, which is all that a kill costs, and its draws fit in memory."""
        size = len(table.ids)
        for instance in (self._binder.runtime.at(group.signature) for group in table.groups):
            program = instance.program
            drawn = self._request.ess * max(1, sum(program.variables[name].size for name in program.results))
            drawn = max(drawn, self._request.ess * len(instance.graph.data) * self._request.predictive // 4)
            work = instance.work if program.has_density else len(instance.graph.data)
            most = min(max(_FEWEST_SETS, _WORK_IN_A_PIECE // max(1, work)), _DRAWN_IN_A_PIECE // drawn)
            size = min(size, max(1, most * self._factor))
        return size


def _warn_of_twins(names: Sequence[str], what: str) -> None:
    """A cell that someone typed again: `81` among `081`, or `tue` among `Tue`."""
    first: dict[str, str] = {}
    for name in names:
        if (twin := first.setdefault(name.casefold().lstrip("0"), name)) != name:
            message = f"the {what} `{twin}` and `{name}` are kept apart; if they are one, spell them alike"
            warnings.warn(message, SccnfWarning, stacklevel=1)
            return


def _to_parcel(table: DataSets) -> bytes:
    groups = [{"signature": asdict(x.signature), "labels": dict(sorted(x.labels.items()))} for x in table.groups]
    arrays: dict[str, Array] = {}
    for k, group in enumerate(table.groups):
        arrays |= {f"rows {k}": group.rows, f"data {k}": group.data.contiguous().cpu().numpy()}
    return pack({"ids": table.ids, "faults": sorted(table.faults.items()), "groups": groups}, arrays)


def from_parcel(parcel: bytes, device: torch.device) -> DataSets:
    header, arrays = unpack(parcel)
    groups = [
        Group(
            ShapeSignature.from_dict(group["signature"]),
            arrays[f"rows {k}"],
            torch.from_numpy(arrays[f"data {k}"]).to(device),
            {size: tuple(labels) for size, labels in group["labels"].items()},
            is_observed=True,
        )
        for k, group in enumerate(header["groups"])
    ]
    return DataSets(header["ids"], groups, dict(header["faults"]))
