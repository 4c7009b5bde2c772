"""Trigonometric functions and their inverses, on doubles."""

import math

from sccnf.backends.native import coefficients
from sccnf.backends.native.emit import Type, Value, Variable, fma, where
from sccnf.backends.native.formulas import (
    ROUNDER,
    copysign,
    exact_product,
    exact_sum,
    has_minus_sign,
    is_nan,
    nearest,
    polynomial,
    sqrt,
    subroutine,
)

_DOUBLE = Type("double")


def _reduce(x: Value) -> tuple[Value, Value]:
    """A whole number n and an r of about π/4 or less in size, such that x = n π/2 + r, up to whole turns."""
    n = nearest(x * (2 / math.pi))
    r = x
    for piece in coefficients.HALF_PI:
        r = fma(n, -piece, r)
    quarters, remainder = Variable(n), Variable(r)
    is_large = abs(x) > 2.0**40
    with x.function.only_if(is_large):
        large_n, large_r = _reduce_large(x)
        quarters.set(where(is_large, large_n, n))
        remainder.set(where(is_large, large_r, r))
    return quarters.get(), remainder.get()


def _reduce_large(x: Value) -> tuple[Value, Value]:
    """Multiply exactly by each digit of 2/π in turn, and drop whole turns as they appear (Payne and Hanek, 1983)."""
    function = x.function
    digits = function.allocate(_DOUBLE, len(coefficients.TWO_OVER_PI))
    for place, digit in enumerate(coefficients.TWO_OVER_PI):
        function.store(function.constant(_DOUBLE, digit), digits.at(place, "double"))
    zero = function.constant(x.type, 0)
    shifted = Variable(x)
    quarters, fraction, rest = Variable(zero), Variable(zero), Variable(zero)
    with function.loop(0, len(coefficients.TWO_OVER_PI)) as index:
        shifted.set(shifted.get() * 2.0**-53)
        for term in exact_product(shifted.get(), function.load(_DOUBLE, digits.at(index, "double"))):
            total, error = exact_sum(fraction.get(), fma(nearest(term * 0.25), -4, term))
            whole = nearest(total)
            total, error = exact_sum(total - whole, error + rest.get())
            quarters.set(quarters.get() + whole)
            fraction.set(total)
            rest.set(error)
    return quarters.get(), fraction.get() * (math.pi / 2)


def _sin_and_cos(n: Value, r: Value) -> tuple[Value, Value]:
    """The sine and the cosine of n π/2 + r. LLVM drops the few steps of the one that goes unused."""
    square = r * r
    sine = fma(r * square, polynomial(square, coefficients.SIN), r)
    cosine = fma(square, polynomial(square, coefficients.COS), 1)
    quarters = (n + ROUNDER).view("i64")
    is_odd = (quarters & 1).differs(0)
    sine, cosine = where(is_odd, cosine, sine), where(is_odd, -sine, cosine)
    sign = (quarters & 2) << 62
    return (sine.view("i64") ^ sign).view("double"), (cosine.view("i64") ^ sign).view("double")


def sin_and_cos_of_half_turns(x: Value) -> tuple[Value, Value]:
    """sin(π x) and cos(π x), whose zeros are exact."""
    x = fma(nearest(x * 0.5), -2, x)
    n = nearest(x * 2)
    return _sin_and_cos(n, fma(n, -0.5, x) * math.pi)


@subroutine
def sin(x: Value) -> Value:
    return where(x.equals(0), x, _sin_and_cos(*_reduce(x))[0])


@subroutine
def cos(x: Value) -> Value:
    return _sin_and_cos(*_reduce(x))[1]


@subroutine
def tan(x: Value) -> Value:
    sine, cosine = _sin_and_cos(*_reduce(x))
    return where(x.equals(0), x, sine / cosine)


def sinc(x: Value) -> Value:
    """sin(π x) / (π x)."""
    angle = x * math.pi
    return where(x.equals(0), 1, sin(angle) / angle)


@subroutine
def arctan2(y: Value, x: Value) -> Value:
    """The angle is found in the first octant, from 0 or from π/4, whichever is nearer, and then reflected."""
    is_steep = abs(y) > abs(x)
    small, large = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    shrink = where(small > 1, 0.5, 1)  # the sum must not overflow
    small, large = small * shrink, large * shrink
    is_high = (small >= large * (math.sqrt(2) - 1)) & (small > 0)
    t = where(is_high, small - large, small) / where(is_high, small + large, large)
    t = where(small.equals(large), 0, t)  # two zeros or two infinities
    square = t * t
    angle = fma(t * square, polynomial(square, coefficients.ARCTAN), t) + where(is_high, math.pi / 4, 0)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(has_minus_sign(x), math.pi - angle, angle)
    return where(is_nan(x) | is_nan(y), math.nan, copysign(angle, y))


def arctan(x: Value) -> Value:
    return arctan2(x, x.function.constant(x.type, 1))


def arcsin(x: Value) -> Value:
    return arctan2(x, sqrt(fma(-x, x, 1)))


def arccos(x: Value) -> Value:
    return arctan2(sqrt(fma(-x, x, 1)), x)
