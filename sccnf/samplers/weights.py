"""Pareto-smoothed importance sampling (Vehtari et al. 2024), for many data sets at once, in float64."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.batching import select
from sccnf.backends.native.reductions import mean_log1p, moments
from sccnf.backends.target import Target

HIGHEST_K_HAT = 0.7
# The tail has visibly ended if this many of the largest weights lie within this factor. A Pareto fit then describes
# their bumps. For a true shape of 0.7 that happens once in a thousand times.
_PLATEAU, _NO_TAIL = 16, 2.0
_NEGLIGIBLE = 1e-10  # of the largest weight. Such a draw has no mass, but at 1e100 it would decide an sd
_HEAVY = 0.5  # the shape from which weights have no variance


@dataclass(frozen=True)
class Weights:
    """``normalised`` is (draws, sets) and sums to 1 over the draws; the rest have one entry for each data set.

    ``ess`` is that of the raw weights: smoothing would hide one draw that holds half of the mass.
    """

    normalised: Tensor
    ess: Tensor
    k_hat: Tensor
    log_evidence: Tensor

    def __getitem__(self, sets: Tensor) -> "Weights":
        return Weights(select(self.normalised, sets), self.ess[sets], self.k_hat[sets], self.log_evidence[sets])


def effective_size(weights: Tensor) -> Tensor:
    return (weights.sum(0).square() / weights.square().sum(0)).nan_to_num(0)


def weigh(log_weights: Tensor, u: Tensor | None = None) -> Weights:
    """Draws of weight 0 stay in the evidence's denominator. If all have it, the ESS is 0.

    Given the draws ``u``, (nodes, draws, sets), the ESS is lowered to what their moments really have.
    """
    log_weights = log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)
    draws, top = len(log_weights), log_weights.amax(0)
    raw = (log_weights - top.nan_to_num(neginf=0)).exp()
    length = min(draws // 5, math.ceil(3 * math.sqrt(draws)))
    largest, places = raw.topk(length + 1, 0)
    threshold, tail = largest[-1], largest[:-1].flip(0)
    k_hat, scale = _fit_pareto(tail - threshold)

    levels = (torch.arange(length, dtype=raw.dtype, device=raw.device)[:, None] + 0.5) / length
    smoothed = (threshold + scale * torch.expm1(-k_hat * torch.log1p(-levels)) / k_hat).clamp(max=1)
    plateau = largest[:_PLATEAU]
    is_flat = (threshold > 1 / _NO_TAIL) | ((plateau[-1] > 1 / _NO_TAIL) & ~(k_hat <= _HEAVY))
    smoothed = torch.where(smoothed.isfinite().all(0) & ~is_flat & (threshold > 0), smoothed, tail)
    weights = raw.scatter(0, places[:-1].flip(0), smoothed).masked_fill_(raw < _NEGLIGIBLE, 0)
    k_hat = k_hat.nan_to_num(math.inf, math.inf)
    k_hat = torch.where(
        is_flat, torch.minimum(k_hat, (plateau[:-1] / plateau[-1]).log().mean(0)), k_hat
    )  # Hill's estimate
    ess = effective_size(raw)
    if u is not None and len(u):
        ess = torch.minimum(ess, _moment_ess(raw / raw.sum(0), u))
    return Weights(weights / weights.sum(0), ess, k_hat, top + raw.mean(0).log())


def _moment_ess(weights: Tensor, u: Tensor) -> Tensor:
    """Heavy weights on outlying draws cost more than the weights alone show. This is the number of perfect
    draws that would give the worst node's mean as precisely, or twice the number for its variance."""
    found = moments(u, weights)
    of_mean, of_variance = found.variance / found.error_of_mean, found.variance_of_squares / found.error_of_variance
    return torch.minimum(of_mean, 2 * of_variance).amin(0).nan_to_num(0)


def _fit_pareto(excess: Tensor) -> tuple[Tensor, Tensor]:
    """Shape and scale of a generalised Pareto distribution (Zhang and Stephens 2009), from values sorted upwards."""
    count = len(excess)
    points = 30 + int(math.sqrt(count))
    grid = 1 - (points / (torch.arange(points, dtype=excess.dtype, device=excess.device) + 0.5)).sqrt()
    rates = grid[:, None] / (3 * excess[int(count / 4 + 0.5) - 1]) + 1 / excess[-1]
    shapes = mean_log1p(-rates, excess)
    rate = (rates * (count * ((-rates / shapes).log() - shapes - 1)).softmax(0)).sum(0)
    shape = torch.log1p(-rate * excess).mean(0)
    return (count * shape + 5) / (count + 10), -shape / rate  # a weak prior pulls the shape towards 1/2


def k_hat_limit(draws: int) -> float:
    """Above this, so few draws cannot give a reliable estimate. It reaches 0.7 at about 2,200 draws."""
    return 1 - 1 / math.log10(draws)


def resample(weights: Tensor, count: int, offsets: Tensor) -> Tensor:
    """Systematic resampling along the first axis: indices shaped (count, ...), in rising order.

    ``offsets`` holds a uniform number for each place on the other axes.
    """
    cumulative = weights.nan_to_num(0).movedim(0, -1).cumsum(-1).contiguous()
    levels = (offsets[..., None] + torch.arange(count, device=weights.device)) / count
    chosen = torch.searchsorted(cumulative, levels * cumulative[..., -1:], right=True)
    return chosen.clamp(max=len(weights) - 1).movedim(-1, 0)


def equally_weighted(target: Target, weights: Tensor, count: int) -> Tensor:
    """The same for each data set of a target, in random order.

    The draws are sorted by weight first, or the even steps could fall in with the period of the Sobol points.
    """
    weights, order = weights.sort(dim=0, stable=True)
    offsets, ranks = target.uniforms(1, count + 1)[0].split([1, count])
    return order.gather(0, resample(weights, count, offsets[0])).gather(0, ranks.argsort(0))


def temper(log_weights: Tensor, least_ess: Tensor | float, most: Tensor | float = 1.0) -> Tensor:
    """For each data set, the highest power up to ``most`` that leaves the weights an ESS of ``least_ess``."""
    centred = (log_weights - log_weights.amax(0)).nan_to_num(-math.inf, neginf=-math.inf)
    high = torch.zeros_like(centred[0]) + torch.as_tensor(most, device=centred.device).log()
    low, is_enough = high - 60, effective_size((centred * high.exp()).exp()) >= least_ess
    for _ in range(0 if is_enough.all() else 14):
        middle = (low + high) / 2
        holds = effective_size((centred * middle.exp()).exp()) >= least_ess
        low, high = torch.where(holds, middle, low), torch.where(holds, high, middle)
    return torch.where(is_enough, most, low.exp())
