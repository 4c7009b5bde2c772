"""Simulation-based calibration: the truth's rank among the draws of an exact posterior is uniform.

The empirical distribution function of the ranks is read at 19 levels. Its band is simultaneous over them and
exact: the test's statistic is the smallest of the 19 binomial p-values, whose own distribution a recursion gives.
"""

from bisect import bisect_right
from functools import lru_cache

import numpy as np
from scipy import stats

from sccnf.files.table import Array

LEVELS = np.arange(1, 20) / 20
FALSE_ALARM = 0.001  # for each family of tests as a whole
_SAME = 1e-12  # values that differ by rounding alone are ties


def ranks(truth: Array, draws: Array, rng: np.random.Generator) -> Array:
    """The share of ``draws``, (sets, draws, ...), below the ``truth``, with ties broken at random. NaN if any is."""
    truth = truth[:, None]
    is_tie = np.isclose(draws, truth, _SAME, 0)
    below = ((draws < truth) & ~is_tie).sum(1)
    shares = (below + rng.random(below.shape) * (is_tie.sum(1) + 1)) / (draws.shape[1] + 1)
    return np.where(np.isnan(draws).any(1) | np.isnan(truth[:, 0]), np.nan, shares)


def folded(shares: Array) -> Array:
    """The narrowest central interval that holds each truth. Its distribution function is the coverage."""
    return np.abs(2 * shares - 1)


def counts_below(shares: Array) -> Array:
    """How many of the ``shares``, a vector of values from 0 to 1, are at most each of the ``LEVELS``."""
    return np.searchsorted(np.sort(shares), LEVELS, "right")


def extremity(shares: Array) -> float:
    """The smallest of the levels' two-sided p-values."""
    return float(_pointwise(len(shares))[np.arange(len(LEVELS)), counts_below(shares)].min())


def chance_of(smallest: float, count: int) -> float:
    """How often ``count`` uniform values have an ``extremity`` as small as this.

    They are a Poisson process given its total, so the paths that stay inside are convolved level by level.
    """
    if smallest < 1e-10:  # the recursion would be lost in rounding
        return len(LEVELS) * smallest
    size = 2 ** (2 * count).bit_length()
    step = np.fft.rfft(stats.poisson.pmf(np.arange(count + 1), count / (len(LEVELS) + 1)), size)
    paths = np.fft.irfft(step)[: count + 1]
    for is_inside in _pointwise(count) > smallest:
        paths = np.fft.irfft(np.fft.rfft(paths * is_inside, size) * step)[: count + 1]
    return float(np.clip(1 - paths[count] / stats.poisson.pmf(count, count), 0, 1))


@lru_cache(64)
def band(count: int, false_alarm: float) -> tuple[Array, Array]:
    """The lowest and highest counts at each level, which uniform values leave at most this often."""
    candidates = np.unique(np.append(_pointwise(count), 0))
    smallest = candidates[bisect_right(candidates, false_alarm, key=lambda x: chance_of(x, count)) - 1]
    is_inside = _pointwise(count) > smallest
    return is_inside.argmax(1), count - is_inside[:, ::-1].argmax(1)


@lru_cache(16)
def _pointwise(count: int) -> Array:
    mass = stats.binom.pmf(np.arange(count + 1), count, LEVELS[:, None])
    return np.minimum(1, 2 * np.minimum(mass.cumsum(1), mass[:, ::-1].cumsum(1)[:, ::-1]))
