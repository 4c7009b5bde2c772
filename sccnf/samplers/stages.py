"""The stages that a data set passes through until it has an answer that meets every check, or there are no more."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.backends.target import Target
from sccnf.laplace.components import MODE, Gaussians, Landmarks
from sccnf.laplace.roles import has_plate, is_separable
from sccnf.laplace.search import Survey, survey
from sccnf.samplers import blocks, mixture, smc
from sccnf.samplers.adaptation import adapt, pilot_draws
from sccnf.samplers.hamiltonian import Mover
from sccnf.samplers.importance import Flow, FlowProposal, Sample, coverage_of, draw_until, first_draws
from sccnf.samplers.mixture import Components, Mixture
from sccnf.samplers.nested_stages import by_nested_laplace, by_nested_mixtures
from sccnf.samplers.outcomes import Outcome, attempt
from sccnf.samplers.reparameterisations import Centred, FlowNoise, NonCentred, Reparameterisation, is_hierarchical
from sccnf.samplers.settings import Settings

METHODS = ("flow", "adapted", "smc")
IMPOSSIBLE = "check these data against the model, whose indices start at 0"
_UNSOLVED = "the ODE is too stiff to solve for many plausible draws: rescale it, or narrow the priors"
_TOO_MANY_MODES = "the posterior has more modes than can be weighed: more data or narrower priors would single some out"
_TOO_HARD = "even tempered SMC fell short: train the guide longer with --data, ask for a lower --ess, or reparameterise"

_SMC_COMPONENTS = 32  # of the search's Gaussians, each of which costs every gradient about as much as a small model
_MOST_DEAD, _DEFENSIVE_SHARE = 0.02, 0.03  # of the draws; the second come from the prior, and are mostly dead
_JOINED_DRAWS = 4  # times the ESS, so that resampling each block adds little error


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
        proposal, most_dead = FlowProposal(target, flow)[rest], _most_dead(target, settings)
        rest = yield from attempt(proposal, found, rest, settings, settings.flow_budget, "flow", most_dead=most_dead)
    if is_split:
        rest = torch.cat([rest, found.is_unfinished.nonzero()[:, 0]]).sort().values
        if len(rest):
            yield from (outcome.within(rest) for outcome in _by_blocks(target[rest], settings))
        return
    is_simple = found.is_simple[rest]
    simple = yield from by_nested_laplace(target, found, rest[is_simple], settings)
    others = yield from by_nested_mixtures(target, found, rest[~is_simple], settings)
    rest = torch.cat([simple, others]).sort().values
    if len(rest):
        component = flow[rest] if flow is not None and flow.has_closed_form else None
        yield from (outcome.within(rest) for outcome in _by_mixtures(target[rest], component, found[rest], settings))


def _most_dead(target: Target, settings: Settings) -> float:
    """A draw without weight may be one at which the linear latents belong elsewhere, on a branch that has no mode.

    So where a nested proposal could look there, other proposals may have only a few such draws.
    """
    return _MOST_DEAD if settings.nested_budget and is_separable(target.instance) else 1.0


def _by_mixtures(target: Target, flow: Flow | None, found: Survey, settings: Settings) -> Iterator[Outcome]:
    """Data sets with about equally many landmarks go together."""
    landmarks, most_dead = (
        found.landmarks[~found.landmarks.is_held_out],
        _most_dead(target, settings) + _DEFENSIVE_SHARE,
    )
    numbers = 16 * landmarks.slopes.shape[:2].numel() + 16 * target.nodes
    for sets, table in landmarks.tables(len(target), landmarks.log_mass, settings.most_components, numbers):
        local = landmarks.at(table)
        parts = [(mixture.at_landmarks(target[sets], local), 0.5)]
        parts.append(
            (mixture.over_the_prior(target[sets], found.centre[:, sets], found.spread[:, sets]), _DEFENSIVE_SHARE)
        )
        if flow is not None:
            parts.append((mixture.standard(target[sets], FlowNoise(flow[sets]), [1.0]), 0.47))
        first = Mixture.of(target[sets].fork("mixture"), parts)
        rest = yield from attempt(first, found, sets, settings, settings.mixture_budget, "adapted", most_dead=most_dead)
        if not has_plate(target.instance):  # the others have had a nested mixture already
            is_simple = found.is_simple[rest]
            simple = yield from by_nested_mixtures(target, found, rest[is_simple], settings)
            rest = torch.cat([simple, rest[~is_simple]]).sort().values
        held = 64 * pilot_draws(target.nodes) * (4 + target.nodes) + 16 * numbers * landmarks.slopes.shape[1]
        for places in torch.searchsorted(sets, rest).split(sets_at_once(held // 16, target.device)):
            if len(places):
                yield from _adapted(first[places], local[places], found, sets[places], settings)


def _adapted(first: Mixture, local: Landmarks, found: Survey, sets: Tensor, settings: Settings) -> Iterator[Outcome]:
    target = first.target.fork("adapted")
    shape = mixture.heaviest(target, local, found.centre[:, sets], found.spread[:, sets])
    parts = [(part, 0.3 if k == 0 else 0.03) for k, part in enumerate(first.parts[:2])]
    wider = Gaussians.joined([shape, replace(shape, variances=4 * shape.variances)], -2)
    parts.append((mixture.equally(Centred(), wider, mixture.degrees_for(target), is_adaptive=True), 0.2))
    others = [part.coordinates for part in first.parts[2:]]
    if is_hierarchical(target.instance):
        others.append(NonCentred())
    for coordinates in others:
        parts.append((_standard_and_at_mode(target, coordinates, shape), 0.3))
    for places, fitted in adapt(Mixture.of(target, parts), shape, settings.adaptations):
        rest = yield from attempt(
            fitted, found, sets[places], settings, settings.adapted_budget, "adapted", is_last=True
        )
        failed = torch.searchsorted(sets[places], rest)
        # Small batches, since the particles of each data set take much memory.
        for part in failed.split(sets_at_once(4 * smc.particles(settings.ess) * (8 + target.nodes), target.device)):
            if len(part):
                own = sets[places[part]]
                outcomes = _annealed(fitted[part], shape[places[part]], found[own], settings)
                yield from (outcome.within(own) for outcome in outcomes)


def _standard_and_at_mode(target: Target, coordinates: Reparameterisation, mode: Gaussians) -> Components:
    part = mixture.standard(target, coordinates, [1.0, 1.5, 0.6], is_adaptive=True)
    part.gaussians.centre[:, 2:] = coordinates.from_latents(mode.centre, target)[0].nan_to_num(0, 0, 0)
    return part


def _annealed(fitted: Mixture, shape: Gaussians, found: Survey, settings: Settings) -> Iterator[Outcome]:
    reference, target = fitted.without_flow(), fitted.target
    reference = replace(reference, parts=(reference.parts[0].first(_SMC_COMPONENTS), *reference.parts[1:]))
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
