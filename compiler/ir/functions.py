"""Functions of the IR's arrays. Each means what it does in NumPy or SciPy, and reductions take the last axis."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np

from sccnf.compiler.ir.arrays import Array, Const, Op, Operand, Read, apply, is_condition, lift, zeros

_FEW_CANDIDATES = 3  # up to here, testing each is faster than looking one up

exp, expm1, log, log1p, sqrt = (partial(apply, name) for name in ("exp", "expm1", "log", "log1p", "sqrt"))
floor, ceil, sign, cos, tanh = (partial(apply, name) for name in ("floor", "ceil", "sign", "cos", "tanh"))
expit, log_expit, logaddexp = (partial(apply, name) for name in ("expit", "log_expit", "logaddexp"))
gammaln, log_ndtr, ndtri, i0e = (partial(apply, name) for name in ("gammaln", "log_ndtr", "ndtri", "i0e"))
maximum, minimum, where, hypot = (partial(apply, name) for name in ("maximum", "minimum", "where", "hypot"))
#: The same value, which derivatives treat as a constant.
stop_gradient = partial(apply, "stop_gradient")
#: A product that is 0 if either factor is, even if the other is infinite or NaN. The chain rule needs it.
times = partial(apply, "times")


def square(x: Array) -> Array:
    return x * x


def isnan(x: Array) -> Array:
    return apply("not_equal", x, x)


def isfinite(x: Array) -> Array:
    return abs(x) < math.inf


def finite_or(x: Array, otherwise: Operand) -> Array:
    return where(isfinite(x), x, otherwise)


def clip(x: Array, low: Operand, high: Operand) -> Array:
    return minimum(maximum(x, low), high)


def power(base: Array, exponent: Array) -> Array:
    """A fixed exponent or base has a formula that is many times cheaper than the general one."""
    fixed_base, fixed = (x.only_value if isinstance(x, Const) else None for x in (base, exponent))
    shape = np.broadcast_shapes(base.shape, exponent.shape)
    if fixed in (1, 2, 3, 4, -1, -2):
        product = reduce(Array.__mul__, [base] * int(abs(fixed)))
        return (product if fixed > 0 else 1 / product).broadcast_to(shape)
    if fixed == 0.5:
        return sqrt(base).broadcast_to(shape)
    if fixed_base is not None and 1 < fixed_base < math.inf and not isinstance(exponent, Const):
        return exp(exponent * math.log(fixed_base)).broadcast_to(shape)
    return apply("power", base, exponent)


def concatenate(parts: Sequence[Array], axis: int = -1) -> Array:
    """The other axes broadcast."""
    axis = axis - parts[0].ndim if axis >= 0 else axis
    others = np.broadcast_shapes(*(_with_length(x, axis, 1) for x in parts))
    shapes = [_with_length(Const(np.empty(others)), axis, x.shape[axis]) for x in parts]
    filled = [(x, shape) for x, shape in zip(parts, shapes, strict=True) if math.prod(shape)]
    if len(filled) == 1:
        return filled[0][0].broadcast_to(filled[0][1])
    values = [np.broadcast_to(x.value, shape) for x, shape in filled if isinstance(x, Const)]
    if values and len(values) == len(filled):
        return Const(np.concatenate(values, axis))
    lengths = [x.shape[axis] for x in parts]
    joined = zeros(_with_length(Const(np.empty(others)), axis, sum(lengths)))
    for part, cells in zip(parts, np.split(joined.cells, np.cumsum(lengths[:-1]), axis), strict=True):
        Read(joined.buffer, cells).add(part)
    return joined


def _with_length(x: Array, axis: int, length: int) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[axis] = length
    return tuple(shape)


def stack(parts: Sequence[Operand], axis: int = 0) -> Array:
    """The parts broadcast."""
    arrays = [lift(part) for part in parts]
    joined = zeros((len(arrays), *np.broadcast_shapes(*(x.shape for x in arrays))))
    for k, part in enumerate(arrays):
        joined[k].add(part)
    return joined.moveaxis(0, axis)


def total(parts: Sequence[Array]) -> Array:
    """The sum of all elements of all parts."""
    result = zeros(())
    for part in parts:
        result.add(part)
    return result


def fold(function: Callable[[Array, Array], Array], x: Array) -> Array:
    """Combine the last axis by an associative function, half against half."""
    left_over = []
    while x.shape[-1] > 2:
        half, is_odd = divmod(x.shape[-1], 2)
        if is_odd:
            left_over.append(x[..., -1])
        x = function(x[..., :half], x[..., half : 2 * half])
    result = x[..., 0]
    for other in [*(x[..., k] for k in range(1, x.shape[-1])), *left_over]:
        result = function(result.stored(), other)  # stored, so that every length has the same formulas
    return result


def scan(function: Callable[[Array, Array], Array], x: Array) -> Array:
    """The running results of a function along the last axis."""
    running = zeros(x.shape)
    running[..., :1].add(x[..., :1])
    running[..., 1:].add(function(running[..., :-1], x[..., 1:]))
    return running


def cumsum(x: Array) -> Array:
    return scan(Array.__add__, x)


def amax(x: Array) -> Array:
    return fold(maximum, x)


def any_of(conditions: Array, axis: int | tuple[int, ...] = -1) -> Array:
    if axis in (-1, (-1,)) and 0 < conditions.shape[-1] <= _FEW_CANDIDATES and is_condition(conditions):
        return reduce(Array.__or__, [_element(conditions, k, conditions.shape) for k in range(conditions.shape[-1])])
    return conditions.sum(axis) > 0


def _element(x: Array, k: int, shape: tuple[int, ...]) -> Array:
    """``x[..., k]`` after broadcasting. A condition stays a formula, and so needs no loop of its own."""
    if isinstance(x, Op) and is_condition(x):
        return apply(x.name, *(_element(operand, k, shape) for operand in x.operands))
    return x.broadcast_to(shape)[..., k]


def all_of(conditions: Array, axis: int | tuple[int, ...] = -1) -> Array:
    return (~conditions).sum(axis).equals(0)


def argmax(x: Array) -> Array:
    """The first place of the largest value; infinite if there is a NaN."""
    return fold(minimum, where(x.equals(amax(x)[..., None]), np.arange(x.shape[-1]), math.inf))


def logsumexp(x: Array) -> Array:
    if x.shape[-1] <= 2:
        return fold(logaddexp, x)
    x = x.stored()
    top = finite_or(stop_gradient(amax(x)), 0).stored()
    return log(exp(x - top[..., None]).sum()) + top


def log_softmax(x: Array) -> Array:
    return x.stored() - logsumexp(x)[..., None]


def choose(candidates: Array, index: Array) -> Array:
    """``candidates[..., index]`` for an index that is computed, and NaN where that is out of range."""
    count = candidates.shape[-1]
    if count <= _FEW_CANDIDATES:
        chosen: Array = lift(math.nan)
        for k in range(count):
            chosen = where(index.equals(k), candidates[..., k], chosen)
        return chosen
    exists = (index >= 0) & (index < count) & index.equals(floor(index))
    return where(exists, at_offset(candidates.as_read(), where(exists, index, 0)), math.nan)


def at_offset(candidates: Read, index: Array) -> Read:
    """The cells ``candidates[..., index]``, for an index that is known to be in range."""
    if (np.diff(candidates.cells) != 1).any():
        candidates = candidates.in_buffer()
    return Read(candidates.buffer, candidates.cells[..., 0], index.stored(), candidates.shape[-1])
