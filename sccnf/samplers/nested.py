"""Proposals that draw only the nonlinear, global latents freely, and the rest from their Laplace approximation given
those (Rue et al. 2009). What is left is a posterior of few dimensions, without thin ridges or funnels.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI
from sccnf.laplace.components import Gaussians, Landmarks
from sccnf.laplace.conditional import Conditional, marginal_sds
from sccnf.laplace.curvature import information_of
from sccnf.samplers import mixture
from sccnf.samplers.mixture import Components, Mixture
from sccnf.samplers.noise import noise_log_density, sobol_noise
from sccnf.samplers.weights import effective_size, resample, temper

_STRETCH = 0.5  # of the globals' tails, as in ``noise``; a scale's marginal often has an exponential one
_WIDE_SHARE, _WIDENING = 0.25, 2.5  # so many draws go this much further, for the funnels among the globals
_PILOTS, _PILOT_DRAWS, _DRAWS_FOR_A_GLOBAL = 6, 64, 16
_GOOD_EFFICIENCY = 0.55
_FEWEST_KERNELS, _MOST_KERNELS, _KERNEL_NUMBERS = 8, 64, 1024  # at landmarks; the last counts kernels × nodes
_PRIOR_SHARES = {1: 0.32, 3: 0.08, 10: 0.05, 40: 0.03, 200: 0.02}  # by width: a prior may have Cauchy's tails
_MOST_STATES = 4  # of the discrete latents, each of which has its own approximation


@dataclass(frozen=True)
class NestedLaplace:
    """For one mode. The held nodes are ``mean + root @ noise``, shaped (sets, held, 1) and (sets, held, held)."""

    target: Target
    conditional: Conditional
    mean: Tensor
    root: Tensor

    @staticmethod
    def fitted(target: Target, conditional: Conditional, mode: Gaussians) -> "NestedLaplace":
        """Start from one Gaussian for each data set, and match the moments of the held nodes' Laplace marginal."""
        held, active = list(conditional.held), target.everyone()
        mean, sd = mode.centre[held, 0].T, marginal_sds(target, mode)[held, 0].T
        own = NestedLaplace(target, conditional, mean[..., None].clone(), sd.diag_embed())
        draws = _PILOT_DRAWS * math.ceil(1 + len(held) * _DRAWS_FOR_A_GLOBAL / _PILOT_DRAWS)
        for turn in range(_PILOTS):
            own.mean[active], own.root[active], efficiency = own[active]._pilot(turn, draws)
            active = active[efficiency < _GOOD_EFFICIENCY]
            if not len(active):
                break
        return own

    def __getitem__(self, sets: Tensor) -> "NestedLaplace":
        return NestedLaplace(self.target[sets], self.conditional[sets], self.mean[sets], self.root[sets])

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        x = self._standard(self.target, start, stop)
        found = self.conditional.run(self.target, x, is_standard=True)
        return found["moved"], self._log_density_of_held(x) + self._log_density_of_rest(x) - found["log_det"]

    def log_density(self, u: Tensor) -> Tensor:
        x, log_det = self.conditional.from_latents(u, self.target)
        return self._log_density_of_held(x) + self._log_density_of_rest(x) - log_det

    def _standard(self, stream: Target, start: int, stop: int) -> Tensor:
        """Draws in the conditional's coordinates. The held nodes get the first Sobol coordinates, which are best."""
        held = list(self.conditional.held)
        drawn = sobol_noise(stream, len(held) + stream.nodes, start, stop)
        noise, x = (_STRETCH * drawn["noise"][: len(held)]).sinh() / _STRETCH, drawn["noise"][len(held) :]
        noise = torch.where(drawn["uniform"] < _WIDE_SHARE, _WIDENING * noise, noise)
        x[held] = (self.mean + self.root @ noise.permute(2, 0, 1)).permute(1, 2, 0)
        return x

    def _log_density_of_held(self, x: Tensor) -> Tensor:
        offsets = x[list(self.conditional.held)].permute(2, 0, 1) - self.mean
        noise = torch.linalg.solve_triangular(self.root, offsets, upper=False).permute(1, 2, 0)
        usual = noise_log_density(noise, _STRETCH) + math.log1p(-_WIDE_SHARE)
        wide = noise_log_density(noise / _WIDENING, _STRETCH) + math.log(_WIDE_SHARE) - len(noise) * math.log(_WIDENING)
        return usual.logaddexp(wide) - self.root.diagonal(0, 1, 2).log().sum(1)

    def _log_density_of_rest(self, x: Tensor) -> Tensor:
        rest = x[~self.conditional.is_held()]
        return -0.5 * rest.square().sum(0) - LOG_ROOT_TWO_PI * len(rest)

    def _pilot(self, turn: int, draws: int) -> tuple[Tensor, Tensor, Tensor]:
        """A new ``mean`` and ``root``, and the share of the draws that were effective under the old ones."""
        x = self._standard(self.target.fork("pilot", turn), 0, draws)
        log_marginal = self.conditional.run(self.target, x, is_standard=True)["log_marginal"]
        log_weights = (log_marginal - self._log_density_of_held(x)).nan_to_num(-1e300, -1e300, -1e300)
        weights = (log_weights * temper(log_weights, draws / 4)).softmax(0).T[:, None]
        values = x[list(self.conditional.held)].permute(2, 0, 1)
        mean = (weights * values).sum(2, keepdim=True)
        root, failed = torch.linalg.cholesky_ex((weights * (values - mean)) @ (values - mean).mT)
        is_usable = ((failed == 0) & root.isfinite().all((1, 2)))[:, None, None]
        efficiency = effective_size(log_weights.softmax(0)) / draws
        return mean.where(is_usable, self.mean), root.where(is_usable, self.root), efficiency


def nested_mixture(
    target: Target, conditional: Conditional, landmarks: Landmarks, centre: Tensor, most: int
) -> Mixture:
    """For any number of modes, from a table of ``landmarks`` and the prior's ``centre``.

    A good part of it draws the held nodes from about their prior, and so finds even mass that has no mode. The
    ``most`` heaviest landmarks are another part, for ridges along which the other nodes are not Gaussian after all.
    """
    is_held, degrees = conditional.is_held()[:, None, None], mixture.degrees_for(target)

    def components(place: Tensor, sd: Tensor) -> Gaussians:
        return mixture.around(target, place.where(is_held, 0.0), sd.where(is_held, 1.0))

    centred = mixture.at_landmarks(target, landmarks)
    count = min(_MOST_KERNELS, max(_FEWEST_KERNELS, _KERNEL_NUMBERS // target.nodes))
    chosen = resample(centred.log_shares.exp(), count, target.fork("kernels").uniforms(1, 1)[0, 0])
    kept = landmarks.mapped(lambda x: x.take_along_dim(chosen.expand(*x.shape[:-2], -1, -1), -2))
    spread = conditional.spread[:, None]
    kernels = components(kept.centre, marginal_sds(target, kept).nan_to_num(math.inf).minimum(spread))
    widths = spread.new_tensor(list(_PRIOR_SHARES))[:, None]
    prior = components(centre[:, None].expand(-1, len(widths), -1), spread * widths)
    gaussians = Gaussians.joined([kernels, prior], -2)
    log_shares = spread.new_tensor([0.5 / count] * count + list(_PRIOR_SHARES.values())).log()[:, None]
    nested = Components(conditional, gaussians, log_shares.expand(-1, len(target)), degrees)
    states = _states(target)
    parts = [(replace(nested, coordinates=replace(conditional, state=x)), 0.7 / len(states)) for x in states]
    wide = mixture.over_the_prior(target, centre, conditional.spread)
    return Mixture.of(target, [*parts, (centred.first(most), 0.27), (wide, 0.03)])


def _states(target: Target) -> list[tuple[float, ...]]:
    """The joint states of a few discrete latents. Many are summed out instead."""
    density = target.instance.density
    if density.enumeration is None or not information_of(density, for_search=True).by_states:
        return [()]
    values = density.enumeration.values
    return [tuple(row) for row in values.tolist()] if values.size <= _MOST_STATES else [()]
