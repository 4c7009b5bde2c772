"""Drawing from a proposal until the weights are good enough, or plainly never will be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from sccnf.cnf.solve import SolverError
from sccnf.guide.posterior import log_normal
from sccnf.inference.noise import Noise
from sccnf.inference.target import Target
from sccnf.inference.weights import HIGHEST_K_HAT, Weights, weigh

_FIRST_SURPLUS = 1.13
_GROWTH = (1.25, 1.4, 1.6)  # then 2
_FEWEST_DRAWS = 200  # below this, k-hat says nothing
_MOST_UNSOLVED = 0.02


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
        return Sample(
            self.sets[chosen], self.u[..., chosen], self.weights[chosen], self.passed[chosen], self.unsolved[chosen]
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
        """Without the defensive draws, which are too few to count as covering a place."""
        augmented = self.target.posterior.augmented(u)
        noise, log_det = _apart_if_stiff(self.target, augmented, forwards=False)
        return log_normal(noise) - log_det - log_normal(augmented[len(u) :])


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


def draw_until(proposal: Proposal, ess: int, budget: int) -> Iterator[Sample]:
    """Yield every data set once, with at most ``budget`` times the draws that a perfect proposal needs."""
    count, most = first_draws(ess), budget * first_draws(ess)
    u, log_weights = _weighted(proposal, 0, count)
    sets, growth = torch.arange(u.shape[-1], device=u.device), iter(_GROWTH)
    while True:
        weights = weigh(log_weights, u)
        unsolved = (log_weights.isnan() & u.isfinite().all(0)).double().mean(0) > _MOST_UNSOLVED
        passed = (weights.ess >= ess) & (weights.k_hat <= HIGHEST_K_HAT) & ~unsolved
        is_done = passed | unsolved | (weights.ess * most < ess * count) | (count >= most)
        if is_done.any():
            yield Sample(sets, u, weights, passed, unsolved)[is_done]
        if is_done.all():
            return
        rest = (~is_done).nonzero()[:, 0]
        proposal, more = proposal[rest], min(most, math.ceil(count * next(growth, 2)))
        new_u, new_log_weights = _weighted(proposal, count, more)
        u, log_weights = (torch.cat([u[..., rest], new_u], 1), torch.cat([log_weights[:, rest], new_log_weights]))
        sets, count = sets[rest], more


def _weighted(proposal: Proposal, start: int, stop: int) -> tuple[Tensor, Tensor]:
    u, log_density = proposal.draw(start, stop)
    return u, torch.where(log_density.isfinite(), proposal.target.log_joint(u) - log_density, -math.inf)
