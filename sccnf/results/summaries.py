"""Summaries of weighted draws."""

import math

import numpy as np
import torch
from torch import Tensor

STATISTICS = ("mean", "sd", "q5", "q50", "q95")
_LEVELS = (0.05, 0.5, 0.95)


def summarise(values: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean, standard deviation and 5%, 50% and 95% quantiles of draws.

    The variance is Σ w (x - mean)² / (1 - Σ w²), and a quantile is the first draw at which the cumulative
    weight reaches its level. ``values`` are (elements, draws, sets), the normalised ``weights`` are
    (draws, sets) or shaped like them, and the result is (sets, elements, statistics).
    """
    weights = weights.reshape(-1, *weights.shape[-2:]).permute(2, 0, 1).contiguous()
    values = values.permute(2, 0, 1).contiguous()
    values = torch.where(weights > 0, values, math.inf)  # a draw without weight may hold anything
    order = torch.from_numpy(np.argsort(values.numpy())) if values.is_cpu else values.argsort()  # NumPy's uses SIMD
    cumulative = weights.expand_as(values).gather(-1, order).cumsum_(-1)
    places = torch.searchsorted(cumulative, values.new_tensor(_LEVELS).repeat(*values.shape[:2], 1))
    quantiles = values.gather(-1, order.gather(-1, places.clamp(max=values.shape[-1] - 1)))
    median = quantiles[..., 1:2].nan_to_num(0, 0, 0)
    offsets = torch.where(weights > 0, values - median, 0.0)
    mean = (offsets * weights).sum(-1, keepdim=True)
    variance = ((offsets - mean).square_() * weights).sum(-1, keepdim=True) / (
        1 - weights.square().sum(-1, keepdim=True)
    )
    quantiles = quantiles.masked_fill(offsets.isnan().any(-1, keepdim=True), math.nan)
    return torch.cat([median + mean, variance.sqrt(), quantiles], -1)
