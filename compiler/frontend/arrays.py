"""Building expressions: shapes are checked, constants folded and rearrangements merged on the way."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import Apply, Constant, Elements, Expr, Ints, Shape, Take


class ShapesDiffer(Exception):
    """A shape changes from one pass of a loop to the next, so the loop has to be unrolled."""


def constant(value: Any) -> Constant:
    """The same value in every pass."""
    return Constant(np.asarray(value, dtype=np.float64)[None])


def show(shape: Shape) -> str:
    """A shape in words, for error messages."""
    return f"shape [{', '.join(map(str, shape))}]" if shape else "a single number"


def whole_numbers(expr: Expr, span: Span, what: str) -> Ints:
    """The values, in each pass, of something that must be known before any data is seen."""
    if not isinstance(expr, Constant):
        raise CompileError(
            f"{what} must be known when the model is compiled",
            span,
            "use numbers, constants, sizes and loop counters here",
        )
    wrong = expr.value[~(np.abs(expr.value) < 2**53) | (expr.value != np.floor(expr.value))]
    if wrong.size:
        hint = "`//` divides and rounds down" if abs(wrong[0]) < 2**53 else "it is out of all range"
        raise CompileError(f"{what} must be a whole number, but is {wrong[0]:g}", span, hint)
    return expr.value.astype(np.int64)


def whole_number(expr: Expr, span: Span, what: str) -> Ints:
    """One whole number for each pass."""
    if expr.shape:
        raise CompileError(f"{what} must be a single number", span, f"this has {show(expr.shape)}")
    return whole_numbers(expr, span, what)


def same_in_every_pass(values: np.ndarray) -> Any:
    """The value that all passes of a loop share. If they differ, ``ShapesDiffer`` has the loop unrolled."""
    if (values != values[:1]).any():
        raise ShapesDiffer
    return values[0]


def numbering(shape: Shape, start: int = 0) -> Ints:
    """An array of this shape that counts up from ``start``, in row-major order."""
    return np.arange(start, start + math.prod(shape)).reshape(shape)


def pass_count(expr: Expr) -> int:
    """The length of the pass axis: 1 if all passes agree."""
    match expr:
        case Constant():
            return len(expr.value)
        case Elements():
            return len(expr.coordinates[0])
        case Take():
            return max(len(expr.index), *map(pass_count, expr.operands))
    return max(map(pass_count, expr.operands))


def take(operands: Sequence[Expr], index: Ints) -> Expr:
    """Pick from the operands' elements, laid end to end. ``index`` has a pass axis."""
    if index.size == 0:
        return Constant(np.zeros(index.shape))

    def picked(arrays: Sequence[np.ndarray]) -> np.ndarray:
        passes = max(map(len, arrays))
        rows = [np.broadcast_to(a.reshape(len(a), -1), (passes, a[0].size)) for a in arrays if a.size]
        joined = rows[0] if len(rows) == 1 else np.concatenate(rows, axis=1)
        return joined[np.arange(passes).reshape(-1, *[1] * (index.ndim - 1)), index]

    first = operands[0]
    if len(operands) == 1 and index.shape == (1, *first.shape) and (index == numbering(first.shape)).all():
        return first
    if len(values := [operand.value for operand in operands if isinstance(operand, Constant)]) == len(operands):
        return Constant(picked(values))
    if len(operands) == 1 and isinstance(first, Elements):
        return Elements(first.variable, tuple(picked([axis]) for axis in first.coordinates), first.span)
    return Take(tuple(operands), index)


def reshape(expr: Expr, shape: Shape) -> Expr:
    """The same elements in another shape, as ``numpy.reshape`` gives them."""
    return expr if shape == expr.shape else take([expr], numbering(shape)[None])


def move_axis(expr: Expr, source: int, destination: int) -> Expr:
    """The same elements with one axis moved, as ``numpy.moveaxis`` gives them."""
    return take([expr], np.moveaxis(numbering(expr.shape), source, destination)[None])


def with_axes(expr: Expr, count: int) -> Expr:
    """Add leading axes of length 1, as broadcasting does."""
    return reshape(expr, (1,) * (count - len(expr.shape)) + expr.shape)


def broadcast_to(expr: Expr, shape: Shape) -> Expr:
    """The elements repeated to fill ``shape``, as ``numpy.broadcast_to`` gives them."""
    return expr if shape == expr.shape else take([expr], np.broadcast_to(numbering(expr.shape), shape)[None])


def common_shape(shapes: Sequence[Shape], span: Span) -> Shape:
    """The shape that all the given ones broadcast to, or an error at ``span``."""
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise CompileError(
            f"{' and '.join(show(shape) for shape in dict.fromkeys(shapes) if shape)} do not broadcast",
            span,
            "counted from the last axis, lengths must be equal or 1",
        ) from None
    limits.check_size(shape, span)
    return shape


def stack(items: Sequence[Expr], span: Span) -> Expr:
    """The array ``[a, b, ...]``: items of one shape, along a new first axis."""
    if not items:
        return constant([])
    if odd := [item for item in items if item.shape != items[0].shape]:
        raise CompileError(
            f"this array mixes {show(items[0].shape)} with {show(odd[0].shape)}",
            span,
            "all items need the same shape; `concatenate([a, b])` joins arrays end to end",
        )
    shape = (len(items), *items[0].shape)
    limits.check_size(shape, span, max(map(pass_count, items)))
    return take(items, numbering(shape)[None])


def apply(function: str, operands: Sequence[Expr], shape: Shape, span: Span) -> Expr:
    """A primitive applied to operands, whose result has ``shape``. Constant operands are evaluated at once."""
    limits.check_size(shape, span, max(map(pass_count, operands)))
    values = [operand.value for operand in operands if isinstance(operand, Constant)]
    if len(values) < len(operands):
        return Apply(function, tuple(operands), shape) if math.prod(shape) else constant(np.zeros(shape))
    try:
        with np.errstate(all="ignore"):
            return Constant(np.asarray(PRIMITIVES[function].reference(*values), dtype=np.float64))
    except (ValueError, np.linalg.LinAlgError) as error:
        raise CompileError(f"`{function}` is not defined for this value", span, str(error).lower()) from None


def elementwise(function: str, operands: Sequence[Expr], span: Span) -> Expr:
    """A primitive applied element by element, with NumPy's broadcasting."""
    shape = common_shape([operand.shape for operand in operands], span)
    return apply(function, [with_axes(operand, len(shape)) for operand in operands], shape, span)


def along_axis(function: str, operand: Expr, axis: int | None, span: Span) -> Expr:
    """A primitive of the last axis applied along another one, or over all elements for ``None``."""
    pattern, shape = PRIMITIVES[function].pattern, operand.shape
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise CompileError(f"there is no axis {axis} in {show(shape)}", span, "axes count from 0")
    moved = reshape(operand, (math.prod(shape),)) if axis is None else move_axis(operand, axis, -1)
    if moved.shape[-1] == 0 and function not in ("sum", "prod", "cumsum", "cumprod"):
        raise CompileError(f"`{function}` of an empty array is not defined", span, "give it at least one value")
    if pattern == "reduce":
        return apply(function, [moved], moved.shape[:-1], span)
    result = apply(function, [moved], moved.shape, span)
    if axis is None:
        return result if pattern == "scan" else reshape(result, shape)
    return move_axis(result, -1, axis)


def matmul(left: Expr, right: Expr, span: Span) -> Expr:
    """The product ``left @ right``, with NumPy's rules for vectors and stacks of matrices."""
    if not left.shape or not right.shape:
        raise CompileError("`@` needs an array on each side", span, "use `*` to multiply by a number")
    rows = left if len(left.shape) > 1 else reshape(left, (1, *left.shape))
    columns = right if len(right.shape) > 1 else reshape(right, (*right.shape, 1))
    if rows.shape[-1] != columns.shape[-2]:
        raise CompileError(
            f"cannot multiply {show(left.shape)} by {show(right.shape)}",
            span,
            "the left side needs as many columns as the right side has rows",
        )
    batch = common_shape([rows.shape[:-2], columns.shape[:-2]], span)
    shape = (*batch, rows.shape[-2], columns.shape[-1])
    product = apply("matmul", [with_axes(rows, len(shape)), with_axes(columns, len(shape))], shape, span)
    return reshape(product, batch + left.shape[-2:-1] + (right.shape[-1:] if len(right.shape) > 1 else ()))
