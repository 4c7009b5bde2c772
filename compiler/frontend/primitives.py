"""Signatures of the functions that the back ends compute.

Each has the NumPy or SciPy function that defines it. That folds constants here and is the truth that
each back end is tested against. The ``pattern`` says which elements of the operands an output reads.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import numpy as np

Pattern = Literal[
    "elementwise",
    "reduce",  # the last axis, to one number
    "scan",  # the last axis, up to the same place
    "mix",  # all of the last axis
    "matmul",
    "cholesky",  # its own row and the leading block, up to its column
    "matrix",  # all of the last two axes
    "determinant",
    "choose",  # one of the last axis, by a computed index
    "ode",
]


@dataclass(frozen=True, slots=True)
class Primitive:
    pattern: Pattern
    reference: Callable[..., Any]
    arity: int = 1


def _special(name: str, **options: int) -> Callable[..., Any]:
    return lambda *arrays: getattr(import_module("scipy.special"), name)(*arrays, **options)


def _along_last_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda array: function(array, axis=-1)


def _choose(candidates: Any, index: Any) -> Any:
    matches = index[..., None] == np.arange(candidates.shape[-1])
    return np.where(matches.any(-1), np.where(matches, candidates, 0).sum(-1), np.nan)


_NUMPY_UNARY = (
    "abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh exp exp2 expm1 floor log log10 log1p "
    "log2 logical_not negative reciprocal round sign sin sinc sinh sqrt square tan tanh"
)
_NUMPY_BINARY = (
    "add arctan2 divide equal floor_divide greater greater_equal hypot less less_equal logaddexp logical_and "
    "logical_or maximum minimum mod multiply not_equal power subtract"
)
_SCIPY_UNARY = "digamma erf erfc erfcx erfinv expit exprel gammaln i0 i0e i1 i1e log_expit log_ndtr logit ndtr ndtri"

PRIMITIVES: dict[str, Primitive] = {
    **{name: Primitive("elementwise", getattr(np, name)) for name in _NUMPY_UNARY.split()},
    **{name: Primitive("elementwise", getattr(np, name), 2) for name in _NUMPY_BINARY.split()},
    **{name: Primitive("elementwise", _special(name)) for name in _SCIPY_UNARY.split()},
    "xlogy": Primitive("elementwise", _special("xlogy"), 2),
    "softplus": Primitive("elementwise", lambda x: np.logaddexp(x, 0)),
    "relu": Primitive("elementwise", lambda x: np.maximum(x, 0)),
    "where": Primitive("elementwise", np.where, 3),
    **{
        name: Primitive("reduce", _along_last_axis(getattr(np, name)))
        for name in ("sum", "prod", "mean", "max", "min", "var", "std")
    },
    "logsumexp": Primitive("reduce", _special("logsumexp", axis=-1)),
    "cumsum": Primitive("scan", _along_last_axis(np.cumsum)),
    "cumprod": Primitive("scan", _along_last_axis(np.cumprod)),
    "softmax": Primitive("mix", _special("softmax", axis=-1)),
    "log_softmax": Primitive("mix", _special("log_softmax", axis=-1)),
    "sort": Primitive("mix", np.sort),
    "matmul": Primitive("matmul", np.matmul, 2),
    "cholesky": Primitive("cholesky", np.linalg.cholesky),
    "inv": Primitive("matrix", np.linalg.inv),
    "expm": Primitive("matrix", lambda matrix: import_module("scipy.linalg").expm(matrix)),
    "det": Primitive("determinant", np.linalg.det),
    "choose": Primitive("choose", _choose, 2),
}

ALIASES = {
    "sigmoid": "expit",
    "logsigmoid": "log_expit",
    "lgamma": "gammaln",
    "pow": "power",
    "fabs": "abs",
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}

OPERATORS = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "//": "floor_divide",
    "%": "mod",
    "**": "power",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "==": "equal",
    "!=": "not_equal",
    "and": "logical_and",
    "or": "logical_or",
}
