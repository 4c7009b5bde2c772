"""Random numbers as functions of a seed and a counter, so that a draw never depends on the others in its batch."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Operand, apply, lift
from sccnf.compiler.ir.repeat import repeat

_GAUSSIAN_VARIANCE = 1e9  # from here a count is Gaussian to five digits, and its log density has few left
_COUNTERS_FOR_A_CALL = 2**32  # so that an element's number does not depend on the sizes of earlier arrays
_LARGEST_COUNT = 2.0**53  # beyond it, float64 cannot tell whole numbers apart


class Random:
    """A stream of independent numbers. ``seed`` is a single number that differs between draws."""

    def __init__(self, seed: Array) -> None:
        self._seed, self._used = seed, 0

    def uniform(self, shape: Shape) -> Array:
        """Strictly between 0 and 1."""
        counters = self._used + np.arange(math.prod(shape), dtype=float).reshape(shape)
        self._used += _COUNTERS_FOR_A_CALL
        return apply("uniform", self._seed, counters)

    def normal(self, shape: Shape) -> Array:
        return fn.ndtri(self.uniform(shape))

    def log_gamma(self, concentration: Array, shape: Shape) -> Array:
        """Logarithms of Gamma(concentration, 1) draws, which for small shapes would underflow otherwise.

        A draw of shape a is one of shape a + 1 times U^(1/a). The log of that draw over a + 1 has the density
        exp((a + 1)(1 + y - e^y)), and |y| times its square root is at most 1.15 / √(a + 1).
        """
        larger = (concentration + 1).stored()
        y = self.ratio_of_uniforms(lambda y, a: a * (y - fn.expm1(y)), 0.0, 1.15 / fn.sqrt(larger), [larger], shape)
        return y + fn.log(larger) + fn.log(self.uniform(shape)) / concentration

    def poisson(self, rate: Array, shape: Shape) -> Array:
        def log_mass(k: Array, log_rate: Array) -> Array:
            return fn.times(k, log_rate) - fn.gammaln(k + 1)

        draws = self._count(log_mass, [fn.log(rate)], rate, rate, fn.floor(rate), shape)
        return fn.where(rate < _LARGEST_COUNT, draws, math.inf)

    def binomial(self, trials: Array, success: Array, failure: Array, shape: Shape) -> Array:
        """The rarer outcome is counted, so both chances are given, each to its full precision."""

        def log_mass(k: Array, trials: Array, log_odds: Array) -> Array:
            return fn.where(k <= trials, log_choose(trials, k) + fn.times(k, log_odds), -math.inf)

        rare = fn.minimum(success, failure).stored()
        mean, mode = trials * rare, fn.floor((trials + 1) * rare)
        counted = self._count(log_mass, [trials, apply("logit", rare)], mean, mean * (1 - rare), mode, shape)
        return fn.where(success <= failure, counted, trials - counted)

    def _count(
        self,
        log_mass: Callable[..., Array],
        parameters: Sequence[Array],
        mean: Array,
        variance: Array,
        mode: Array,
        shape: Shape,
    ) -> Array:
        """Poisson and binomial counts, with the bounds of Stadlober (1990). ``log_mass`` may lack a constant."""

        def log_ratio(x: Array, top: Array, *parameters: Array) -> Array:
            return fn.where(x >= 0, log_mass(fn.floor(x), *parameters), -math.inf) - top

        is_small = variance < _GAUSSIAN_VARIANCE
        top = fn.where(is_small, log_mass(mode, *parameters), math.nan)  # NaN accepts at once
        width = fn.sqrt(2 / math.e * (variance + 0.5)) + (1.5 - math.sqrt(3 / math.e))
        exact = fn.floor(self.ratio_of_uniforms(log_ratio, mean + 0.5, width, [top, *parameters], shape))
        return fn.where(is_small, exact, apply("round", mean + fn.sqrt(variance) * self.normal(shape)))

    def ratio_of_uniforms(
        self, log_ratio: Callable[..., Array], centre: Operand, width: Array, parameters: Sequence[Array], shape: Shape
    ) -> Array:
        """The rejection sampler of Kinderman and Monahan (1977).

        ``log_ratio(x, *parameters)`` is the log of the density over its maximum. ``width`` must bound
        |x - centre| times the square root of that ratio.
        """

        def propose(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
            seed, (centre, width, *parameters) = state[1], fixed
            height, side = apply("uniform", seed, 0.0).stored(), apply("uniform", seed, 1.0)
            x = (centre + width * (2 * side - 1) / height).stored()
            return [2 * fn.log(height) > log_ratio(x, *parameters), apply("uniform", seed, 2.0), x]

        state: list[Operand] = [1.0, self.uniform(shape), 0.0]
        return repeat(propose, state, [lift(centre), width, *parameters], items=shape, may_unroll=True)[2]

    def index(self, log_weights: Array, shape: Shape) -> Array:
        """For each element of ``shape`` a place on the last axis, by the Gumbel-max trick; NaN if none has weight."""
        noisy = (log_weights - fn.log(-fn.log(self.uniform((*shape, log_weights.shape[-1]))))).stored()
        return fn.where(fn.isfinite(fn.amax(noisy)), fn.argmax(noisy), math.nan)


def log_rising(start: Array, count: Array) -> Array:
    """log Γ(start + count) - log Γ(start). For a huge start these cancel, so Stirling's series takes over."""
    end = start + count
    series = (end - 0.5) * fn.log1p(count / start) + count * (fn.log(start) - 1) - count / (12 * start * end)
    return fn.where(start > 1e4, series, fn.gammaln(end) - fn.gammaln(start))


def log_choose(n: Array, k: Array) -> Array:
    fewer = fn.minimum(k, n - k)
    return log_rising(n - fewer + 1, fewer) - fn.gammaln(fewer + 1)
