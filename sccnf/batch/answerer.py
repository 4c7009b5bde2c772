"""Answering one shard of a table."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.batching import columns, sets_at_once, slices
from sccnf.backends.instance import Instance
from sccnf.data.binding import DataSets, Group
from sccnf.data.samples import restricted
from sccnf.devices import check_seed, seeded
from sccnf.errors import SccnfError
from sccnf.files.table import Array
from sccnf.guide.training import Trained
from sccnf.results.answers import Answers
from sccnf.results.predictive import add_data, add_predictive
from sccnf.results.shapes import Shapes
from sccnf.samplers import predictive_check as surprise
from sccnf.samplers.boundary_check import cut_short, impossible_because
from sccnf.samplers.importance import FlowProposal, batch_size, first_draws
from sccnf.samplers.noise import Noise, keys_of
from sccnf.samplers.stages import IMPOSSIBLE, Ladder, Outcome
from sccnf.samplers.target import Target
from sccnf.samplers.weights import resample, weigh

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


class Answerer:
    def __init__(self, trained: Trained, shapes: Shapes, request: Request) -> None:
        self.trained, self.shapes, self.request = trained, shapes, request
        self._is_raw = request.raw or not trained.posterior.runtime.example.has_density
        self._noise = Noise(request.seed, is_defensive=not self._is_raw)

    @torch.no_grad()
    def __call__(self, table: DataSets, advance: Callable[[int], object] = lambda _: None) -> Answers:
        """Answer every data set, searching each for lost modes. ``advance`` is told how many more are done."""
        request, runtime, records = self.request, self.trained.posterior.runtime, self.trained.history.records
        answers = Answers.blank(self.shapes, table, request.kept_draws, request.predictive)
        for group in table.groups:
            answers.note(group.rows, reason=_outside_training(group, self.trained.sizes))
            unobserved = group.rows[_observes_nothing(runtime.at(group.signature), group.data).cpu().numpy()]
            answers.explain(unobserved, [_ONLY_THE_PRIOR] * len(unobserved))
        advance(len(table.faults))
        seed = zlib.crc32(f"{request.seed} {table.ids[:1]!a}".encode())
        valid = np.setdiff1d(np.arange(len(table.ids)), list(table.faults))
        ladder = Ladder(request.ess, self._noise, records[-1].score if records else 0.0)
        with seeded(seed, runtime.device):
            self._answer_rows(answers, table, valid, ladder, True, advance)
            for group in table.groups if request.keep_draws else ():
                add_data(answers, runtime.at(group.signature), group)
                if request.predictive:
                    add_predictive(answers, runtime.at(group.signature), group)
        return answers

    def _answer_rows(
        self,
        answers: Answers,
        table: DataSets,
        chosen: Array,
        ladder: Ladder,
        search_all: bool,
        advance: Callable[[int], object],
    ) -> None:
        for group, rows, target in self._targets(table, chosen):
            for part in slices(len(rows), batch_size(target, self.request.ess)) if self._is_raw else ():
                _record_raw(answers, rows[part], group, FlowProposal(target[part], self._noise), self.request.ess)
                advance(len(rows[part]))
            for outcome in () if self._is_raw else ladder.climb(target, search_all):
                _record(answers, rows[outcome.sample.sets.cpu().numpy()], group, target, outcome)
                advance(len(outcome.sample.sets))

    def _targets(self, table: DataSets, chosen: Array) -> Iterator[tuple[Group, Array, Target]]:
        posterior, groups = self.trained.posterior, restricted(table.groups, chosen)
        for group in groups:
            instance, device = posterior.indices(group.signature).instance, group.data.device
            held = 64 * len(instance.mask) + 8 * len(instance.graph.data) + 2 * instance.elements
            for part in slices(len(group.rows), sets_at_once(held, device)):
                rows, values = group.rows[part], group.data[:, part].contiguous()
                context = posterior.condition(posterior.prepare(group.signature, values))
                yield group, rows, Target(posterior, context, values, keys_of([table.ids[k] for k in rows], device))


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


def _record(answers: Answers, rows: Array, group: Group, target: Target, outcome: Outcome) -> None:
    sample, weights = outcome.sample, outcome.sample.weights
    answers.note(rows, method=outcome.method, ess=weights.ess, k_hat=weights.k_hat)
    if outcome.reasons:
        reasons = [
            f"{impossible_because(target.instance, target.data[:, column, None])}: {x}" if x == IMPOSSIBLE else x
            for column, x in zip(sample.sets.tolist(), outcome.reasons, strict=True)
        ]
        answers.withhold(rows, reasons)
        return
    target, instance = target[sample.sets], target.instance
    some = sample.u.take_along_dim(resample(weights.shares, surprise.DRAWS)[None], 1)
    parts = slices(len(rows), sets_at_once(4 * surprise.DRAWS * instance.elements, some.device))
    cuts = np.array([x for part in parts for x in cut_short(instance, some[..., part], target.data[:, part])])
    answers.withhold(rows[cuts != ""], cuts[cuts != ""].tolist())
    atypical = torch.cat([surprise.is_atypical(instance, some[..., part], target.data[:, part]) for part in parts])
    if len(kept := torch.as_tensor(np.flatnonzero(cuts == ""), device=some.device)):
        rows = rows[cuts == ""]
        answers.note(rows, verdict="ok", log_evidence=weights.log_evidence[kept], atypical=atypical[kept])
        _fill(answers, rows, group, target[kept], columns(sample.u, kept), columns(weights.shares, kept))


def _record_raw(answers: Answers, rows: Array, group: Group, proposal: FlowProposal, draws: int) -> None:
    """The flow's own draws. Their weights are reported where the model has a density, but never applied."""
    target = proposal.target
    u, log_density = proposal.draw(0, draws)
    answers.note(rows, verdict="unchecked", method="flow")
    if target.instance.program.has_density and draws >= first_draws(2):
        weights = weigh(target.log_joint(u) - log_density)
        answers.note(rows, ess=weights.ess, k_hat=weights.k_hat)
    is_finite = u.isfinite().all(0).all(0)
    failed = ~is_finite.cpu().numpy()
    answers.withhold(rows[failed], [_NOT_FINITE] * int(failed.sum()))
    if is_finite.any():
        _fill(
            answers,
            rows[~failed],
            group,
            target[is_finite],
            u[..., is_finite],
            torch.full_like(log_density[:, is_finite], 1 / draws),
        )


def _fill(answers: Answers, rows: Array, group: Group, target: Target, u: Tensor, shares: Tensor) -> None:
    instance, names = target.instance, target.instance.program.results
    size = sum(instance.program.variables[name].size for name in names)
    for part in slices(len(rows), sets_at_once(4 * size * len(shares), u.device)):
        values = target[part].results(u[..., part])
        chosen = None
        if answers.kept_draws:  # from a stream of their own, so that keeping draws changes no estimate
            with seeded(int(target.keys[part].sum()) % 2**32, u.device):
                chosen = resample(shares[:, part], answers.kept_draws)[
                    torch.randperm(answers.kept_draws, device=u.device)
                ]
        answers.fill(rows[part], group.labels, values, shares[:, part], chosen)
