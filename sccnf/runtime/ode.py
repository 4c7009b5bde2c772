"""The solver behind a model's `ode`: Dormand-Prince 5(4) with a step size for each row.

The flow engine's solvers share their steps across a batch. Here the rows are unrelated draws, and one
that is stiff or explodes must change neither the values nor the cost of the others.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

# The relative error of a step, and the most steps besides one for each time.
_EFFORT = ContextVar("effort", default=(1e-6, 2000))
_ROUGH_EFFORT = (1e-4, 250)
_TINY_STEP, _FEWEST_STEPS = 1e-9, 100
_SLOWEST_PACE = 1 / 8  # of that which the budget needs, once a tenth of it is spent and steps have stopped growing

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

Slope = Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]


@contextmanager
def roughly() -> Iterator[None]:
    """Solve quickly, for work that only guides the search. Weights never come from here."""
    token = _EFFORT.set(_ROUGH_EFFORT)
    try:
        yield
    finally:
        _EFFORT.reset(token)


def solve_rows(
    slope: Slope, y: Tensor, times: Tensor, extras: Sequence[Tensor], jumps: Tensor, reads_time: bool
) -> tuple[Tensor, Tensor]:
    """Solve y' = slope(t, y, extras) from t = 0. Every tensor is shaped (elements, rows).

    A step lands just before each of the ``jumps``, and a tiny one crosses it. A slope that ``reads_time`` may
    also hold a smooth pulse, so its steps are kept short.

    Returns:
        The states, shaped (times, elements, rows), with NaN wherever a row did not arrive; and which rows
        ran out of steps, as opposed to having no finite solution.
    """
    wanted, end = len(times), times.detach().amax(0)
    tiny, longest, bound = (
        _TINY_STEP * end,
        end / (_FEWEST_STEPS if reads_time else 1),
        1e8 * (1 + y.detach().abs().amax(0)),
    )
    around = torch.cat([jumps - tiny / 4, jumps + tiny / 4]).nan_to_num(0).clamp(torch.zeros_like(end), end)
    times, order = torch.cat([times, around]).sort(0)
    count, state_size, total = len(times), *y.shape
    rows = torch.arange(total, device=y.device)
    upcoming, t = torch.zeros_like(rows), y.new_zeros(total)
    first, peak = slope(t, y, extras), y.detach().abs()
    step = times[-1].detach() / 100
    is_running = (times[0] >= 0) & times[-1].isfinite() & first.isfinite().all(0)
    places, states = [rows[:0]], [y[:, :0]]
    tolerance, budget = _EFFORT.get()
    gave_up = torch.zeros_like(is_running)
    for taken in range(budget + count):
        running = int(is_running.sum())
        if running == 0:
            break
        if running < 0.7 * len(rows):
            kept = is_running.nonzero()[:, 0]
            rows, upcoming, t, step, y, first, peak, times, is_running, *extras = (
                x[..., kept] for x in (rows, upcoming, t, step, y, first, peak, times, is_running, *extras)
            )
        goal = times.gather(0, upcoming.clamp(max=count - 1)[None])[0]
        lands = goal - t <= step * 1.01
        length = torch.where(lands, goal - t, step)
        stages = [first]
        for node, weights in zip(_NODES, _WEIGHTS, strict=True):
            ahead = torch.addcmul(y, _combine(weights, stages), length)
            stages.append(slope(t + node * length, ahead, extras))

        with torch.no_grad():
            size = torch.maximum(ahead.abs(), y.abs())
            scale = size + 1e-9 * torch.maximum(peak, size).amax(0) + 1e-300
            error = ((_combine(_ERROR, stages) * length).abs() / scale).amax(0).nan_to_num(math.inf) / tolerance
            # Relative error means nothing across a jump, or while the state first leaves zero.
            is_excused = (length <= tiny[rows]) & (lands | (peak == 0).all(0)) & ahead.isfinite().all(0)
            accepted = is_running & ((error <= 1) | is_excused)
            proposed = length * (0.9 * error**-0.2).clamp(0.1, 5)
            step = torch.where(accepted & lands, torch.maximum(proposed, step), proposed).minimum(longest[rows])
            peak = torch.where(accepted, torch.maximum(peak, size), peak)
        t = torch.where(accepted, torch.where(lands, goal, t + length), t)
        y, first = torch.where(accepted, ahead, y), torch.where(accepted, stages[-1], first)
        arrived = (accepted & lands).nonzero()[:, 0]
        places.append(order[upcoming[arrived], rows[arrived]] * total + rows[arrived])
        states.append(y[:, arrived])
        upcoming = upcoming + (accepted & lands)
        is_running = is_running & (upcoming < count)
        is_stuck = is_running & ~(step >= 1e-14 * goal)
        gave_up[rows[is_stuck & (peak.amax(0) < bound[rows])]], is_running = True, is_running & ~is_stuck
        if (spent := (taken - count) / budget) > 0.1:
            is_hopeless = is_running & (t < _SLOWEST_PACE * spent * times[-1]) & (step < 0.02 * t)
            gave_up[rows[is_hopeless]], is_running = True, is_running & ~is_hopeless

    path = y.new_full((state_size, count * total), math.nan).index_copy(1, torch.cat(places), torch.cat(states, 1))
    gave_up[rows[is_running]] = True
    return path.view(state_size, count, total)[:, :wanted].transpose(0, 1).contiguous(), gave_up


def _combine(weights: Sequence[float], stages: Sequence[Tensor]) -> Tensor:
    total = stages[0] * weights[0]
    for weight, stage in zip(weights[1:], stages[1:], strict=True):
        total = total.add(stage, alpha=weight) if weight else total
    return total
