"""Running a tape on tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sccnf.compiler.analysis.tape import Call, Gather, Load, Realise, Split, record
from sccnf.compiler.frontend.program import Constant, Derivative, Elements, Expr, reads
from sccnf.elementary import exp
from sccnf.runtime.functions import KERNELS
from sccnf.runtime.ode import solve_rows


class Store:
    """What stays the same from run to run on one device: constants, indices and chosen kernels."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._kept: dict[object, Any] = {}

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._kept:
            self._kept[key] = make()
        return self._kept[key]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self.device)


@dataclass
class TensorMachine:
    """One run of a tape. ``unsolved`` marks the draws and data sets on which an ODE solver gave up."""

    store: Store
    realise: Callable[[Realise, Sequence[Tensor]], Tensor]
    unsolved: Tensor | None = None

    def load(self, step: Load) -> Tensor:
        return self.store.once(step, lambda: self.store.tensor(step.value)[..., None, None])

    def gather(self, step: Gather, inputs: Sequence[Tensor]) -> Tensor:
        joined = join(inputs)
        if step.index is not None:
            index = self.store.once(step, partial(self._selector, step.index))
            joined = joined[index] if isinstance(index, slice) else joined.index_select(0, index)
        return joined if len(step.shape) == 1 else joined.reshape(step.shape + joined.shape[1:])

    def split(self, step: Split, value: Tensor) -> Sequence[Tensor]:
        return value.split(list(step.sizes))

    def call(self, step: Call, inputs: Sequence[Tensor]) -> Tensor:
        if step.expr.derivative is not None:
            return self._ode(step, step.expr.derivative, inputs)
        return self.store.once(step.expr, partial(_kernel, step))(*inputs)

    def _selector(self, index: np.ndarray) -> slice | Tensor:
        flat = index.ravel()
        return slice(int(flat[0]), int(flat[-1]) + 1) if (np.diff(flat) == 1).all() else self.store.tensor(flat)

    def _ode(self, step: Call, derivative: Derivative, inputs: Sequence[Tensor]) -> Tensor:
        """Every pass, draw and data set is a row of its own."""
        sides = [side for switch in derivative.switches for side in switch]
        tape = self.store.once(
            derivative, lambda: record(derivative.body, lambda site: (), [derivative.result, *sides])
        )
        rows = (step.shape[0], *np.broadcast_shapes(*(x.shape[-2:] for x in inputs)))
        columns = [x.reshape(len(x), -1, *x.shape[-2:]).movedim(1, 0) for x in inputs]
        sites = derivative.body.sites
        start, times, *extras = (x.expand(-1, *rows).flatten(1) for x in columns)

        def run(t: Tensor, y: Tensor, extras: Sequence[Tensor]) -> dict[Expr, Tensor]:
            given = dict(zip(sites, (t, y, *extras), strict=True))
            return tape.run(TensorMachine(self.store, lambda step, _: given[step.site].reshape(*step.shape, 1, -1)))

        def slope(t: Tensor, y: Tensor, extras: Sequence[Tensor]) -> Tensor:
            return run(t, y, extras)[derivative.result].reshape(len(y), -1).expand_as(y)

        def gaps(t: float) -> Tensor:
            values = run(torch.full_like(start[0], t), start, extras)
            return join([start[:0, None], *(values[a] - values[b] for a, b in derivative.switches)])[:, 0]

        jumps = gaps(0) / (gaps(0) - gaps(1)) if sides else start[:0]
        reads_time = any(read.variable is sites[0].target.variable for read in _reads(derivative))
        path, gave_up = solve_rows(slope, start, times, extras, jumps, reads_time)
        gave_up = gave_up.view(rows).any(0)
        self.unsolved = gave_up if self.unsolved is None else self.unsolved | gave_up
        return path.view(-1, *rows).movedim(1, 0).reshape(*step.shape, *rows[1:])


def join(parts: Sequence[Tensor]) -> Tensor:
    """The parts' elements end to end, shaped (elements, draws, data sets)."""
    flat = [part.flatten(0, -3) if part.ndim > 2 else part[None] for part in parts]
    if len(flat) == 1:
        return flat[0]
    draws, sets = (max(part.shape[axis] for part in flat) for axis in (1, 2))
    return torch.cat([part.expand(-1, draws, sets) for part in flat])


def _reads(derivative: Derivative) -> list[Elements]:
    return reads(derivative.result, *(x for statement in derivative.body.statements for x in statement.operands()))


def _kernel(step: Call) -> Callable[..., Tensor]:
    """A power with a fixed exponent or base is many times cheaper than the general one."""
    if step.expr.function == "power":
        base, exponent = (
            x.value.item() if isinstance(x, Constant) and x.value.size == 1 else None for x in step.expr.operands
        )
        if exponent is not None:
            return lambda x, _: x**exponent
        if base is not None and 1 < base < math.inf:
            return lambda _, x: exp(x * math.log(base))
    return KERNELS[step.expr.function]
