"""Looking for modes without the flow. Weights cannot show mass that a proposal never visits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.guide.anchor import Anchor, find_anchor, sets_at_once
from sccnf.inference.importance import Proposal, Sample
from sccnf.inference.target import Target
from sccnf.inference.weights import resample
from sccnf.runtime.curvature import Curvature
from sccnf.runtime.ode import roughly
from sccnf.runtime.precision import Factor
from sccnf.runtime.prior import draw_prior

_KEPT_MODES = 256
# Each round climbs from so many starts, each the best of so many candidates. A data set goes on to the
# next round while its climbs keep ending in different places.
_ROUNDS = ((24, 4), (48, 32), (160, 400), (160, 400), (160, 400), (160, 400))
_MOST_WORK = 4e8  # elements touched for one data set in one round
_FREE_CLIMBS, _FEW_ELEMENTS = 96, 10_000  # so small a batch costs no more than a smaller one
_ITERATIONS = 30
_LONELY_SHARE = 0.04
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

    def as_anchor(self, count: int | None = None) -> Anchor:
        """The first few, with modes and sets flattened together."""
        centre, variances, slopes, log_prob = (x[..., :count, :].flatten(-2) for x in vars(self).values())
        return Anchor(centre, Factor(variances, slopes), log_prob)


@roughly()
def find_modes(target: Target, best_draws: Tensor) -> Modes:
    """``best_draws``, (nodes, 1, sets), are starts besides the search's own."""
    instance, board = target.instance, target.context.board
    spread, centre = target.context.spread, target.context.centre
    if not Curvature.is_affordable(instance):
        variances = spread.square()[:, None].expand_as(best_draws)
        return Modes(
            best_draws, variances, best_draws[:, None][:, :0], torch.full_like(best_draws[0], -math.inf)
        )

    points = target.posterior.preparation.starting_points[board.families, :2, None].expand(
        -1, -1, len(target)
    )
    found: Modes | None = None
    active = torch.arange(len(target), device=centre.device)
    for starts, candidates in _ROUNDS:
        if (
            found is not None
            and starts * (_ITERATIONS * (4 + board.curvature.colours) + candidates) * instance.work
            > _MOST_WORK
        ):
            break
        part, known = target[active], None if found is None else found[active]
        is_cheap = board.curvature.elements < _FEW_ELEMENTS
        starts = max(starts, _FREE_CLIMBS // len(part)) if is_cheap else starts
        u = _starts(part, known, starts, candidates)
        u = torch.cat([best_draws, points, u], 1) if found is None else u
        merged, lonely = _distinct(board.curvature, _climb(part, u), known)
        if found is None:
            found = merged
        else:
            kept = max(len(found.log_prob), len(merged.log_prob))
            found = _padded(found, kept)
            for whole, new in zip(vars(found).values(), vars(_padded(merged, kept)).values(), strict=True):
                whole[..., active] = new
        has_several = (merged.log_prob.isfinite().sum(0) > 1) & (known is None)
        if not len(active := active[(lonely > _LONELY_SHARE * starts) | has_several]):
            break
    assert found is not None
    return found


def loses_mass(proposal: Proposal, modes: Modes, sample: Sample) -> Tensor:
    """Whether the modes that the proposal hardly visits would change the answer."""
    weights = sample.weights
    shares = (modes.log_mass - weights.log_evidence).exp()
    if not (count := int((shares > 1e-9).sum(0).max())):
        return torch.zeros_like(sample.passed)
    centre, shares = modes.centre[:, :count], shares[:count]
    excess = modes.log_prob[:count] - weights.log_evidence - proposal.log_density(centre)
    lost = torch.where(excess.nan_to_num(math.inf) > math.log(_THIN_COVER), shares, 0.0)
    u = sample.u.nan_to_num(0, 0, 0)
    mean = (weights.shares * u).sum(1, keepdim=True)
    variance = (weights.shares * (u - mean).square()).sum(1, keepdim=True)
    added = (lost * (centre - mean).square() / variance).nan_to_num(0).sum(1).amax(0)
    return (lost.sum(0) > _MOST_LOST_MASS) | (added > _MOST_LOST_VARIANCE)


def _starts(target: Target, known: Modes | None, starts: int, candidates: int) -> Tensor:
    """At first, prior draws spread up to 2.5 times wider. Later, the best of known modes partly drawn anew."""
    chosen = []
    for count in torch.arange(starts).split(max(1, 2_000_000 // (candidates * len(target) * target.nodes))):
        u = draw_prior(target.instance, target.data, len(count) * candidates).unflatten(
            1, (len(count), candidates)
        )
        if known is None:
            centre = target.context.centre[..., None, None]
            u = centre + (u - centre) * (1 + 1.5 * torch.rand_like(u[:1]))
        else:
            parents = resample(known.log_mass.nan_to_num(neginf=-1e300).mul(0.3).softmax(0), len(count))
            rate = torch.rand_like(u[:1, :, :1]).clamp(min=1.5 / target.nodes)
            is_kept = torch.rand_like(u[:, :, :1]) > rate
            u = torch.where(is_kept, known.centre.take_along_dim(parents[None], 1)[:, :, None], u)
        merits = target.log_joint(u.flatten(1, 2)).nan_to_num(-math.inf, neginf=-math.inf)
        # Picking by density would lead every first climb to the largest basin, so any possible draw will do.
        best = (
            (merits.isfinite().double() if known is None else merits).unflatten(0, (len(count), -1)).argmax(1)
        )
        chosen.append(u.take_along_dim(best[None, :, None], 2)[:, :, 0])
    return torch.cat(chosen, 1)


def _climb(target: Target, u: Tensor) -> Modes:
    curvature, flat = target.context.board.curvature, u.flatten(1)
    anchors = [
        find_anchor(
            curvature, target.data[:, part % len(target)], flat[:, part], target.context.spread, _ITERATIONS
        )
        for part in torch.arange(flat.shape[1], device=u.device).split(sets_at_once(curvature))
    ]
    parts = zip(*((x.centre, x.factor.variances, x.factor.slopes, x.log_prob) for x in anchors), strict=True)
    return Modes(*(torch.cat(tensors, -1).unflatten(-1, u.shape[1:]) for tensors in parts))


def _distinct(curvature: Curvature, new: Modes, known: Modes | None) -> tuple[Modes, Tensor]:
    """Merge climbs that ended together. Also counts the new ones that ended alone."""
    fresh = len(new.log_prob)
    if known is not None:
        new = Modes(
            *(torch.cat(pair, -2) for pair in zip(vars(new).values(), vars(known).values(), strict=True))
        )
    count, sets = new.log_prob.shape
    exists, start = new.log_prob.isfinite(), new.as_anchor().start(curvature.pattern)
    near = []
    for centres in new.centre.split(max(1, 2_000_000 // (new.slopes.numel() + new.centre.numel())), 1):
        distances = start.whiten(centres.repeat(1, 1, count), curvature.pattern.parents).square().sum(0)
        near.append(distances.view(-1, count, sets) < 1 + 0.1 * len(centres))
    is_near = torch.cat(near) & exists
    lonely = (exists & (is_near.sum(1) <= 1))[:fresh].sum(0)
    rank = new.log_prob.argsort(dim=0, stable=True).argsort(0)
    repeated = (is_near & (rank > rank[:, None])).any(1)
    new = Modes(new.centre, new.variances, new.slopes, new.log_prob.masked_fill(repeated, -math.inf))
    kept = min(_KEPT_MODES, max(1, int(new.log_mass.isfinite().sum(0).max())))
    order = new.log_mass.argsort(dim=0, descending=True, stable=True)[:kept]
    return Modes(*(x.gather(-2, order.expand(*x.shape[:-2], -1, -1)) for x in vars(new).values())), lonely


def _padded(modes: Modes, count: int) -> Modes:
    places = torch.arange(count, device=modes.centre.device)
    longer = Modes(*(x[..., places.clamp(max=len(modes.log_prob) - 1), :] for x in vars(modes).values()))
    longer.log_prob[len(modes.log_prob) :] = -math.inf
    return longer
