"""Fitting a mixture to a posterior by weighted EM (population Monte Carlo; Cappé et al. 2008)."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.sparse import Factor, Sparsity
from sccnf.laplace.components import Gaussians
from sccnf.laplace.conditional import Conditional
from sccnf.laplace.curvature import sparsity_of
from sccnf.samplers.mixture import Components, Mixture, degrees_for, equally
from sccnf.samplers.reparameterisations import Centred, Reparameterisation
from sccnf.samplers.weights import effective_size, resample, temper

_FOLLOWERS = 8  # components that start at good draws, to follow curved ridges
_FITTED_SHARE = 1 / 12  # of the draws: weights are flattened until their ESS is this much
_DEFENSIVE_SHARE = 0.15  # is dealt out evenly, so that no component dies
_GOOD_EFFICIENCY, _FAIR_EFFICIENCY = 0.5, 0.12


def pilot_draws(nodes: int) -> int:
    return min(4096, 1024 + 64 * nodes)


def adapt(mixture: Mixture, shape: Gaussians, rounds: int, effort: int = 1) -> Iterator[tuple[Tensor, Mixture]]:
    """Yield each data set once, with its fitted mixture. New components start with the one ``shape`` of each.

    A data set stops after two rounds in a row that gain little: one may be luck, if no draw fell where the fit is thin.
    A higher ``effort`` multiplies the draws of each round, and by its root the new components.
    """
    target, first = mixture.target, mixture.parts[0].coordinates
    draws = effort * pilot_draws(len(first.held) if isinstance(first, Conditional) else target.nodes)
    active = target.everyone()
    best, was_settled = torch.zeros_like(target.keys), torch.zeros_like(active, dtype=torch.bool)
    for turn in range(rounds):
        pilot = replace(mixture, target=mixture.target.fork("pilot", turn))
        u, log_density = pilot.draw(0, draws)
        log_weights = (pilot.target.log_joint(u) - log_density).nan_to_num(-math.inf, -math.inf, -math.inf)
        efficiency = effective_size(log_weights.softmax(0)) / draws
        weights = (log_weights * temper(log_weights, _FITTED_SHARE * draws)).softmax(0).nan_to_num(0)
        if turn == 0:
            mixture = _with_followers(mixture, shape, u, weights, _FOLLOWERS * math.ceil(math.sqrt(effort)))
        mixture = _refitted(mixture, u, weights)
        is_settled = (efficiency > _GOOD_EFFICIENCY) | ((efficiency > _FAIR_EFFICIENCY) & (efficiency < 1.1 * best))
        done, rest = ((is_settled & was_settled) == side for side in (True, False))
        if done.any():
            yield active[done], mixture[done.nonzero()[:, 0]]
        if not rest.any():
            return
        active, best, was_settled = active[rest], torch.maximum(best, efficiency)[rest], is_settled[rest]
        mixture = mixture[rest.nonzero()[:, 0]]
    yield active, mixture


def _with_followers(mixture: Mixture, shape: Gaussians, u: Tensor, weights: Tensor, count: int) -> Mixture:
    """They join each nested part in its coordinates, or if there is none, the mixture in centred ones."""
    target, parts = mixture.target, []
    chosen = resample(weights, count, target.fork("followers").uniforms(1, 1)[0, 0])
    shapes = shape.mapped(lambda x: x.expand(*x.shape[:-2], count, -1))
    nested: list[Reparameterisation] = [x.coordinates for x in mixture.parts if isinstance(x.coordinates, Conditional)]
    for coordinates in nested or [Centred()]:
        centres = coordinates.from_latents(u.take_along_dim(chosen[None], 1), target)[0]
        followers = replace(shapes, centre=torch.where(centres.isfinite(), centres, shapes.centre))
        followers = _within(coordinates, target, followers)
        parts.append(equally(coordinates, followers, degrees_for(target), is_adaptive=True))
    added = mixture.log_shares.new_full((len(parts), len(target)), math.log(0.5 / len(parts)))
    return Mixture(target, (*mixture.parts, *parts), torch.cat([mixture.log_shares, added]).log_softmax(0))


def _within(coordinates: Reparameterisation, target: Target, gaussians: Gaussians) -> Gaussians:
    """Nodes that the coordinates have standardised stay standard Normal, since fitting them would only add noise."""
    if not isinstance(coordinates, Conditional):
        return gaussians
    is_held = coordinates.is_held()
    parents = target.instance.tensor(sparsity_of(target.instance).parents)
    is_kept = is_held[:, None] & torch.nn.functional.pad(is_held, (0, 1))[parents]
    return Gaussians(
        gaussians.centre.where(is_held[:, None, None], 0.0),
        gaussians.variances.where(is_held[:, None, None], 1.0),
        gaussians.slopes.where(is_kept[..., None, None], 0.0),
    )


def _refitted(mixture: Mixture, u: Tensor, weights: Tensor) -> Mixture:
    target, places, terms = mixture.target, [], []
    for part, log_share in zip(mixture.parts, mixture.log_shares, strict=True):
        x, log_det = part.coordinates.from_latents(u, target)
        own = part.log_density(target, x, by_component=part.is_adaptive).view(-1, *weights.shape)
        places.append(x)
        terms.append((own - log_det + log_share).nan_to_num(-1e300, -1e300, -1e300))
    claimed = (torch.cat(terms).softmax(0) * weights).split([len(x) for x in terms])
    parts = []
    for part, x, own in zip(mixture.parts, places, claimed, strict=True):
        if part.is_adaptive:
            gaussians = _within(part.coordinates, target, fitted(target, part.gaussians, x, own))
            part = replace(part, gaussians=gaussians, log_shares=_defended(own.sum(1), part.log_shares))
        parts.append(part)
    totals = torch.stack([own.sum((0, 1)) for own in claimed])
    return Mixture(target, tuple[Components, ...](parts), _defended(totals, mixture.log_shares))


def _defended(claimed: Tensor, log_shares: Tensor) -> Tensor:
    shares = (claimed / claimed.sum(0)).nan_to_num(0) + 0.3 * log_shares.exp()
    return ((1 - _DEFENSIVE_SHARE) * shares / shares.sum(0) + _DEFENSIVE_SHARE / len(shares)).log()


def fitted(target: Target, old: Gaussians, x: Tensor, weights: Tensor) -> Gaussians:
    """Move each Gaussian to the moments of ``x`` under its own ``weights``, (components, draws, sets).

    Each node is regressed on its parents. A Gaussian with few effective draws for its size mostly stays as it was.
    """
    sparsity, nodes = sparsity_of(target.instance), len(x)
    weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    count = effective_size(weights.transpose(0, 1))
    is_used = weights.sum(0) > 0
    origin = (torch.where(is_used, x, 0.0) * weights.mean(0)).sum(1, keepdim=True)
    offsets = torch.where(is_used, x - origin, 0.0).nan_to_num(0, 0, 0).clamp(-1e100, 1e100)
    pairs = target.instance.tensor(np.column_stack([np.arange(nodes), sparsity.parents]).clip(max=nodes - 1))
    by_set, by_draw = offsets.permute(2, 0, 1).contiguous(), weights.permute(2, 1, 0).contiguous()
    mean = (by_set @ by_draw).permute(1, 2, 0)
    products = torch.stack([(by_set * by_set[:, column]) @ by_draw for column in pairs.T], 2).permute(1, 2, 3, 0)

    before = target.instance.run(_covariance, {"variances": old.variances, "slopes": old.slopes}, {}, sparsity)[
        "entries"
    ]
    trust = count / (count + 4 + 2 * nodes)
    covariance = torch.lerp(before, products - mean[:, None] * mean[pairs], trust)
    variances, slopes = _regressions(target, covariance)
    centre = torch.lerp(old.centre, origin + mean, count / (count + 2 + nodes))
    is_usable = ((variances > 0) & variances.isfinite() & centre.isfinite() & slopes.isfinite().all(1)).all(0)
    new = Gaussians(centre, variances, slopes).arrays()
    return Gaussians(**{name: torch.where(is_usable, x, old.arrays()[name]) for name, x in new.items()})


def _covariance(_: Density, given: Arrays, sparsity: Sparsity) -> Arrays:
    return {"entries": sparsity.rows(sparsity.covariance(Factor(given["variances"], given["slopes"])))}


def _regressions(target: Target, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Each node's variance given its parents and its slopes on them, from (nodes, 1 + parents, components, sets)."""
    sparsity, tensor = sparsity_of(target.instance), target.instance.tensor
    parents, exists = sparsity.parents, tensor(sparsity.parents < sparsity.size)
    entries = tensor(sparsity.entries(parents[:, :, None], parents[:, None]))
    flat = covariance.flatten(0, 1).permute(1, 2, 0)
    identity = torch.eye(sparsity.width, dtype=flat.dtype, device=flat.device)
    among_parents = torch.where(exists[:, :, None] & exists[:, None], flat[..., entries], identity)
    with_parents = torch.where(exists, covariance[:, 1:].permute(2, 3, 0, 1), 0.0)
    root, failed = torch.linalg.cholesky_ex(among_parents)
    slopes = torch.cholesky_solve(with_parents[..., None], root)[..., 0].masked_fill((failed != 0)[..., None], math.nan)
    return covariance[:, 0] - (slopes * with_parents).sum(-1).permute(2, 0, 1), slopes.permute(2, 3, 0, 1)
