"""The moments and quantiles of ``native.reductions`` in torch, with the same shapes."""

import math

import torch
from torch import Tensor


def moments(values: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """The fields of ``Moments``, in order."""
    values, weights = values.double(), weights.double()
    has_weight = weights > 0
    mean = (weights * torch.where(has_weight, values, 0.0)).sum(1, keepdim=True)
    mean = mean + (weights * torch.where(has_weight, values - mean, 0.0)).sum(1, keepdim=True)  # mends the rounding
    squares = torch.where(has_weight, values - mean, 0.0).square_()
    weighted = weights * squares
    variance = weighted.sum(1, keepdim=True)
    excess = (squares - variance).square_().mul_(weights)
    return mean[:, 0], variance[:, 0], (weights * weighted).sum(1), excess.sum(1), (weights * excess).sum(1)


def quantiles(values: Tensor, weights: Tensor, levels: tuple[float, ...]) -> Tensor:
    """By sorting each element's draws."""
    has_weight = weights > 0
    is_undefined = (values.isnan() & has_weight).any(1) | ~has_weight.any(-2)
    ordered, order = torch.where(has_weight, values.double(), math.inf).mT.contiguous().sort()
    cumulative = weights.double().mT.expand_as(order).gather(-1, order).cumsum_(-1)
    places = torch.searchsorted(cumulative, cumulative.new_tensor(levels).repeat(*order.shape[:2], 1))
    found = ordered.gather(-1, places.clamp(max=values.shape[1] - 1))
    return found.movedim(-1, 0).masked_fill(is_undefined, math.nan)
