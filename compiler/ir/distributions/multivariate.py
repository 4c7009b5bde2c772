"""The distributions over vectors and matrices."""

import math
from functools import cached_property

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import constraints
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, zeros
from sccnf.compiler.ir.distributions.base import Formulas, LocationScale
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI, unless_lost_in_rounding
from sccnf.compiler.ir.distributions.discrete import log_weights, times_log
from sccnf.compiler.ir.functions import gammaln, log
from sccnf.compiler.ir.matrices import diagonal
from sccnf.compiler.ir.random import Random
from sccnf.compiler.ir.tails import log_beta


class MultivariateNormal(Formulas):
    @cached_property
    def factor(self) -> Array:
        """The covariance's Cholesky factor; NaN where there is none."""
        algebra = self.constraint.algebra
        if "scale_tril" in self.parameters:
            is_factor = constraints.is_lower_triangular(self.scale_tril)
            return fn.where(is_factor[..., None, None], self.scale_tril, math.nan).stored()
        if "covariance_matrix" in self.parameters:
            return algebra.cholesky(self.covariance_matrix)
        return algebra.cholesky(algebra.inv(self.precision_matrix))

    @cached_property
    def _innovations(self) -> dict[Array, Array]:
        return {}

    def whiten(self, u: Array) -> tuple[Array, Array]:
        if u not in self._innovations:  # the density and the proxy share one solve
            self._innovations[u] = self.constraint.algebra.solve_lower(self.factor, (u - self.loc)[..., None])[..., 0]
        return self._innovations[u], log(diagonal(self.factor))

    def colour(self, innovations: Array) -> Array:
        return self.loc + self.constraint.algebra.matmul(self.factor, innovations[..., None])[..., 0]

    def log_prob(self, x: Array) -> Array:
        innovations, log_scales = self.whiten(x)
        return -0.5 * fn.square(innovations).sum() - (log_scales + LOG_ROOT_TWO_PI).sum()

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.colour(random.normal(shape))

    def proxy_at(self, x: Array) -> LocationScale:
        """Each element given those before it."""
        return x - self.whiten(x)[0] * diagonal(self.factor), diagonal(self.factor)


class Dirichlet(Formulas):
    def _log_normaliser(self) -> Array:
        return gammaln(self.concentration.sum()) - gammaln(self.concentration).sum()

    def log_prob(self, x: Array) -> Array:
        log_prob = ((self.concentration - 1) * log(x)).sum() + self._log_normaliser()
        return unless_lost_in_rounding(log_prob, self.concentration.sum())

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        log_prob = (self.concentration * constraints.log_simplex(u)).sum() + self._log_normaliser()
        return unless_lost_in_rounding(log_prob, self.concentration.sum())

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        return constraints.simplex_coordinates(random.log_gamma(self.concentration, shape))


class Multinomial(Formulas):
    def contains(self, x: Array) -> Array:
        return super().contains(x) & x.sum().equals(self.total_count)[..., None]

    def log_prob(self, x: Array) -> Array:
        terms = times_log(x, fn.log_softmax(log_weights(self))) - gammaln(x + 1)
        return gammaln(self.total_count + 1) + terms.sum()

    def sample(self, random: Random, shape: Shape) -> Array:
        """A chain of binomials, each from the count that the earlier ones left."""
        logs, left = fn.log_softmax(log_weights(self)).stored(), zeros(shape)
        logits = constraints.simplex_coordinates(logs)
        logits = fn.where(fn.isnan(logits), -math.inf, logits).stored()
        taken = random.binomial(left[..., :-1], fn.expit(logits), fn.expit(-logits), left[..., :-1].shape).stored()
        left[..., 0].add(self.total_count)
        left[..., 1:].add(left[..., :-1] - taken)
        return fn.where(fn.isnan(logs), math.nan, fn.concatenate([taken, left[..., -1:]]))

    def information_root(self) -> Array:
        return 2 * fn.sqrt(self.total_count)[..., None] * fn.exp(0.5 * fn.log_softmax(log_weights(self)))


class LKJCholesky(Formulas):
    """The canonical partial correlations are independent Betas on (-1, 1) (Lewandowski et al. 2009)."""

    def _shapes(self, size: int) -> Array:
        """The shape of each one's symmetric Beta distribution."""
        return self.concentration[..., None] + (size - 2 - np.tril_indices(size, -1)[1]) / 2

    def _log_normaliser(self, size: int) -> Array:
        shapes = self._shapes(size).stored()
        return ((2 * shapes - 1) * math.log(2) + log_beta(shapes, shapes)).sum()

    def log_prob(self, x: Array) -> Array:
        size = x.shape[-1]
        powers = 2 * (self.concentration[..., None] - 1) + np.arange(size - 2, -1, -1)
        return (powers * log(diagonal(x)[..., 1:])).sum() - self._log_normaliser(size)

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        size = x.shape[-1]
        return (self._shapes(size) * constraints.log_sech_squared(u)).sum() - self._log_normaliser(size)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        shapes = self._shapes(shape[-1])
        full = (*shape[:-2], shapes.shape[-1])
        return 0.5 * (random.log_gamma(shapes, full) - random.log_gamma(shapes, full))


class LKJ(LKJCholesky):
    def log_prob(self, x: Array) -> Array:
        log_determinant = 2 * log(diagonal(self.constraint.algebra.cholesky(x))).sum()
        return (self.concentration - 1) * log_determinant - self._log_normaliser(x.shape[-1])
