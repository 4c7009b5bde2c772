"""Checking that every element is defined exactly once, and before it is read."""

from collections.abc import Iterable, Sequence

import numpy as np

from sccnf.compiler.errors import CompileError
from sccnf.compiler.frontend.indexing import out_of_range
from sccnf.compiler.frontend.program import Body, Elements, Expr, Ints, Statement, Variable, reads
from sccnf.compiler.frontend.scope import Emitted

_NEVER = np.iinfo(np.int64).max


def finish_body(emitted: Emitted, results: Iterable[Expr] = ()) -> Body:
    """The emitted statements as a body. The ``results`` are read after all of them."""
    moments = _moments(emitted.clocks)
    defined_at: dict[Variable, Ints] = {}
    for statement, moment in zip(emitted.statements, moments, strict=True):
        _define(statement, moment, defined_at)
    for variable, times in defined_at.items():
        if (gaps := np.flatnonzero(times == _NEVER)).size:
            hint = "indices start at 0: loop over `range(N)`" if gaps[0] == 0 else "an array cannot have gaps"
            if gaps[0] == 0 and len(times) - len(gaps) == len(times) // variable.shape[0]:
                hint = f"only `input` declares a shape: for a whole array write `{variable.name}` without an index"
            raise CompileError(f"`{variable.element(gaps[0])}` is never defined", variable.span, hint)
    for statement, moment in zip(emitted.statements, moments, strict=True):
        for read in reads(*statement.operands()):
            _check_read(read, moment, defined_at)
    for read in reads(*results):
        _check_read(read, np.array([_NEVER]), defined_at)
    return Body(tuple(emitted.statements), tuple(moments))


def per_pass(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """One value for each pass, shaped to broadcast against an array with a pass axis."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _moments(clocks: Sequence[Ints]) -> list[Ints]:
    if not clocks:
        return []
    width = max(clock.shape[1] for clock in clocks)
    keys = np.concatenate([np.pad(clock, ((0, 0), (0, width - clock.shape[1]))) for clock in clocks])
    ranks = np.empty(len(keys), np.int64)
    ranks[np.lexsort(keys.T[::-1])] = np.arange(len(keys))
    return np.split(ranks, np.cumsum([len(clock) for clock in clocks[:-1]], dtype=np.int64))


def _define(statement: Statement, moment: Ints, defined_at: dict[Variable, Ints]) -> None:
    target = statement.target
    if target.variable not in defined_at:
        defined_at[target.variable] = np.full(target.variable.size, _NEVER)
    times, positions = defined_at[target.variable], target.positions()
    ordered = np.sort(positions, axis=None)
    repeated = np.concatenate([ordered[1:][ordered[1:] == ordered[:-1]], ordered[times[ordered] != _NEVER]])
    if repeated.size:
        raise CompileError(
            f"`{target.variable.element(repeated[0])}` is defined more than once",
            target.span,
            "each element is set once; in a loop, index the target by every loop counter",
        )
    times[positions] = per_pass(moment, positions)


def _check_read(read: Elements, moment: Ints, defined_at: dict[Variable, Ints]) -> None:
    variable = read.variable
    if len(read.coordinates) != 1 + len(variable.shape):
        raise CompileError(
            f"`{variable.name}` is read before the shape of its elements is known",
            read.span,
            "define its first element before the loop",
        )
    for coordinate, length in zip(read.coordinates[1:], variable.shape, strict=True):
        if coordinate.max() >= length:
            raise out_of_range(variable.name, int(coordinate.max()), length, read.span)
    positions = read.positions()
    times = defined_at[variable][positions].reshape(len(positions), -1)
    if (times.max(axis=1) >= moment).any():
        too_early = np.flatnonzero(times.max(axis=1) >= moment)[0]
        row = too_early % len(times)
        position = positions[row].ravel()[np.argmax(times[row] >= moment[too_early % len(moment)])]
        raise CompileError(
            f"`{variable.element(position)}` is read before it is defined",
            read.span,
            "a statement can read only what earlier statements and earlier passes have set",
        )
