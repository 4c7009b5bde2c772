"""The modes that a search has found, and whether a proposal covers them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.laplace.approximation import Laplace
from sccnf.laplace.curvature import Curvature, Factor
from sccnf.samplers.importance import Proposal, Sample

_KEPT_MODES = 256
_THIN_COVER = 8.0  # how far the posterior's density may exceed the proposal's at a mode
_MOST_LOST_MASS, _MOST_LOST_VARIANCE = 0.01, 0.05


@dataclass(frozen=True)
class Modes:
    """Distinct local Gaussians, the heaviest first. Tensors end in (modes, sets); empty places have no mass."""

    centre: Tensor
    variances: Tensor
    slopes: Tensor
    log_prob: Tensor

    def __getitem__(self, sets: Tensor) -> "Modes":
        return Modes(*(x[..., sets] for x in vars(self).values()))

    @property
    def log_mass(self) -> Tensor:
        """By Laplace's approximation."""
        return (self.log_prob + 0.5 * (2 * math.pi * self.variances).log().sum(0)).nan_to_num(
            -math.inf, neginf=-math.inf
        )

    def has_rivals(self) -> Tensor:
        """Whether other modes than the heaviest hold any mass to speak of."""
        return self.log_mass.softmax(0)[1:].sum(0) > _MOST_LOST_MASS

    def as_anchor(self, count: int | None = None) -> Laplace:
        """The first few, with modes and sets flattened together."""
        centre, variances, slopes, log_prob = (x[..., :count, :].flatten(-2) for x in vars(self).values())
        return Laplace(centre, Factor(variances, slopes), log_prob)

    def take(self, chosen: Tensor) -> "Modes":
        """``chosen`` is (modes, sets)."""
        return Modes(*(x.gather(-2, chosen.expand(*x.shape[:-2], -1, -1)) for x in vars(self).values()))

    def heaviest_first(self) -> "Modes":
        kept = min(_KEPT_MODES, max(1, int(self.log_mass.isfinite().sum(0).max())))
        return self.take(self.log_mass.argsort(dim=0, descending=True, stable=True)[:kept])

    def replaced(self, sets: Tensor, others: "Modes") -> "Modes":
        count = max(len(self.log_prob), len(others.log_prob))
        whole = self._padded(count)
        for own, new in zip(vars(whole).values(), vars(others._padded(count)).values(), strict=True):
            own[..., sets] = new
        return whole

    def _padded(self, count: int) -> "Modes":
        places = torch.arange(count, device=self.centre.device).clamp(max=len(self.log_prob) - 1)
        longer = Modes(*(x[..., places, :] for x in vars(self).values()))
        longer.log_prob[len(self.log_prob) :] = -math.inf
        return longer


def loses_mass(proposal: Proposal, modes: Modes, sample: Sample) -> Tensor:
    """Whether the modes that the proposal hardly visits would change the answer."""
    weights = sample.weights
    shares = (modes.log_mass - weights.log_evidence).exp()
    if not len(heavy := (shares > 1e-9).any(1).nonzero()):
        return torch.zeros_like(sample.passed)
    count = int(heavy.max()) + 1
    centre, shares = modes.centre[:, :count], shares[:count]
    excess = modes.log_prob[:count] - weights.log_evidence - proposal.log_density(centre)
    lost = torch.where(excess.nan_to_num(math.inf) > math.log(_THIN_COVER), shares, 0.0)
    u = sample.u.nan_to_num(0, 0, 0)
    mean = (weights.shares * u).sum(1, keepdim=True)
    variance = (weights.shares * (u - mean).square()).sum(1, keepdim=True)
    added = (lost * (centre - mean).square() / variance).nan_to_num(0).sum(1).amax(0)
    return (lost.sum(0) > _MOST_LOST_MASS) | (added > _MOST_LOST_VARIANCE)


def distinct(curvature: Curvature, new: Modes, known: Modes | None) -> tuple[Modes, Tensor]:
    """Merge climbs that ended together. Also counts the new ones that ended alone."""
    fresh = len(new.log_prob)
    if known is not None:
        new = Modes(*(torch.cat(pair, -2) for pair in zip(vars(new).values(), vars(known).values(), strict=True)))
    count, sets = new.log_prob.shape
    exists, start = new.log_prob.isfinite(), new.as_anchor().gaussian(curvature)
    near = []
    for centres in new.centre.split(max(1, 2_000_000 // (new.slopes.numel() + new.centre.numel())), 1):
        distances = start.whiten(centres.repeat(1, 1, count), curvature.parents)[0].square().sum(0)
        near.append(distances.view(-1, count, sets) < 1 + 0.1 * len(centres))
    is_near = torch.cat(near) & exists
    lonely = (exists & (is_near.sum(1) <= 1))[:fresh].sum(0)
    rank = new.log_prob.argsort(dim=0, stable=True).argsort(0)
    repeated = (is_near & (rank > rank[:, None])).any(1)
    return replace(new, log_prob=new.log_prob.masked_fill(repeated, -math.inf)).heaviest_first(), lonely
