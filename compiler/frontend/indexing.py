"""NumPy's indexing rules, for all passes of a loop at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler import limits
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend import arrays
from sccnf.compiler.frontend.program import Constant, Elements, Expr, Ints, Shape, Variable


@dataclass(frozen=True, slots=True)
class Axis:
    """One item of a subscript.

    Attributes:
        values: The chosen coordinates, with a pass axis; ``None`` for a new axis.
        is_slice: Slices each keep an axis of their own, whereas index arrays broadcast together.
        computed: For an index that depends on data or latents, its value; ``values`` then numbers it.
    """

    values: Ints | None
    span: Span
    is_slice: bool = False
    computed: Expr | None = None


def slice_values(start: Ints | None, stop: Ints | None, step: int, length: int, span: Span) -> Ints:
    """The coordinates in a slice, whose ends are not clipped: running past the end is an error, later."""
    if start is None:
        start = np.array([0 if step > 0 else length - 1])
    if stop is None:
        stop = np.array([length if step > 0 else -1])
    count = int(arrays.same_in_every_pass(np.maximum(0, -((start - stop) // step))))
    limits.check_size((count,), span, len(start))
    return start[:, None] + step * np.arange(count)


def coordinates(axes: Sequence[Axis], shape: Shape, span: Span) -> tuple[list[Ints], Shape]:
    """The coordinates along each axis of ``shape``, ready to broadcast, and the shape that they select."""
    used = sum(axis.values is not None for axis in axes)
    axes = [*axes, *(Axis(np.arange(length)[None], span, is_slice=True) for length in shape[used:])]
    fancy = {k: axis.values for k, axis in enumerate(axes) if axis.values is not None and not axis.is_slice}
    joint = arrays.common_shape([values.shape[1:] for values in fancy.values()], span)
    joint_at = min(fancy) if fancy and max(fancy) - min(fancy) < len(fancy) else 0
    lengths = [1 if axis.values is None else axis.values.shape[1] for k, axis in enumerate(axes) if k not in fancy]
    result = (*lengths[:joint_at], *joint, *lengths[joint_at:])
    limits.check_size(result, span, max((len(axis.values) for axis in axes if axis.values is not None), default=1))

    placed, kept = [], 0
    for k, axis in enumerate(axes):
        end = joint_at + len(joint) if k in fancy else kept + 1 + len(joint) * (kept >= joint_at)
        kept += k not in fancy
        if axis.values is not None:
            own = axis.values.shape[1:]
            layout = (len(axis.values), *[1] * (end - len(own)), *own, *[1] * (len(result) - end))
            placed.append(axis.values.reshape(layout))
    return placed, result


def select(base: Expr | Variable, passes: Ints, axes: Sequence[Axis], name: str, span: Span) -> Expr:
    """Index ``base``, reading its pass ``passes[p]`` in pass p."""
    real_axes = [axis for axis in axes if axis.values is not None]
    placed, shape = coordinates(axes, base.shape, span)
    computed = {k: axis.computed for k, axis in enumerate(real_axes) if axis.computed is not None}
    # A variable may still grow, so its bounds are checked once the whole program is known.
    for k, axis in enumerate(real_axes):
        if k not in computed and not isinstance(base, Variable) and placed[k].max(initial=-1) >= base.shape[k]:
            raise out_of_range(name, int(placed[k].max()), base.shape[k], axis.span)
    if not computed:
        return _pick(base, passes, placed, span)

    # Lay the candidates out along a last axis, and choose among them when the index is known.
    counts = tuple(base.shape[k] for k in computed)
    limits.check_size((*shape, math.prod(counts)), span, max(map(len, placed)))
    grids = dict(zip(computed, np.indices(counts).reshape(len(counts), *[1] * (len(shape) + 1), -1), strict=True))
    candidates = _pick(base, passes, [grids.get(k, axis[..., None]) for k, axis in enumerate(placed)], span)
    choice: Expr | None = None
    for k, index in computed.items():
        digit = arrays.take([index], placed[k])
        if len(computed) > 1:  # one index out of range must not spill into the next
            digit = _choose(arrays.with_axes(arrays.constant(range(base.shape[k])), len(shape) + 1), digit, span)
        if choice is not None:
            shifted = arrays.elementwise("multiply", [choice, arrays.constant(base.shape[k])], span)
            digit = arrays.elementwise("add", [shifted, digit], span)
        choice = digit
    assert choice is not None
    return _choose(candidates, choice, span)


def out_of_range(name: str, index: int, length: int, span: Span) -> CompileError:
    hint = f"indices start at 0, so the last of its {length} is {length - 1}" if length else "it is empty"
    return CompileError(f"index {index} is out of range for `{name}`", span, hint)


def _choose(candidates: Expr, index: Expr, span: Span) -> Expr:
    if not candidates.shape[-1]:
        raise CompileError("this array is empty", span, "there is nothing for the index to choose from")
    return arrays.apply("choose", [candidates, index], np.broadcast_shapes(candidates.shape[:-1], index.shape), span)


def _pick(base: Expr | Variable, passes: Ints, placed: Sequence[Ints], span: Span) -> Expr:
    passes = passes.reshape(-1, *[1] * (placed[0].ndim - 1 if placed else 0))
    where = tuple(np.broadcast_arrays(passes, *placed))
    if where[0].size == 0:
        return Constant(np.zeros(where[0].shape))
    match base:
        case Variable():
            return Elements(base, where, span)
        case Constant():
            return Constant(base.value[where])
        case Elements():
            return Elements(base.variable, tuple(axis[where] for axis in base.coordinates), span)
    return arrays.take([base], np.ravel_multi_index(where[1:], base.shape))
