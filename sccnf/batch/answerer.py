"""Answering one shard of a table."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once, slices
from sccnf.backends.instance import Instance
from sccnf.backends.target import Target, keys_of
from sccnf.batch.recording import Batch, record, record_raw
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import DataSets, Group
from sccnf.data.capacities import Capacities
from sccnf.devices import check_seed
from sccnf.errors import SccnfError
from sccnf.guide.conditioned import ConditionedFlow
from sccnf.guide.indices import GraphIndices
from sccnf.guide.training import Trained
from sccnf.laplace.curvature import sparsity_of
from sccnf.results.answers import Answers
from sccnf.results.predictive import add_data, add_predictive
from sccnf.results.shapes import Shapes
from sccnf.samplers import stages
from sccnf.samplers.importance import batch_size
from sccnf.samplers.settings import Settings

_HIGHEST_ESS = 1_000_000
_ONLY_THE_PRIOR = "there is no observation, so this is the prior"


@dataclass(frozen=True)
class Request:
    ess: int = 400
    raw: bool = False
    keep_draws: bool = False
    seed: int = 0
    predictive: bool = False

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if not 2 <= self.ess <= _HIGHEST_ESS or self.ess != int(self.ess):
            raise SccnfError(f"ess must be a whole number between 2 and {_HIGHEST_ESS:,}, not {self.ess}")
        if self.keep_draws not in (True, False):
            raise SccnfError("`draws` is True or False: `ess` sets their number")
        if self.predictive and not self.keep_draws:
            raise SccnfError("predictions are made from the draws, so they need draws=True")
        for field in fields(self):  # NumPy's scalars do not suit JSON
            object.__setattr__(self, field.name, (bool if field.type is bool else int)(getattr(self, field.name)))

    @property
    def kept_draws(self) -> int:
        return self.ess * self.keep_draws


class _Pair(NamedTuple):
    """The same data sets at their own sizes, and at their capacity."""

    own: Group
    wide: Group


class Answerer:
    """Data sets of nearby sizes among the table's ``signatures`` share a density.

    ``settings`` are for tests and benchmarks, which may switch stages off.
    """

    def __init__(
        self,
        trained: Trained,
        shapes: Shapes,
        request: Request,
        settings: Settings | None = None,
        signatures: Iterable[ShapeSignature] = (),
    ) -> None:
        self.trained, self.shapes, self.request = trained, shapes, request
        self._capacities = Capacities(trained.network.runtime, signatures)
        self._settings = replace(settings or Settings(), ess=request.ess)
        self._is_raw = request.raw or not trained.network.runtime.example.has_density

    @torch.no_grad()
    def __call__(self, table: DataSets, advance: Callable[[int], object] = lambda _: None) -> Answers:
        """Answer every data set. ``advance`` is told how many more are done."""
        request, runtime = self.request, self.trained.network.runtime
        answers = Answers.blank(self.shapes, table, request.kept_draws, request.predictive)
        pairs = [_Pair(group, self._capacities.widened(group)) for group in table.groups]
        for group, wide in pairs:
            answers.note(group.rows, reason=_outside_training(group, self.trained.sizes))
            unobserved = group.rows[_observes_nothing(runtime.at(wide.signature), wide.data).cpu().numpy()]
            answers.explain(unobserved, [_ONLY_THE_PRIOR] * len(unobserved))
        advance(len(table.faults))

        for together in self._sampled_together(pairs):
            groups = _joined_runs([pair.wide for pair in together])
            batch = self._batch(table, groups)
            flow = self._flow(groups if self.trained.network.ignores_blank_rows else [pair.own for pair in together])
            if self._is_raw:
                for sets in batch.target.everyone().split(batch_size(batch.target, request.ess)):
                    record_raw(answers, batch, sets, flow, request.ess)
                    advance(len(sets))
            else:
                for outcome in stages.answer(batch.target, flow, self._settings):
                    record(answers, batch, outcome)
                    advance(len(outcome.sample.sets))

        if request.keep_draws:
            for group in table.groups:
                add_data(answers, runtime.at(group.signature), group)
                if request.predictive:
                    add_predictive(answers, self._batch(table, [group]).target, group)
        return answers

    def _sampled_together(self, pairs: Sequence[_Pair]) -> Iterator[list[_Pair]]:
        """Parts of groups that have the same latents and the same graph between them, as many as fit in memory."""
        by_graph = defaultdict[Hashable, list[tuple[_Pair, int]]](list)
        for pair in sorted(pairs, key=lambda pair: pair.wide.signature.sizes):
            indices = self.trained.network.indices(pair.wide.signature)
            held = 64 * len(indices) + 2 * len(indices.instance.graph.data)
            by_graph[_latent_graph(indices)].append((pair, sets_at_once(held, pair.wide.data.device)))
        for alike in by_graph.values():
            most, waiting, count = min(most for _, most in alike), list[_Pair](), 0
            for pair, _ in alike:
                for part in slices(len(pair.own.rows), most):
                    if count + part.stop - part.start > most:
                        yield waiting
                        waiting, count = [], 0
                    parts = (replace(x, rows=x.rows[part], data=x.data[:, part].contiguous()) for x in pair)
                    waiting.append(_Pair(*parts))
                    count += part.stop - part.start
            yield waiting

    def _batch(self, table: DataSets, groups: Sequence[Group]) -> Batch:
        runtime, rows = self.trained.network.runtime, np.concatenate([group.rows for group in groups])
        keys = keys_of(self.request.seed, [table.ids[row] for row in rows], runtime.device)
        return Batch(Target.of([(runtime.at(group.signature), group.data) for group in groups], keys), rows, groups)

    def _flow(self, groups: Sequence[Group]) -> ConditionedFlow:
        network = self.trained.network
        contexts = [network.condition(network.prepare(group.signature, group.data)) for group in groups]
        return ConditionedFlow.joined(network, contexts)


def _joined_runs(groups: Sequence[Group]) -> list[Group]:
    """Consecutive groups of one signature and the same labels as one, with the data sets in the same order."""
    runs = [list(run) for _, run in groupby(groups, lambda group: (group.signature, group.labels))]
    return [
        replace(run[0], rows=np.concatenate([x.rows for x in run]), data=torch.cat([x.data for x in run], 1))
        for run in runs
    ]


def _latent_graph(indices: GraphIndices) -> Hashable:
    mask = indices.mask
    parents = (
        sparsity_of(indices.instance).parents if indices.instance.program.has_density and len(mask) else mask.latents
    )
    enumeration = indices.instance.density.enumeration
    states = None if enumeration is None else (enumeration.values.shape, enumeration.values.tobytes())
    return mask.latents.tobytes(), states, mask.parents, parents.tobytes(), tuple(indices.families.tolist())


def _observes_nothing(instance: Instance, data: Tensor) -> Tensor:
    numbering = instance.graph.data
    observed = [data[numbering.slices[site]] for site in numbering.sites if site.role == "observed"]
    return torch.cat([data[:0], *observed]).isnan().all(0)


def _outside_training(group: Group, trained: Mapping[str, tuple[int, int]]) -> str:
    return "; ".join(
        f"{size} = {value} is outside the trained range, {trained[size][0]} to {trained[size][1]}"
        for size, value in group.signature.sizes
        if not trained[size][0] <= value <= trained[size][1]
    )
