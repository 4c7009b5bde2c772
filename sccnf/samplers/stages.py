"""The stages that a data set passes through until it has an answer that meets every check, or there are no more."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.backends.target import Target
from sccnf.laplace.components import MODE, Gaussians, Landmarks
from sccnf.laplace.conditional import Conditional, marginal_sds
from sccnf.laplace.roles import global_nodes, is_separable, nonlinear_globals
from sccnf.laplace.search import Survey, survey
from sccnf.samplers import blocks, mixture, smc
from sccnf.samplers.adaptation import adapt, pilot_draws
from sccnf.samplers.hamiltonian import Mover
from sccnf.samplers.importance import (
    Flow,
    FlowProposal,
    Proposal,
    Sample,
    batch_size,
    coverage_of,
    draw_until,
    first_draws,
)
from sccnf.samplers.mixture import Components, Mixture
from sccnf.samplers.nested import NestedLaplace, nested_mixture
from sccnf.samplers.reparameterisations import Centred, FlowNoise, NonCentred, Reparameterisation, is_hierarchical
from sccnf.samplers.settings import Settings

METHODS = ("flow", "adapted", "smc")
IMPOSSIBLE = "check these data against the model, whose indices start at 0"
_UNSOLVED = "the ODE is too stiff to solve for many plausible draws: rescale it, or narrow the priors"
_TOO_MANY_MODES = "the posterior has more modes than can be weighed: more data or narrower priors would single some out"
_TOO_HARD = "even tempered SMC fell short: train the guide longer with --data, ask for a lower --ess, or reparameterise"

_SMC_COMPONENTS = 32  # of the search's Gaussians, each of which costs every gradient about as much as a small model
_NESTED_ADAPTATIONS, _NESTED_EFFORTS = 4, (1, 16)  # a second, larger try is still far cheaper and safer than SMC
_JOINED_DRAWS = 4  # times the ESS, so that resampling each block adds little error


@dataclass(frozen=True)
class Outcome:
    """Where some data sets ended. ``sample.sets`` are their places in the target; with ``reasons`` they failed."""

    sample: Sample
    method: str
    reasons: Sequence[str] = ()

    def within(self, sets: Tensor) -> "Outcome":
        return replace(self, sample=self.sample.within(sets))


def answer(target: Target, flow: Flow | None, settings: Settings) -> Iterator[Outcome]:
    """Yield every data set once. Without a ``flow``, the search's own Gaussians are the first proposal."""
    if not target.nodes:  # the sum over discrete latents is exact, so there is nothing to improve on
        assert flow is not None
        for sample in draw_until(FlowProposal(target, flow), None, settings, 1):
            yield from _settled(sample, "flow", IMPOSSIBLE)
        return

    is_split = len(blocks.independent_blocks(target.instance)) > 1
    hints = []
    if flow is not None:
        centre, _ = flow.from_noise(target.keys.new_zeros(flow.dimensions, 1, len(target)))
        hints.append(centre[: target.nodes])
    found = survey(target.fork("search"), hints, settings.rounds[:1] if is_split else settings.rounds)
    rest = (~found.is_unfinished).nonzero()[:, 0] if is_split else target.everyone()
    if flow is not None and settings.flow_budget:
        rest = yield from _try(FlowProposal(target, flow)[rest], found, rest, settings, settings.flow_budget, "flow")
    if is_split:
        rest = torch.cat([rest, found.is_unfinished.nonzero()[:, 0]]).sort().values
        if len(rest):
            yield from (outcome.within(rest) for outcome in _by_blocks(target[rest], settings))
        return
    is_simple = found.is_simple[rest]
    simple = yield from _by_nested_laplace(target, found, rest[is_simple], settings)
    others = yield from _by_nested_mixtures(target, found, rest[~is_simple], settings)
    rest = torch.cat([simple, others]).sort().values
    if len(rest):
        component = flow[rest] if flow is not None and flow.has_closed_form else None
        yield from (outcome.within(rest) for outcome in _by_mixtures(target[rest], component, found[rest], settings))


def _try(
    proposal: Proposal, found: Survey, sets: Tensor, settings: Settings, budget: int, method: str, is_last: bool = False
) -> Generator[Outcome, None, Tensor]:
    """Importance sampling for the ``sets`` of a survey. Yields the answers, and returns the sets that have none."""
    if not budget or not len(sets):
        return sets
    failed = []
    for sample in draw_until(proposal, found[sets].landmarks, settings, budget, is_last):
        failed.append(sets[sample.sets[~sample.passed]])
        if sample.passed.any():
            yield Outcome(sample[sample.passed].within(sets), method)
    return torch.cat(failed).sort().values


def _can_be_nested(target: Target, found: Survey, sets: Tensor, settings: Settings) -> bool:
    if not settings.nested_budget or not len(sets) or not len(found.landmarks):
        return False
    return is_separable(target.instance)


def _by_nested_laplace(
    target: Target, found: Survey, sets: Tensor, settings: Settings
) -> Generator[Outcome, None, Tensor]:
    """As ``_try``, for a model with a plate of latents. What one Gaussian for the globals fails, a mixture gets."""
    if not _can_be_nested(target, found, sets, settings) or len(global_nodes(target.instance)) == target.nodes:
        return sets
    failed = []
    for own in sets.split(batch_size(target, first_draws(settings.ess))):
        modes = found[own].landmarks
        modes = modes[modes.traced == MODE]
        for places, table in modes.tables(len(own), modes.log_mass, 2, 1):
            chosen = own[places]
            mode = _heaviest(target[chosen], modes.at(table), found.centre[:, chosen], found.spread[:, chosen])
            conditional = Conditional(nonlinear_globals(target.instance), mode.centre[:, 0], found.spread[:, chosen])
            proposal = NestedLaplace.fitted(target[chosen].fork("nested"), conditional, mode)
            failed.append((yield from _try(proposal, found, chosen, settings, settings.nested_budget, "adapted")))
    return (yield from _by_nested_mixtures(target, found, torch.cat(failed).sort().values, settings))


def _by_nested_mixtures(
    target: Target, found: Survey, sets: Tensor, settings: Settings
) -> Generator[Outcome, None, Tensor]:
    """As ``_try``, with an adapted mixture for the nonlinear globals alone."""
    for effort in _NESTED_EFFORTS:
        if _can_be_nested(target, found, sets, settings):
            sets = yield from _by_one_nested_mixture(target.fork("effort", effort), found, sets, settings, effort)
    return sets


def _by_one_nested_mixture(
    target: Target, found: Survey, sets: Tensor, settings: Settings, effort: int
) -> Generator[Outcome, None, Tensor]:
    failed, budget = [], settings.nested_budget * math.isqrt(effort)
    for own in sets.split(batch_size(target, effort * pilot_draws(0))):
        landmarks = found[own].landmarks
        landmarks = landmarks[~landmarks.is_held_out | (landmarks.traced != MODE)]
        numbers = 4 * landmarks.slopes.shape[:2].numel() + 4 * target.nodes
        for places, table in landmarks.tables(len(own), landmarks.log_mass, settings.most_components, numbers, 256):
            chosen, local = own[places], landmarks.at(table)
            stream, centre, spread = (
                target[chosen].fork("nested mixture"),
                found.centre[:, chosen],
                found.spread[:, chosen],
            )
            mode = _heaviest(stream, local, centre, spread)
            conditional = Conditional(nonlinear_globals(target.instance), mode.centre[:, 0], spread)
            shape = mixture.around(stream, mode.centre, marginal_sds(stream, mode).minimum(spread[:, None] / 2))
            first = nested_mixture(stream, conditional, local, centre)
            for some, fitted in adapt(first, shape, _NESTED_ADAPTATIONS, effort):
                failed.append((yield from _try(fitted, found, chosen[some], settings, budget, "adapted", is_last=True)))
    return torch.cat(failed).sort().values


def _by_mixtures(target: Target, flow: Flow | None, found: Survey, settings: Settings) -> Iterator[Outcome]:
    """Data sets with about equally many landmarks go together."""
    landmarks = found.landmarks[~found.landmarks.is_held_out]
    numbers = 16 * landmarks.slopes.shape[:2].numel() + 16 * target.nodes
    for sets, table in landmarks.tables(len(target), landmarks.log_mass, settings.most_components, numbers):
        local = landmarks.at(table)
        parts = [(mixture.at_landmarks(target[sets], local), 0.5)]
        parts.append((mixture.over_the_prior(target[sets], found.centre[:, sets], found.spread[:, sets]), 0.03))
        if flow is not None:
            parts.append((mixture.standard(target[sets], FlowNoise(flow[sets]), [1.0]), 0.47))
        first = Mixture.of(target[sets].fork("mixture"), parts)
        rest = yield from _try(first, found, sets, settings, settings.mixture_budget, "adapted")
        if len(global_nodes(target.instance)) == target.nodes:  # the others have had a nested mixture already
            is_simple = found.is_simple[rest]
            simple = yield from _by_nested_mixtures(target, found, rest[is_simple], settings)
            rest = torch.cat([simple, rest[~is_simple]]).sort().values
        held = 64 * pilot_draws(target.nodes) * (4 + target.nodes) + 16 * numbers * landmarks.slopes.shape[1]
        for places in torch.searchsorted(sets, rest).split(sets_at_once(held // 16, target.device)):
            if len(places):
                yield from _adapted(first[places], local[places], found, sets[places], settings)


def _adapted(first: Mixture, local: Landmarks, found: Survey, sets: Tensor, settings: Settings) -> Iterator[Outcome]:
    target = first.target.fork("adapted")
    shape = _heaviest(target, local, found.centre[:, sets], found.spread[:, sets])
    parts = [(part, 0.3 if k == 0 else 0.03) for k, part in enumerate(first.parts[:2])]
    wider = Gaussians.joined([shape, replace(shape, variances=4 * shape.variances)], -2)
    parts.append((mixture.equally(Centred(), wider, mixture.degrees_for(target), is_adaptive=True), 0.2))
    others = [part.coordinates for part in first.parts[2:]]
    if is_hierarchical(target.instance):
        others.append(NonCentred())
    for coordinates in others:
        parts.append((_standard_and_at_mode(target, coordinates, shape), 0.3))
    for places, fitted in adapt(Mixture.of(target, parts), shape, settings.adaptations):
        rest = yield from _try(fitted, found, sets[places], settings, settings.adapted_budget, "adapted", is_last=True)
        failed = torch.searchsorted(sets[places], rest)
        # Small batches, since the particles of each data set take much memory.
        for part in failed.split(sets_at_once(4 * smc.particles(settings.ess) * (8 + target.nodes), target.device)):
            if len(part):
                own = sets[places[part]]
                outcomes = _annealed(fitted[part], shape[places[part]], found[own], settings)
                yield from (outcome.within(own) for outcome in outcomes)


def _heaviest(target: Target, local: Landmarks, centre: Tensor, spread: Tensor) -> Gaussians:
    """The Gaussian of each data set's heaviest mode, or of its prior if the search found none."""
    best = local.log_mass.masked_fill(local.traced != MODE, -math.inf).argmax(0)
    prior, exists = mixture.around(target, centre[:, None], spread[:, None]), local.log_mass[0].isfinite()
    chosen = {
        name: x.take_along_dim(best.expand(*x.shape[:-2], 1, -1), -2) for name, x in Gaussians.arrays(local).items()
    }
    return Gaussians(**{name: torch.where(exists, x, prior.arrays()[name]) for name, x in chosen.items()})


def _standard_and_at_mode(target: Target, coordinates: Reparameterisation, mode: Gaussians) -> Components:
    part = mixture.standard(target, coordinates, [1.0, 1.5, 0.6], is_adaptive=True)
    part.gaussians.centre[:, 2:] = coordinates.from_latents(mode.centre, target)[0].nan_to_num(0, 0, 0)
    return part


def _annealed(fitted: Mixture, shape: Gaussians, found: Survey, settings: Settings) -> Iterator[Outcome]:
    reference, target = fitted.without_flow(), fitted.target
    local = reference.parts[0]
    gaussians = local.gaussians.mapped(lambda x: x[..., :_SMC_COMPONENTS, :])
    local = replace(local, gaussians=gaussians, log_shares=local.log_shares[:_SMC_COMPONENTS].log_softmax(0))
    reference = replace(reference, parts=(local, *reference.parts[1:]))
    unit = mixture.standard(target, Centred(), [1.0]).gaussians
    metrics = [shape if isinstance(x, Centred) else unit for x in Mover.reparameterisations(target)]
    # Moves explore the main mode's own hill however thinly the reference covers it, but cannot hop to others.
    modes = found.landmarks[found.landmarks.traced == MODE]
    others = modes[modes.ranks(modes.log_mass, len(target)) > 0]
    coverage = replace(coverage_of(reference, others), log_total=modes.log_total(len(target)))
    for sample in smc.run_smc(reference, metrics, found.landmarks, settings.ess):
        losses = coverage.losses(sample.sets, sample.u, sample.weights)
        is_impossible = sample.weights.log_evidence == -math.inf
        is_lossy = ~is_impossible & losses.matter(len(sample.weights.normalised), minds_variances=False)
        sample = replace(sample, passed=sample.passed & ~is_lossy)
        for chosen, reason in (
            (is_lossy, _TOO_MANY_MODES),
            (is_impossible, IMPOSSIBLE),
            (~is_lossy & ~is_impossible, _TOO_HARD),
        ):
            yield from _settled(sample[chosen], "smc", reason)


def _by_blocks(target: Target, settings: Settings) -> Iterator[Outcome]:
    """The blocks' errors add up in the evidence, so each gets more draws."""
    count = len(blocks.independent_blocks(target.instance))
    stricter = replace(settings, ess=settings.ess * min(count, _JOINED_DRAWS))
    draws = first_draws(_JOINED_DRAWS * settings.ess)
    for sets in target.everyone().split(sets_at_once(draws * target.nodes // 4, target.device)):
        by_block = [list(answer(blocks.of_block(target[sets], number), None, stricter)) for number in range(count)]
        sample = blocks.joined(target[sets], [[outcome.sample for outcome in x] for x in by_block], draws)
        ends = [("adapted", "")] * len(sets)
        for outcome in (outcome for outcomes in by_block for outcome in outcomes):
            for k, place in enumerate(outcome.sample.sets.tolist()):
                method, reason = ends[place]
                ends[place] = (
                    max(method, outcome.method, key=METHODS.index),
                    outcome.reasons[k] if outcome.reasons else reason,
                )
        for method, reason in dict.fromkeys(ends):
            chosen = torch.tensor([end == (method, reason) for end in ends], device=sets.device)
            yield Outcome(sample[chosen].within(sets), method, [reason] * int(chosen.sum()) if reason else ())


def _settled(sample: Sample, method: str, reason: str) -> Iterator[Outcome]:
    if sample.passed.any():
        yield Outcome(sample[sample.passed], method)
    if not sample.passed.all():
        failed = sample[~sample.passed]
        yield Outcome(failed, method, [_UNSOLVED if unsolved else reason for unsolved in failed.unsolved.tolist()])
