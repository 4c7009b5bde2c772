"""The continuous scalar distributions, with Pyro's names and parameters."""

import math
from functools import partial

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, apply, lift
from sccnf.compiler.ir.distributions.base import Formulas, LocationScale
from sccnf.compiler.ir.functions import exp, gammaln, log, log1p, log_expit, log_ndtr, sqrt, square, where
from sccnf.compiler.ir.random import Random, log_rising
from sccnf.compiler.ir.tails import log1mexp, log_beta, log_incomplete_beta, log_incomplete_gamma

_HIGHEST_CONCENTRATION = 1e13  # its rounding error is about 0.03 nats
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
_arctan2, _tan = partial(apply, "arctan2"), partial(apply, "tan")


def unless_lost_in_rounding(log_prob: Array, concentration: Array) -> Array:
    """Undefined where terms of the concentration's size cancel to noise, which could pass for an enormous mode."""
    return where(concentration > _HIGHEST_CONCENTRATION, math.nan, log_prob)


def _normal_log_prob(x: Array, loc: Array, scale: Array) -> Array:
    return (-LOG_ROOT_TWO_PI - log(scale)) - 0.5 * square((x - loc) * (1 / scale))


class _LocationScale(Formulas):
    """loc + scale z, for a standard z. Its location has the information of a Gaussian that is ``width`` wide."""

    width = 1.0

    def standard(self, x: Array) -> Array:
        return (x - self.loc) * (1 / self.scale)

    def standard_log_cdf(self, z: Array) -> Array:
        raise NotImplementedError

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        raise NotImplementedError

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.loc + self.scale * self.standard_sample(random, shape)

    def log_cdf(self, x: Array) -> Array:
        return self.standard_log_cdf(self.standard(x))

    def log_sf(self, x: Array) -> Array:
        """For a symmetric distribution."""
        return self.standard_log_cdf(-self.standard(x))

    def proxy(self) -> LocationScale:
        return self.loc, self.scale * self.width


class Normal(_LocationScale):
    def log_prob(self, x: Array) -> Array:
        return _normal_log_prob(x, self.loc, self.scale)

    def standard_log_cdf(self, z: Array) -> Array:
        return log_ndtr(z)

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return random.normal(shape)


class Cauchy(_LocationScale):
    width, scale_information = math.sqrt(2), 0.5

    def log_prob(self, x: Array) -> Array:
        return -log(math.pi * self.scale) - log1p(square(self.standard(x)))

    def standard_log_cdf(self, z: Array) -> Array:
        return log(_arctan2(1.0, -z) / math.pi)

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return _tan(math.pi * (random.uniform(shape) - 0.5))

    def tail_weight(self, x: Array) -> Array:
        return fn.minimum(4 / (1 + square(self.standard(x))), 1)


class Laplace(_LocationScale):
    scale_information = 1.0

    def log_prob(self, x: Array) -> Array:
        return -log(2 * self.scale) - abs(self.standard(x))

    def standard_log_cdf(self, z: Array) -> Array:
        return where(z < 0, z - math.log(2), log1p(-0.5 * exp(-fn.maximum(z, 0))))

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return log(random.uniform(shape) / random.uniform(shape))


class Logistic(_LocationScale):
    width, scale_information = math.sqrt(3), 1.43

    def log_prob(self, x: Array) -> Array:
        z = self.standard(x)
        return 2 * log_expit(z) - z - log(self.scale)

    def standard_log_cdf(self, z: Array) -> Array:
        return log_expit(z)

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return apply("logit", random.uniform(shape))


class StudentT(_LocationScale):
    scale_information = 1.4

    def log_prob(self, x: Array) -> Array:
        constant = log_rising(self.df / 2, lift(0.5)) - 0.5 * log(math.pi * self.df) - log(self.scale)
        return constant - (self.df + 1) / 2 * log1p(square(self.standard(x)) * (1 / self.df))

    def standard_log_cdf(self, z: Array) -> Array:
        ratio = fn.clip(z * z / self.df, 1e-300, 1e300)
        one_tail = log_incomplete_beta(self.df / 2, lift(0.5), 1 / (1 + ratio), ratio / (1 + ratio)) - math.log(2)
        return where(z < 0, one_tail, log1mexp(one_tail))

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return random.normal(shape) * exp(0.5 * (log(self.df / 2) - random.log_gamma(self.df / 2, shape)))

    def proxy(self) -> LocationScale:
        return self.loc, self.scale * sqrt((self.df + 3) / (self.df + 1))

    def tail_weight(self, x: Array) -> Array:
        return fn.minimum((self.df + 3) / (self.df + square(self.standard(x))), 1)


class Gumbel(_LocationScale):
    def log_prob(self, x: Array) -> Array:
        z = self.standard(x)
        return -z - exp(-z) - log(self.scale)

    def standard_log_cdf(self, z: Array) -> Array:
        return -exp(-z)

    def log_sf(self, x: Array) -> Array:
        z = self.standard(x)
        return where(z > 40, -z, log1mexp(-exp(-fn.minimum(z, 40))))

    def standard_sample(self, random: Random, shape: Shape) -> Array:
        return -log(-log(random.uniform(shape)))


class _OfLogarithm(Formulas):
    """A positive distribution that is simpler, or only representable, as that of its logarithm."""

    def log_prob(self, x: Array) -> Array:
        return self.log_prob_unconstrained(log(x), x) - log(x)


class LogNormal(_OfLogarithm):
    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        return _normal_log_prob(u, self.loc, self.scale)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        return self.loc + self.scale * random.normal(shape)

    def log_cdf(self, x: Array) -> Array:
        return log_ndtr((log(x) - self.loc) / self.scale)

    def log_sf(self, x: Array) -> Array:
        return log_ndtr((self.loc - log(x)) / self.scale)

    def proxy(self) -> LocationScale:
        return self.loc, self.scale


class HalfNormal(Formulas):
    def log_prob(self, x: Array) -> Array:
        return math.log(2) + _normal_log_prob(x, lift(0), self.scale)

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.scale * abs(random.normal(shape))

    def log_cdf(self, x: Array) -> Array:
        return log(apply("erf", x / self.scale * math.sqrt(0.5)))

    def log_sf(self, x: Array) -> Array:
        return math.log(2) + log_ndtr(-x / self.scale)

    def proxy(self) -> LocationScale:
        return log(self.scale), lift(math.sqrt(0.5))


class HalfCauchy(Formulas):
    def log_prob(self, x: Array) -> Array:
        return -log(math.pi / 2 * self.scale) - log1p(square(x * (1 / self.scale)))

    def sample(self, random: Random, shape: Shape) -> Array:
        return self.scale * _tan(math.pi / 2 * random.uniform(shape))

    def log_cdf(self, x: Array) -> Array:
        return log(_arctan2(x, self.scale) * (2 / math.pi))

    def log_sf(self, x: Array) -> Array:
        return log(_arctan2(self.scale, x) * (2 / math.pi))

    def proxy(self) -> LocationScale:
        return log(self.scale), lift(math.sqrt(2))


class _Survival(Formulas):
    """A distribution that is defined by its survival function."""

    def log_cdf(self, x: Array) -> Array:
        return log1mexp(self.log_sf(x))


class Exponential(_Survival):
    def log_prob(self, x: Array) -> Array:
        return log(self.rate) - self.rate * x

    def sample(self, random: Random, shape: Shape) -> Array:
        return -log(random.uniform(shape)) / self.rate

    def log_sf(self, x: Array) -> Array:
        return -self.rate * x

    def proxy(self) -> LocationScale:
        return -log(self.rate), lift(1)


class Weibull(_Survival, _OfLogarithm):
    scale_information = 1.82

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        log_hazard = self.concentration * (u - log(self.scale))
        return log(self.concentration) + log_hazard - exp(log_hazard)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        return log(self.scale) + log(-log(random.uniform(shape))) / self.concentration

    def log_sf(self, x: Array) -> Array:
        return -fn.power(x / self.scale, self.concentration)

    def proxy(self) -> LocationScale:
        return log(self.scale), 1 / self.concentration


class Pareto(_Survival):
    def log_prob(self, x: Array) -> Array:
        return log(self.alpha) + self.log_sf(x) - log(x)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        exponent = -log(random.uniform(shape)) / self.alpha
        return log(self.scale) + exponent + log1mexp(-exponent)

    def log_sf(self, x: Array) -> Array:
        return self.alpha * log(self.scale / x)

    def proxy(self) -> LocationScale:
        return log(self.scale / self.alpha), lift(1)


class Gamma(_OfLogarithm):
    scale_information = 2.5
    power = 1  # of the value that is Gamma distributed

    def shape_and_rate(self) -> tuple[Array, Array]:
        return self.concentration, self.rate

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        shape, rate = self.shape_and_rate()
        standard = self.power * u + log(rate)
        return unless_lost_in_rounding(shape * standard - exp(standard) - gammaln(shape), shape)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        concentration, rate = self.shape_and_rate()
        return self.power * (random.log_gamma(concentration, shape) - log(rate))

    def log_cdf(self, x: Array) -> Array:
        shape, rate = self.shape_and_rate()
        return log_incomplete_gamma(shape, rate * fn.power(x, lift(self.power)), upper=self.power < 0)

    def log_sf(self, x: Array) -> Array:
        shape, rate = self.shape_and_rate()
        return log_incomplete_gamma(shape, rate * fn.power(x, lift(self.power)), upper=self.power > 0)

    def proxy(self) -> LocationScale:
        shape, rate = self.shape_and_rate()
        return self.power * log(shape / rate), 1 / sqrt(shape)


class InverseGamma(Gamma):
    power = -1


class Chi2(Gamma):
    def shape_and_rate(self) -> tuple[Array, Array]:
        return self.df / 2, lift(0.5)


class Rician(Formulas):
    """The length of a 2-D Gaussian vector whose mean has length ``loc``."""

    def log_prob(self, x: Array) -> Array:
        inverse = 1 / self.scale
        z, mean = x * inverse, self.loc * inverse
        return log(z * inverse * fn.i0e(z * mean)) - 0.5 * square(z - mean)

    def sample(self, random: Random, shape: Shape) -> Array:
        return fn.hypot(self.loc + self.scale * random.normal(shape), self.scale * random.normal(shape))

    def proxy(self) -> LocationScale:
        typical = fn.hypot(self.loc, self.scale)
        return log(typical), self.scale / typical


class Uniform(Formulas):
    def log_prob(self, x: Array) -> Array:
        return -log(self.high - self.low)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        return apply("logit", random.uniform(shape))

    def log_cdf(self, x: Array) -> Array:
        return log((x - self.low) / (self.high - self.low))

    def log_sf(self, x: Array) -> Array:
        return log((self.high - x) / (self.high - self.low))

    def proxy(self) -> LocationScale:
        return lift(0), lift(math.sqrt(3))


class Beta(Formulas):
    def log_prob(self, x: Array) -> Array:
        a, b = self.concentration1, self.concentration0
        return unless_lost_in_rounding((a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b), a + b)

    def log_prob_unconstrained(self, u: Array, x: Array) -> Array:
        a, b = self.concentration1, self.concentration0
        return unless_lost_in_rounding((a + b) * log_expit(u) - b * u - log_beta(a, b), a + b)

    def sample_unconstrained(self, random: Random, shape: Shape) -> Array:
        return random.log_gamma(self.concentration1, shape) - random.log_gamma(self.concentration0, shape)

    def log_cdf(self, x: Array) -> Array:
        return log_incomplete_beta(self.concentration1, self.concentration0, x, 1 - x)

    def log_sf(self, x: Array) -> Array:
        return log_incomplete_beta(self.concentration0, self.concentration1, 1 - x, x)

    def proxy(self) -> LocationScale:
        a, b = self.concentration1, self.concentration0
        return log(a / b), sqrt(1 / a + 1 / b)


class VonMises(Formulas):
    """A latent angle lies between -π and π. An observed one may be any number."""

    def contains(self, x: Array) -> Array:
        return fn.isfinite(x)

    def log_prob(self, x: Array) -> Array:
        return _log_ratio_to_mode(x - self.loc, self.concentration) - log(2 * math.pi * fn.i0e(self.concentration))

    def sample(self, random: Random, shape: Shape) -> Array:
        def log_ratio(angle: Array, concentration: Array) -> Array:
            return where(abs(angle) <= math.pi, _log_ratio_to_mode(angle, concentration), -math.inf)

        width = math.pi * fn.minimum(1 / sqrt(2 * math.e * self.concentration), 1)  # since sin(x / 2) >= x / π
        angle = random.ratio_of_uniforms(log_ratio, 0.0, width, [self.concentration], shape)
        return (self.loc + angle + math.pi) % (2 * math.pi) - math.pi


def _log_ratio_to_mode(angle: Array, concentration: Array) -> Array:
    """κ (cos x - 1), without cancellation."""
    return -2 * concentration * square(apply("sin", 0.5 * angle))
