"""The derivative of each scalar function and of each of the library's matrix functions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import CONDITIONS, Array, Const, Operand, apply
from sccnf.compiler.ir.functions import exp, log, sign, sqrt, square, times, where
from sccnf.compiler.ir.matrices import Library

_TWO_OVER_ROOT_PI, _ROOT_TWO_PI = 2 / math.sqrt(math.pi), math.sqrt(2 * math.pi)
_NEAR_ZERO = 1e-4  # below this a series replaces a quotient whose terms cancel; both then have 12 digits

#: Functions that are constant wherever they have a derivative, or that are to be treated so.
FLAT = frozenset([*CONDITIONS, "floor", "ceil", "round", "sign", "floor_divide", "stop_gradient", "uniform"])


def _near_zero(x: Array, series: Array, quotient: Array) -> Array:
    return where(abs(x) < _NEAR_ZERO, series, quotient)


#: For each function, one rule for each operand. A rule takes the result y, and then the operands.
PARTIALS: dict[str, tuple[Callable[..., Operand] | None, ...]] = {
    "add": (lambda y, a, b: 1.0, lambda y, a, b: 1.0),
    "subtract": (lambda y, a, b: 1.0, lambda y, a, b: -1.0),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "times": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "power": (lambda y, a, b: times(b, apply("power", a, b - 1)), lambda y, a, b: times(y, log(a))),
    "mod": (lambda y, a, b: 1.0, lambda y, a, b: -apply("floor_divide", a, b)),
    "maximum": (lambda y, a, b: a >= b, lambda y, a, b: a < b),
    "minimum": (lambda y, a, b: a <= b, lambda y, a, b: a > b),
    "hypot": (lambda y, a, b: times(a, 1 / y), lambda y, a, b: times(b, 1 / y)),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "logaddexp": (lambda y, a, b: exp(a - y), lambda y, a, b: exp(b - y)),
    "xlogy": (lambda y, a, b: log(b), lambda y, a, b: times(a, 1 / b)),
    "where": (None, lambda y, c, a, b: apply("not_equal", c, 0), lambda y, c, a, b: c.equals(0)),
    "negative": (lambda y, x: -1.0,),
    "abs": (lambda y, x: sign(x),),
    "relu": (lambda y, x: x > 0,),
    "square": (lambda y, x: 2 * x,),
    "sqrt": (lambda y, x: 0.5 / y,),
    "reciprocal": (lambda y, x: -y * y,),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * math.log(2),),
    "expm1": (lambda y, x: exp(x),),
    "exprel": (lambda y, x: _near_zero(x, 0.5 + x * (1 / 3 + x / 8), (exp(x) - y) / x),),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: 1 / math.log(2) / x,),
    "log10": (lambda y, x: 1 / math.log(10) / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "sin": (lambda y, x: fn.cos(x),),
    "cos": (lambda y, x: -apply("sin", x),),
    "tan": (lambda y, x: 1 + y * y,),
    "sinc": (lambda y, x: _near_zero(x, x * (-(math.pi**2) / 3), (fn.cos(math.pi * x) - y) / x),),
    "sinh": (lambda y, x: apply("cosh", x),),
    "cosh": (lambda y, x: apply("sinh", x),),
    "tanh": (lambda y, x: 1 - y * y,),
    "arcsin": (lambda y, x: 1 / sqrt(1 - x * x),),
    "arccos": (lambda y, x: -1 / sqrt(1 - x * x),),
    "arctan": (lambda y, x: 1 / (1 + x * x),),
    "arcsinh": (lambda y, x: 1 / fn.hypot(x, 1),),
    "arccosh": (lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)),),
    "arctanh": (lambda y, x: 1 / (1 - x * x),),
    "expit": (lambda y, x: y * (1 - y),),
    "logit": (lambda y, x: 1 / (x * (1 - x)),),
    "log_expit": (lambda y, x: fn.expit(-x),),
    "softplus": (lambda y, x: fn.expit(x),),
    "erf": (lambda y, x: _TWO_OVER_ROOT_PI * exp(-x * x),),
    "erfc": (lambda y, x: -_TWO_OVER_ROOT_PI * exp(-x * x),),
    "erfcx": (lambda y, x: where(x > 1e4, -y / x, 2 * x * y - _TWO_OVER_ROOT_PI),),
    "erfinv": (lambda y, x: exp(y * y) / _TWO_OVER_ROOT_PI,),
    "ndtr": (lambda y, x: exp(-0.5 * square(x)) * (1 / _ROOT_TWO_PI),),
    "ndtri": (lambda y, x: exp(0.5 * square(y)) * _ROOT_TWO_PI,),
    "log_ndtr": (lambda y, x: 2 / _ROOT_TWO_PI / apply("erfcx", x * -math.sqrt(0.5)),),
    "gammaln": (lambda y, x: apply("digamma", x),),
    "digamma": (lambda y, x: apply("trigamma", x),),
    "i0": (lambda y, x: apply("i1", x),),
    "i1": (lambda y, x: apply("i0", x) - where(x.equals(0), 0.5, y / x),),
    "i0e": (lambda y, x: apply("i1e", x) - sign(x) * y,),
    "i1e": (lambda y, x: fn.i0e(x) - sign(x) * y - where(x.equals(0), 0.5, y / x),),
}

_LIBRARY = Library()


def _product(*matrices: Array) -> Array:
    return matrices[0] if len(matrices) == 1 else _LIBRARY.matmul(matrices[0], _product(*matrices[1:]))


def _lower_half(matrix: Array, diagonal: float) -> Array:
    size = matrix.shape[-1]
    return matrix * (np.tri(size, k=-1) + diagonal * np.eye(size))


def _lower_inverse(factor: Array) -> Array:
    return _LIBRARY.solve_lower(factor, Const(np.eye(factor.shape[-1])))


def _frechet(matrix: Array, change: Array) -> Array:
    """The change of a matrix exponential is a corner of a larger one (Higham 2008, equation 3.16)."""
    size = matrix.shape[-1]
    scale = fn.maximum(abs(change).sum((-2, -1)), 1e-300)[..., None, None]  # so that it adds no squarings
    top, bottom = fn.concatenate([matrix, change / scale]), fn.concatenate([Const(np.zeros(matrix.shape)), matrix])
    return _LIBRARY.expm(fn.concatenate([top, bottom], -2))[..., :size, size:] * scale


def push_forward(name: str, which: int, y: Array, operands: Sequence[Array], change: Array) -> Array:
    """How the result ``y`` of a matrix function moves with a ``change`` of one operand (Giles 2008; Murray 2016)."""
    first = operands[0]
    match name:
        case "matmul":
            return _product(first, change) if which else _product(change, operands[1])
        case "solve_lower":
            return _LIBRARY.solve_lower(first, change if which else -_product(_lower_half(change, 1), y))
        case "cholesky":
            inverse, lower = _lower_inverse(y), _lower_half(change, 0.5)
            return _product(y, _lower_half(_product(inverse, lower + lower.transposed(), inverse.transposed()), 0.5))
        case "inv":
            return -_product(y, change, y)
        case "det":
            return y * (_LIBRARY.inv(first).transposed() * change).sum((-2, -1))[..., None, None]
    return _frechet(first, change)


def pull_back(name: str, which: int, y: Array, operands: Sequence[Array], weight: Array) -> Array:
    """The transpose of ``push_forward``: from a gradient by the result to one by an operand."""
    first = operands[0]
    match name:
        case "matmul":
            return _product(first.transposed(), weight) if which else _product(weight, operands[1].transposed())
        case "solve_lower":
            by_right = _product(_lower_inverse(first).transposed(), weight)
            return by_right if which else -_lower_half(_product(by_right, y.transposed()), 1)
        case "cholesky":
            inverse = _lower_inverse(y)
            full = _product(inverse.transposed(), _lower_half(_product(y.transposed(), weight), 0.5), inverse)
            return _lower_half(full + full.transposed(), 0.5)
        case "inv":
            return -_product(y.transposed(), weight, y.transposed())
        case "det":
            return y * weight * _LIBRARY.inv(first).transposed()
    return _frechet(first.transposed(), weight)
