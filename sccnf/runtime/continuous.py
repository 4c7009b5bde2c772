"""Kernels of the continuous scalar distributions."""

import math

import torch
from torch import Tensor

from sccnf.compiler.frontend.program import Shape
from sccnf.elementary import exp, log, log1p
from sccnf.runtime.functions import log_sigmoid
from sccnf.runtime.kernel import Kernel, log_gamma_draws, standard_normal, standard_uniform
from sccnf.runtime.tails import log1mexp, log_beta, log_incomplete_beta, log_incomplete_gamma

_LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _normal_log_prob(x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Pyro's would first broadcast the scale, and square it, which overflows for vague priors."""
    z = (x - loc) / scale
    return torch.addcmul(-_LOG_ROOT_TWO_PI - log(scale), z, z, value=-0.5)


def _fixed_width(loc: Tensor, width: float) -> tuple[Tensor, Tensor]:
    return loc, loc.new_full((1,) * loc.ndim, width)


class _Symmetric(Kernel):
    """A location-scale family with equal tails. Its location has the information of a Gaussian ``width`` wide."""

    width = 1.0

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def log_cdf(self, x: Tensor) -> Tensor:
        return self.standard_log_cdf((x - self.loc) / self.scale)

    def log_sf(self, x: Tensor) -> Tensor:
        return self.standard_log_cdf((self.loc - x) / self.scale)

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale * self.width


class Normal(_Symmetric):
    def log_prob(self, x: Tensor) -> Tensor:
        return _normal_log_prob(x, self.loc, self.scale)

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        return torch.special.log_ndtr(z)


class Cauchy(_Symmetric):
    width, scale_information = math.sqrt(2), 0.5

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        return (torch.atan2(torch.ones_like(z), -z) / math.pi).log()

    def tail_weight(self, x: Tensor) -> Tensor:
        return (4 / (1 + ((x - self.loc) / self.scale).square())).clamp(max=1)


class Laplace(_Symmetric):
    scale_information = 1.0

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        return torch.where(z < 0, z - math.log(2), (-0.5 * (-z.abs()).exp()).log1p())


class Logistic(_Symmetric):
    width, scale_information = math.sqrt(3), 1.43

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        return log_sigmoid(z)


class StudentT(_Symmetric):
    scale_information = 1.4

    def log_prob(self, x: Tensor) -> Tensor:
        """Pyro's would take its log-gammas once for every element."""
        half, z = (self.df + 1) / 2, (x - self.loc) / (self.scale * self.df.sqrt())
        constant = half.lgamma() - (self.df / 2).lgamma() - 0.5 * (self.df * math.pi).log() - log(self.scale)
        return torch.addcmul(constant, half, log1p(z * z), value=-1)

    def standard_log_cdf(self, z: Tensor) -> Tensor:
        ratio = (z * z / self.df).clamp(1e-300, 1e300)
        both = log_incomplete_beta(self.df / 2, torch.full_like(z, 0.5), 1 / (1 + ratio), ratio / (1 + ratio))
        return torch.where(z < 0, both - math.log(2), log1mexp(both - math.log(2)))

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale * ((self.df + 3) / (self.df + 1)).sqrt()

    def tail_weight(self, x: Tensor) -> Tensor:
        return ((self.df + 3) / (self.df + ((x - self.loc) / self.scale).square())).clamp(max=1)


class Gumbel(Kernel):
    def log_cdf(self, x: Tensor) -> Tensor:
        return -((self.loc - x) / self.scale).exp()

    def log_sf(self, x: Tensor) -> Tensor:
        z = (self.loc - x) / self.scale
        return torch.where(z < -40, z, log1mexp(-z.clamp(min=-40).exp()))

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale


class _DrawnUnconstrained(Kernel):
    """A distribution that is simpler, or only representable, in unconstrained space."""

    def sample(self, shape: Shape) -> Tensor:
        return self.region.constrain(self.sample_unconstrained(shape))


class LogNormal(_DrawnUnconstrained):
    def log_prob(self, x: Tensor) -> Tensor:
        return _normal_log_prob(x.log(), self.loc, self.scale) - x.log()

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        return _normal_log_prob(u, self.loc, self.scale)

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        return self.loc + self.scale * standard_normal(shape, self.loc)

    def log_cdf(self, x: Tensor) -> Tensor:
        return torch.special.log_ndtr((x.log() - self.loc) / self.scale)

    def log_sf(self, x: Tensor) -> Tensor:
        return torch.special.log_ndtr((self.loc - x.log()) / self.scale)

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.loc, self.scale


class HalfNormal(Kernel):
    def log_cdf(self, x: Tensor) -> Tensor:
        return torch.erf(x / self.scale * math.sqrt(0.5)).log()

    def log_sf(self, x: Tensor) -> Tensor:
        return math.log(2) + torch.special.log_ndtr(-x / self.scale)

    def proxy(self) -> tuple[Tensor, Tensor]:
        return _fixed_width(self.scale.log(), math.sqrt(0.5))


class HalfCauchy(Kernel):
    def log_cdf(self, x: Tensor) -> Tensor:
        return (torch.atan2(x, self.scale) * (2 / math.pi)).log()

    def log_sf(self, x: Tensor) -> Tensor:
        return (torch.atan2(self.scale, x) * (2 / math.pi)).log()

    def proxy(self) -> tuple[Tensor, Tensor]:
        return _fixed_width(self.scale.log(), math.sqrt(2))


class _Hazard(Kernel):
    """A distribution that is defined by its survival function."""

    def log_cdf(self, x: Tensor) -> Tensor:
        return log1mexp(self.log_sf(x))


class Exponential(_Hazard):
    def log_sf(self, x: Tensor) -> Tensor:
        return -self.rate * x

    def proxy(self) -> tuple[Tensor, Tensor]:
        return _fixed_width(-self.rate.log(), 1)


class Weibull(_Hazard, _DrawnUnconstrained):
    scale_information = 1.82

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        log_hazard = self.concentration * (u - self.scale.log())
        return self.concentration.log() + log_hazard - exp(log_hazard)

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        return self.scale.log() + (-standard_uniform(shape, self.scale).log()).log() / self.concentration

    def log_sf(self, x: Tensor) -> Tensor:
        return -((x / self.scale) ** self.concentration)

    def proxy(self) -> tuple[Tensor, Tensor]:
        return self.scale.log(), 1 / self.concentration


class Pareto(_Hazard):
    def log_sf(self, x: Tensor) -> Tensor:
        return self.alpha * (self.scale / x).log()

    def proxy(self) -> tuple[Tensor, Tensor]:
        return _fixed_width((self.scale / self.alpha).log(), 1)


class Gamma(_DrawnUnconstrained):
    scale_information = 2.5
    power = 1  # of the value that is Gamma distributed

    def shape_and_rate(self) -> tuple[Tensor, Tensor]:
        return self.concentration, self.rate

    def log_prob(self, x: Tensor) -> Tensor:
        return self.log_prob_unconstrained(x.log(), x) - x.log()

    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        shape, rate = self.shape_and_rate()
        standard = self.power * u + rate.log()
        return shape * standard - exp(standard) - shape.lgamma()

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        concentration, rate = self.shape_and_rate()
        return self.power * (log_gamma_draws(concentration, shape) - rate.log())

    def log_cdf(self, x: Tensor) -> Tensor:
        shape, rate = self.shape_and_rate()
        return log_incomplete_gamma(shape, rate * x**self.power, upper=self.power < 0)

    def log_sf(self, x: Tensor) -> Tensor:
        shape, rate = self.shape_and_rate()
        return log_incomplete_gamma(shape, rate * x**self.power, upper=self.power > 0)

    def proxy(self) -> tuple[Tensor, Tensor]:
        shape, rate = self.shape_and_rate()
        return self.power * (shape / rate).log(), shape.rsqrt()


class InverseGamma(Gamma):
    power = -1


class Chi2(Gamma):
    def shape_and_rate(self) -> tuple[Tensor, Tensor]:
        return self.df / 2, torch.full_like(self.df, 0.5)


class Rician(Kernel):
    """The length of a 2-D Gaussian vector whose mean has length ``loc``."""

    def log_prob(self, x: Tensor) -> Tensor:
        z, mean = x / self.scale, self.loc / self.scale
        return log(z / self.scale * torch.special.i0e(z * mean)) - 0.5 * (z - mean).square()

    def sample(self, shape: Shape) -> Tensor:
        real, imaginary = self.scale * standard_normal((2, *shape), self.scale)
        return torch.hypot(self.loc + real, imaginary)

    def proxy(self) -> tuple[Tensor, Tensor]:
        typical = torch.hypot(self.loc, self.scale)
        return typical.log(), self.scale / typical


class Uniform(Kernel):
    def log_prob(self, x: Tensor) -> Tensor:
        return torch.zeros_like(x) - (self.high - self.low).log()

    def log_cdf(self, x: Tensor) -> Tensor:
        return ((x - self.low) / (self.high - self.low)).log()

    def log_sf(self, x: Tensor) -> Tensor:
        return ((self.high - x) / (self.high - self.low)).log()

    def proxy(self) -> tuple[Tensor, Tensor]:
        return _fixed_width(torch.zeros_like(self.low), math.sqrt(3))


class Beta(_DrawnUnconstrained):
    def log_prob_unconstrained(self, u: Tensor, x: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return (a + b) * log_sigmoid(u) - b * u - log_beta(a, b)

    def sample_unconstrained(self, shape: Shape) -> Tensor:
        return log_gamma_draws(self.concentration1, shape) - log_gamma_draws(self.concentration0, shape)

    def log_cdf(self, x: Tensor) -> Tensor:
        return log_incomplete_beta(self.concentration1, self.concentration0, x, 1 - x)

    def log_sf(self, x: Tensor) -> Tensor:
        return log_incomplete_beta(self.concentration0, self.concentration1, 1 - x, x)

    def proxy(self) -> tuple[Tensor, Tensor]:
        a, b = self.concentration1, self.concentration0
        return (a / b).log(), (1 / a + 1 / b).sqrt()


class VonMises(Kernel):
    """A latent angle lies between -π and π. An observed one may be any number."""

    def contains(self, x: Tensor) -> Tensor:
        return x.isfinite()

    def log_prob(self, x: Tensor) -> Tensor:
        """Pyro's polynomial for the Bessel function has only seven digits."""
        normaliser = (2 * math.pi * torch.special.i0e(self.concentration)).log()
        return self.concentration * ((x - self.loc).cos() - 1) - normaliser
