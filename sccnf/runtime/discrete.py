"""Kernels of the discrete scalar distributions.

Pyro clamps probabilities away from 0 and 1, which would make impossible data possible, so the densities
that take a probability are written out.
"""

import math

import torch
from torch import Tensor

from sccnf.compiler.frontend.program import Shape
from sccnf.elementary import log, log1p
from sccnf.runtime.functions import KERNELS, LAST, log_sigmoid
from sccnf.runtime.kernel import Kernel, log_gamma_draws, standard_uniform
from sccnf.runtime.tails import log_beta, log_incomplete_beta, log_incomplete_gamma

_GAUSSIAN_RATE = 1e9  # from here a Poisson is Gaussian to five digits, and samplers' integers may overflow
_LARGEST_COUNT = 2.0**53  # beyond it, float64 cannot tell whole numbers apart


def times_log(count: Tensor, log_chance: Tensor) -> Tensor:
    """With 0 · log 0 = 0."""
    if log_chance.requires_grad or log_chance.numel() <= count.numel() or log_chance.sum().isnan():
        return count * log_chance.masked_fill(count == 0, 0)
    return (count * log_chance).nan_to_num_(0, math.inf, -math.inf)  # many times faster than a mask


def _poisson_draws(rate: Tensor) -> Tensor:
    draws = torch.poisson(torch.where(rate < _GAUSSIAN_RATE, rate, 0))
    draws = torch.where(rate < _GAUSSIAN_RATE, draws, (rate + rate.sqrt() * torch.randn_like(draws)).round())
    return torch.where(rate < _LARGEST_COUNT, draws, math.inf)


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()


class _Count(Kernel):
    scale_information = 0.0


class _Trials(_Count):
    def log_chances(self) -> tuple[Tensor, Tensor]:
        """Of a success and of a failure."""
        if "probs" in self.parameters:
            return log(self.probs), log1p(-self.probs)
        return log_sigmoid(self.logits), log_sigmoid(-self.logits)

    def chances(self) -> tuple[Tensor, Tensor]:
        if "probs" in self.parameters:
            return self.probs, 1 - self.probs
        return self.logits.sigmoid(), (-self.logits).sigmoid()


class Binomial(_Trials):
    def trials(self) -> Tensor:
        return self.total_count

    def log_prob(self, x: Tensor) -> Tensor:
        success, failure = self.log_chances()
        return _log_choose(self.trials(), x) + times_log(x, success) + times_log(self.trials() - x, failure)

    def sample(self, shape: Shape) -> Tensor:
        return torch.binomial(self.trials().expand(shape), self.chances()[0].expand(shape))

    def log_cdf(self, x: Tensor) -> Tensor:
        success, failure = self.chances()
        return log_incomplete_beta((self.trials() - x).clamp(min=1), x + 1, failure, success)

    def log_sf(self, x: Tensor) -> Tensor:
        return log_incomplete_beta(x + 1, (self.trials() - x).clamp(min=1), *self.chances())

    def proxy(self) -> tuple[Tensor, Tensor]:
        success, failure = self.chances()
        return self.trials() * success, (self.trials() * success * failure).sqrt()


class Bernoulli(Binomial):
    def trials(self) -> Tensor:
        return next(iter(self.parameters.values())).new_ones(())


class BetaBinomial(_Count):
    def log_prob(self, x: Tensor) -> Tensor:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        return _log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b)

    def sample(self, shape: Shape) -> Tensor:
        logits = log_gamma_draws(self.concentration1, shape) - log_gamma_draws(self.concentration0, shape)
        return torch.binomial(self.total_count.expand(shape), logits.sigmoid())


class Poisson(_Count):
    def log_prob(self, x: Tensor) -> Tensor:
        return times_log(x, log(self.rate)) - self.rate - (x + 1).lgamma()

    def sample(self, shape: Shape) -> Tensor:
        return _poisson_draws(self.rate.expand(shape))

    def log_cdf(self, x: Tensor) -> Tensor:
        return log_incomplete_gamma(x + 1, self.rate, upper=True)

    def log_sf(self, x: Tensor) -> Tensor:
        return log_incomplete_gamma(x + 1, self.rate, upper=False)

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.rate, self.rate.sqrt()


class NegativeBinomial(_Trials):
    """The successes before ``total_count`` failures."""

    scale_information = 0.5

    def failures(self) -> Tensor:
        return self.total_count

    def chances(self) -> tuple[Tensor, Tensor]:
        success, failure = self.log_chances()
        return success.exp(), failure.exp()

    def log_prob(self, x: Tensor) -> Tensor:
        (success, failure), r = self.log_chances(), self.failures()
        # For a huge r the two log-gammas cancel to nothing, so Stirling's series takes over.
        rising = (x + r - 0.5) * log1p(x / r) + x * (r.log() - 1) - x / (12 * r * (x + r))
        rising = torch.where(r > 1e4, rising, (x + r).lgamma() - r.lgamma())
        return rising - (x + 1).lgamma() + r * failure + times_log(x, success)

    def sample(self, shape: Shape) -> Tensor:
        success, failure = self.log_chances()
        return _poisson_draws((log_gamma_draws(self.failures(), shape) + success - failure).exp())

    def log_cdf(self, x: Tensor) -> Tensor:
        success, failure = self.chances()
        return log_incomplete_beta(self.failures(), x + 1, failure, success)

    def log_sf(self, x: Tensor) -> Tensor:
        return log_incomplete_beta(x + 1, self.failures(), *self.chances())

    def proxy(self) -> tuple[Tensor, Tensor]:
        success, failure = self.chances()
        return self.failures() * success / failure, (self.failures() * success).sqrt() / failure


class Geometric(NegativeBinomial):
    """The failures before the first success."""

    def failures(self) -> Tensor:
        return next(iter(self.parameters.values())).new_ones(())

    def log_chances(self) -> tuple[Tensor, Tensor]:
        success, failure = super().log_chances()
        return failure, success


class GammaPoisson(NegativeBinomial):
    def failures(self) -> Tensor:
        return self.concentration

    def log_chances(self) -> tuple[Tensor, Tensor]:
        return -self.rate.log1p(), -self.rate.reciprocal().log1p()


def log_shares(kernel: Kernel) -> Tensor:
    """Normalised log probabilities along the last axis, from ``probs`` or ``logits``."""
    return (kernel.probs.log() if "probs" in kernel.parameters else kernel.logits).log_softmax(LAST)


def draw_index(log_weights: Tensor, shape: Shape) -> Tensor:
    """One place along the last axis for each element of ``shape``, by the Gumbel-max trick."""
    uniform = standard_uniform((*shape[:-2], log_weights.shape[LAST], *shape[-2:]), log_weights)
    best, index = (log_weights - (1e-300 - uniform.log()).log()).max(LAST)
    return index.to(best.dtype).masked_fill(~best.isfinite(), math.nan)


class Categorical(_Count):
    def log_prob(self, x: Tensor) -> Tensor:
        return KERNELS["choose"](log_shares(self), x)

    def sample(self, shape: Shape) -> Tensor:
        return draw_index(log_shares(self), shape)

    def information_root(self) -> Tensor:
        return 2 * (log_shares(self) / 2).exp()
