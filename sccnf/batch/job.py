"""Answering all pieces of a table: on every core and every member of a team, and never one piece twice.

Each piece audits its share of the table. Once any audit finds a lost mode, every piece must be searched in
full, so those that were not are answered again. The results do not depend on who answered what, or when.
"""

import hashlib
import math
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext, suppress
from typing import Any

from tqdm import tqdm

from sccnf.batch import worker
from sccnf.batch.answerer import Answerer, Share, audit_size
from sccnf.batch.crew import Worker, WorkerLostError, one_thread_each
from sccnf.batch.shards import Spool
from sccnf.errors import SccnfError, SccnfWarning
from sccnf.process_group import current_group
from sccnf.progress import progress_bar
from sccnf.results.answers import Answers, bytes_for_each
from sccnf.results.store import Store, fingerprint


class Job:
    def __init__(self, answerer: Answerer, spool: Spool, store: Store) -> None:
        self._answerer, self._spool, self._store, self._team = answerer, spool, store, current_group()
        self._setup, self._search_all = worker.setup_parcel(answerer), False
        self._is_on_cpu = answerer.trained.posterior.runtime.device.type == "cpu"
        own = fingerprint(hashlib.sha256(self._setup).hexdigest(), spool.digest, self._is_on_cpu)
        digests, runs = zip(*self._team.gather([spool.digest, own]), strict=True)
        if len(set(digests)) > 1:
            raise SccnfError("the processes of this job read different data: give each machine the same file")
        self._run = runs[0]
        total = sum(spool.counts)
        self._audited = [math.ceil(audit_size(total) * count / total) for count in spool.counts]

    def finish(self, resume: bool, progress: bool) -> list[str]:
        """The names of the answers on the store, in the order of the table."""
        if resume:
            self._store.refuse_other_runs("answers", self._run)
        team, counts = self._team, self._spool.counts
        held, waiting = self._take_stock()
        self._check_room(sum(counts[k] for k in waiting))
        with one_thread_each() if self._is_on_cpu and len(counts) > 1 else nullcontext(1) as processes:
            title = "inferring" if team.size == 1 else f"inferring, as one of {team.size}"
            total = math.ceil(sum(counts) / team.size)
            while waiting:
                own = waiting[team.rank :: team.size]
                done = max(0, total - sum(counts[k] for k in own))
                with progress_bar(title, progress, total=total, initial=done, unit=" data sets") as bar:
                    self._work_off(own, min(processes, len(own)) - 1, bar)
                title, (held, waiting) = "searching for lost modes", self._take_stock()

        names = [next(x for x in self._final_names(k) if any(x in own for own in held)) for k in range(len(counts))]
        for name in (name for name in names if not all(name in own for own in held)):
            source = next(rank for rank, own in enumerate(held) if name in own)
            parcel = team.share(self._store.read(name) if team.rank == source else b"", source)
            if name not in held[team.rank]:
                self._store.put(name, parcel)
        return names

    def _take_stock(self) -> tuple[list[set[str]], list[int]]:
        """The answers that each member holds, and the pieces that still lack one."""
        self._team.wait()  # members may share a folder
        own = sorted(name for name in self._store.names() if name.startswith(f"answers-{self._run}-"))
        held = [set(names) for names in self._team.gather(own)]
        known = set().union(*held)
        self._search_all = any(name.endswith("-searched") for name in known)
        return held, [k for k in range(len(self._spool.counts)) if known.isdisjoint(self._final_names(k))]

    def _name(self, index: int, is_searched: bool) -> str:
        return f"answers-{self._run}-{index}" + "-searched" * is_searched

    def _final_names(self, index: int) -> list[str]:
        is_enough = not self._search_all or self._audited[index] >= self._spool.counts[index]
        return [self._name(index, True), *[self._name(index, False)] * is_enough]

    def _check_room(self, sets: int) -> None:
        shapes, request = self._answerer.shapes, self._answerer.request
        size = sets * bytes_for_each(shapes, request.kept_draws, request.predictive)
        self._store.check_room(size, ", or do without draws" * request.keep_draws)

    def _work_off(self, indices: Sequence[int], helpers: int, bar: "tqdm[Any]") -> None:
        queue = deque(indices)

        def take_turns(answer: Callable[[bytes, int], bytes]) -> None:
            while (index := _next_of(queue)) is not None:
                share = Share(index, self._audited[index], self._search_all)
                parcel = answer(worker.task_parcel(self._spool.parcel(index), share), self._spool.counts[index])
                is_searched = Answers.from_parcel(parcel, self._answerer.shapes).is_searched
                self._store.put(self._name(index, is_searched), parcel)
                self._store.remove([self._name(index, False)] * is_searched)
                self._search_all |= is_searched

        def keep_busy(helper: Worker) -> None:
            def answer(task: bytes, count: int) -> bytes:
                parcel = helper.ask(task)
                bar.update(count)
                return parcel

            with suppress(WorkerLostError):
                helper.prepare(self._setup)
            if helper.is_ready:
                take_turns(answer)

        with ExitStack() as stack:
            crew = [Worker(worker.__name__) for _ in range(helpers)]
            for helper in crew:
                stack.callback(helper.close)
            pool = stack.enter_context(ThreadPoolExecutor(max(1, helpers)))
            for helper in crew:
                stack.callback(helper.stop)  # first, since the pool waits for its threads
            turns = [pool.submit(keep_busy, helper) for helper in crew]
            take_turns(lambda task, _: worker.answer_task(self._answerer, task, bar.update))
            for helper, turn in zip(crew, turns, strict=True):
                if not helper.is_ready:
                    helper.stop()
                    continue
                try:
                    turn.result()
                except WorkerLostError:
                    warnings.warn(
                        "a worker process stopped, so its piece is answered again", SccnfWarning, stacklevel=2
                    )


def _next_of(queue: deque[int]) -> int | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
