"""Integrating a velocity, with the change of log density if asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sccnf.cnf.velocity import Divergence, Velocity, rademacher_like, velocity_and_divergence
from sccnf.errors import SccnfError

ADAPTIVE_METHODS = ("dopri5", "bosh3", "dopri8", "adaptive_heun")
FIXED_METHODS = ("euler", "midpoint", "heun2", "rk4")


class SolverError(SccnfError):
    """An adaptive solve could not reach its end."""


@dataclass(frozen=True)
class Solver:
    """How to integrate.

    Attributes:
        method: One of ``ADAPTIVE_METHODS`` or ``FIXED_METHODS``.
        tolerance: Adaptive methods: the relative and absolute error allowed in one step of the worst row.
        steps: Fixed methods: equal steps between each two of the given times.
        adjoint: Differentiate by solving backwards, in constant memory, rather than through the steps.
        max_steps: Adaptive methods give up after this many steps between two of the given times.
    """

    method: str = "dopri5"
    tolerance: float = 1e-5
    steps: int = 1
    adjoint: bool = False
    max_steps: int = 2000

    def __post_init__(self) -> None:
        if self.method not in ADAPTIVE_METHODS + FIXED_METHODS:
            known = ", ".join(ADAPTIVE_METHODS + FIXED_METHODS)
            raise SccnfError(f"unknown solver `{self.method}`: use one of {known}")


@dataclass(frozen=True)
class Solution:
    """The end state, ``log_det`` = ∫ div v dt for each row (0 unless asked for), and the velocity's calls.

    The density at the start is the density at the end times ``exp(log_det)``.
    """

    z: Tensor
    log_det: Tensor
    evaluations: int


def integrate(
    velocity: Velocity,
    z: Tensor,
    times: Sequence[float],
    context: Sequence[Tensor] = (),
    *,
    solver: Solver,
    divergence: Divergence | None = None,
) -> Solution:
    """Carry ``z`` from the first of ``times`` to the last; they may rise or fall.

    An adaptive method starts afresh at each time and sees the velocity only strictly between two of them,
    so list every time at which the velocity jumps. For a fixed method the times are the grid.
    Hutchinson's probe is drawn once and held for the whole solve.
    """
    probe = rademacher_like(z) if divergence == "hutchinson" else None
    dynamics = _Dynamics(velocity, context, divergence is not None, probe)
    state = (z, z.new_zeros(len(z))) if divergence else (z,)
    if solver.method in FIXED_METHODS:
        step = [k / solver.steps for k in range(solver.steps)]
        grid = [start + share * (end - start) for start, end in pairwise(times) for share in step]
        state = _solve(dynamics, state, z.new_tensor([*grid, times[-1]]), solver, {})
    else:
        for interval in pairwise(times):
            state = _solve_adaptively(dynamics, state, z.new_tensor(interval), solver)
    return Solution(state[0], state[1] if divergence else z.new_zeros(len(z)), dynamics.evaluations)


State = tuple[Tensor, ...]


@dataclass
class _Dynamics:
    """The right-hand side that torchdiffeq sees."""

    velocity: Velocity
    context: Sequence[Tensor]
    tracks_density: bool
    probe: Tensor | None
    evaluations: int = 0

    def __call__(self, t: Tensor, state: State) -> State:
        self.evaluations += 1
        if self.tracks_density:
            return velocity_and_divergence(self.velocity, t, state[0], self.context, self.probe)
        return (self.velocity(t, state[0], self.context),)


def _solve_adaptively(dynamics: _Dynamics, state: State, ends: Tensor, solver: Solver) -> State:
    # `step_t` keeps steps from passing the end, but the guess of a first step still looks beyond it.
    low, high = ends.min(), ends.max()
    low, high = torch.nextafter(low, high), torch.nextafter(high, low)
    options = {"step_t": ends, "norm": _worst_row_norm, "max_num_steps": solver.max_steps}
    try:
        return _solve(dynamics, state, ends, solver, options, (low, high))
    except AssertionError as error:  # how torchdiffeq reports failure
        raise SolverError(f"the ODE solver gave up, as the flow is stiff or not finite: {error}") from error


def _solve(
    dynamics: _Dynamics,
    state: State,
    grid: Tensor,
    solver: Solver,
    options: dict[str, Any],
    inside: tuple[Tensor, Tensor] | None = None,
) -> State:
    import torchdiffeq  # loads scipy.integrate, which closed-form flows never need

    def derivative(t: Tensor, state: State) -> State:
        return dynamics(t if inside is None else t.clamp(*inside), state)

    settings = {"method": solver.method, "rtol": solver.tolerance, "atol": solver.tolerance}
    if solver.adjoint and torch.is_grad_enabled():
        weights = dynamics.velocity.parameters() if isinstance(dynamics.velocity, nn.Module) else ()
        path = torchdiffeq.odeint_adjoint(
            derivative,
            state,
            grid,
            options=options,
            # The adjoint's options replace the forward ones, and it reaches only the tensors that it is told of.
            adjoint_options={**options, "norm": "seminorm"} if options else {},
            adjoint_params=tuple(tensor for tensor in (*weights, *dynamics.context) if tensor.requires_grad),
            **settings,
        )
    else:
        path = torchdiffeq.odeint(derivative, state, grid, options=options, **settings)
    return tuple(part[-1] for part in path)


def _worst_row_norm(state: State) -> Tensor:
    """torchdiffeq's own norm averages over the batch, which lets easy rows hide a hard one."""
    squares = [part.detach().reshape(len(part), -1).square().mean(1).max() for part in state]
    return torch.stack(squares).max().sqrt()
