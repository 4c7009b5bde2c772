"""Whether a program at small sizes is the start of the same program at larger ones.

If so, the larger one has the same posterior once its further observations are blank. That holds for a plate or a
recursion over rows of data, and fails if a row reads the size, a later row, or a sum over all rows.
"""

import math
from collections.abc import Sequence

import numpy as np

from sccnf.compiler.frontend.primitives import PRIMITIVES
from sccnf.compiler.frontend.program import (
    Apply,
    Assign,
    Body,
    Constant,
    Elements,
    Expr,
    Program,
    Shape,
    Site,
    Statement,
    Take,
)


def is_prefix(short: Program, long: Program) -> bool:
    """Whether every array of ``short`` is the leading corner of that of ``long``, with the same latents and reports.

    This is judged from the programs' form, so it may miss such a pair but never invents one.
    """
    if any(short.variables[name].shape != long.variables[name].shape for name in short.results):
        return False
    return _Comparison().bodies(short.body, long.body)


def _fits(short: Shape, long: Shape) -> bool:
    """An axis of length 1 may stand for all places of a broadcast, so it must not grow."""
    return len(short) == len(long) and all(a == b or 1 < a < b for a, b in zip(short, long, strict=True))


def _corner(array: np.ndarray, shape: Shape) -> np.ndarray:
    return array[tuple(map(slice, shape))]


def _leads(short: np.ndarray, long: np.ndarray) -> bool:
    return _fits(short.shape, long.shape) and np.array_equal(short, _corner(long, short.shape), equal_nan=True)


class _Comparison:
    """Each method takes a part of the short program and the same part of the long one."""

    def __init__(self) -> None:
        self._known: dict[tuple[Expr, Expr], bool] = {}

    def bodies(self, short: Body, long: Body) -> bool:
        if len(short.statements) != len(long.statements):
            return False
        return all(map(self._statements, short.statements, long.statements))

    def _statements(self, short: Statement, long: Statement) -> bool:
        if not self._all([short.target, *short.operands()], [long.target, *long.operands()]):
            return False
        if isinstance(short, Assign) or isinstance(long, Assign):
            return type(short) is type(long)
        return _sites_match(short, long)

    def _all(self, short: Sequence[Expr], long: Sequence[Expr]) -> bool:
        if len(short) != len(long):
            return False
        for pair in zip(short, long, strict=True):
            if pair not in self._known:
                self._known[pair] = _fits(pair[0].shape, pair[1].shape) and self._expressions(*pair)
            if not self._known[pair]:
                return False
        return True

    def _expressions(self, short: Expr, long: Expr) -> bool:
        match short, long:
            case Constant(), Constant():
                return _leads(short.value, long.value)
            case Elements(), Elements():
                is_same = (short.variable.name, short.variable.span) == (long.variable.name, long.variable.span)
                return is_same and all(map(_leads, short.coordinates, long.coordinates))
            case Take(), Take():
                return self._all(short.operands, long.operands) and _leads(_index_within(short, long), long.index)
            case Apply(), Apply():
                is_same = short.function == long.function and self._all(short.operands, long.operands)
                return is_same and self._applications(short, long)
        return False

    def _applications(self, short: Apply, long: Apply) -> bool:
        """No axis may grow along which the function combines elements."""
        shapes, long_shapes = ([x.shape for x in call.operands] for call in (short, long))
        if short.derivative is not None and long.derivative is not None:
            first, second = short.derivative, long.derivative
            is_same = self.bodies(first.body, second.body) and self._all([first.result], [second.result])
            return is_same and shapes == long_shapes
        pattern = PRIMITIVES[short.function].pattern
        if pattern in ("reduce", "choose", "matmul"):
            return shapes[0][-1:] == long_shapes[0][-1:]
        return pattern in ("elementwise", "scan") or shapes == long_shapes


def _sites_match(short: Site, long: Site) -> bool:
    """Only data may have more factors, and no factor may grow."""
    if short.role != long.role or short.event != long.event or (not short.is_data and short.shape != long.shape):
        return False
    if short.distribution is None:
        return short.value is None
    batch = len(short.distribution.batch)
    return all(a.shape[batch:] == b.shape[batch:] for a, b in zip(short.operands(), long.operands(), strict=True))


def _index_within(short: Take, long: Take) -> np.ndarray:
    """The index of ``short``, as it points into the operands of ``long``."""
    places, start = [], 0
    for own, other in zip(short.operands, long.operands, strict=True):
        size = math.prod(other.shape)
        places.append(np.ravel(_corner(start + np.arange(size).reshape(other.shape), own.shape)))
        start += size
    return np.concatenate(places)[short.index]
