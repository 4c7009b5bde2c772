"""Drawing from a proposal until the weights are good enough, or plainly never will be."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol, Self

import torch
from torch import Tensor

from sccnf.backends.batching import columns, sets_at_once, slices
from sccnf.cnf.solve import SolverError
from sccnf.guide.network import log_normal
from sccnf.samplers.noise import Noise
from sccnf.samplers.target import Target
from sccnf.samplers.weights import HIGHEST_K_HAT, Weights, weigh

_FIRST_SURPLUS = 1.2
_GROWTH = (1.25, 1.4, 1.6)  # then 2
_FEWEST_DRAWS = 200  # below this, k-hat says nothing
_MOST_UNSOLVED = 0.02
_COPIES, _POOLED_BATCHES = 6, 12


class Proposal(Protocol):
    @property
    def target(self) -> Target: ...

    def __getitem__(self, sets: Tensor) -> Self: ...

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Draws number ``start`` to ``stop``, shaped (nodes, draws, sets), and their log density."""

    def log_density(self, u: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Sample:
    """Weighted draws for the data sets ``sets`` of a target. ``unsolved`` marks those whose density failed."""

    sets: Tensor
    u: Tensor
    weights: Weights
    passed: Tensor
    unsolved: Tensor

    def __getitem__(self, chosen: Tensor) -> "Sample":
        """``chosen`` is a mask."""
        if chosen.all():
            return self
        chosen = chosen.nonzero()[:, 0]
        return Sample(
            self.sets[chosen], columns(self.u, chosen), self.weights[chosen], self.passed[chosen], self.unsolved[chosen]
        )


@dataclass(frozen=True)
class FlowProposal:
    target: Target
    noise: Noise

    def __getitem__(self, sets: Tensor | slice) -> "FlowProposal":
        return FlowProposal(self.target[sets], self.noise)

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        nodes = self.target.nodes
        noise, log_density = self.noise.read(self.target.keys, nodes * self.target.posterior.flow.copies, start, stop)
        u, log_det = _apart_if_stiff(self.target, noise, forwards=True)
        return u[:nodes], log_density - log_det - log_normal(u[nodes:])

    def log_density(self, u: Tensor) -> Tensor:
        augmented = self.target.posterior.augmented(u)
        noise, log_det = _apart_if_stiff(self.target, augmented, forwards=False)
        return self.noise.log_bulk_density(noise) - log_det - log_normal(augmented[len(u) :])


def _apart_if_stiff(target: Target, x: Tensor, forwards: bool) -> Sequence[Tensor]:
    """An ODE flow's rows share their steps, so a data set that defeats the solver is split off."""
    try:
        return target.from_noise(x) if forwards else target.to_noise(x)
    except SolverError:
        if len(target) == 1:
            return [torch.full_like(x, math.nan), torch.full_like(x[0], math.nan)]
    halves = (slice(len(target) // 2), slice(len(target) // 2, None))
    results = [_apart_if_stiff(target[half], x[..., half], forwards) for half in halves]
    return [torch.cat(parts, -1) for parts in zip(*results, strict=True)]


def first_draws(ess: int) -> int:
    return max(_FEWEST_DRAWS, math.ceil(_FIRST_SURPLUS * ess))


def batch_size(target: Target, draws: int) -> int:
    return sets_at_once(_COPIES * draws * (1 + target.nodes), target.data.device)


@dataclass(frozen=True)
class _Drawn:
    """The draws so far, for data sets that need more."""

    sets: Tensor
    u: Tensor
    log_weights: Tensor


def draw_until(proposal: Proposal, ess: int, budget: int) -> Iterator[Sample]:
    """Yield every data set once, with at most ``budget`` times the draws that a perfect proposal needs.

    Batches fit the cache. What each leaves unfinished is pooled, so that later rounds have full batches too.
    """
    counts, growth = [0, first_draws(ess)], iter(_GROWTH)
    while counts[-1] < (most := budget * counts[1]):
        counts.append(min(most, math.ceil(counts[-1] * next(growth, 2))))
    target = proposal.target

    def advance(waiting: Iterable[_Drawn], start: int, stop: int) -> Generator[Sample, None, list[_Drawn]]:
        unfinished = []
        for before in waiting:
            u, log_weights = _weighted(proposal[before.sets], start, stop)
            if start:
                u, log_weights = torch.cat([before.u, u], 1), torch.cat([before.log_weights, log_weights])
            sample = _judged(before.sets, u, log_weights, ess)
            is_done = sample.passed | sample.unsolved | (sample.weights.ess * most < ess * stop) | (stop >= most)
            if is_done.any():
                yield sample[is_done]
            if len(rest := (~is_done).nonzero()[:, 0]):
                unfinished.append(_Drawn(before.sets[rest], columns(u, rest), columns(log_weights, rest)))
        return unfinished

    everyone = torch.arange(len(target), device=target.data.device)
    for part in slices(len(target), _POOLED_BATCHES * batch_size(target, max(counts[1], most // 4))):
        waiting = [_Drawn(everyone[part], *target.data.new_empty(2, 0, part.stop - part.start))]
        for start, stop in pairwise(counts):
            waiting = yield from advance(_rebatched(waiting, batch_size(target, stop)), start, stop)


def _rebatched(parts: Sequence[_Drawn], most: int) -> Iterator[_Drawn]:
    if parts:
        whole = [torch.cat(tensors, -1) for tensors in zip(*(vars(part).values() for part in parts), strict=True)]
        yield from (_Drawn(*(x[..., part] for x in whole)) for part in slices(len(whole[0]), most))


def _judged(sets: Tensor, u: Tensor, log_weights: Tensor, ess: int) -> Sample:
    weights, unsolved = weigh(log_weights, u), torch.zeros_like(sets, dtype=torch.bool)
    if (is_nan := log_weights.isnan()).any():
        unsolved = (is_nan & u.isfinite().all(0)).double().mean(0) > _MOST_UNSOLVED
    return Sample(sets, u, weights, (weights.ess >= ess) & (weights.k_hat <= HIGHEST_K_HAT) & ~unsolved, unsolved)


def _weighted(proposal: Proposal, start: int, stop: int) -> tuple[Tensor, Tensor]:
    u, log_density = proposal.draw(start, stop)
    return u, torch.where(log_density.isfinite(), proposal.target.log_joint(u) - log_density, -math.inf)
