"""Whether a proposal visits all the mass that the search has found.

At each landmark, the posterior's density over the proposal's is the weight that a draw there would have. Where one
such draw would hold much of all the weight, or of a latent's variance, the place is visited too seldom to count:
so much of its mass is *lost*. More draws lose less.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.native.reductions import moments
from sccnf.backends.target import Target
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays
from sccnf.devices import add_at
from sccnf.laplace.components import MODE, Landmarks
from sccnf.samplers.weights import Weights

_MOST_OF_THE_WEIGHT = 1 / 64  # for one draw; at an ESS of 400, the heaviest rarely holds half as much
_MOST_OF_A_VARIANCE = 1 / 12  # about the Monte Carlo error of a Gaussian's variance at that ESS
_MOST_LOST_MASS = 0.004  # moves a 5% quantile by 0.04 sd, which is 0.4 of its Monte Carlo error
_MOST_LOST_VARIANCE = 0.02  # lowers an sd by 1%
_HUGE = 1e100  # for a loss that overflows, as where a proposal sits on a mode that is a billion nats too low
_MOST_LANDMARKS = 1 << 10  # the heaviest; as many again stand for all the rest


@dataclass(frozen=True)
class Coverage:
    """One proposal at the landmarks, which are in the order of their data sets.

    Attributes:
        starts: Where each data set's landmarks begin, and then their number.
        log_weights: Of a draw at each landmark, before normalising.
        values: Each landmark's latents in their own units, (nodes, landmarks).
        log_total: Of the mass of each data set's modes.
    """

    target: Target
    starts: Tensor
    log_weights: Tensor
    log_mass: Tensor
    traced: Tensor
    values: Tensor
    log_total: Tensor

    @staticmethod
    def of(target: Target, landmarks: Landmarks, log_density: Callable[[Tensor, Tensor], Tensor]) -> "Coverage":
        """``log_density`` is the proposal's, from some data sets' places and their points."""
        sets, log_total = len(target), landmarks.log_total(len(target))
        landmarks = _thinned(landmarks, sets)
        order = landmarks.owner.argsort(stable=True)
        log_weights, values = torch.zeros_like(landmarks.log_prob), torch.zeros_like(landmarks.centre)
        for chosen, table in landmarks.tables(sets, landmarks.log_mass, 2 * _MOST_LANDMARKS, 16 * target.nodes):
            if (table < 0).all():
                continue
            points = select(landmarks.centre, table.clamp(min=0).flatten()).unflatten(1, table.shape)
            exists, places = table >= 0, table[table >= 0]
            log_weights[places] = landmarks.log_prob[places] - log_density(chosen, points)[exists]
            values[:, places] = in_own_units(target[chosen], points)[:, exists]
        starts = torch.nn.functional.pad(landmarks.owner.bincount(minlength=sets).cumsum(0), (1, 0))
        flat = (log_weights.nan_to_num(math.inf), landmarks.log_mass, landmarks.traced, values)
        log_weights, log_mass, traced, values = (select(x, order) for x in flat)
        return Coverage(target, starts, log_weights, log_mass, traced, values, log_total)

    def losses(self, sets: Tensor, u: Tensor, weights: Weights) -> "Losses":
        """For the weighted draws ``u`` of some data sets."""
        counts = self.starts[sets + 1] - self.starts[sets]
        owner = torch.repeat_interleave(counts)
        places = torch.arange(len(owner), device=u.device) + (self.starts[sets] - counts.cumsum(0) + counts)[owner]
        # Laplace's masses may all be off by one factor, as in a funnel, so the smaller total is the safer.
        log_total = torch.minimum(weights.log_evidence, self.log_total[sets])

        mean, variance, *_ = moments(in_own_units(self.target[sets], u), weights.normalised)
        squares = (select(self.values, places) - select(mean, owner)).square() / select(variance, owner)
        mass = (self.log_mass[places] - log_total[owner]).exp().clamp(max=_HUGE)
        relative = (self.log_weights[places] - weights.log_evidence[owner]).exp()
        return Losses(len(sets), owner, self.traced[places], mass, relative, squares.nan_to_num(0))


@dataclass(frozen=True)
class Losses:
    """For each landmark of some data sets: its share of the mass, the weight of a draw there over the mean weight,
    and for each node its squared distance from the sample's mean, in the sample's sds."""

    sets: int
    owner: Tensor
    traced: Tensor
    mass: Tensor
    weight: Tensor
    squares: Tensor

    def matter(self, draws: int, minds_variances: bool = True) -> Tensor:
        """For each data set, whether the mass that is lost with so many draws would change its answer.

        Unless it ``minds_variances``, a place counts as visited however much of a variance one draw there holds.
        That is all that can be asked where the variance is infinite.
        """
        needed = self.weight / _MOST_OF_THE_WEIGHT
        lost_mass = self.mass * (1 - draws / needed).clamp(min=0)
        if minds_variances:
            needed = torch.maximum(needed, self.weight * self.squares / _MOST_OF_A_VARIANCE)
        lost_variance = self.mass * self.squares * (1 - draws / needed).clamp(min=0)
        mass, variance = (_worst(x, self.owner, self.traced, self.sets) for x in (lost_mass[None], lost_variance))
        return (mass > _MOST_LOST_MASS) | (variance > _MOST_LOST_VARIANCE)


def _thinned(landmarks: Landmarks, sets: int) -> Landmarks:
    """A systematic sample by mass, since a mixture of n landmarks would cost n² to test at all of them."""
    counts = landmarks.owner.bincount(minlength=sets)
    if not (counts > 2 * _MOST_LANDMARKS).any():
        return landmarks
    beyond = landmarks.ranks(landmarks.log_mass, sets) - _MOST_LANDMARKS
    strides = torch.where(beyond < 0, 1, ((counts - 1) // _MOST_LANDMARKS).clamp(min=1)[landmarks.owner])
    return replace(landmarks, log_mass=landmarks.log_mass + strides.double().log())[beyond % strides == 0]


def lies_beyond(landmarks: Landmarks, u: Tensor) -> Tensor:
    """Whether some of a data set's mass lies past all of its particles ``u``, which have no density to test by."""
    sets, owner = u.shape[-1], landmarks.owner
    is_outside = (landmarks.centre < select(u.amin(1), owner)) | (landmarks.centre > select(u.amax(1), owner))
    # In a funnel, the other nodes of a profile's point may be far from any that are typical there.
    is_outside = torch.where(landmarks.traced <= MODE, False, is_outside.gather(0, landmarks.traced.clamp(min=0)[None]))
    mass = (landmarks.log_mass - landmarks.log_total(sets)[owner]).exp()
    return _worst(is_outside * mass, owner, landmarks.traced, sets) > _MOST_LOST_MASS


def _worst(terms: Tensor, owner: Tensor, traced: Tensor, sets: int) -> Tensor:
    """Sum (statistics, landmarks) over the modes and over one node's profiles; each data set's largest result."""
    names, groups = (traced - MODE).unique(return_inverse=True)
    if not len(names):
        return terms.new_zeros(sets)
    sums = terms.new_zeros(len(terms), len(names) * sets)
    sums = add_at(sums, groups * sets + owner, terms.nan_to_num(0).clamp(max=_HUGE), axis=1).unflatten(1, (-1, sets))
    of_modes = (sums * (names == 0)[:, None]).sum(1)
    return (of_modes + (sums * (names != 0)[:, None]).amax(1)).amax(0)


def in_own_units(target: Target, u: Tensor) -> Tensor:
    return target.run(_own_units, {"u": u}, {})["values"]


def _own_units(density: Density, given: Arrays) -> Arrays:
    """Each node's value; or its coordinate, if it belongs to a simplex or a correlation matrix."""
    joint, values = density.given_discrete(given["u"], given["data"], None), {}
    for site in density.graph.latents.sites:
        own = density.coordinates_of(given["u"], site)
        values[site] = joint.evaluation.value(site.target) if own.shape[1:] == site.shape else own
    return {"values": density.nodes_of(values)}
