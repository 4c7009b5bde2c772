"""Whether the model itself finds a data set surprising.

Under the model, a posterior draw together with the data is a draw from the joint distribution, so each factor is as
probable as a fresh draw from it given the same parents. The test adds up how much less probable the real
values are, latents and observations alike, which shows both a prior far from the data and a poor fit.
"""

import torch
from torch import Tensor

from sccnf.backends.instance import Instance, masked_log_prob
from sccnf.runtime.laws import bind

DRAWS, _FIRST_DRAWS = 32, 8
_LEVEL, _FIRST_LEVEL = 1e-3, 0.1


def is_atypical(instance: Instance, u: Tensor, data: Tensor) -> Tensor:
    """``u`` holds equally weighted posterior draws. A few of them are enough to clear most data sets."""
    is_found = _tail_chance(instance, u[:, :: DRAWS // _FIRST_DRAWS], data) < _FIRST_LEVEL
    if len(suspects := is_found.nonzero()[:, 0]):
        is_found[suspects] = _tail_chance(instance, u[..., suspects], data[:, suspects]) < _LEVEL
    return is_found


def _tail_chance(instance: Instance, u: Tensor, data: Tensor) -> Tensor:
    terms, values, _ = instance.evaluate(u, data, instance.draw_discrete(u, data))
    shortfall, variance = torch.zeros_like(u.sum((0, 1))), torch.zeros_like(u.sum((0, 1)))
    for site, term in terms.items():
        kernel, shape = bind(instance.distributions[site], values, for_sampling=True)[0], (*site.shape, *u.shape[1:])
        fresh = []
        for _ in range(2):
            if site.is_data or site.is_discrete:
                log_prob = masked_log_prob(kernel, kernel.sample(shape))
            else:
                coordinates = kernel.sample_unconstrained(shape)
                log_prob = kernel.log_prob_unconstrained(coordinates, kernel.region.constrain(coordinates))
            log_prob = log_prob.flatten(0, -3)
            fresh.append(log_prob if term.counted is None else torch.where(term.counted, log_prob, 0.0))
        shortfall += ((fresh[0] + fresh[1]) / 2 - term.log_prob).nan_to_num(0, 0, 0).sum(0).mean(0)
        variance += ((fresh[0] - fresh[1]).square() / 2).nan_to_num(0, 0, 0).sum(0).mean(0)
    # A sum of Gaussian log densities falls short by a Gamma variable whose shape is its variance.
    variance = variance.clamp(min=0.5)
    return torch.special.gammaincc(variance, (variance + shortfall).clamp(min=0))
