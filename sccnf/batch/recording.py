"""From the samplers' outcomes to rows of answers, by way of the last checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import select, sets_at_once, slices
from sccnf.backends.target import Target
from sccnf.data.binding import Group
from sccnf.files.table import Array
from sccnf.guide.conditioned import ConditionedFlow
from sccnf.results.answers import Answers
from sccnf.samplers import predictive_check, stages
from sccnf.samplers.boundary_check import cut_short, impossible_because
from sccnf.samplers.importance import FlowProposal, Sample, first_draws
from sccnf.samplers.outcomes import Outcome
from sccnf.samplers.weights import equally_weighted, resample, weigh

_NOT_FINITE = "the flow's draws are not finite: these data are far from all that it was trained on"


@dataclass(frozen=True)
class Batch:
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


def record(answers: Answers, batch: Batch, outcome: Outcome) -> None:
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


def record_raw(answers: Answers, batch: Batch, sets: Tensor, flow: ConditionedFlow, draws: int) -> None:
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
