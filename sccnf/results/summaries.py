"""Summaries of weighted draws."""

import torch
from torch import Tensor

from sccnf.backends.native.reductions import by_draws, moments, quantiles

STATISTICS = ("mean", "sd", "q5", "q50", "q95")
_LEVELS = (0.05, 0.5, 0.95)


def summarise(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean, standard deviation and 5%, 50% and 95% quantiles of draws.

    The variance is Σ w (x - mean)² / (1 - Σ w²), and a quantile is the first draw at which the cumulative
    weight reaches its level. ``values`` are (elements, draws, sets), the normalised ``weights`` are
    (draws, sets) or shaped like them, and the result is (sets, elements, statistics).
    """
    values, weights = by_draws(values), by_draws(weights)
    found = moments(values, weights)
    sd = (found.variance / (1 - weights.square().sum(-2))).sqrt()
    return torch.stack([found.mean, sd, *quantiles(values, weights, _LEVELS)]).permute(2, 1, 0)
