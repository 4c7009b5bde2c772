"""Reading a table once, before any inference, into shards that are each answered on their own.

So a fault of the whole file shows at once, and the columns of the results and the time left are known. The
shards depend on the data, the request and the limits, never on the file's format or the number of threads.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch

from sccnf.backends.batching import slices
from sccnf.batch.answerer import Request
from sccnf.batch.limits import Limits
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Binder, DataSets, Group
from sccnf.data.samples import take
from sccnf.errors import SccnfWarning
from sccnf.files.data import Data
from sccnf.files.table import Array, Headings
from sccnf.process_group import current_group
from sccnf.progress import progress_bar
from sccnf.results.shapes import Shapes
from sccnf.results.store import CheckpointStore, Entry, fingerprint


class Shards:
    """The consecutive parts of one table, which wait on a checkpoint store.

    Attributes:
        counts: The number of data sets in each shard.
        valid: The number of data sets, in all shards, that could be bound to the model.
        signatures: Those of the valid data sets.
        digest: A hash of the contents of all shards.
    """

    def __init__(self, binder: Binder, store: CheckpointStore, request: Request, limits: Limits) -> None:
        self._binder = binder
        self._store = store
        self._request = request
        self._limits = limits
        self._is_on_cpu = binder.runtime.device.type == "cpu"
        self._factor = 1 if self._is_on_cpu else limits.gpu_factor
        self._names: list[str] = []
        self.counts: list[int] = []
        self.valid = 0
        self.signatures: set[ShapeSignature] = set()
        self.digest = ""

    def read(self, data: Data, columns: Headings | None, progress: bool) -> Shapes:
        """Bind the table to the model, store its shards, and return the shapes that its results need."""

        def groups() -> Iterator[Group]:
            with progress_bar("reading", progress, unit=" data sets", delay=1) as bar:
                for block in self._binder.pieces(data, self._limits.shard_sets * self._factor, columns=columns):
                    for part in slices(len(block.ids), self._shard_size(block)):
                        self._keep(take(block, np.arange(part.start, part.stop)))
                    _warn_of_similar_names(block.ids, "ids")
                    bar.update(len(block.ids))
                    yield from block.groups

        shapes = Shapes.of(self._binder, groups())
        for labels in shapes.labels.values():
            _warn_of_similar_names(labels, "groups")
        return shapes

    def __getitem__(self, index: int) -> DataSets:
        return _from_entry(self._store.get(self._names[index]), self._binder.runtime.device)

    def __iter__(self) -> Iterator[DataSets]:
        return (self[index] for index in range(len(self.counts)))

    def clear(self) -> None:
        """Remove the shards from the store."""
        self._store.remove(self._names)

    def _keep(self, shard: DataSets) -> None:
        entry = _to_entry(shard)
        self.digest = fingerprint(self.digest, entry.digest())
        # Members of a process group may share the folder, and each removes its own shards.
        name = f"data-{self.digest}-{current_group().rank}"
        self._store.put(name, entry)
        self._names.append(name)
        self.counts.append(len(shard.ids))
        self.signatures.update(group.signature for group in shard.groups)
        self.valid += sum(len(group.rows) for group in shard.groups)

    def _shard_size(self, block: DataSets) -> int:
        """The most data sets in a shard of this block, judged by its largest data set."""
        limits, request = self._limits, self._request
        work = numbers = 1  # of one draw for one data set
        for group in block.groups:
            instance = self._binder.runtime.at(group.signature)
            program, data_size = instance.program, len(instance.graph.data)
            work = max(work, instance.work if program.has_density else data_size)
            numbers = max(numbers, sum(program.variables[name].size for name in program.results))
            if request.predictive:
                numbers = max(numbers, data_size // 4)

        size = limits.shard_work // work
        if self._is_on_cpu:
            # Shards grow with the part of the table that has been read, so a short table has several too.
            sets_read = sum(self.counts) + len(block.ids)
            size = min(size, max(limits.least_work // work, -(-sets_read // limits.fewest_shards)))
        size = min(max(size, limits.fewest_sets), limits.shard_draws // (request.ess * numbers))
        return max(1, size * self._factor)


def _warn_of_similar_names(names: Sequence[str], what: str) -> None:
    """Warn of a name that seems to be another one typed again: `81` among `081`, or `tue` among `Tue`."""
    first_spellings: dict[str, str] = {}
    for name in names:
        first = first_spellings.setdefault(name.casefold().lstrip("0"), name)
        if first != name:
            message = f"the {what} `{first}` and `{name}` are kept apart; if they are one, spell them alike"
            warnings.warn(message, SccnfWarning, stacklevel=1)
            return


def _to_entry(shard: DataSets) -> Entry:
    groups = [{"signature": asdict(x.signature), "labels": dict(sorted(x.labels.items()))} for x in shard.groups]
    arrays: dict[str, Array] = {}
    for k, group in enumerate(shard.groups):
        arrays |= {f"rows {k}": group.rows, f"data {k}": group.data.contiguous().cpu().numpy()}
    return Entry({"ids": shard.ids, "faults": sorted(shard.faults.items()), "groups": groups}, arrays)


def _from_entry(entry: Entry, device: torch.device) -> DataSets:
    groups = [
        Group(
            ShapeSignature.from_dict(group["signature"]),
            entry.arrays[f"rows {k}"],
            torch.from_numpy(entry.arrays[f"data {k}"]).to(device),
            {size: tuple(labels) for size, labels in group["labels"].items()},
            is_observed=True,
        )
        for k, group in enumerate(entry.header["groups"])
    ]
    return DataSets(entry.header["ids"], groups, dict(entry.header["faults"]))
