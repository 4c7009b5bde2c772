"""Exponentials, logarithms, powers, and the functions that are made of them, on doubles."""

import math

from sccnf.backends.native import coefficients
from sccnf.backends.native.emit import Value, fma, where
from sccnf.backends.native.formulas import (
    ROUNDER,
    SMALLEST_NORMAL,
    at_least,
    at_most,
    copysign,
    exact_product,
    except_where,
    floor,
    has_minus_sign,
    is_infinite,
    nearest,
    polynomial,
    sqrt,
    subroutine,
)

_LOG_2, _LOG_2_REST = coefficients.LOG_OF_2
_LOG2_E = math.log2(math.e)
_BIAS = 1023  # of a double's exponent
_BITS_OF_ROOT_HALF = 0x3FE6A09E667F3BCD
_BITS_OF_TWO_TO_52 = 0x4330000000000000


def _nearest_doubling(x: Value, bias: int) -> tuple[Value, Value]:
    """The whole number k nearest to x / log 2, as a double, and k + bias in the lowest bits of an integer."""
    shifted = fma(x, _LOG2_E, ROUNDER + bias)
    return shifted - (ROUNDER + bias), shifted.view("i64")


def _remainder(x: Value, k: Value) -> Value:
    return fma(k, -_LOG_2_REST, fma(k, -_LOG_2, x))


def _small_expm1(r: Value) -> Value:
    """For sizes up to log(2) / 2."""
    return fma(r * r, polynomial(r, coefficients.EXP), r)


def _scale(x: Value, exponent: Value) -> Value:
    """x 2ᵏ, given k + 2 bias. Two factors reach both the subnormal numbers and the largest ones."""
    half = exponent >> 1
    return x * (half << 52).view("double") * ((exponent - half) << 52).view("double")


def exp(x: Value, doublings: int = 0) -> Value:
    """exp(x) 2^doublings, as 2ᵏ exp(r) with x = k log 2 + r."""
    x = at_most(at_least(x, -750), 750)
    k, exponent = _nearest_doubling(x, 2 * _BIAS + doublings)
    return _scale(_small_expm1(_remainder(x, k)) + 1, exponent)


def exp_of_sum(x: Value, rest: Value) -> Value:
    """exp(x + rest), where ``rest`` is a rounding error of x. A result that is a double comes out exactly."""
    rest = where(abs(x) < 750, rest, 0)
    x = at_most(at_least(x, -750), 750)
    k, exponent = _nearest_doubling(x, 2 * _BIAS)
    r = fma(k, -_LOG_2, x)
    linear = r + 1
    higher = fma(r * r, polynomial(r, coefficients.EXP), (1 - linear) + r)
    return _scale(linear + fma(fma(k, -_LOG_2_REST, rest), linear + higher, higher), exponent)


@subroutine
def exp2(x: Value) -> Value:
    x = at_most(at_least(x, -1080), 1080)
    exponent = (x + (ROUNDER + 2 * _BIAS)).view("i64")
    return _scale(_small_expm1((x - nearest(x)) * _LOG_2) + 1, exponent)


def expm1(x: Value) -> Value:
    bounded = at_most(at_least(x, -40), 710)
    k, exponent = _nearest_doubling(bounded, _BIAS - 1)
    half = (exponent << 52).view("double")  # 2ᵏ itself may overflow
    result = fma(half, _small_expm1(_remainder(bounded, k)), half - 0.5) * 2
    return where(abs(x) < 2.0**-60, x, result)


def exprel(x: Value) -> Value:
    """(exp(x) - 1) / x."""
    return where(x.equals(0), 1, expm1(x) / at_most(x, 750))


def _split(x: Value) -> tuple[Value, Value]:
    """k + bias as an integer, and m between √½ and √2, such that a positive normal x is 2ᵏ m."""
    moved = x.view("i64") + ((_BIAS << 52) - _BITS_OF_ROOT_HALF)
    return moved >> 52, ((moved & (2**52 - 1)) + _BITS_OF_ROOT_HALF).view("double")


def _unbiased(exponent: Value) -> Value:
    """AVX2 has no instruction that converts long integers."""
    return (exponent | _BITS_OF_TWO_TO_52).view("double") - (2.0**52 + _BIAS)


def split_normal(x: Value) -> tuple[Value, Value]:
    """k and f such that a positive normal x is 2ᵏ (1 + f), with 1 + f between √½ and √2."""
    exponent, mantissa = _split(x)
    return _unbiased(exponent), mantissa - 1


def _split_positive(x: Value) -> tuple[Value, Value]:
    is_subnormal = x < SMALLEST_NORMAL
    k, f = split_normal(where(is_subnormal, x * 2.0**54, x))
    return where(is_subnormal, k - 54, k), f


def _small_log1p(f: Value, series: tuple[float, ...] = coefficients.LOG) -> Value:
    """log(1 + f) = 2 atanh(s) with s = f / (2 + f). Since 2 s = f - s f, the leading term is exact."""
    s = f / (f + 2)
    square = s * s
    return fma(s, fma(square, polynomial(square, series), -f), f)


def log_of_parts(k: Value, f: Value) -> Value:
    """log(2ᵏ (1 + f)), for the parts that ``split_normal`` gives."""
    return fma(k, _LOG_2, _small_log1p(f))


def _with_edges_of_log(x: Value, result: Value) -> Value:
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), result, edge)


def log(x: Value) -> Value:
    return _with_edges_of_log(x, log_of_parts(*_split_positive(x)))


def log1p(x: Value) -> Value:
    """The rounded sum 1 + x only chooses k. Then f = (1 + x) / 2ᵏ - 1 is taken from x itself."""
    total = x + 1
    exponent, _ = _split(total)
    shrink = ((2 * _BIAS + 2 - exponent) << 52).view("double") * 0.25
    result = log_of_parts(_unbiased(exponent), fma(x, shrink, shrink - 1))
    return _with_edges_of_log(total, copysign(result, x))


@subroutine
def log2(x: Value) -> Value:
    k, f = _split_positive(x)
    return _with_edges_of_log(x, fma(_small_log1p(f), _LOG2_E, k))


def _extended_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive finite number to about 64 bits, as a double and its rounding error."""
    k, f = _split_positive(x)
    below = f + 2
    inverse = 1 / below
    s = f * inverse
    s_rest = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_rest = exact_product(s, s)
    cube, cube_rest = exact_product(square, s)
    cubic, cubic_rest = exact_product(cube, coefficients.TWO_THIRDS[0])
    rest = fma(fma(square_rest, s, cube_rest), coefficients.TWO_THIRDS[0], cubic_rest)
    rest = fma(cube, fma(square, polynomial(square, coefficients.LOG_EXTENDED), coefficients.TWO_THIRDS[1]), rest)
    rest = fma(s_rest + s_rest, fma(square, square, square) + 1, rest)  # times the slope of atanh
    total, total_rest = exact_product(k, _LOG_2)
    total_rest = fma(k, _LOG_2_REST, total_rest)
    for term in (s + s, cubic):  # each is smaller than a total that is not 0, so that the errors are exact
        previous, total = total, total + term
        total_rest = total_rest + ((previous - total) + term)
    rest = rest + total_rest
    rounded = total + rest
    return rounded, (total - rounded) + rest


@subroutine
def log10(x: Value) -> Value:
    """Exact at the powers of ten."""
    natural, rest = _extended_log(x)
    factor, factor_rest = coefficients.LOG10_OF_E
    return _with_edges_of_log(x, fma(natural, factor, fma(natural, factor_rest, rest * factor)))


@subroutine
def power(x: Value, y: Value) -> Value:
    """exp(y log |x|), with the signs and the special cases of C's ``pow``."""
    size = abs(x)
    logarithm, rest = _extended_log(size)
    exponent, exponent_rest = exact_product(_with_edges_of_log(size, logarithm), y)
    result = exp_of_sum(exponent, fma(rest, y, exponent_rest))

    def with_special_cases() -> Value:
        is_whole = floor(y).equals(y)
        is_odd = is_whole & floor(y * 0.5).differs(y * 0.5)
        signed = where(size.equals(1) & is_infinite(y), 1, where(has_minus_sign(x) & is_odd, -result, result))
        signed = where((x < 0) & (x > -math.inf) & ~is_whole, math.nan, signed)
        return where(x.equals(1) | y.equals(0), 1, signed)

    return except_where(has_minus_sign(x) | result.differs(result), with_special_cases, result)


def xlogy(x: Value, y: Value) -> Value:
    """x log y, which is 0 at x = 0 unless y is NaN."""
    return where(x.equals(0) & y.equals(y), 0, x * log(y))


def expit(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


@subroutine
def log1p_of_decay(x: Value) -> Value:
    """log(1 + exp(-|x|))."""
    return _small_log1p(exp(-abs(x)), coefficients.LOG_TO_TWO)


def softplus(x: Value) -> Value:
    return at_least(x, 0) + log1p_of_decay(x)


def log_expit(x: Value) -> Value:
    return -softplus(-x)


def logaddexp(a: Value, b: Value) -> Value:
    gap = where(a.equals(b), 0, a - b)  # infinities of one sign have no difference
    return where(a > b, a, b) + log1p_of_decay(gap)


@subroutine
def logit(p: Value) -> Value:
    """log(p / (1 - p)) = ±log1p(|2 p - 1| / min(p, 1 - p))."""
    centred = fma(p, 2, -1)
    result = copysign(log1p(abs(centred) / at_most(abs(p), 1 - p)), centred)
    return except_where(p < 2.0**-60, lambda: log(p), where(p > 1, math.nan, result))


@subroutine
def sinh(x: Value) -> Value:
    size = abs(x)
    grown = expm1(size)
    return copysign(except_where(size > 700, lambda: cosh(x), (grown + grown / (grown + 1)) * 0.5), x)


@subroutine
def cosh(x: Value) -> Value:
    half = exp(abs(x), doublings=-1)
    return half + 0.25 / half


@subroutine
def tanh(x: Value) -> Value:
    grown = expm1(at_most(abs(x), 20) * 2)
    return copysign(grown / (grown + 2), x)


@subroutine
def arcsinh(x: Value) -> Value:
    size = abs(x)
    is_large = size > 2.0**60  # where the result is log(2 |x|)
    excess = size * size / (sqrt(fma(size, size, 1)) + 1)
    return copysign(log1p(size + where(is_large, 0, excess)) + where(is_large, _LOG_2, 0), x)


@subroutine
def arccosh(x: Value) -> Value:
    above = x - 1
    is_large = x > 2.0**60
    result = log1p(above + where(is_large, 0, sqrt(above * (x + 1)))) + where(is_large, _LOG_2, 0)
    return where(x < 1, math.nan, result)


@subroutine
def arctanh(x: Value) -> Value:
    size = abs(x)
    return where(size > 1, math.nan, copysign(log1p((size + size) / (1 - size)) * 0.5, x))
