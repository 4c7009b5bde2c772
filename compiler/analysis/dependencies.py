"""Running a tape on sets: each element's value is the set of random elements that it reads."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sccnf.compiler import limits
from sccnf.compiler.analysis.tape import Call, Gather, Instruction, Passes, Realise, Tape
from sccnf.compiler.errors import CompileError, Span
from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import Constant, Expr

# An array of frozensets. An axis may have length 1 where its true length is more, as in broadcasting.
Sets = NDArray[Any]
EMPTY: frozenset[int] = frozenset()


def nothing(axes: int) -> Sets:
    """An array of the empty set that broadcasts against any other with this many axes."""
    return np.full((1,) * axes, EMPTY)


def as_sets(sets: Sequence[frozenset[int]]) -> Sets:
    """A vector whose elements are the given sets."""
    return np.fromiter(sets, dtype=object, count=len(sets))


def _join(a: frozenset[int], b: frozenset[int]) -> frozenset[int]:
    return a if a is b or not b else b if not a else a | b


_joined = np.frompyfunc(_join, 2, 1)


def union(a: Sets, b: Sets) -> Sets:
    """The elementwise union of two arrays of sets, which broadcast."""
    for lone, other in ((a, b), (b, a)):
        if lone.size == 1 and not lone.item():
            return other
    return np.asarray(_joined(a, b))


def union_after(sets: Sets, kept: int) -> Sets:
    """Join over all axes but the first ``kept``."""
    rows = sets.reshape(int(np.prod(sets.shape[:kept])), -1)
    joined = rows if rows.shape[1] == 1 else as_sets([EMPTY.union(*row) for row in rows.tolist()])
    return joined.reshape(sets.shape[:kept])


class SetMachine:
    """Runs a tape with sets in place of numbers. ``realise`` gives the sets of a site's own elements."""

    def __init__(self, realise: Callable[[Realise, Sequence[Sets]], Sets], span: Span) -> None:
        self._realise, self._span, self._stored = realise, span, 0

    def run(self, tape: Tape) -> dict[Expr, Sets]:
        """The sets of the tape's outputs."""
        results: dict[int, Sets] = {}
        for number, step, spent in tape.steps:
            results[number] = self._step(step, [results[source] for source in step.inputs])
            for source in spent:
                del results[source]
        return {expr: results[number] for expr, number in tape.outputs.items()}

    def _step(self, step: Instruction, inputs: Sequence[Sets]) -> Sets:
        match step:
            case Call():
                return self._call(step, inputs)
            case Gather():
                return self._gather(step, inputs)
            case Realise():
                return self._realise(step, inputs)
            case Passes():
                return inputs[0] if len(inputs[0]) == 1 else inputs[0][step.passes]
        return nothing(len(step.shape))

    def _gather(self, step: Gather, inputs: Sequence[Sets]) -> Sets:
        if all(sets.size == 1 and sets.item() is inputs[0].item() for sets in inputs):
            return inputs[0].reshape((1,) * len(step.shape))
        flat = [np.broadcast_to(x, shape).ravel() for x, shape in zip(inputs, step.input_shapes, strict=True)]
        joined = flat[0] if len(flat) == 1 else np.concatenate(flat)
        return joined.reshape(step.shape) if step.index is None else joined[step.index]

    def _call(self, step: Call, inputs: Sequence[Sets]) -> Sets:
        axes, first = len(step.shape), inputs[0]
        if all(sets.size == 1 and not sets.item() for sets in inputs):
            return nothing(axes)
        match "ode" if step.expr.derivative else PRIMITIVES[step.expr.function].pattern:
            case "elementwise":
                sets = self._union(*inputs)
                if step.expr.function == "multiply":  # a product with a constant 0 reads nothing
                    for factor in _constants(step):
                        if factor is not None and not factor.all():
                            sets = np.where(factor == 0, nothing(0), sets)
                return sets
            case "reduce" | "determinant":
                return union_after(first, axes)
            case "mix":
                return union_after(first, axes - 1)[..., None]
            case "matrix":
                return union_after(first, axes - 2)[..., None, None]
            case "scan":
                return self._running_union(np.broadcast_to(first, (*first.shape[:-1], step.shape[-1])))
            case "choose":
                return self._union(union_after(first, axes), inputs[1])
            case "cholesky":
                lower = np.tri(step.shape[-1], dtype=bool)
                rows = self._running_union(np.where(lower, first, nothing(0)))
                return np.where(lower, self._union(rows, self._running_union(rows[..., -1])[..., None, :]), nothing(0))
            case "matmul":
                left, right = _constants(step)
                if left is not None:
                    return self._through_constant(left, inputs[1])
                flipped = inputs[0].swapaxes(-1, -2)
                if right is not None:
                    return self._through_constant(right.swapaxes(-1, -2), flipped).swapaxes(-1, -2)
                return self._union(_by_column(flipped).swapaxes(-1, -2), _by_column(inputs[1]))
        return self._union(*(union_after(sets, 1) for sets in inputs)).reshape(-1, *[1] * (axes - 1))

    def _spend(self, count: int) -> None:
        self._stored += count
        if self._stored > limits.DEPENDENCIES:
            raise CompileError(
                f"the model has more than {limits.DEPENDENCIES:,} dependencies between elements",
                self._span,
                "each step of a running sum or a deterministic recursion depends on all the steps before it",
            )

    def _union(self, *inputs: Sets) -> Sets:
        widths = [width for sets in inputs if (width := max(map(len, sets.flat)))]
        if len(widths) > 1:
            self._spend(np.broadcast(*inputs).size * max(widths))
        return reduce(union, inputs)

    def _running_union(self, sets: Sets) -> Sets:
        self._spend(sum(map(len, union_after(sets, sets.ndim - 1).flat)) * sets.shape[-1] // 2)
        return _joined.accumulate(sets, axis=-1)

    def _through_constant(self, matrix: NDArray[np.float64], columns: Sets) -> Sets:
        """``matrix @ columns``, where a zero in the matrix is no dependency."""
        if matrix.all():
            return _by_column(columns)
        batch = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2])
        used = np.broadcast_to(matrix != 0, batch + matrix.shape[-2:])
        columns = np.broadcast_to(columns, (*batch, matrix.shape[-1], columns.shape[-1]))
        result = np.full((*batch, matrix.shape[-2], columns.shape[-1]), EMPTY)
        for where in np.ndindex(batch):
            patterns, which = np.unique(used[where], axis=0, return_inverse=True)
            rows = [
                _by_column(columns[where][pattern])[0] if pattern.any() else result[where][0] for pattern in patterns
            ]
            self._spend(sum(len(sets) for row in rows for sets in row))
            result[where] = np.stack(rows)[which.ravel()]
        return result


def _constants(step: Call) -> list[NDArray[np.float64] | None]:
    """The operands' values where they are constant, and known for the passes that this step runs."""
    return [
        x.value if isinstance(x, Constant) and len(x.value) in (1, step.shape[0]) else None for x in step.expr.operands
    ]


def _by_column(sets: Sets) -> Sets:
    return union_after(sets.swapaxes(-1, -2), sets.ndim - 1)[..., None, :]
