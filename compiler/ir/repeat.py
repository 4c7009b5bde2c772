"""Loops that end at different times for different points, such as solvers and rejection samplers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sccnf.compiler.frontend.program import Shape
from sccnf.compiler.ir.arrays import Array, Operand, Read, lift, zeros

#: From the state and the fixed arrays of one item, to its next state.
Update = Callable[[Sequence[Array], Sequence[Array]], Sequence[Operand]]


@dataclass(eq=False)
class Repeat:
    """For each item, apply ``update`` to the state for as long as its first array is not 0.

    Every array has the items along its first axis. Derivatives pass through the last ``smooth`` arrays of the
    state; the others only steer the loop. If it ``may_unroll``, a round's arrays are small and their sizes do not
    follow the data's, so that a back end gains by writing out every element.
    """

    state: list[Read]
    fixed: list[Read]
    update: Update
    smooth: int
    results: list[Read]
    may_unroll: bool

    def reads(self) -> list[Read]:
        return [*self.state, *self.fixed]

    def targets(self) -> list[Read]:
        return self.results


def repeat(
    update: Update,
    state: Sequence[Operand],
    fixed: Sequence[Operand] = (),
    smooth: int = 0,
    items: Shape = (),
    may_unroll: bool = False,
) -> list[Array]:
    """The final state of a ``Repeat``. All arrays start with axes that broadcast to ``items``, or are numbers.

    ``update`` may use only its arguments and constants, and must bring every item to an end, even from NaN.
    """
    count = int(np.prod(items))

    def by_item(operand: Operand) -> Read:
        x = lift(operand).as_read()
        own = x.shape[len(items) :]
        return x.rearranged(lambda cells: np.broadcast_to(cells, items + own).reshape(count, *own))

    initial = [by_item(x) for x in state]
    step = Repeat(initial, [by_item(x) for x in fixed], update, smooth, [zeros(x.shape) for x in initial], may_unroll)
    if count:
        for result in step.results:
            result.buffer.writers.append(step)
    return [result.reshape(*items, *result.shape[1:]) for result in step.results]
