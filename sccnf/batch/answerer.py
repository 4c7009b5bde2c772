"""Answering one shard of a table."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import select, sets_at_once, slices
from sccnf.backends.instance import Instance
from sccnf.backends.target import Target, keys_of
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import DataSets, Group
from sccnf.data.capacities import Capacities
from sccnf.devices import check_seed
from sccnf.errors import SccnfError
from sccnf.files.table import Array
from sccnf.guide.conditioned import ConditionedFlow
from sccnf.guide.indices import GraphIndices
from sccnf.guide.training import Trained
from sccnf.laplace.curvature import sparsity_of
from sccnf.results.answers import Answers
from sccnf.results.predictive import add_data, add_predictive
from sccnf.results.shapes import Shapes
from sccnf.samplers import predictive_check, stages
from sccnf.samplers.boundary_check import cut_short, impossible_because
from sccnf.samplers.importance import FlowProposal, Sample, batch_size, first_draws
from sccnf.samplers.outcomes import Outcome
from sccnf.samplers.settings import Settings
from sccnf.samplers.weights import equally_weighted, resample, weigh

_HIGHEST_ESS = 1_000_000
_ONLY_THE_PRIOR = "there is no observation, so this is the prior"
_NOT_FINITE = "the flow's draws are not finite: these data are far from all that it was trained on"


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


@dataclass(frozen=True)
class _Batch:
    """Data sets that are sampled together, with their rows in the table and a group for each of the instances."""

    target: Target
    rows: Array
    groups: Sequence[Group]

    def by_group(self, sets: Tensor) -> Iterator[tuple[Group, Array, Target, Tensor]]:
        """Of some ``sets``, those of each group: their rows, their target, and their places among the ``sets``."""
        which = self.target.which[sets]
        for number in which.unique().tolist():
            places = (which == number).nonzero()[:, 0]
            yield self.groups[number], self.rows[sets[places].cpu().numpy()], self.target.alone(sets[places]), places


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
        self._capacities = Capacities(trained.posterior.runtime, signatures)
        self._settings = replace(settings or Settings(), ess=request.ess)
        self._is_raw = request.raw or not trained.posterior.runtime.example.has_density

    @torch.no_grad()
    def __call__(self, table: DataSets, advance: Callable[[int], object] = lambda _: None) -> Answers:
        """Answer every data set. ``advance`` is told how many more are done."""
        request, runtime = self.request, self.trained.posterior.runtime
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
            flow = self._flow(groups if self.trained.posterior.ignores_blank_rows else [pair.own for pair in together])
            if self._is_raw:
                for sets in batch.target.everyone().split(batch_size(batch.target, request.ess)):
                    _record_raw(answers, batch, sets, flow, request.ess)
                    advance(len(sets))
            else:
                for outcome in stages.answer(batch.target, flow, self._settings):
                    _record(answers, batch, outcome)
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
            indices = self.trained.posterior.indices(pair.wide.signature)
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

    def _batch(self, table: DataSets, groups: Sequence[Group]) -> _Batch:
        runtime, rows = self.trained.posterior.runtime, np.concatenate([group.rows for group in groups])
        keys = keys_of(self.request.seed, [table.ids[row] for row in rows], runtime.device)
        return _Batch(Target.of([(runtime.at(group.signature), group.data) for group in groups], keys), rows, groups)

    def _flow(self, groups: Sequence[Group]) -> ConditionedFlow:
        network = self.trained.posterior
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


def _record(answers: Answers, batch: _Batch, outcome: Outcome) -> None:
    for group, rows, target, places in batch.by_group(outcome.sample.sets):
        sample = outcome.sample.at(places)
        answers.note(rows, method=outcome.method, ess=sample.weights.ess, k_hat=sample.weights.k_hat)
        if not outcome.reasons:
            _record_answers(answers, rows, group, target, sample)
            continue
        reasons = [outcome.reasons[place] for place in places.tolist()]
        for k in np.flatnonzero(np.array(reasons) == stages.IMPOSSIBLE):
            reasons[k] = f"{impossible_because(target[k : k + 1])}: {reasons[k]}"
        answers.withhold(rows, reasons)


def _record_answers(answers: Answers, rows: Array, group: Group, target: Target, sample: Sample) -> None:
    chosen = resample(sample.weights.normalised, predictive_check.DRAWS, target.fork("checks").uniforms(1, 1)[0, 0])
    some = sample.u.take_along_dim(chosen[None], 1)
    reasons = np.array(cut_short(target, sample.u, sample.weights.normalised))
    answers.withhold(rows[reasons != ""], reasons[reasons != ""].tolist())
    kept = torch.as_tensor(np.flatnonzero(reasons == ""), device=target.device)
    if not len(kept):
        return
    rows, target, sample = rows[reasons == ""], target[kept], sample.at(kept)
    is_atypical = predictive_check.is_atypical(target, select(some, kept))
    answers.note(rows, verdict="ok", log_evidence=sample.weights.log_evidence, atypical=is_atypical)
    _fill(answers, rows, group, target, sample.u, sample.weights.normalised)
    if sample.marginals:
        _refine(answers, rows, group, target, *sample.marginals)


def _refine(answers: Answers, rows: Array, group: Group, target: Target, u: Tensor, weights: Tensor) -> None:
    """Summarise again each array that consists of nodes, from draws with weights for each node."""
    instance, latents = target.instance, target.instance.graph.latents
    for name, values in instance.results(u, target.data, torch.zeros_like(u[0])).items():
        nodes = np.full(instance.program.variables[name].size, -1)
        for site in latents.sites:
            if site.name == name:
                first = latents.of(site)[:, :1]
                nodes[site.target.positions().reshape(site.factors, -1)] = instance.mask.node_of[first]
        if len(nodes) and (nodes >= 0).all():
            answers.refine(rows, group.labels, name, values, weights[instance.tensor(nodes)])


def _record_raw(answers: Answers, batch: _Batch, sets: Tensor, flow: ConditionedFlow, draws: int) -> None:
    """The flow's own draws. Their weights are reported where the model has a density, but never applied."""
    for group, rows, target, places in batch.by_group(sets):
        u, log_density = FlowProposal(target, flow[sets[places]], is_raw=True).draw(0, draws)
        answers.note(rows, verdict="unchecked", method="flow")
        if target.instance.program.has_density and draws >= first_draws(2):
            weights = weigh(target.log_joint(u) - log_density)
            answers.note(rows, ess=weights.ess, k_hat=weights.k_hat)
        is_finite = u.isfinite().all(0).all(0)
        failed = ~is_finite.cpu().numpy()
        answers.withhold(rows[failed], [_NOT_FINITE] * int(failed.sum()))
        if len(kept := is_finite.nonzero()[:, 0]):
            equal = u.new_full((draws, len(kept)), 1 / draws)
            _fill(answers, rows[~failed], group, target[kept], select(u, kept), equal)


def _fill(answers: Answers, rows: Array, group: Group, target: Target, u: Tensor, weights: Tensor) -> None:
    instance, names = target.instance, target.instance.program.results
    size = sum(instance.program.variables[name].size for name in names)
    for part in slices(len(rows), sets_at_once(4 * size * len(weights), u.device)):
        own, chosen = target[part], None
        values = instance.results(u[..., part], own.data, own.fork("results").uniforms(1, len(weights))[0])
        if answers.kept_draws:
            chosen = equally_weighted(own.fork("kept"), weights[:, part], answers.kept_draws)
        answers.fill(rows[part], group.labels, values, weights[:, part], chosen)
