"""Telling the climbs that have found a new hill from those that ended on a known one."""

import math

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.laplace.components import MODE, Landmarks

_SAME_PLACE, _SAME_HEIGHT = 2.0, 2.0  # squared standard deviations, and nats
_ON_A_PROFILE = 6.0  # for the first; between two of a profile's points, the ridge bends away from their Gaussians
_VALLEY = 10.0  # nats; a chord of a curved ridge may dip by a few
_MOST_LANDMARKS = 16_384


def unexplained(target: Target, ends: Landmarks, known: Landmarks, among_ends: bool = True) -> Landmarks:
    """The ends that share no hill with a Gaussian of about their height or more: a known one, or a higher end's."""
    if among_ends:
        ends = _without_repeats(target, ends)
    everything = Landmarks.joined([known, ends]) if among_ends else known
    if not len(ends) or not len(everything):
        return ends
    sets, explainers = len(target), torch.full_like(ends.owner, -1)
    ranks, numbers = ends.ranks(ends.log_prob, sets), torch.arange(len(ends), device=explainers.device)
    widest = int(ranks.max()) + 1
    own = ranks.new_full((widest, sets), -1).index_put_((ranks, ends.owner), numbers)
    for chosen, table in everything.tables(
        sets, everything.log_prob, _MOST_LANDMARKS, widest + ends.slopes[..., 0].numel()
    ):
        places = own[:, chosen]
        places = places[: int((places >= 0).sum(0).max())]
        if not len(places):
            continue
        others, points = everything.at(table), ends.at(places)
        distances = others.squared_distances(target, points.centre)
        reach = torch.where(others.traced == MODE, _SAME_PLACE, _ON_A_PROFILE)[:, None]
        is_near = distances < reach + 0.1 * target.nodes  # climbs stop short in each direction
        rival = (table - len(known))[:, None]
        is_known = (rival < 0) & (others.log_prob[:, None] > points.log_prob - _SAME_HEIGHT)
        is_higher = (rival >= 0) & (ranks[rival.clamp(min=0)] < ranks[places])
        nearest, slot = distances.masked_fill(~(is_near & (is_known | is_higher)), math.inf).min(0)
        is_explained = nearest.isfinite() & (places >= 0)
        explainers[places[is_explained]] = table.gather(0, slot)[is_explained]
    explained = (explainers >= 0).nonzero()[:, 0]
    explained = explained[ends.owner[explained].argsort(stable=True)]
    is_new = explainers < 0
    is_new[explained] = _has_valley(target, everything[explainers[explained]], ends[explained])
    return ends[is_new]


def _without_repeats(target: Target, ends: Landmarks) -> Landmarks:
    """Most climbs end at their data set's highest point. This drops those quickly, with no table of all pairs."""
    if not len(ends):
        return ends
    ends = ends[ends.owner.argsort(stable=True)]
    is_highest = ends.ranks(ends.log_prob, len(target)) == 0
    highest = ends.owner.new_zeros(len(target)).index_copy(0, ends.owner[is_highest], is_highest.nonzero()[:, 0])
    best = ends[highest[ends.owner]]
    is_near = ((ends.centre - best.centre).square() / best.variances).sum(0) < _SAME_PLACE
    return ends[is_highest | ~is_near | _has_valley(target, best, ends)]


def _has_valley(target: Target, first: Landmarks, second: Landmarks) -> Tensor:
    """Halfway between each pair, along the first one's bend. At a fold a Gaussian is far wider than its hill."""
    if not len(first):
        return first.is_held_out
    along = (second.centre - first.centre).gather(0, first.traced.clamp(min=0)[None])
    middle = (first.centre + second.centre) / 2 - first.bend * along.square() / 4
    log_prob = target.rough[second.owner].log_joint(middle[:, None])[0]
    return log_prob < torch.minimum(first.log_prob, second.log_prob) - _VALLEY
