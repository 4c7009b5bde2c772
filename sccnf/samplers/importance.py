"""Importance sampling: drawing from a proposal until the weights are good enough, or plainly never will be."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor

from sccnf.backends.batching import select, sets_at_once, slices
from sccnf.backends.target import Target
from sccnf.laplace.components import Landmarks
from sccnf.samplers.coverage import Coverage
from sccnf.samplers.noise import noise_log_density, sobol_noise, stretch_for
from sccnf.samplers.settings import Settings
from sccnf.samplers.weights import Weights, k_hat_limit, weigh

_FIRST_SURPLUS = 1.25  # a flow of 80% efficiency then needs no second round
_FEWEST_DRAWS = 256  # below this, k-hat says nothing
_SOBOL_BLOCK = 64  # Sobol points are even in whole blocks of a power of two
_MOST_UNSOLVED = 0.02  # of the draws
_DEAD = 12.0  # nats below the mean weight
_COPIES = 6  # of the draws that are alive at once


class Flow(Protocol):
    """An invertible map from noise to each data set's latents. Both ways return log |d latents / d noise| too."""

    @property
    def dimensions(self) -> int:
        """The nodes, and then any dimensions that augment them."""

    @property
    def has_closed_form(self) -> bool:
        """Whether it is cheap enough to be a component of a mixture."""

    def __getitem__(self, sets: Tensor | slice) -> Self: ...

    def from_noise(self, noise: Tensor) -> Sequence[Tensor]: ...

    def to_noise(self, u: Tensor) -> Sequence[Tensor]: ...


class Proposal(Protocol):
    @property
    def target(self) -> Target: ...

    def __getitem__(self, sets: Tensor) -> Self: ...

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Draws number ``start`` to ``stop``, shaped (nodes, draws, sets), and their log density."""

    def log_density(self, u: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Sample:
    """Weighted draws for the data sets ``sets`` of a target. ``unsolved`` marks those whose density failed.

    Attributes:
        marginals: Where independent blocks were joined, other draws and each node's weights for them, both shaped
            like ``u``. They keep the light modes and tails that equally weighted draws would lack.
    """

    sets: Tensor
    u: Tensor
    weights: Weights
    passed: Tensor
    unsolved: Tensor
    marginals: tuple[Tensor, ...] = ()

    def __getitem__(self, chosen: Tensor) -> "Sample":
        """``chosen`` is a mask."""
        return self.at(chosen.nonzero()[:, 0])

    def at(self, places: Tensor) -> "Sample":
        """``places`` rise."""
        if len(places) == len(self.sets):
            return self
        u, weights = select(self.u, places), self.weights[places]
        marginals = tuple(select(x, places) for x in self.marginals)
        return Sample(self.sets[places], u, weights, self.passed[places], self.unsolved[places], marginals)

    def within(self, sets: Tensor) -> "Sample":
        """With the places that its data sets have in a larger target, of which they are these ``sets``."""
        return replace(self, sets=sets[self.sets])


@dataclass(frozen=True)
class FlowProposal:
    """Unless it ``is_raw``, the noise has heavier tails than in training, since thin ones cost the most."""

    target: Target
    flow: Flow
    is_raw: bool = False

    def __getitem__(self, sets: Tensor | slice) -> "FlowProposal":
        return FlowProposal(self.target[sets], self.flow[sets], self.is_raw)

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        dimensions, nodes = self.flow.dimensions, self.target.nodes
        drawn = sobol_noise(self.target, dimensions, start, stop, 0.0 if self.is_raw else stretch_for(dimensions))
        u, log_det = self.flow.from_noise(drawn["noise"])
        return u[:nodes], drawn["log_density"] - log_det - _log_normal(u[nodes:])

    def log_density(self, u: Tensor) -> Tensor:
        """With any augmenting dimensions at 0."""
        added = u.new_zeros(self.flow.dimensions - len(u), *u.shape[1:])
        noise, log_det = self.flow.to_noise(torch.cat([u, added]))
        return noise_log_density(noise, stretch_for(len(noise))) - log_det - _log_normal(added)


def _log_normal(x: Tensor) -> Tensor | float:
    return -0.5 * (x.square().sum(0) + len(x) * math.log(2 * math.pi)) if len(x) else 0.0


def first_draws(ess: int) -> int:
    return max(_FEWEST_DRAWS, math.ceil(_FIRST_SURPLUS * ess / _SOBOL_BLOCK) * _SOBOL_BLOCK)


def batch_size(target: Target, draws: int) -> int:
    return sets_at_once(_COPIES * draws * (1 + target.nodes), target.device)


def draw_until(
    proposal: Proposal,
    landmarks: Landmarks | None,
    settings: Settings,
    budget: int,
    is_last: bool = False,
    most_dead: float = 1.0,
) -> Iterator[Sample]:
    """Yield every data set once, doubling its draws up to ``budget`` times those that a perfect proposal needs.

    To pass, the draws must also visit the ``landmarks``. If this ``is_last`` of all proposals, and no number of draws
    within the budget would settle a variance, they need only visit the mass. At most a share ``most_dead`` of the
    draws may have next to no weight.
    """
    target, first = proposal.target, first_draws(settings.ess)
    coverage = None if landmarks is None else coverage_of(proposal, landmarks)

    def covered(sample: Sample) -> tuple[Sample, Tensor]:
        """The sample, failed where it loses mass; and which of its data sets would do so with any number of draws."""
        is_hopeless, places = torch.zeros_like(sample.passed), sample.passed.nonzero()[:, 0]
        if coverage is None or not len(places):
            return sample, is_hopeless
        own, draws = sample.at(places), len(sample.weights.normalised)
        losses = coverage.losses(own.sets, own.u, own.weights)
        is_lossy = losses.matter(draws)
        if is_lossy.any():
            never = losses.matter(budget * first)
            if is_last:
                is_lossy = torch.where(never, losses.matter(draws, minds_variances=False), is_lossy)
                never = losses.matter(budget * first, minds_variances=False)
            is_hopeless[places] = never
        return replace(sample, passed=sample.passed.index_put((places,), ~is_lossy)), is_hopeless

    def advance(sets: Tensor, before: tuple[Tensor, Tensor] | None, stop: int) -> Iterator[Sample]:
        """Batches fit the cache. What they leave unfinished is pooled, so that later rounds have full batches too."""
        waiting: list[tuple[Tensor, Tensor, Tensor]] = []
        for part in slices(len(sets), batch_size(target, stop)):
            own = proposal[sets[part]]
            u, log_density = own.draw(0 if before is None else len(before[1]), stop)
            log_weights = torch.where(log_density.isfinite(), own.target.log_joint(u) - log_density, -math.inf)
            if before is not None:
                u, log_weights = torch.cat([before[0][..., part], u], 1), torch.cat([before[1][:, part], log_weights])
            sample = _judged(sets[part], u, log_weights, settings)
            has_holes = (log_weights < sample.weights.log_evidence - _DEAD).sum(0) > most_dead * stop
            sample, is_hopeless = covered(replace(sample, passed=sample.passed & ~has_holes))
            is_hopeless |= has_holes
            # An ESS grows like the draws, or like their square if one lucky draw holds it down. Only the last
            # proposal, whose failure is dear, gets some benefit of that doubt.
            growth = (budget * first / stop) ** (1.5 if is_last else 1)
            is_hopeless |= (sample.weights.ess * growth < settings.ess) | (2 * stop > budget * first)
            is_done = sample.passed | sample.unsolved | is_hopeless
            if is_done.any():
                yield sample[is_done]
            if not is_done.all():
                rest = (~is_done).nonzero()[:, 0]
                waiting.append((sample.sets[rest], select(u, rest), select(log_weights, rest)))
            if waiting and (part.stop == len(sets) or sum(len(x[0]) for x in waiting) >= batch_size(target, stop)):
                pooled, u, log_weights = (torch.cat(parts, -1) for parts in zip(*waiting, strict=True))
                waiting = []
                yield from advance(pooled, (u, log_weights), 2 * stop)

    return advance(target.everyone(), None, first)


def coverage_of(proposal: Proposal, landmarks: Landmarks) -> Coverage:
    return Coverage.of(proposal.target, landmarks, lambda sets, u: proposal[sets].log_density(u))


def _judged(sets: Tensor, u: Tensor, log_weights: Tensor, settings: Settings) -> Sample:
    weights, unsolved = weigh(log_weights, u), torch.zeros_like(sets, dtype=torch.bool)
    is_nan = log_weights.isnan()
    if is_nan.any():
        unsolved = (is_nan & u.isfinite().all(0)).double().mean(0) > _MOST_UNSOLVED
    has_light_tail = weights.k_hat <= min(settings.highest_k_hat, k_hat_limit(len(log_weights)))
    return Sample(sets, u, weights, (weights.ess >= settings.ess) & has_light_tail & ~unsolved, unsolved)
