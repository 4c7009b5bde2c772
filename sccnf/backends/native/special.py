"""The error function, the gamma function, the modified Bessel functions and their relatives, on doubles.

At negative arguments the gamma function's relatives come from reflection formulas. As in SciPy, their error close to
a negative zero of log |Γ| or of ψ is small beside the formula's terms, not beside the result.
"""

import math

from sccnf.backends.native import coefficients
from sccnf.backends.native.emit import Value, fma, where
from sccnf.backends.native.exponential import exp, exp_of_sum, log, log_of_parts, split_normal
from sccnf.backends.native.formulas import (
    at_most,
    copysign,
    exact_product,
    except_where,
    floor,
    is_infinite,
    polynomial,
    rational,
    sqrt,
    subroutine,
)
from sccnf.backends.native.trigonometric import sin_and_cos_of_half_turns

_ROOT_HALF = math.sqrt(0.5)
_ASYMPTOTIC_GAMMA = 8  # where the fits for the gamma function's relatives meet
_ASYMPTOTIC_BESSEL = 10
_NEARLY_ZERO = 2.0**-60  # within this, Γ(x) is 1 / x to the last digit


def _positive_erfcx(x: Value) -> Value:
    is_far = x > 2.0**30
    above, below = polynomial(x, coefficients.ERFCX), polynomial(x, coefficients.ERFCX_BELOW)
    return where(is_far, 1 / math.sqrt(math.pi), above) / where(is_far, x, below)


def _exp_of_square(x: Value, factor: float) -> Value:
    """exp(factor x²), for a factor that is a power of two. Rounding x² would cost up to three digits."""
    return exp_of_sum(*exact_product(x * factor, x))


@subroutine
def erfcx(x: Value) -> Value:
    """exp(x²) erfc(x)."""
    positive = _positive_erfcx(abs(x))
    return except_where(x < 0, lambda: _exp_of_square(x, 1) * 2 - positive, positive)


@subroutine
def erfc(x: Value) -> Value:
    tail = _positive_erfcx(abs(x)) * _exp_of_square(x, -1)
    return where(x < 0, 2 - tail, tail)


@subroutine
def erf(x: Value) -> Value:
    size = abs(x)
    return except_where(size > 1, lambda: copysign(1 - erfc(size), x), x * polynomial(x * x, coefficients.ERF))


@subroutine
def ndtr(x: Value) -> Value:
    """The standard normal distribution function."""
    tail = _positive_erfcx(abs(x) * _ROOT_HALF) * 0.5 * _exp_of_square(x, -0.5)
    return where(x > 0, 1 - tail, tail)


@subroutine
def log_ndtr(x: Value) -> Value:
    """log(erfcx(-x / √2) / 2) - x² / 2 below zero, and log1p(-ndtr(-x)) above, with one logarithm for both."""
    is_positive = x > 0
    scaled = _positive_erfcx(abs(x) * _ROOT_HALF) * 0.5
    tail = scaled * _exp_of_square(x, -0.5)
    k, f = split_normal(where(is_positive, 1 - tail, scaled))
    logarithm = log_of_parts(k, where(is_positive & k.equals(0), -tail, f))
    return where(is_positive, logarithm, fma(x * -0.5, x, logarithm))


@subroutine
def inverse_erf(y: Value, tail: Value) -> Value:
    """erfinv(y), given also (1 - |y|) / 2, which keeps the digits that y loses near ±1."""

    def in_the_tail() -> Value:
        size = rational(sqrt(-log(tail)) - 1.5, coefficients.ERFINV_TAIL, coefficients.ERFINV_TAIL_BELOW)
        return copysign(where(tail.equals(0), math.inf, size), y)

    room = fma(-y, y, 0.75)
    central = y * rational(room, coefficients.ERFINV_CENTRE, coefficients.ERFINV_CENTRE_BELOW)
    return except_where(room < 0, in_the_tail, central)


def erfinv(y: Value) -> Value:
    return inverse_erf(y, (1 - abs(y)) * 0.5)


def ndtri(p: Value) -> Value:
    """The standard normal quantile."""
    return inverse_erf(fma(p, 2, -1), at_most(p, 1 - p)) * math.sqrt(2)


@subroutine
def positive_gammaln(x: Value) -> Value:
    """Stirling's series for large x. Otherwise a fit with the zeros at 1 and 2, and Γ(x) = Γ(x + 1) / x below 1."""
    is_small, is_large = x < 1, x >= _ASYMPTOTIC_GAMMA
    logarithm = log(x)
    t = where(is_small, x, x - 1)
    above, below = polynomial(t, coefficients.GAMMALN), polynomial(t, coefficients.GAMMALN_BELOW)
    ratio = where(is_large, 1, above) / where(is_large, x, below)
    moderate = fma(t * (t - 1), ratio, where(is_small, -logarithm, 0))
    correction = fma(ratio, polynomial(ratio * ratio, coefficients.STIRLING), (math.log(2 * math.pi) - 1) / 2)
    return where(is_large, fma(x - 0.5, logarithm - 1, correction), moderate)


@subroutine
def reflected_gammaln(x: Value) -> Value:
    """log |Γ(x)| = -log |sin(π x) / π| - log Γ(1 - x)."""
    sine, _ = sin_and_cos_of_half_turns(x)
    result = -log(abs(sine) * (1 / math.pi)) - positive_gammaln(1 - x)
    return where(is_infinite(x), x, where(sine.equals(0), math.inf, result))


def gammaln(x: Value) -> Value:
    """log |Γ(x)|, which is -log |x| on both sides of zero."""
    return except_where(x < -_NEARLY_ZERO, lambda: reflected_gammaln(x), positive_gammaln(abs(x)))


@subroutine
def digamma(x: Value) -> Value:
    """ψ(x), the slope of log Γ, with ψ(x) = ψ(x + 1) - 1 / x and ψ(x) = ψ(1 - x) - π cot(π x)."""
    is_reflected = x < -_NEARLY_ZERO
    y = where(is_reflected, 1 - x, x)
    is_small, inverse = y < 1, 1 / y
    t = where(is_small, y, y - 1)
    root, root_rest = coefficients.DIGAMMA_ROOT_LESS_ONE
    slope = rational(t, coefficients.DIGAMMA, coefficients.DIGAMMA_BELOW)
    moderate = fma(t - root - root_rest, slope, where(is_small, -inverse, 0))
    large = fma(-inverse, fma(inverse, polynomial(inverse * inverse, coefficients.DIGAMMA_FAR), 0.5), log(y))
    result = where(y >= _ASYMPTOTIC_GAMMA, large, moderate)

    def reflected() -> Value:
        sine, cosine = sin_and_cos_of_half_turns(x)
        return where(sine.equals(0), math.nan, fma(cosine / sine, -math.pi, result))

    return except_where(is_reflected, reflected, result)


@subroutine
def trigamma(x: Value) -> Value:
    """ψ′(x), with ψ′(x) = ψ′(x + 1) + 1 / x² and ψ′(x) = π² / sin²(π x) - ψ′(1 - x)."""
    inverse = 1 / (abs(x) + 1)
    shifted = inverse * rational(inverse, coefficients.TRIGAMMA, coefficients.TRIGAMMA_BELOW)

    def reflected() -> Value:
        cosecant = math.pi / sin_and_cos_of_half_turns(x)[0]
        return where(floor(x).equals(x), math.inf, fma(cosecant, cosecant, -shifted))

    reciprocal = 1 / x
    return except_where(x < 0, reflected, fma(reciprocal, reciprocal, shifted))


def _bessel_far(size: Value, series: tuple[float, ...]) -> Value:
    return polynomial(1 / size, series) / sqrt(size)


@subroutine
def i0e(x: Value) -> Value:
    """exp(-|x|) I₀(x)."""
    size = abs(x)
    near = polynomial(x * x, coefficients.I0_NEAR) * exp(-size)
    return except_where(size > _ASYMPTOTIC_BESSEL, lambda: _bessel_far(size, coefficients.I0_FAR), near)


@subroutine
def i1e(x: Value) -> Value:
    """exp(-|x|) I₁(x)."""
    size = abs(x)
    near = polynomial(x * x, coefficients.I1_NEAR) * exp(-size) * size
    return copysign(except_where(size > _ASYMPTOTIC_BESSEL, lambda: _bessel_far(size, coefficients.I1_FAR), near), x)


def i0(x: Value) -> Value:
    return i0e(x) * exp(abs(x))


def i1(x: Value) -> Value:
    return i1e(x) * exp(abs(x))
