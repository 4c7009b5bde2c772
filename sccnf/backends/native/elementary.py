"""Every elementwise primitive as native code on doubles, with the results of NumPy and SciPy to a few last digits.

Nothing here calls a library, so the same code serves vector lanes and GPU threads. No lane's result depends on another.
"""

import math
import operator

from sccnf.backends.native import exponential, special, trigonometric
from sccnf.backends.native.emit import Value, Variable, fma, intrinsic, where
from sccnf.backends.native.formulas import (
    SMALLEST_NORMAL,
    Formula,
    at_least,
    copysign,
    floor,
    is_infinite,
    is_nan,
    nearest,
    sqrt,
    subroutine,
)

_MANTISSA = 2**52 - 1
_BITS_OF_ONE = 1023 << 52


def apply(name: str, *operands: Value) -> Value:
    """An elementwise entry of ``PRIMITIVES``, or ``trigamma`` or ``uniform``. Truth values are 0.0 and 1.0.

    The result is wide if any operand is.
    """
    return FORMULAS[name](*operands[0].function.alike(*operands))


def uniform(a: Value, b: Value) -> Value:
    """A random number strictly between 0 and 1 that is a function of the bits of two doubles, a key and a counter."""
    hashed = _mix(_mix(a.view("i64") + _signed(0x9E3779B97F4A7C15)) ^ b.view("i64"))
    return ((hashed >> 12) | _BITS_OF_ONE).view("double") - (1 - 2.0**-53)  # exactly (top 52 bits + 1/2) / 2⁵²


def _mix(z: Value) -> Value:
    """The finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    z = (z ^ (z >> 30)) * _signed(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * _signed(0x94D049BB133111EB)
    return z ^ (z >> 31)


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


@subroutine
def fmod(a: Value, b: Value) -> Value:
    """The exact remainder with the sign of a, by long division with up to 50 bits of the quotient at a time."""
    divisor = abs(b)
    normal = where(divisor < SMALLEST_NORMAL, divisor * 2.0**54, divisor)
    mantissa = ((normal.view("i64") & _MANTISSA) | _BITS_OF_ONE).view("double")
    is_defined = (abs(a) < math.inf) & (divisor > 0)
    remainder = Variable(where(is_defined, abs(a), math.nan))
    is_done = Variable(where(remainder.get() >= divisor, 0, 1))
    with a.function.while_below(is_done, 1):
        left = remainder.get()
        leading = (left.view("i64") & ~_MANTISSA).view("double")
        multiple = at_least(leading * mantissa * 2.0**-50, divisor)  # the divisor times a power of two
        reduced = fma(-floor(left / multiple), multiple, left)
        remainder.set(where(left >= divisor, where(reduced < 0, reduced + multiple, reduced), left))
        is_done.set(where(remainder.get() >= divisor, 0, 1))
    return copysign(remainder.get(), a)


def _has_wrong_sign(remainder: Value, b: Value) -> Value:
    return remainder.differs(0) & ((remainder < 0) ^ (b < 0))


def _mod(a: Value, b: Value) -> Value:
    remainder = fmod(a, b)
    return copysign(where(_has_wrong_sign(remainder, b), remainder + b, remainder), b)


def _floor_divide(a: Value, b: Value) -> Value:
    """The quotient that goes with ``mod``, which is not always the floor of the rounded a / b."""
    remainder, ratio = fmod(a, b), a / b
    quotient = (a - remainder) / b - _has_wrong_sign(remainder, b).to("double")
    whole = floor(quotient)
    return where(b.equals(0), ratio, copysign(where(quotient - whole > 0.5, whole + 1, whole), ratio))


@subroutine
def hypot(a: Value, b: Value) -> Value:
    size = at_least(abs(a), abs(b))
    scale = where(size > 2.0**500, 2.0**-600, where(size < 2.0**-500, 2.0**600, 1))
    x, y = a * scale, b * scale
    return where(is_infinite(a) | is_infinite(b), math.inf, sqrt(fma(x, x, y * y)) / scale)


def _as_number(test: Formula) -> Formula:
    return lambda *operands: where(test(*operands), 1, 0)


_EXPONENTIAL = (
    "arccosh arcsinh arctanh cosh exp exp2 expit expm1 exprel log log10 log1p log2 log_expit logaddexp logit power "
    "sinh softplus tanh xlogy"
)
_TRIGONOMETRIC = "arccos arcsin arctan arctan2 cos sin sinc tan"
_SPECIAL = "digamma erf erfc erfcx erfinv gammaln i0 i0e i1 i1e log_ndtr ndtr ndtri trigamma"

FORMULAS: dict[str, Formula] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "reciprocal": lambda x: 1 / x,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "hypot": hypot,
    "floor": floor,
    "ceil": lambda x: intrinsic("ceil", x),
    "round": nearest,
    "mod": _mod,
    "floor_divide": _floor_divide,
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    "maximum": lambda a, b: where(is_nan(a), a, where(a > b, a, b)),
    "minimum": lambda a, b: where(is_nan(a), a, where(a < b, a, b)),
    "relu": lambda x: at_least(x, 0),
    "where": lambda condition, a, b: where(condition.differs(0), a, b),
    "less": _as_number(operator.lt),
    "less_equal": _as_number(operator.le),
    "greater": _as_number(operator.gt),
    "greater_equal": _as_number(operator.ge),
    "equal": _as_number(Value.equals),
    "not_equal": _as_number(Value.differs),
    "logical_not": _as_number(lambda x: x.equals(0)),
    "logical_and": _as_number(lambda a, b: a.differs(0) & b.differs(0)),
    "logical_or": _as_number(lambda a, b: a.differs(0) | b.differs(0)),
    "uniform": uniform,
    **{name: getattr(exponential, name) for name in _EXPONENTIAL.split()},
    **{name: getattr(trigonometric, name) for name in _TRIGONOMETRIC.split()},
    **{name: getattr(special, name) for name in _SPECIAL.split()},
}
