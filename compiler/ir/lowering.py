"""From a checked program's statements to the IR's arrays.

Every array here has two leading axes: the combinations of discrete states that are being summed over, and then
the passes of its loops. Either has length 1 where the value does not vary along it.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.frontend.program import (
    Apply,
    Body,
    Constant,
    Derivative,
    Elements,
    Expr,
    Site,
    Take,
    Variable,
    reads,
)
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import ode
from sccnf.compiler.ir.arrays import Array, Const, Read, apply, lift, zeros
from sccnf.compiler.ir.matrices import Algebra, Loops


@dataclass(frozen=True)
class Numerics:
    """How matrices and differential equations are to be computed."""

    algebra: Algebra = Loops()  # noqa: RUF009
    effort: ode.Effort = ode.Effort()  # noqa: RUF009


class Evaluation:
    """One reading of a body. Simulation, the density and all others differ only in the values of the sites.

    Args:
        realise: Gives a site's value, shaped (1 or combinations, *site.shape). It may ask for any ``value``.
        enumerated: The variables that vary with the ``combinations``.
        labels: The group of each row, if that is read with the data.

    Attributes:
        unsolved: For each `ode`, whether its solver ran out of steps.
    """

    def __init__(
        self,
        body: Body,
        realise: Callable[[Site, "Evaluation"], Array],
        numerics: Numerics,
        enumerated: Collection[Variable] = (),
        combinations: int = 1,
        labels: Array | None = None,
    ) -> None:
        self.numerics = numerics
        self.unsolved: list[Array] = []
        self._values: dict[Expr, Array] = {}
        # A variable is flat. It needs a buffer if it has several statements or is read before its one is reached.
        self._variables: dict[Variable, Array] = {}
        self._buffers: dict[Variable, Read] = {}
        self._lead = dict.fromkeys(enumerated, combinations)
        writers = Counter(statement.target.variable for statement in body.statements)
        for statement in body.statements:
            if isinstance(statement, Site):
                value = realise(statement, self)
            elif labels is not None and statement.by_label is not None:
                candidates, rows = statement.by_label.operands
                assert isinstance(rows, Constant)
                value = fn.choose(self.value(candidates), labels[rows.value[None].astype(np.int64)])
            else:
                value = self.value(statement.value)
            variable, positions = statement.target.variable, statement.target.positions()
            if writers[variable] > 1 or variable in self._buffers:
                self._buffer(variable)[:, positions].add(value)
            else:
                flat = value.broadcast_to((len(value), *positions.shape)).stored().reshape(len(value), -1)
                self._variables[variable] = flat[:, np.argsort(positions, None)]

    def value(self, expr: Expr) -> Array:
        if expr not in self._values:
            self._values[expr] = self._lower(expr)
        return self._values[expr]

    def stored_value(self, expr: Expr) -> Array:
        """For a value that many formulas read, such as a distribution's parameter."""
        return self.value(expr).stored()

    def _buffer(self, variable: Variable) -> Read:
        if variable not in self._buffers:
            self._buffers[variable] = zeros((self._lead.get(variable, 1), variable.size), variable.name)
        return self._buffers[variable]

    def _lower(self, expr: Expr) -> Array:
        match expr:
            case Constant():
                return Const(expr.value[None])
            case Elements():
                variable = expr.variable
                flat = self._variables[variable] if variable in self._variables else self._buffer(variable)
                return flat[:, expr.positions()]
            case Take():
                operands = [self.value(operand) for operand in expr.operands]
                joined = fn.concatenate([x.reshape(*x.shape[:2], math.prod(x.shape[2:])) for x in operands])
                return joined[:, np.arange(joined.shape[1]).reshape(-1, *[1] * len(expr.shape)), expr.index]
        operands = [self.value(operand) for operand in expr.operands]
        if expr.derivative is not None:
            return self._solve(expr, expr.derivative, operands)
        return call(expr.function, operands, self.numerics.algebra)

    def _solve(self, expr: Apply, derivative: Derivative, operands: Sequence[Array]) -> Array:
        lead, sites = np.broadcast_shapes(*(x.shape[:2] for x in operands)), derivative.body.sites

        def evaluate(t: Array, y: Array, extras: Sequence[Array]) -> Evaluation:
            given = dict(zip(sites, (t, y, *extras), strict=True))
            return Evaluation(derivative.body, lambda site, _: given[site].reshape(1, *site.shape), self.numerics)

        def slope(t: Array, y: Array, extras: Sequence[Array]) -> Array:
            return evaluate(t, y, extras).value(derivative.result).reshape(-1)

        def jumps(y: Array, extras: Sequence[Array]) -> Array:
            """The gap between the sides of a switch is linear in time, so two times show where it closes."""
            if not derivative.switches:
                return lift(np.zeros(0))
            gaps = []
            for t in (0, 1):
                inner = evaluate(lift(t), y, extras)
                gaps.append(
                    fn.concatenate([(inner.value(a) - inner.value(b)).reshape(-1) for a, b in derivative.switches])
                )
            return (gaps[0] / (gaps[0] - gaps[1])).stored()

        read = reads(derivative.result, *(x for statement in derivative.body.statements for x in statement.operands()))
        equation = ode.Equation(slope, jumps, reads_time=any(x.variable is sites[0].target.variable for x in read))
        start, times, *extras = (x.broadcast_to(lead + x.shape[2:]).reshape(math.prod(lead), -1) for x in operands)
        path, gave_up = ode.solve(equation, start, times, extras, self.numerics.effort, self.numerics.algebra)
        self.unsolved.append(gave_up)
        return path.reshape(*lead, *expr.shape)


def _variance(x: Array) -> Array:
    x = x.stored()
    return fn.square(x - (x.sum() / x.shape[-1])[..., None]).sum() / x.shape[-1]


_COMPOSED: dict[str, Callable[..., Array]] = {
    "power": fn.power,
    "square": fn.square,
    "choose": fn.choose,
    "sum": Array.sum,
    "mean": lambda x: x.sum() / x.shape[-1],
    "var": _variance,
    "std": lambda x: fn.sqrt(_variance(x)),
    "prod": lambda x: fn.fold(Array.__mul__, x),
    "max": fn.amax,
    "min": lambda x: fn.fold(fn.minimum, x),
    "logsumexp": fn.logsumexp,
    "log_softmax": fn.log_softmax,
    "softmax": lambda x: fn.exp(fn.log_softmax(x)),
}


def call(function: str, operands: Sequence[Array], algebra: Algebra) -> Array:
    """One of the language's primitives."""
    if function in _COMPOSED:
        return _COMPOSED[function](*operands)
    if function in ("cumsum", "cumprod"):
        return algebra.scan(Array.__add__ if function == "cumsum" else Array.__mul__, operands[0].stored())
    if function in ("matmul", "cholesky", "inv", "det", "expm", "sort"):
        return getattr(algebra, function)(*(x.stored() for x in operands))
    return apply(function, *operands)
