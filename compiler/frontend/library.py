"""The functions that a model can call, in terms of primitives and rearrangements.

An entry is a Python function whose first parameter is the call's span. Its other parameters are the ones
that users see. Those in ``SETTINGS`` arrive as whole numbers or tuples of them, the rest as expressions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend import arrays, convolution
from sccnf.compiler.frontend.primitives import ALIASES, PRIMITIVES
from sccnf.compiler.frontend.program import Constant, Expr, Ints, Shape

SETTINGS = frozenset(
    ["axis", "axes", "shape", "k", "n", "num", "shift", "reps", "repeats", "stride", "padding", "output_padding"]
)
Setting = int | tuple[int, ...]
Builder = Callable[..., Expr]


def _shape(shape: Setting, span: Span) -> Shape:
    shape = (shape,) if isinstance(shape, int) else shape
    if min(shape, default=0) < 0:
        raise CompileError("a length cannot be negative", span, f"this asks for {arrays.show(shape)}")
    limits.check_size(shape, span)
    return shape


def _number(expr: Expr, span: Span) -> float:
    if not isinstance(expr, Constant) or expr.shape or not np.isfinite(expr.value).all():
        raise CompileError("this needs finite numbers", span, "use numbers, constants, sizes and loop counters")
    return float(arrays.same_in_every_pass(expr.value))


def _rearranged(function: Callable[..., Ints], operands: Sequence[Expr]) -> Expr:
    """Run a NumPy rearrangement on the numbers of the elements. Where it fills in 0, so does the result."""
    starts = np.cumsum([1, *(math.prod(operand.shape) for operand in operands)])
    numbers = [arrays.numbering(x.shape, start) for x, start in zip(operands, starts[:-1], strict=True)]
    index = np.asarray(function(*numbers))[None]
    return arrays.take(operands, index - 1) if index.all() else arrays.take([arrays.constant(0), *operands], index)


def _grown(span: Span, x: Expr, factors: Setting) -> Expr:
    limits.check_size((math.prod(x.shape), math.prod(_shape(factors, span))), span)
    return x


def _arange(span: Span, start: Expr, stop: Expr | None = None, step: Expr | None = None) -> Expr:
    low, high = (0.0, _number(start, span)) if stop is None else (_number(start, span), _number(stop, span))
    by = 1.0 if step is None else _number(step, span)
    limits.check_size((math.ceil((high - low) / by),), span)
    return arrays.constant(np.arange(low, high, by))


def _linspace(span: Span, start: Expr, stop: Expr, num: int = 50) -> Expr:
    shares = arrays.constant(np.linspace(0, 1, _shape(num, span)[0]))
    width = arrays.elementwise("subtract", [stop, start], span)
    steps = arrays.elementwise("multiply", [arrays.reshape(shares, (num, *[1] * len(width.shape))), width], span)
    return arrays.elementwise("add", [start, steps], span)


def _diag(span: Span, x: Expr, k: int = 0) -> Expr:
    if len(x.shape) == 1:
        limits.check_size((x.shape[0] + abs(k),) * 2, span)
    return _rearranged(lambda numbers: np.diag(numbers, k), [x])


def _diff(span: Span, x: Expr, axis: int = -1) -> Expr:
    ends = [_rearranged(partial(np.delete, obj=end, axis=axis), [x]) for end in (0, -1)]
    return arrays.elementwise("subtract", ends, span)


def _length(span: Span, x: Expr) -> Expr:
    if not x.shape:
        raise CompileError("a single number has no length", span, "`len` needs an array")
    return arrays.constant(x.shape[0])


def _square_matrix(function: str) -> Builder:
    def build(span: Span, x: Expr) -> Expr:
        if len(x.shape) < 2 or x.shape[-1] != x.shape[-2]:
            raise CompileError(f"`{function}` needs a square matrix", span, f"this is {arrays.show(x.shape)}")
        return arrays.apply(function, [x], x.shape[:-2] if function == "det" else x.shape, span)

    return build


def _dot(span: Span, a: Expr, b: Expr) -> Expr:
    if len(b.shape) > 2:
        raise CompileError("`dot` takes vectors and matrices", span, "use `@` for stacks of matrices")
    return arrays.matmul(a, b, span) if a.shape and b.shape else arrays.elementwise("multiply", [a, b], span)


def _outer(span: Span, a: Expr, b: Expr) -> Expr:
    column, row = arrays.reshape(a, (math.prod(a.shape), 1)), arrays.reshape(b, (math.prod(b.shape),))
    return arrays.elementwise("multiply", [column, row], span)


def _norm(span: Span, x: Expr, axis: int | None = None) -> Expr:
    total = arrays.along_axis("sum", arrays.elementwise("square", [x], span), axis, span)
    return arrays.elementwise("sqrt", [total], span)


def _clip(span: Span, x: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    x = x if min is None else arrays.elementwise("maximum", [x, min], span)
    return x if max is None else arrays.elementwise("minimum", [x, max], span)


def _where(span: Span, condition: Expr, x: Expr, y: Expr) -> Expr:
    if not isinstance(condition, Constant):
        return arrays.elementwise("where", [condition, x, y], span)
    # A fixed choice is a rearrangement, and then the other side is no dependency.
    shape = arrays.common_shape([condition.shape, x.shape, y.shape], span)
    limits.check_size(shape, span, len(condition.value))
    chosen = condition.value.reshape(-1, *[1] * (len(shape) - len(condition.shape)), *condition.shape) != 0
    index = np.where(chosen, arrays.numbering(x.shape), arrays.numbering(y.shape, math.prod(x.shape)))
    return arrays.take([x, y], index)


def _primitive(name: str) -> Builder:
    primitive = PRIMITIVES[name]
    if primitive.pattern in ("reduce", "scan", "mix"):
        default = -1 if name == "sort" else None
        return lambda span, x, axis=default: arrays.along_axis(name, x, axis, span)
    if primitive.pattern != "elementwise":
        return _square_matrix(name)
    if primitive.arity == 1:
        return lambda span, x: arrays.elementwise(name, [x], span)
    return lambda span, x, y: arrays.elementwise(name, [x, y], span)


def _one(function: Callable[..., Any], x: Expr, *settings: Any) -> Expr:
    return _rearranged(lambda numbers: function(numbers, *settings), [x])


FUNCTIONS: dict[str, Builder] = {
    **{name: _primitive(name) for name in PRIMITIVES if name != "choose"},
    **{alias: _primitive(name) for alias, name in ALIASES.items()},
    "where": _where,
    "clip": _clip,
    "norm": _norm,
    "diff": _diff,
    "len": _length,
    # New arrays
    "array": lambda span, x: x,
    "zeros": lambda span, shape: arrays.constant(np.zeros(_shape(shape, span))),
    "ones": lambda span, shape: arrays.constant(np.ones(_shape(shape, span))),
    "full": lambda span, shape, fill_value: arrays.broadcast_to(fill_value, _shape(shape, span)),
    "zeros_like": lambda span, x: arrays.constant(np.zeros(x.shape)),
    "ones_like": lambda span, x: arrays.constant(np.ones(x.shape)),
    "eye": lambda span, n: arrays.constant(np.eye(_shape((n, n), span)[0])),
    "arange": _arange,
    "linspace": _linspace,
    # Rearrangements
    "reshape": lambda span, x, shape: _one(np.reshape, x, shape),
    "ravel": lambda span, x: _one(np.ravel, x),
    "transpose": lambda span, x, axes=None: _one(np.transpose, x, axes),
    "flip": lambda span, x, axis=None: _one(np.flip, x, axis),
    "roll": lambda span, x, shift, axis=None: _one(np.roll, x, shift, axis),
    "tile": lambda span, x, reps: _one(np.tile, _grown(span, x, reps), reps),
    "repeat": lambda span, x, repeats, axis=None: _one(np.repeat, _grown(span, x, int(np.max(repeats))), repeats, axis),
    "broadcast_to": lambda span, x, shape: arrays.broadcast_to(x, _shape(shape, span)),
    "tril": lambda span, x, k=0: _one(np.tril, _grown(span, x, x.shape if len(x.shape) == 1 else 1), k),
    "triu": lambda span, x, k=0: _one(np.triu, _grown(span, x, x.shape if len(x.shape) == 1 else 1), k),
    "diag": _diag,
    "concatenate": lambda span, parts, axis=0: _rearranged(lambda *x: np.concatenate(x, axis), parts),
    "stack": lambda span, parts, axis=0: _rearranged(lambda *x: np.stack(x, axis), parts),
    # Linear algebra
    "matmul": lambda span, a, b: arrays.matmul(a, b, span),
    "dot": _dot,
    "outer": _outer,
    "trace": lambda span, x: arrays.along_axis("sum", _one(np.diagonal, x), -1, span),
    "solve": lambda span, a, b: arrays.matmul(FUNCTIONS["inv"](span, a), b, span),
    "convolve": convolution.convolve,
    "conv1d": partial(convolution.correlate, 1),
    "conv2d": partial(convolution.correlate, 2),
    "conv_transpose1d": partial(convolution.correlate_transposed, 1),
    "conv_transpose2d": partial(convolution.correlate_transposed, 2),
}
