"""From a user's table to its result, with a trained guide or with one that is trained on the way."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import torch

from sccnf.batch.answerer import Answerer, Request
from sccnf.batch.job import Job
from sccnf.batch.limits import Limits
from sccnf.batch.shards import Shards
from sccnf.data.binding import Binder
from sccnf.data.designs import Designs
from sccnf.data.samples import sample_of
from sccnf.devices import HOST
from sccnf.errors import SccnfError
from sccnf.files.data import Data
from sccnf.files.saved import Saved
from sccnf.files.table import Headings
from sccnf.guide import storage, training
from sccnf.guide.settings import Settings
from sccnf.process_group import current_group
from sccnf.progress import stopwatch
from sccnf.results.answers import Answers, bytes_for_each
from sccnf.results.result import Origin, Result
from sccnf.results.shapes import Shapes
from sccnf.results.store import CheckpointStore, Entry, fingerprint


class Study:
    """One table's way to its result: reading it into shards, training a guide if need be, and answering.

    With a ``checkpoint`` folder, the same study goes on from whatever an earlier run finished. Under ``resume``,
    finding only another study's work there is an error.
    """

    def __init__(
        self,
        binder: Binder,
        request: Request,
        limits: Limits,
        checkpoint: str | Path | None,
        resume: bool,
        progress: bool,
    ) -> None:
        self._binder = binder
        self._request = request
        self._limits = limits
        self._resume = resume
        self._progress = progress
        self._store = CheckpointStore(checkpoint)
        self._shards = Shards(binder, self._store, request, limits)
        self._origin = Origin()

    def answer(self, data: Data, columns: Headings | None, guide: Callable[[], training.Trained]) -> Result:
        """Answer every data set. ``guide`` is called once the table is read, unless no data set is valid."""
        store, shards = self._store, self._shards
        if isinstance(data, str | Path):
            self._origin.files.append(os.path.abspath(data))
        with store.opened():
            try:
                shapes = shards.read(data, columns, self._progress)
                self._check_shards_fit(shapes)
                if shards.valid:
                    answerer = Answerer(guide(), shapes, self._request, signatures=shards.signatures)
                    job = Job(answerer, shards, store, self._limits)
                    names = job.finish(self._resume, self._progress)
                else:
                    names = self._store_invalid(shapes)
            finally:
                shards.clear()
        return Result(store, names, sum(shards.counts), shapes, self._request, self._origin)

    def train(self, settings: Settings, budget: training.Budget, for_this_table: bool) -> training.Trained:
        """Train a guide on a sample of the shards, or take up the one that an earlier run left on the store.

        With ``for_this_table``, there is only as much training as shortens this job, which may be none.
        """
        store, runtime, group = self._store, self._binder.runtime, current_group()
        if for_this_table:
            budget = replace(budget, rows=self._shards.valid * max(1, self._request.ess // Request().ess))
        with stopwatch("sampling the table", self._progress):
            designs = Designs(runtime, sample_of(self._shards, self._limits.sample))
        run = fingerprint(training.fingerprint(designs), asdict(settings), asdict(budget), runtime.device.type)
        if self._resume:
            store.refuse_other_runs("guide", run)
        finished, unfinished = f"guide-{run}-trained", f"guide-{run}-training"
        self._origin.guides.append(finished)

        stored = b""
        if group.is_leader and finished in store.names():
            stored = store.get(finished).to_bytes()
        stored = group.share(stored)
        if stored:
            return _guide_from_entry(Entry.read(stored), runtime.device)
        trained = training.train(designs, settings, budget, self._progress, store.path(unfinished), resume=True)
        if store.folder is not None and group.is_leader:
            store.put(finished, _guide_to_entry(trained))
            store.remove([unfinished])
        return trained

    def _check_shards_fit(self, shapes: Shapes) -> None:
        """Results have room for the table's largest sizes and all its labels, which no shard's size allows for."""
        request, limit = self._request, self._limits.memory_bytes
        sets = max(self._shards.counts, default=0)
        size = sets * bytes_for_each(shapes, request.kept_draws, request.predictive)
        if size > limit:
            advice = ", or do without draws" if request.keep_draws else ""
            raise SccnfError(
                f"the results of {sets:,} data sets would take {size / 2**30:.0f} GiB, past the limit of "
                f"{limit / 2**30:.3g}: answer data sets with other sizes or labels apart{advice}"
            )

    def _store_invalid(self, shapes: Shapes) -> list[str]:
        """Store the answers of a table that has no valid data set, and so needs no guide."""
        request = self._request
        run = fingerprint(self._shards.digest, shapes, request)
        names = []
        for index, shard in enumerate(self._shards):
            names.append(f"invalid-{run}-{index}")
            self._store.put(names[-1], Answers.blank(shapes, shard, request.kept_draws, request.predictive).to_entry())
        return names


def _guide_to_entry(trained: training.Trained) -> Entry:
    saved = storage.to_saved(trained)
    return Entry(saved.settings, {name: x.cpu().numpy() for name, x in saved.tensors.items()})


def _guide_from_entry(entry: Entry, device: torch.device) -> training.Trained:
    tensors = {name: torch.tensor(x, device=HOST) for name, x in entry.arrays.items()}
    return storage.from_saved(Saved(storage.KIND, entry.header, tensors), device)
