"""The ladder that a data set climbs until it has an answer that passes every check, or runs out of rungs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.samplers import smc
from sccnf.samplers.importance import FlowProposal, Sample, draw_until
from sccnf.samplers.mixture import Mixture, adapt, pilot_draws
from sccnf.samplers.modes import Modes, loses_mass
from sccnf.samplers.noise import Noise
from sccnf.samplers.search import find_modes
from sccnf.samplers.target import Target

# The most draws, as multiples of what a perfect proposal would need.
FLOW_BUDGET, ADAPTED_BUDGET = 16, 64
# A poor proposal can miss the far end of a curved ridge and still have fair weights. For a few latents
# adapting is cheap, so there the flow gets a smaller budget, and none if its symmetric KL is high.
_FEW_NODES, _SMALL_BUDGET, TRUSTED_KL = 24, 4, 0.25

IMPOSSIBLE = "check these data against the model, whose indices start at 0"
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
    """``found_lost_mass`` turns true once a search has shown that the flow misses whole modes."""

    def __init__(self, ess: int, noise: Noise, symmetric_kl: float) -> None:
        self._trusts_flow = symmetric_kl <= TRUSTED_KL
        self.ess, self.noise, self.found_lost_mass = ess, noise, False

    def climb(self, target: Target, search_all: bool) -> Iterator[Outcome]:
        flow, waiting = FlowProposal(target, self.noise), []
        is_small = 0 < target.nodes <= _FEW_NODES
        is_trusted = self._trusts_flow or not is_small
        budget = min(FLOW_BUDGET, _SMALL_BUDGET) if is_small else FLOW_BUDGET
        for sample in draw_until(flow, self.ess, budget if is_trusted else 1):
            if not target.nodes:  # the sum over discrete latents is exact, so there is nothing to improve on
                yield from _settled(sample, "flow", IMPOSSIBLE)
                continue
            sample = replace(sample, passed=sample.passed & is_trusted)
            is_final = sample.passed & (not search_all)
            if is_final.any():
                yield Outcome(sample[is_final], "flow")
            if not is_final.all():
                waiting.append(sample[~is_final])
            if sum(x.u.numel() for x in waiting) >= sets_at_once(1, target.data.device):
                yield from self._search(flow, waiting)
                waiting = []
        if waiting:
            yield from self._search(flow, waiting)

    def _search(self, flow: FlowProposal, samples: Sequence[Sample]) -> Iterator[Outcome]:
        sets = torch.cat([sample.sets for sample in samples])
        best = [x.u.take_along_dim(x.weights.shares.nan_to_num(0).argmax(0)[None, None], 1) for x in samples]
        modes, is_unfinished = find_modes(flow.target[sets], torch.cat(best, -1))
        places, unanswered = torch.arange(len(sets), device=sets.device), []
        for sample, own in zip(samples, places.split([len(sample.sets) for sample in samples]), strict=True):
            is_lossy = loses_mass(flow[sample.sets], modes[own], sample) | is_unfinished[own]
            # Poor weights alone are no alarm: on other rows they would show just as well.
            self.found_lost_mass |= bool((is_lossy & (sample.passed | modes[own].has_rivals())).any())
            is_sound = sample.passed & ~is_lossy
            if is_sound.any():
                yield Outcome(sample[is_sound], "flow")
            if count := int(is_unfinished[own].sum()):
                yield Outcome(sample[is_unfinished[own]], "flow", [_TOO_MANY_MODES] * count)
            unanswered.append(own[~is_sound & ~is_unfinished[own]])

        # Data sets with equally many modes go together, since a batch has the components of its worst.
        rest, nodes = torch.cat(unanswered), flow.target.nodes
        counts, order = modes.log_mass[:, rest].isfinite().sum(0).sort(descending=True, stable=True)
        while len(order):
            pilot = pilot_draws(nodes, int(counts[0])) * (16 + int(counts[0]))
            count = sets_at_once(nodes * pilot // 2, sets.device)
            part, counts, order = rest[order[:count]], counts[count:], order[count:]
            for outcome in self._refine(flow.target[sets[part]], modes[part]):
                yield replace(outcome, sample=replace(outcome.sample, sets=sets[part][outcome.sample.sets]))

    def _refine(self, target: Target, modes: Modes) -> Iterator[Outcome]:
        mixture, failed = adapt(target, modes, self._trusts_flow), []
        for sample in draw_until(mixture, self.ess, ADAPTED_BUDGET):
            is_sound = sample.passed & ~loses_mass(mixture[sample.sets], modes[sample.sets], sample)
            is_impossible = (sample.weights.log_evidence == -torch.inf) & ~sample.unsolved
            if is_sound.any():
                yield Outcome(sample[is_sound], "adapted")
            if is_impossible.any():
                yield Outcome(sample[is_impossible], "adapted", [IMPOSSIBLE] * int(is_impossible.sum()))
            failed.append(sample.sets[~is_sound & ~is_impossible])
        if len(rest := torch.cat(failed)):
            # Small batches, since each runs for as many stages as its hardest member needs.
            for part in rest.split(sets_at_once(64 * smc.particles(self.ess) * (8 + target.nodes), rest.device)):
                yield from self._anneal(mixture[part].without_flow(), modes[part], part)

    def _anneal(self, reference: Mixture, modes: Modes, sets: Tensor) -> Iterator[Outcome]:
        sample = smc.run_smc(reference, self.ess)
        # Annealing finds the main mode however thinly the reference covers it, but it cannot hop to others.
        others = replace(modes, log_prob=modes.log_prob.clone())
        others.log_prob[0] = -torch.inf
        is_lossy = loses_mass(reference, others, sample)
        sample = replace(sample, sets=sets, passed=sample.passed & ~is_lossy)
        for chosen, reason in ((is_lossy, _TOO_MANY_MODES), (~is_lossy, _TOO_HARD)):
            yield from _settled(sample[chosen], "smc", reason)


def _settled(sample: Sample, method: str, reason: str) -> Iterator[Outcome]:
    if sample.passed.any():
        yield Outcome(sample[sample.passed], method)
    if len((failed := sample[~sample.passed]).sets):
        yield Outcome(failed, method, [_UNSOLVED if unsolved else reason for unsolved in failed.unsolved.tolist()])
