"""What the elementary functions are written with: polynomials, rare ranges and subroutines."""

import math
from collections.abc import Callable, Sequence
from functools import wraps

from sccnf.backends.native.emit import Operand, Value, Variable, fma, intrinsic, where

Formula = Callable[..., Value]

SMALLEST_NORMAL = 2.0**-1022
#: Adding this rounds a double to a whole number, which then lies in the lowest bits of the sum.
ROUNDER = 1.5 * 2.0**52


def subroutine(formula: Formula) -> Formula:
    """Write a long formula once for each module and call it from then on, which keeps compiling quick."""

    @wraps(formula)
    def call(*operands: Value) -> Value:
        caller = operands[0].function
        arguments = caller.alike(*operands)
        module, kind = caller.module, arguments[0].type
        name = f"sccnf_{formula.__name__}_{module.suffix(kind)}"
        if name not in module.definitions:
            with module.define(name, [kind] * len(arguments), kind, "internal") as function:
                function.finish(formula(*function.parameters))
        return caller.call(name, kind, arguments)

    return call


def except_where(flag: Value, formula: Callable[[], Value], usual: Value) -> Value:
    """``where(flag, formula(), usual)``, at no cost if no lane needs the formula."""
    result = Variable(usual)
    with flag.function.only_if(flag):
        result.set(where(flag, formula(), usual))
    return result.get()


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Σ cₖ xᵏ. The even and the odd terms of a long one are summed side by side, which halves the wait."""
    if len(coefficients) < 6:
        return _horner(x, coefficients)
    square = x * x
    return fma(_horner(square, coefficients[1::2]), x, _horner(square, coefficients[::2]))


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def rational(x: Value, above: Sequence[float], below: Sequence[float]) -> Value:
    return polynomial(x, above) / polynomial(x, below)


def at_least(x: Value, low: Operand) -> Value:
    """NaN in ``x`` stays."""
    return where(x < low, low, x)


def at_most(x: Value, high: Operand) -> Value:
    """NaN in ``x`` stays."""
    return where(x > high, high, x)


def is_nan(x: Value) -> Value:
    return x.differs(x)


def is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)


def has_minus_sign(x: Value) -> Value:
    """Set for -0 too."""
    return x.view("i64") < 0


def copysign(size: Operand, sign: Operand) -> Value:
    return intrinsic("copysign", size, sign)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def floor(x: Value) -> Value:
    return intrinsic("floor", x)


def nearest(x: Value) -> Value:
    """The nearest whole number, or the even one of two."""
    return intrinsic("roundeven", x)


def exact_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """a + b, and its rounding error (Knuth's two-sum)."""
    total = a + b
    part_of_b = total - a
    return total, (a - (total - part_of_b)) + (b - part_of_b)


def exact_product(a: Value, b: Operand) -> tuple[Value, Value]:
    """a b, and its rounding error."""
    product = a * b
    return product, fma(a, b, -product)
