"""From a user's table to its result, with a trained guide or with one that is trained on the way."""

import os
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from sccnf.batch import worker
from sccnf.batch.answerer import Answerer, Request
from sccnf.batch.job import Job
from sccnf.batch.shards import Spool
from sccnf.data.binding import Binder
from sccnf.data.designs import Designs
from sccnf.data.samples import sample_of
from sccnf.files.data import Data
from sccnf.files.table import Headings
from sccnf.guide import training
from sccnf.guide.settings import Settings
from sccnf.process_group import current_group
from sccnf.results.answers import Answers
from sccnf.results.result import Origin, Result
from sccnf.results.store import Store, fingerprint


class Study:
    """With a ``checkpoint`` folder, the same study goes on from whatever an earlier run finished.

    Under ``resume``, finding only another study's work there is an error.
    """

    def __init__(
        self, binder: Binder, request: Request, checkpoint: str | Path | None, resume: bool, progress: bool
    ) -> None:
        self._binder, self._request, self._resume, self._progress = binder, request, resume, progress
        self._store = Store(checkpoint)
        self._spool = Spool(binder, self._store, request)
        self._origin = Origin()

    def answer(self, data: Data, columns: Headings | None, guide: Callable[[], training.Trained]) -> Result:
        """``guide`` is called once the table is read, unless no data set is valid."""
        store, spool, request = self._store, self._spool, self._request
        self._origin.files.extend([os.path.abspath(data)] if isinstance(data, str | Path) else [])
        try:
            shapes = spool.read(data, columns, self._progress)
            if spool.valid:
                names = Job(Answerer(guide(), shapes, request), spool, store).finish(self._resume, self._progress)
            else:
                run = fingerprint(spool.digest, shapes, request)
                names = [f"invalid-{run}-{k}" for k in range(len(spool.counts))]
                for name, table in zip(names, spool, strict=True):
                    store.put(name, Answers.blank(shapes, table, request.kept_draws, request.predictive).to_parcel())
        finally:
            spool.clear()
            store.close()
        return Result(store, names, sum(spool.counts), shapes, request, self._origin)

    def train(self, settings: Settings, budget: training.Budget, for_this_table: bool) -> training.Trained:
        store, runtime, team = self._store, self._binder.runtime, current_group()
        if for_this_table:
            budget = replace(budget, rows=sum(self._spool.counts) * max(1, self._request.ess // 400))
        designs = Designs(runtime, sample_of(self._spool))
        run = fingerprint(training.fingerprint(designs), asdict(settings), asdict(budget), runtime.device.type)
        if self._resume:
            store.refuse_other_runs("guide", run)
        finished, unfinished = f"guide-{run}-trained", f"guide-{run}-training"
        self._origin.guides.append(finished)
        if parcel := team.share(store.read(finished) if team.is_leader and finished in store.names() else b""):
            return worker.open_guide(parcel, runtime.device)
        trained = training.train(designs, settings, budget, self._progress, store.path(unfinished), resume=True)
        if store.folder is not None and team.is_leader:
            store.put(finished, worker.guide_parcel(trained))
            store.remove([unfinished])
        return trained
