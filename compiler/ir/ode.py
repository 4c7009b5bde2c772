"""The solver behind a model's `ode`: Dormand-Prince 5(4), with steps of its own for each draw.

Derivatives are those of the computed solution with the steps held fixed, which are its forward sensitivities.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir.arrays import Array, Operand, lift, zeros
from sccnf.compiler.ir.functions import amax, maximum, where
from sccnf.compiler.ir.matrices import Algebra
from sccnf.compiler.ir.repeat import repeat


@dataclass(frozen=True)
class Effort:
    """The relative error of a step, and the most steps besides one for each time."""

    tolerance: float = 1e-6
    steps: int = 2000


#: For work that only steers a search or trains a guide. Weights never come from it.
ROUGH = Effort(1e-4, 250)

_TINY_STEP = 1e-9  # of the whole time: the step that crosses a jump
_FEWEST_STEPS = 100  # if the slope reads the time, since it may then hold a smooth pulse
_SLOWEST_PACE = 1 / 8  # of that which the budget needs, once a tenth of it is spent and steps have stopped growing
_EXPLODED = 1e8  # times the starting state: such a solution has no finite value, rather than being too stiff

_NODES = (1 / 5, 3 / 10, 4 / 5, 8 / 9, 1, 1)
_WEIGHTS = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)

#: From a time, a state vector and the extra arguments of one solve, to the state's derivative.
Slope = Callable[[Array, Array, Sequence[Array]], Array]


@dataclass(frozen=True)
class Equation:
    """y' = slope(t, y, extras). ``jumps(y, extras)`` gives a vector of the times at which the slope may jump."""

    slope: Slope
    jumps: Callable[[Array, Sequence[Array]], Array]
    reads_time: bool


def solve(
    equation: Equation, start: Array, times: Array, extras: Sequence[Array], effort: Effort, algebra: Algebra
) -> tuple[Array, Array]:
    """Solve from t = 0. Every array is shaped (solves, elements).

    Returns:
        The states, shaped (solves, times, elements), with NaN wherever a solve did not arrive; and which solves
        ran out of steps, as opposed to having no finite solution.
    """
    solves, count = times.shape
    order = algebra.argsort(times).stored()
    goals = fn.choose(times[:, None], order).stored()
    end = fn.stop_gradient(goals[:, -1:])
    bound = _EXPLODED * (1 + amax(abs(fn.stop_gradient(start))))[:, None]

    # Each interval between two times is an item, which starts from what the one before it ended with.
    firsts = [end / 100, lift(-count), abs(fn.stop_gradient(start))[:, None], lift(0), start[:, None]]
    carried = [zeros((solves, count, *x.shape[2:])) for x in firsts]
    begins = fn.concatenate([lift(np.zeros((1, 1))), goals[:, :-1]])
    going = (begins < goals) & fn.isfinite(end) & fn.all_of(fn.isfinite(carried[-1]))

    def advance(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        return _step(equation, effort, state, fixed)

    state = [going, *carried[:-1], begins, carried[-1]]
    fixed = [goals, end, bound, start[:, None], *(x[:, None] for x in extras)]
    _, step, taken, peak, gave_up, t, y = repeat(
        advance, state, fixed, smooth=2, items=(solves, count), may_unroll=True
    )
    y = where(t.equals(goals)[..., None], y, math.nan).stored()
    for before, first, after in zip(carried, firsts, (step, taken, peak, gave_up, y), strict=True):
        before[:, :1].add(first)
        before[:, 1:].add(after[:, :-1])

    ranks = algebra.argsort(order)
    return fn.choose(y.moveaxis(1, -1)[:, None], ranks[..., None]), gave_up[:, -1]


def _step(equation: Equation, effort: Effort, state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
    """One attempt. A step lands just before each jump, and a tiny one crosses it."""
    _going, step, taken, peak, _gave_up, t, y = state
    final, end, bound, start, *extras = fixed
    tiny, goal = _TINY_STEP * end, final
    jumps = equation.jumps(start, extras)
    if jumps.size:
        marks = fn.concatenate([jumps - tiny / 4, jumps + tiny / 4])
        goal = fn.minimum(final, fn.fold(fn.minimum, where(marks > t, marks, math.inf))).stored()
    lands = goal - t <= step * 1.01
    length = where(lands, goal - t, step).stored()
    stages = [equation.slope(t, y, extras)]
    for node, weights in zip(_NODES, _WEIGHTS, strict=True):
        ahead = (y + _combined(weights, stages) * length).stored()
        stages.append(equation.slope(t + node * length, ahead, extras))

    size = maximum(abs(ahead), abs(y)).stored()
    highest = maximum(peak, size).stored()
    scale = size + (1e-9 * amax(highest) + 1e-300)
    error = fn.finite_or(amax(abs(_combined(_ERROR, stages) * length) / scale) * (1 / effort.tolerance), math.inf)
    error = fn.stop_gradient(error).stored()
    # Relative error means nothing across a jump, or while the state first leaves zero.
    is_excused = (length <= tiny) & (lands | amax(peak).equals(0)) & fn.isfinite(amax(size))
    accepted = ((error <= 1) | is_excused).stored()
    proposed = length * fn.clip(0.9 * fn.exp(-0.2 * fn.log(error)), 0.1, 5)
    longest = end / _FEWEST_STEPS if equation.reads_time else end
    step = fn.minimum(where(accepted & lands, maximum(proposed, step), proposed), longest).stored()
    t = where(accepted, where(lands, goal, t + length), t).stored()
    peak = where(accepted, highest, peak).stored()

    is_unfinished = (t < final) & fn.isfinite(amax(abs(stages[0])))
    is_stuck = ~(step >= 1e-14 * goal)
    spent = taken * (1 / effort.steps)
    is_hopeless = (spent >= 1) | ((spent > 0.1) & (t < _SLOWEST_PACE * spent * end) & (step < 0.02 * t))
    going = is_unfinished & ~is_stuck & ~is_hopeless
    gave_up = is_unfinished & where(is_stuck, amax(peak) < bound, is_hopeless)
    return [going, step, taken + 1, peak, gave_up, t, where(accepted, ahead, y)]


def _combined(weights: Sequence[float], stages: Sequence[Array]) -> Array:
    return sum((weight * stage for weight, stage in zip(weights, stages, strict=True) if weight), lift(0))
