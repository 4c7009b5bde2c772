"""Anchoring a guide on the model's own density: a Gaussian for each data set, found by Fisher scoring.

Any fixed function of the data is a valid start, so nothing here takes a gradient or has to converge.
Each data set stops on its own, and so gets the same anchor whatever else is in its batch.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sccnf.backends.instance import impossible_if_undefined
from sccnf.cnf.masked import with_spare
from sccnf.compiler.frontend.program import Site
from sccnf.devices import add_at
from sccnf.laplace.curvature import Curvature, Local, power_of
from sccnf.laplace.gaussian import Gaussian
from sccnf.laplace.precision import Factor, Pattern

_CLOSE_ENOUGH = 0.01  # squared distance to the optimum, in posterior standard deviations
_LARGEST_PRIOR_SHARE = 0.999
_LONGEST_STEP = 2.0  # in prior spreads


@dataclass(frozen=True)
class Laplace:
    centre: Tensor
    factor: Factor
    log_prob: Tensor

    def start(self, pattern: Pattern) -> Gaussian:
        offset = self.centre - (self.factor.slopes * with_spare(self.centre)[pattern.parents]).sum(1)
        return Gaussian(offset, self.factor.slopes, self.factor.variances.sqrt())


def fit_laplace(
    curvature: Curvature, data: Tensor, u: Tensor, prior_spread: Tensor, iterations: int, prior_power: float = 1.0
) -> Laplace:
    """Climb from ``u``, (nodes, sets). Where the density is never positive, the prior's spread remains."""
    pattern, sets = curvature.pattern, u.shape[1]
    found = Laplace(
        u.clone(), Factor(u.new_empty(u.shape), u.new_empty(len(u), pattern.width, sets)), u.new_empty(sets)
    )
    active, trust = torch.arange(sets, device=u.device), u.new_ones(sets)
    steps = (1e-6 * prior_spread).expand_as(u)
    for iteration in range(iterations + 1):
        local = curvature.at(u, data, torch.maximum(steps, 1e-11 * u.abs()), prior_spread, prior_power)
        pattern.rows(local.precision)[:, 0] += 1e-6 * prior_power / prior_spread**2
        factor = pattern.factorise(local.precision)
        usable = local.log_prob.isfinite() & (factor.variances > 0).all(0) & factor.slopes.isfinite().all((0, 1))
        found.centre[:, active], found.log_prob[active] = u, local.log_prob
        found.factor.variances[:, active] = torch.where(usable, factor.variances, prior_spread**2)
        found.factor.slopes[..., active] = torch.where(usable, factor.slopes, 0.0)

        gradient, leverages = _expected_gradient(curvature, local, factor)
        direction = pattern.solve(factor, gradient)
        moving = (usable & ((direction * gradient).sum(0) > _CLOSE_ENOUGH) & (trust > 1e-12)).nonzero()[:, 0]
        if iteration == iterations or not len(moving):
            break
        steps = 1e-5 * factor.variances.sqrt()
        active, trust, u, data, direction, steps = (x[..., moving] for x in (active, trust, u, data, direction, steps))

        limit = _LONGEST_STEP * prior_spread
        cautious = direction * trust / (direction.abs() / limit).amax(0).clamp(min=1)
        moves = [direction, torch.clamp(0.55 * direction, -limit, limit), 0.2 * cautious]
        candidates = u[:, None] + torch.stack(moves, 1)
        terms, _ = curvature.instance.terms(candidates, data)
        gains = sum(
            (power_of(site, prior_power) * x.log_prob.sum(0) for site, x in terms.items()), -local.log_prob[moving]
        )
        for site, leverage in leverages.items():
            kernel, value = terms[site].kernel, terms[site].value
            proxy = kernel.proxy_at(value) if kernel and value is not None else None
            assert proxy is not None
            excess = (local.spreads[site].scale[..., moving] / proxy[1]).square() - 1
            gains = gains - 0.5 * (leverage[..., moving].reshape(*site.shape, 1, -1) * excess).flatten(0, -3).sum(0)
        gain, best = impossible_if_undefined(gains).max(0)
        u = torch.where(gain > 0, candidates.take_along_dim(best[None, None], 1)[:, 0], u)
        trust = torch.where(gain > 0, (trust * 4).clamp(max=1), trust * 0.1)
    return found


def _expected_gradient(curvature: Curvature, local: Local, factor: Factor) -> tuple[Tensor, dict[Site, Tensor]]:
    """The joint mode of a hierarchy has its scales at 0. So, as in EM, each scale sees its group's
    residuals with their posterior variance added: the factor's *leverage*."""
    if not local.spreads:
        return local.gradient, {}
    covariance, gradient, leverages = curvature.pattern.covariance(factor), with_spare(local.gradient), {}
    for site, spread in local.spreads.items():
        entries = spread.layout.entries
        near = covariance[torch.minimum(entries, entries.mT)]
        weighted = sum(near[:, None, :, k] * spread.residual[:, :, None, k] for k in range(entries.shape[1]))
        leverages[site] = (weighted * spread.residual).sum(2).clamp(0, 1)
        pull = (leverages[site][:, :, None] * spread.log_scale).sum(1)
        add_at(gradient, spread.layout.nodes.flatten(), pull.flatten(0, 1))
    return gradient[:-1], leverages


def with_funnels(start: Gaussian, curvature: Curvature, data: Tensor, centre: Tensor) -> Gaussian:
    """Let each node that is drawn after its prior's parents follow the scale that they give it."""
    if not curvature.has_scales:
        return start
    pattern, instance = curvature.pattern, curvature.instance
    local = curvature.at(centre, data, torch.maximum(1e-5 * start.scale, 1e-11 * centre.abs()), start.scale)
    residuals, log_scales, offsets = pattern.zeros(centre), pattern.zeros(centre), with_spare(torch.zeros_like(centre))
    for site, spread in local.spreads.items():
        nodes, own = spread.layout.nodes, instance.store.tensor(instance.mask.node_of[instance.graph.latents.of(site)])
        for part, node in enumerate(own.unbind(1)):  # a factor's later elements do not bear on its earlier ones
            is_later = (nodes == len(centre)) | (nodes[..., None] == own[:, None, part + 1 :]).any(-1)
            is_last = (nodes.masked_fill(is_later, -1).amax(1) == node) & (node >= 0)
            entries = spread.layout.entries[is_last][(nodes == node[:, None])[is_last]]
            residuals[entries], log_scales[entries] = spread.residual[is_last, part], spread.log_scale[is_last, part]
            offsets[node[is_last]] = spread.offset[is_last, part]
    own_slope, on_parents = pattern.rows(residuals).tensor_split([1], 1)
    slopes = torch.stack([-on_parents / own_slope, pattern.rows(log_scales)[:, 1:]], 1).nan_to_num(0, 0, 0)
    at_centre = torch.stack([centre - offsets[:-1], torch.zeros_like(centre)], 1).nan_to_num(0, 0, 0)
    prior_offsets = at_centre - (slopes * with_spare(centre)[pattern.parents][:, None]).sum(2)
    share = (own_slope[:, 0] * start.scale).square().nan_to_num(0).clamp(max=_LARGEST_PRIOR_SHARE)
    return replace(start, prior_share=share, prior_offsets=prior_offsets, prior_slopes=slopes)
