"""Kernels of the distributions over vectors and matrices."""

import math
from functools import cached_property

import pyro.distributions
import torch
from torch import Tensor

from sccnf.compiler.frontend.program import Shape
from sccnf.runtime.discrete import log_shares, times_log
from sccnf.runtime.functions import KERNELS, LAST, cholesky, from_back, solve_lower, to_back
from sccnf.runtime.kernel import Kernel, log_gamma_draws, standard_normal
from sccnf.runtime.supports import log_simplex, simplex_coordinates


class MultivariateNormal(Kernel):
    """Pyro's raises if one matrix has no factor, and calls LAPACK once for every draw, however small."""

    @cached_property
    def factor(self) -> Tensor:
        """The covariance's Cholesky factor; NaN where there is none."""
        if "scale_tril" in self.parameters:
            upper = torch.ones_like(self.scale_tril[..., 0, 0]).triu(1)[..., None, None]
            is_skewed = (self.scale_tril * upper != 0).flatten(-4, -3).any(LAST)
            return self.scale_tril.masked_fill(is_skewed[..., None, None, :, :], math.nan)
        is_given = "covariance_matrix" in self.parameters
        return KERNELS["cholesky"](self.covariance_matrix if is_given else KERNELS["inv"](self.precision_matrix))

    def _diagonal(self) -> Tensor:
        return self.factor.diagonal(0, -4, -3).movedim(-1, LAST)

    def whiten(self, u: Tensor) -> tuple[Tensor, Tensor]:
        return solve_lower(self.factor, u - self.loc), self._diagonal().log()

    def colour(self, innovations: Tensor) -> Tensor:
        return self.loc + KERNELS["matmul"](self.factor, innovations.unsqueeze(LAST)).squeeze(LAST)

    def log_prob(self, x: Tensor) -> Tensor:
        innovations, log_scales = self.whiten(x)
        return -0.5 * innovations.square().sum(LAST) - (log_scales + 0.5 * math.log(2 * math.pi)).sum(LAST)

    def sample(self, shape: Shape) -> Tensor:
        return self.colour(standard_normal(shape, self.loc))

    def proxy_at(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each element given those before it."""
        return x - self.whiten(x)[0] * self._diagonal(), self._diagonal()


class Dirichlet(Kernel):
    def _normaliser(self) -> Tensor:
        return self.concentration.sum(LAST).lgamma() - self.concentration.lgamma().sum(LAST)

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        return (self.concentration * log_simplex(u)).sum(LAST) + self._normaliser()

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        return simplex_coordinates(log_gamma_draws(self.concentration, shape))

    def sample(self, shape: Shape) -> Tensor:
        return self.region.constrain(self.sample_unconstrained(shape))


class Multinomial(Kernel):
    def contains(self, x: Tensor) -> Tensor:
        return super().contains(x) & (x.sum(LAST) == self.total_count).unsqueeze(LAST)

    def log_prob(self, x: Tensor) -> Tensor:
        return (self.total_count + 1).lgamma() + (times_log(x, log_shares(self)) - (x + 1).lgamma()).sum(LAST)

    def sample(self, shape: Shape) -> Tensor:
        """As a chain of binomials, since Pyro's needs one total for the whole batch."""
        left, counts = self.total_count.expand(shape[:-3] + shape[-2:]), []
        shares = log_shares(self)
        for logit in simplex_coordinates(shares).unbind(LAST):
            counts.append(torch.binomial(left, logit.sigmoid().nan_to_num(0).expand_as(left)))
            left = left - counts[-1]
        return torch.stack([*counts, left], LAST).masked_fill(shares.isnan(), math.nan)

    def information_root(self) -> Tensor:
        return 2 * self.total_count.sqrt().unsqueeze(LAST) * (log_shares(self) / 2).exp()


class LKJCholesky(Kernel):
    def log_prob(self, x: Tensor) -> Tensor:
        distribution = pyro.distributions.LKJCholesky(x.shape[LAST], self.concentration, validate_args=False)
        return distribution.log_prob(to_back(x, 2))

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        """Canonical partial correlations are independent Betas. Pyro's own sampler is wrong from 3 × 3 up."""
        size = shape[LAST]
        columns = torch.tril_indices(size, size, -1, device=self.concentration.device)[1]
        shapes = self.concentration.unsqueeze(LAST) + (size - 2 - columns[:, None, None]) / 2
        full = (*shape[:-4], len(columns), *shape[-2:])
        return (log_gamma_draws(shapes, full) - log_gamma_draws(shapes, full)) / 2

    def sample(self, shape: Shape) -> Tensor:
        return self.region.constrain(self.sample_unconstrained(shape))


class LKJ(LKJCholesky):
    def log_prob(self, x: Tensor) -> Tensor:
        factor = cholesky(to_back(x, 2))
        powers = torch.arange(x.shape[LAST] - 1, -1, -1, device=x.device)
        return super().log_prob(from_back(factor, 2)) - (powers * factor.diagonal(0, -2, -1).log()).sum(-1)
