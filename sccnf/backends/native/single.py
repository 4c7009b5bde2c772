"""The elementary functions of networks, on floats. They serve moderate arguments only, and NaN passes through."""

import math

from sccnf.backends.native import coefficients
from sccnf.backends.native.emit import Value, fma
from sccnf.backends.native.formulas import at_least, at_most, copysign, polynomial, sqrt

_BIAS = 127  # of a float's exponent
_ROUNDER = 1.5 * 2**23 + _BIAS
_BITS_OF_ROOT_HALF = 0x3F3504F3
_LOG_2 = 0.693145751953125  # short, so that its multiples are exact


def clamp(x: Value, limit: float) -> Value:
    return at_most(at_least(x, -limit), limit)


def _reduce(x: Value) -> tuple[Value, Value]:
    """The bits of 2ᵏ, and r, such that x = k log 2 + r."""
    shifted = fma(x, math.log2(math.e), _ROUNDER)
    k = shifted - _ROUNDER
    return shifted.view("i32") << 23, fma(k, _LOG_2 - math.log(2), fma(k, -_LOG_2, x))


def exp(x: Value) -> Value:
    """For sizes up to 87."""
    bits, r = _reduce(x)
    return fma(fma(polynomial(r, coefficients.EXP_SINGLE), r, 1), r, 1) * bits.view("float")


def sinh_and_cosh(x: Value) -> tuple[Value, Value]:
    """For sizes up to 80. The addition theorems at k log 2 + r need no division, and lose nothing near zero."""
    bits, r = _reduce(x)
    square = r * r
    sinh_r = fma(r * square, polynomial(square, coefficients.EXP_SINGLE[1::2]), r)
    cosh_r = fma(square, polynomial(square, coefficients.EXP_SINGLE[::2]), 1)
    up, down = (bits - (1 << 23)).view("float"), (((2 * _BIAS - 1) << 23) - bits).view("float")  # 2ᵏ / 2, 2⁻ᵏ / 2
    sinh_k, cosh_k = up - down, up + down
    return fma(sinh_k, cosh_r, cosh_k * sinh_r), fma(cosh_k, cosh_r, sinh_k * sinh_r)


def log(x: Value) -> Value:
    """For positive normal numbers."""
    moved = x.view("i32") + ((_BIAS << 23) - _BITS_OF_ROOT_HALF)
    k = ((moved >> 23) - _BIAS).to("float")
    f = ((moved & (2**23 - 1)) + _BITS_OF_ROOT_HALF).view("float") - 1
    s = f / (f + 2)
    square = s * s
    rest = fma(x, 0, f)  # keeps NaN, which the bits above have lost
    return fma(k, math.log(2), fma(s, fma(square, polynomial(square, coefficients.LOG_SINGLE), -f), rest))


def arcsinh_and_cosh(x: Value) -> tuple[Value, Value]:
    """asinh(x), to an absolute rounding error, and its hyperbolic cosine. For sizes up to 1e15."""
    root = sqrt(fma(x, x, 1))
    return copysign(log(abs(x) + root), x), root


def times_sigmoid(factor: Value, x: Value) -> Value:
    """factor / (1 + exp(-x))."""
    return factor / (exp(clamp(-x, 87)) + 1)
