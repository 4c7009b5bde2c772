"""The ladder that a data set climbs until it has an answer that passes every check, or runs out of rungs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.inference import smc
from sccnf.inference.importance import FlowProposal, Proposal, Sample, draw_until, first_draws
from sccnf.inference.mixture import Mixture, adapt, pilot_draws
from sccnf.inference.modes import Modes, loses_mass
from sccnf.inference.noise import Noise
from sccnf.inference.search import find_modes
from sccnf.inference.target import Target
from sccnf.runtime.pieces import sets_at_once

# The most draws, as multiples of what a perfect proposal would need.
FLOW_BUDGET, ADAPTED_BUDGET = 16, 64

_IMPOSSIBLE = "no value of the latents was found under which these data are possible: check them against the model"
_UNSOLVED = "the ODE is too stiff to solve for many plausible draws: rescale it, or narrow the priors"
_TOO_MANY_MODES = "the posterior has more modes than can be weighed: more data or narrower priors would single some out"
_TOO_HARD = "even tempered SMC fell short: train the guide longer with --data, ask for a lower --ess, or reparameterise"


@dataclass(frozen=True)
class Outcome:
    """Where some data sets ended. ``sample.sets`` are their places in the target; with ``reasons`` they failed."""

    sample: Sample
    method: str
    reasons: Sequence[str] = ()


class Ladder:
    """``found_lost_mass`` turns true once a search has overturned an answer whose weights looked fine."""

    def __init__(self, ess: int, seed: int) -> None:
        self.ess, self.noise, self.found_lost_mass = ess, Noise(seed, is_defensive=True), False

    def climb(self, target: Target, search_all: bool) -> Iterator[Outcome]:
        flow, waiting, seeds = FlowProposal(target, self.noise), [], []
        samples = list(draw_until(flow, self.ess, FLOW_BUDGET))
        if not target.nodes:  # the sum over discrete latents is exact, so there is nothing to improve on
            for sample in samples:
                yield from _settled(sample, "flow", _IMPOSSIBLE)
            return
        for sample in samples:
            if not search_all and sample.passed.any():
                yield Outcome(sample[sample.passed], "flow")
            waiting.append(sample if search_all else sample[~sample.passed])
            seeds.append(
                waiting[-1].u.take_along_dim(waiting[-1].weights.shares.nan_to_num(0).argmax(0)[None, None], 1)
            )
        if not len(sets := torch.cat([sample.sets for sample in waiting])):
            return

        modes, is_unfinished = find_modes(target[sets], torch.cat(seeds, -1))
        places, unanswered = torch.arange(len(sets), device=sets.device), []
        for sample, own in zip(waiting, places.split([len(sample.sets) for sample in waiting]), strict=True):
            is_sound = _is_sound(flow[sample.sets], modes[own], sample) & ~is_unfinished[own]
            self.found_lost_mass |= bool((sample.passed & ~is_sound).any())
            if is_sound.any():
                yield Outcome(sample[is_sound], "flow")
            if count := int(is_unfinished[own].sum()):
                yield Outcome(sample[is_unfinished[own]], "flow", [_TOO_MANY_MODES] * count)
            unanswered.append(own[~is_sound & ~is_unfinished[own]])

        # Data sets with equally many modes go together, since a batch has the components of its worst.
        rest = torch.cat(unanswered)
        rest = rest[modes.log_mass[:, rest].isfinite().sum(0).argsort(stable=True)]
        held = target.nodes * max(
            pilot_draws(target.nodes, len(modes.log_prob)) * (16 + len(modes.log_prob)),
            ADAPTED_BUDGET * first_draws(self.ess),
        )
        for part in rest.split(sets_at_once(held, sets.device)) if len(rest) else ():
            for outcome in self._refine(target[sets[part]], modes[part]):
                sample = outcome.sample
                placed = Sample(sets[part][sample.sets], sample.u, sample.weights, sample.passed, sample.unsolved)
                yield Outcome(placed, outcome.method, outcome.reasons)

    def _refine(self, target: Target, modes: Modes) -> Iterator[Outcome]:
        mixture, failed = adapt(target, modes), []
        for sample in draw_until(mixture, self.ess, ADAPTED_BUDGET):
            is_sound = _is_sound(mixture[sample.sets], modes[sample.sets], sample)
            is_impossible = (sample.weights.ess == 0) & ~sample.unsolved
            if is_sound.any():
                yield Outcome(sample[is_sound], "adapted")
            if is_impossible.any():
                yield Outcome(sample[is_impossible], "adapted", [_IMPOSSIBLE] * int(is_impossible.sum()))
            failed.append(sample.sets[~is_sound & ~is_impossible])
        rest = torch.cat(failed)
        held = 16 * smc.particles(self.ess) * target.nodes
        for part in (
            rest.split(min(4, sets_at_once(held, rest.device)) if rest.is_cpu else sets_at_once(held, rest.device))
            if len(rest)
            else ()
        ):
            yield from self._anneal(mixture[part].without_flow(), modes[part], part)

    def _anneal(self, reference: Mixture, modes: Modes, sets: Tensor) -> Iterator[Outcome]:
        sample = smc.run_smc(reference, self.ess)
        # Annealing finds the main mode however thinly the reference covers it, but it cannot hop to others.
        others = Modes(modes.centre, modes.variances, modes.slopes, modes.log_prob.clone())
        others.log_prob[0] = -torch.inf
        is_lossy = loses_mass(reference, others, sample)
        sample = Sample(sets, sample.u, sample.weights, sample.passed & ~is_lossy, sample.unsolved)
        for chosen, reason in ((is_lossy, _TOO_MANY_MODES), (~is_lossy, _TOO_HARD)):
            yield from _settled(sample[chosen], "smc", reason)


def _is_sound(proposal: Proposal, modes: Modes, sample: Sample) -> Tensor:
    return sample.passed & ~loses_mass(proposal, modes, sample) if sample.passed.any() else sample.passed


def _settled(sample: Sample, method: str, reason: str) -> Iterator[Outcome]:
    if sample.passed.any():
        yield Outcome(sample[sample.passed], method)
    if len((failed := sample[~sample.passed]).sets):
        yield Outcome(failed, method, [_UNSOLVED if unsolved else reason for unsolved in failed.unsolved.tolist()])
