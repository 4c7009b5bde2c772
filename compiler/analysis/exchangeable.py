"""Whether the factors of a site are one function of their own data and latents, so that their order is moot."""

from collections import defaultdict

import numpy as np

from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import (
    Apply,
    Assign,
    Body,
    Constant,
    Elements,
    Expr,
    Site,
    Statement,
    Take,
    Variable,
)


class Exchangeability:
    """Tells whether reordering a statement's rows of data leaves the posterior as it is.

    That is judged from the program's form, so it may miss a symmetry but never invents one.
    """

    def __init__(self, body: Body) -> None:
        self._writers: dict[Variable, list[Statement]] = defaultdict(list)
        self._known: dict[Statement, bool] = {}
        for statement in body.statements:  # in order, so that each finds what it reads already judged
            self._writers[statement.target.variable].append(statement)
        for statement in body.statements:
            axes = len(statement.target.shape) + 1 - (len(statement.event) if isinstance(statement, Site) else 0)
            rows = [axis for axis in range(axes) if statement.target.coordinates[0].shape[axis] > 1]
            if (
                isinstance(statement, Assign)
                and 0 in rows
                and len(statement.target.variable.shape) == len(statement.target.shape)
            ):
                rows = [0]  # a loop's local array is read whole, pass by pass
            self._known[statement] = all(self._alike(x, axis) for x in statement.operands() for axis in rows)

    def holds(self, site: Site) -> bool:
        return self._known[site]

    def _alike(self, expr: Expr, axis: int) -> bool:
        """Whether all entries along an axis, 0 being the passes, are computed in the same way."""
        if axis and expr.shape[axis - 1] == 1:
            return True
        match expr:
            case Constant():
                return _is_uniform(expr.value, axis)
            case Elements():
                writers = self._writers[expr.variable]
                return (
                    all(_is_uniform(coordinate, axis) for coordinate in expr.coordinates)
                    or all(isinstance(writer, Site) for writer in writers)
                    or (len(writers) == 1 and self._known.get(writers[0], False))
                )
            case Take() if axis == 0:
                return _is_uniform(expr.index, 0) and all(self._alike(x, 0) for x in expr.operands)
            case Take():
                source = expr.operands[0]
                every_axis = (self._alike(source, k) for k in range(1, len(source.shape) + 1))
                return _is_uniform(expr.index, axis) or (len(expr.operands) == 1 and all(every_axis))
        return self._applies_alike(expr, axis)

    def _applies_alike(self, expr: Apply, axis: int) -> bool:
        pattern = "ode" if expr.derivative else PRIMITIVES[expr.function].pattern
        if axis == 0 or pattern in ("elementwise", "reduce", "choose"):
            return all(self._alike(x, axis) for x in expr.operands)
        if pattern == "matmul" and axis >= len(expr.shape) - 1:
            return self._alike(expr.operands[axis == len(expr.shape)], axis)
        return False


def _is_uniform(array: np.ndarray, axis: int) -> bool:
    return bool((array == array.take([0], axis)).all())
