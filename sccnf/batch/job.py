"""Answering every shard of a table once, on all threads and all members of the process group.

The results do not depend on who answered which shard, or when.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from sccnf.batch.answerer import Answerer
from sccnf.batch.limits import Limits
from sccnf.batch.shards import Shards
from sccnf.batch.threads import run_in_threads, single_threaded_torch
from sccnf.errors import SccnfError
from sccnf.files.saved import checksum
from sccnf.guide import storage
from sccnf.process_group import current_group
from sccnf.progress import progress_bar
from sccnf.results.answers import bytes_for_each
from sccnf.results.store import CheckpointStore, Entry, fingerprint


class Job:
    """The shards of one table, the answerer that they share, and the store that takes their answers."""

    def __init__(self, answerer: Answerer, shards: Shards, store: CheckpointStore, limits: Limits) -> None:
        self._answerer = answerer
        self._shards = shards
        self._store = store
        self._limits = limits
        self._group = current_group()
        self._is_on_cpu = answerer.trained.network.runtime.device.type == "cpu"
        request = answerer.request
        self._bytes_for_each = bytes_for_each(answerer.shapes, request.kept_draws, request.predictive)

        if len(set(self._group.gather(shards.digest))) > 1:
            raise SccnfError("the processes of this job read different data: give each machine the same file")
        guide = storage.to_saved(answerer.trained)
        run = fingerprint(checksum(guide.settings, guide.tensors), request, shards.digest, self._is_on_cpu)
        self._run = self._group.gather(run)[0]
        self._names = [f"answers-{self._run}-{index}" for index in range(len(shards.counts))]

    def finish(self, resume: bool, progress: bool) -> list[str]:
        """Answer the shards that no member has answered yet, and return the names of all answers in table order.

        Afterwards every member's store holds every answer. Under ``resume``, a store that holds only another
        run's answers is an error.
        """
        if resume:
            self._store.refuse_other_runs("answers", self._run)
        finished = set().union(*self._names_held())
        waiting = [index for index, name in enumerate(self._names) if name not in finished]
        size = self._bytes_for_each * sum(self._shards.counts[index] for index in waiting)
        advice = ", or do without draws" if self._answerer.request.keep_draws else ""
        self._store.check_room(size, self._limits.memory_bytes, advice)
        self._answer(waiting[self._group.rank :: self._group.size], progress)
        self._exchange_answers()
        return self._names

    def _names_held(self) -> list[set[str]]:
        """For each member, the answers of this run on its store."""
        self._group.wait()  # members may share a folder
        own = sorted(self._store.names().intersection(self._names))
        return [set(names) for names in self._group.gather(own)]

    def _answer(self, indices: Sequence[int], progress: bool) -> None:
        counts, members = self._shards.counts, self._group.size
        title = "inferring" if members == 1 else f"inferring, as one of {members}"
        total = math.ceil(sum(counts) / members)
        done = max(0, total - sum(counts[index] for index in indices))

        def answer(index: int, check_cancelled: Callable[[], None]) -> Entry:
            def advance(sets: int) -> None:
                check_cancelled()
                bar.update(sets)

            table = self._shards[index]
            try:
                answers = self._answerer(table, advance)
            except MemoryError as error:
                raise SccnfError(
                    f"out of memory in the shard that starts with data set {table.ids[0]!r}: "
                    "use a smaller --shard-size, or fewer threads with OMP_NUM_THREADS"
                ) from error
            return answers.to_entry()

        def keep(index: int, answers: Entry) -> None:
            self._store.put(self._names[index], answers)

        with (
            progress_bar(title, progress, total=total, initial=done, unit=" data sets") as bar,
            single_threaded_torch() if self._is_on_cpu else nullcontext(1) as cores,
        ):
            fit_in_memory = self._limits.memory_bytes // max(1, max(counts) * self._bytes_for_each) - 1
            run_in_threads(answer, indices, keep, min(cores, self._limits.most_threads, len(indices), fit_in_memory))

    def _exchange_answers(self) -> None:
        """Copy each answer to the members that lack it, as they do when there is no shared disk."""
        group, held = self._group, self._names_held()
        for name in self._names:
            holders = [rank for rank, names in enumerate(held) if name in names]
            if not holders:
                raise SccnfError(f"{self._store.path(name)} was deleted during the run: repeat the run")
            if len(holders) == group.size:
                continue
            content = self._store.get(name).to_bytes() if group.rank == holders[0] else b""
            content = group.share(content, holders[0])
            if group.rank not in holders:
                self._store.put(name, Entry.read(content))
