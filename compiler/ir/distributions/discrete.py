"""The discrete scalar distributions. No probability is clamped, so impossible data stay impossible."""

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, lift
from sccnf.compiler.ir.distributions.base import Formulas, LocationScale
from sccnf.compiler.ir.functions import exp, expit, gammaln, log, log1p, log_expit, sqrt, where
from sccnf.compiler.ir.random import Random, log_choose, log_rising
from sccnf.compiler.ir.tails import log_incomplete_beta, log_incomplete_gamma


def times_log(count: Array, log_chance: Array) -> Array:
    """With 0 · log 0 = 0."""
    return count * where(count.equals(0), 0, log_chance)


class _Count(Formulas):
    scale_information = 0.0


class _Trials(_Count):
    def log_chances(self) -> tuple[Array, Array]:
        """Of a success and of a failure."""
        if "probs" in self.parameters:
            return log(self.probs), log1p(-self.probs)
        return log_expit(self.logits), log_expit(-self.logits)

    def chances(self) -> tuple[Array, Array]:
        if "probs" in self.parameters:
            return self.probs, 1 - self.probs
        return expit(self.logits), expit(-self.logits)


class Binomial(_Trials):
    def trials(self) -> Array:
        return self.total_count

    def log_prob(self, x: Array) -> Array:
        success, failure = self.log_chances()
        return log_choose(self.trials(), x) + times_log(x, success) + times_log(self.trials() - x, failure)

    def sample(self, random: Random, shape: Shape) -> Array:
        return random.binomial(self.trials(), *self.chances(), shape)

    def log_cdf(self, x: Array) -> Array:
        success, failure = self.chances()
        return log_incomplete_beta(fn.maximum(self.trials() - x, 1), x + 1, failure, success)

    def log_sf(self, x: Array) -> Array:
        return log_incomplete_beta(x + 1, fn.maximum(self.trials() - x, 1), *self.chances())

    def proxy(self) -> LocationScale:
        success, failure = self.chances()
        return self.trials() * success, sqrt(self.trials() * success * failure)


class Bernoulli(Binomial):
    def trials(self) -> Array:
        return lift(1)

    def log_prob(self, x: Array) -> Array:
        if "probs" in self.parameters:
            return where(x, *self.log_chances())
        return log_expit(where(x, self.logits, -self.logits))

    def sample(self, random: Random, shape: Shape) -> Array:
        return random.uniform(shape) < self.chances()[0]


class BetaBinomial(_Count):
    def log_prob(self, x: Array) -> Array:
        a, b, n = self.concentration1, self.concentration0, self.total_count
        return log_choose(n, x) + log_rising(a, x) + log_rising(b, n - x) - log_rising(a + b, n)

    def sample(self, random: Random, shape: Shape) -> Array:
        logits = (random.log_gamma(self.concentration1, shape) - random.log_gamma(self.concentration0, shape)).stored()
        return random.binomial(self.total_count, expit(logits), expit(-logits), shape)


class Poisson(_Count):
    def log_prob(self, x: Array) -> Array:
        return times_log(x, log(self.rate)) - self.rate - gammaln(x + 1)

    def sample(self, random: Random, shape: Shape) -> Array:
        return random.poisson(self.rate, shape)

    def log_cdf(self, x: Array) -> Array:
        return log_incomplete_gamma(x + 1, self.rate, upper=True)

    def log_sf(self, x: Array) -> Array:
        return log_incomplete_gamma(x + 1, self.rate, upper=False)

    def proxy(self) -> LocationScale:
        return self.rate, sqrt(self.rate)


class NegativeBinomial(_Trials):
    """The successes before ``total_count`` failures."""

    scale_information = 0.5

    def failures(self) -> Array:
        return self.total_count

    def chances(self) -> tuple[Array, Array]:
        success, failure = self.log_chances()
        return exp(success), exp(failure)

    def log_prob(self, x: Array) -> Array:
        success, failure = self.log_chances()
        return log_rising(self.failures(), x) - gammaln(x + 1) + self.failures() * failure + times_log(x, success)

    def sample(self, random: Random, shape: Shape) -> Array:
        success, failure = self.log_chances()
        return random.poisson(exp(random.log_gamma(self.failures(), shape) + success - failure).stored(), shape)

    def log_cdf(self, x: Array) -> Array:
        success, failure = self.chances()
        return log_incomplete_beta(self.failures(), x + 1, failure, success)

    def log_sf(self, x: Array) -> Array:
        return log_incomplete_beta(x + 1, self.failures(), *self.chances())

    def proxy(self) -> LocationScale:
        success, failure = self.chances()
        return self.failures() * success / failure, sqrt(self.failures() * success) / failure


class Geometric(NegativeBinomial):
    """The failures before the first success."""

    def failures(self) -> Array:
        return lift(1)

    def log_chances(self) -> tuple[Array, Array]:
        success, failure = super().log_chances()
        return failure, success


class GammaPoisson(NegativeBinomial):
    def failures(self) -> Array:
        return self.concentration

    def log_chances(self) -> tuple[Array, Array]:
        return -log1p(self.rate), -log1p(1 / self.rate)


def log_weights(formulas: Formulas) -> Array:
    """Log probabilities along the last axis, up to a constant, from ``probs`` or ``logits``."""
    return log(formulas.probs).stored() if "probs" in formulas.parameters else formulas.logits


class Categorical(_Count):
    def log_prob(self, x: Array) -> Array:
        logs = log_weights(self)
        return fn.choose(logs, x) - fn.logsumexp(logs)

    def sample(self, random: Random, shape: Shape) -> Array:
        return random.index(log_weights(self), shape)

    def information_root(self) -> Array:
        return 2 * exp(0.5 * fn.log_softmax(log_weights(self)))
