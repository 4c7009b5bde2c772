"""Logarithms of tail probabilities that stay accurate where the probabilities underflow."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sccnf.compiler.ir.arrays import Array, Operand, lift
from sccnf.compiler.ir.functions import exp, expm1, gammaln, log, log1p, minimum, where
from sccnf.compiler.ir.repeat import repeat

_MOST_TERMS = 20_000  # enough for shapes of about 1e9; the terms needed grow with their square root
_CONVERGED = 1e-14
_FLOOR = 1e-300


def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0 (Mächler 2012)."""
    x = minimum(x, 0)
    return where(x > -math.log(2), log(-expm1(x)), log1p(-exp(minimum(x, -0.5))))


def log_beta(a: Array, b: Array) -> Array:
    return gammaln(a) + gammaln(b) - gammaln(a + b)


def log_incomplete_beta(a: Array, b: Array, x: Array, y: Array) -> Array:
    """log I_x(a, b), given both x and y = 1 - x. The continued fraction is DLMF 8.17.22."""
    flipped = x > (a + 1) / (a + b + 2)
    a, b, x, y = (where(flipped, other, own).stored() for own, other in ((a, b), (b, a), (x, y), (y, x)))

    def terms(m: Array, a: Array, b: Array, x: Array) -> list[tuple[Array, Operand]]:
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        return [(odd, 1.0), (even, 1.0)]

    front = a * log(x) + b * log(y) - log(a) - log_beta(a, b)
    small = front - log(_continued_fraction(lift(1), terms, [a, b, x]))
    return where(flipped, log1mexp(small), small)


def log_incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    """log P(a, x), or log Q(a, x) if ``upper``. The continued fractions are DLMF 8.9.1 and Legendre's."""
    x = minimum(x, 1e300).stored()

    def terms(m: Array, a: Array, x: Array) -> list[tuple[Array, Operand]]:
        pairs: list[tuple[Array, Operand]] = []
        for n, low_top in ((2 * m + 1, -(a + m) * x), (2 * m + 2, (m + 1) * x)):
            pairs.append((where(x < a + 1, low_top, n * (a - n)), where(x < a + 1, a + n, x - a + 2 * n + 1)))
        return pairs

    is_low = x < a + 1
    small = a * log(x) - x - gammaln(a) - log(_continued_fraction(where(is_low, a, x - a + 1), terms, [a, x]))
    return where(is_low if upper else ~is_low, log1mexp(small), small)


def _continued_fraction(
    first: Array, terms: Callable[..., list[tuple[Array, Operand]]], parameters: Sequence[Array]
) -> Array:
    """first + a₁ / (b₁ + a₂ / (b₂ + ...)) by Lentz's method; NaN where it does not converge.

    ``terms(m, *parameters)`` gives the pairs (a, b) of numbers 2m + 1 and 2m + 2.
    """

    def advance(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        _going, m, value, forward, backward = state
        is_moving = lift(0)
        for top, bottom in terms(m, *fixed):
            backward = 1 / (bottom + top * backward + _FLOOR)
            forward = bottom + top / forward + _FLOOR
            value = value * (backward * forward)
            is_moving = is_moving | (abs(backward * forward - 1) > _CONVERGED)
        return [is_moving & (m < _MOST_TERMS / 2), m + 1, value, forward, backward]

    shape = np.broadcast_shapes(first.shape, *(x.shape for x in parameters))
    state: list[Operand] = [1.0, 0.0, first, first, 0.0]
    _, rounds, value, _, _ = repeat(advance, state, parameters, smooth=3, items=shape, may_unroll=True)
    return where(rounds > _MOST_TERMS / 2, math.nan, value)
