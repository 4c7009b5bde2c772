"""Answering a table of data sets."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sccnf.devices import seeded
from sccnf.errors import SccnfError
from sccnf.files.table import Array
from sccnf.guide.posterior import Posterior
from sccnf.guide.training import Trained
from sccnf.inference import surprise
from sccnf.inference.answers import Answers
from sccnf.inference.edges import cut_short, impossible_because
from sccnf.inference.importance import FlowProposal, first_draws
from sccnf.inference.ladder import IMPOSSIBLE, Ladder, Outcome
from sccnf.inference.noise import Noise, keys_of
from sccnf.inference.target import Target
from sccnf.inference.weights import resample, weigh
from sccnf.runtime.binding import Binder, DataSets, Group
from sccnf.runtime.padding import merge_by_padding
from sccnf.runtime.pieces import sets_at_once

_FEWEST_AUDITED, _AUDITED_SHARE = 64, 0.002
_HIGHEST_ESS = 1_000_000
_NOT_FINITE = "the flow's draws are not finite: these data are far from all that it was trained on"


@dataclass(frozen=True)
class Request:
    ess: int = 400
    raw: bool = False
    keep_draws: bool = False
    seed: int = 0
    progress: bool = False

    def __post_init__(self) -> None:
        if not 2 <= self.ess <= _HIGHEST_ESS or self.ess != int(self.ess):
            raise SccnfError(f"ess must be a whole number between 2 and {_HIGHEST_ESS:,}, not {self.ess}")


@torch.no_grad()
def answer(trained: Trained, binder: Binder, data: DataSets, request: Request) -> Answers:
    """A sample of the rows goes first and is searched for lost modes. If one has any, every row is."""
    posterior, runtime, records = trained.posterior, trained.posterior.runtime, trained.history.records
    answers = Answers(runtime, data, binder.lengths, request.ess * request.keep_draws)
    is_raw = request.raw or not runtime.example.has_density
    valid = np.sort(np.concatenate([np.zeros(0, np.int64), *(group.rows for group in data.groups)]))
    audited = np.random.default_rng(request.seed).permutation(valid)[
        : 0 if is_raw else _FEWEST_AUDITED + int(_AUDITED_SHARE * len(valid))
    ]
    ladder = Ladder(request.ess, request.seed, records[-1].score if records else 0.0)
    plain_noise = Noise(request.seed, is_defensive=False)
    for group in data.groups:
        answers.note(group.rows, reason=_outside_training(group, trained.sizes))
    groups = merge_by_padding(runtime, data.groups) if posterior.ignores_blank_rows else data.groups
    interval = 0.2 if sys.stderr.isatty() else 10
    bar = tqdm(
        desc="inferring", total=len(valid), unit=" data sets", disable=not request.progress, mininterval=interval
    )
    with seeded(request.seed, runtime.device), bar:
        for is_audit in (True, False):
            search_all = is_audit or ladder.found_lost_mass
            for group in groups:
                for rows, target in _batches(
                    posterior, data, group, np.isin(group.rows, audited) == is_audit, request.ess
                ):
                    if is_raw:
                        _record_raw(answers, rows, group, FlowProposal(target, plain_noise), request.ess)
                    for outcome in () if is_raw else ladder.climb(target, search_all):
                        _record(answers, rows[outcome.sample.sets.cpu().numpy()], group, target, outcome)
                    bar.update(len(rows))
    return answers


def _batches(
    posterior: Posterior, data: DataSets, group: Group, chosen: Array, ess: int
) -> Iterator[tuple[Array, Target]]:
    if not chosen.any():
        return
    instance, device = posterior.board(group.extent).instance, group.data.device
    batch = sets_at_once(64 * len(instance.mask) + 16 * len(instance.graph.data) + 4 * instance.elements, device)
    for places in np.array_split(np.flatnonzero(chosen), -(-int(chosen.sum()) // batch)):
        rows, values = group.rows[places], group.data[:, places]
        context = posterior.condition(posterior.prepare(group.extent, values))
        yield rows, Target(posterior, context, values, keys_of([data.ids[row] for row in rows], device))


def _outside_training(group: Group, trained: Mapping[str, tuple[int, int]]) -> str:
    return "; ".join(
        f"{size} = {value} is outside the trained range, {trained[size][0]} to {trained[size][1]}"
        for size, value in group.extent.sizes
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
    parts = torch.arange(len(rows)).split(sets_at_once(4 * surprise.DRAWS * instance.elements, some.device))
    cuts = np.array([x for part in parts for x in cut_short(instance, some[..., part], target.data[:, part])])
    answers.withhold(rows[cuts != ""], cuts[cuts != ""].tolist())
    atypical = torch.cat([surprise.is_atypical(instance, some[..., part], target.data[:, part]) for part in parts])
    if len(kept := torch.as_tensor(np.flatnonzero(cuts == ""), device=some.device)):
        rows = rows[cuts == ""]
        answers.note(rows, verdict="ok", log_evidence=weights.log_evidence[kept], atypical=atypical[kept])
        _fill(answers, rows, group, target[kept], sample.u[..., kept], weights.shares[:, kept])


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
    for part in torch.arange(len(rows)).split(sets_at_once(4 * size * len(shares), u.device)):
        values = target[part].results(u[..., part])
        chosen = None
        if answers.kept_draws:
            chosen = resample(shares[:, part], answers.kept_draws)[torch.randperm(answers.kept_draws)]
        answers.fill(rows[part.numpy()], group.labels, values, shares[:, part], chosen)
