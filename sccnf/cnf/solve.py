"""Integrating a velocity, with the change of log density if asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sccnf.cnf.multistep import AdamsBashforth, State
from sccnf.cnf.velocity import Divergence, Velocity, rademacher_like, velocity_and_divergence
from sccnf.errors import SccnfError

ADAPTIVE_METHODS = ("dopri5", "bosh3", "dopri8", "adaptive_heun")
FIXED_METHODS = ("euler", "midpoint", "heun2", "rk4", "ipndm")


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
        first_step: Adaptive methods: the share of each interval to try first; by default a cautious guess.
        max_steps: Adaptive methods give up after this many steps between two of the given times.
    """

    method: str = "dopri5"
    tolerance: float = 1e-5
    steps: int = 1
    adjoint: bool = False
    max_steps: int = 2000
    first_step: float | None = None

    def __post_init__(self) -> None:
        if self.method not in ADAPTIVE_METHODS + FIXED_METHODS:
            known = ", ".join(ADAPTIVE_METHODS + FIXED_METHODS)
            raise SccnfError(f"unknown solver `{self.method}`: use one of {known}")
        if not self.tolerance > 0 or self.steps < 1:
            raise SccnfError("a solver needs a positive tolerance and at least one step")
        if self.adjoint and self.method == "ipndm":
            raise SccnfError("ipndm has no adjoint: differentiate through its steps, or use rk4")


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
    before_step: Callable[[float, Tensor], Tensor] | None = None,
) -> Solution:
    """Carry ``z`` from the first of ``times`` to the last; they may rise or fall.

    An adaptive method starts afresh at each time and sees the velocity only strictly between two of them,
    so list every time at which the velocity jumps. For a fixed method the times are the grid.
    Hutchinson's probe is drawn once and held for the whole solve.

    ``before_step(t, z)`` replaces the state before each step of a fixed method, or each interval of an
    adaptive one. Samplers add noise or correct there; ``log_det`` knows nothing of it.

    Raises:
        SolverError: An adaptive method met a stiff or non-finite flow. A fixed one returns NaN instead.
    """
    probe = rademacher_like(z) if divergence == "hutchinson" else None
    dynamics = _Dynamics(velocity, divergence is not None, probe)
    state: State = (z, z.new_zeros(len(z))) if divergence else (z,)
    if solver.method in FIXED_METHODS:
        shares = [k / solver.steps for k in range(solver.steps)]
        times = [*(a + share * (b - a) for a, b in pairwise(times) for share in shares), times[-1]]
    grid, multistep = z.new_tensor(times), AdamsBashforth()
    for k, (start, end) in enumerate(pairwise(times)):
        if before_step is not None:
            state = (before_step(start, state[0]), *state[1:])
        if solver.method == "ipndm":
            state = multistep.step(state, dynamics(grid[k], state, context), end - start)
        elif start != end:
            state = _solve(dynamics, state, context, grid[k : k + 2], solver)
    return Solution(state[0], state[1] if divergence else z.new_zeros(len(z)), dynamics.evaluations)


@dataclass
class _Dynamics:
    """The derivative of the whole state: z, and its log determinant if that is tracked."""

    velocity: Velocity
    tracks_density: bool
    probe: Tensor | None
    evaluations: int = 0

    def __call__(self, t: Tensor, state: State, context: Sequence[Tensor]) -> State:
        self.evaluations += 1
        if self.tracks_density:
            return velocity_and_divergence(self.velocity, t, state[0], context, self.probe)
        return (self.velocity(t, state[0], context),)


def _solve(dynamics: _Dynamics, state: State, context: Sequence[Tensor], ends: Tensor, solver: Solver) -> State:
    """Cross one interval with torchdiffeq: in one step if the method is fixed."""
    import torchdiffeq  # loads scipy.integrate, which closed-form flows never need

    adaptive, moving = solver.method in ADAPTIVE_METHODS, len(state)
    adjoint = solver.adjoint and torch.is_grad_enabled()
    # Under the adjoint, context that wants a gradient rides along as a constant part of the state.
    # As one of `adjoint_params` it would count twice for any weight that also helped to compute it.
    riders = [k for k, part in enumerate(context) if adjoint and part.requires_grad and part.numel()]
    # `step_t` keeps steps from passing the end, but the guess of a first step still looks beyond it.
    low, high = ends.min(), ends.max()
    low, high = torch.nextafter(low, high), torch.nextafter(high, low)

    def derivative(t: Tensor, parts: State) -> State:
        carried = dict(zip(riders, parts[moving:], strict=True))
        given = [carried[k].to(part.dtype) if k in carried else part for k, part in enumerate(context)]
        rates = dynamics(t.clamp(low, high) if adaptive else t, parts[:moving], given)
        return (*rates, *map(torch.zeros_like, parts[moving:]))

    options: dict[str, Any] = {}
    if adaptive:
        options = {"step_t": ends, "max_num_steps": solver.max_steps}
        if solver.first_step is not None:
            options["first_step"] = solver.first_step * (high - low)
        options["norm"] = lambda parts: _worst_row_norm(parts[:moving])
    settings = {"method": solver.method, "rtol": solver.tolerance, "atol": solver.tolerance, "options": options}
    if adjoint:
        weights = dynamics.velocity.parameters() if isinstance(dynamics.velocity, nn.Module) else ()
        settings["adjoint_params"] = tuple(weight for weight in weights if weight.requires_grad)
        # These replace the forward options rather than adding to them.
        settings["adjoint_options"] = {**options, "norm": "seminorm"} if adaptive else {}
    odeint = torchdiffeq.odeint_adjoint if adjoint else torchdiffeq.odeint
    try:
        path = odeint(derivative, (*state, *(context[k].to(state[0].dtype) for k in riders)), ends, **settings)
    except AssertionError as error:
        if not is_solver_failure(error):
            raise
        raise SolverError("the ODE solver gave up: the flow is too stiff, or not finite") from error
    return tuple(part[-1] for part in path[:moving])


def is_solver_failure(error: BaseException) -> bool:
    """Whether an adaptive solve gave up.

    torchdiffeq says so by assertion. The adjoint solves inside ``backward()``, out of reach of ``integrate``.
    """
    gave_up = ("underflow in dt", "non-finite values in state", "max_num_steps exceeded")
    return isinstance(error, SolverError) or (isinstance(error, AssertionError) and str(error).startswith(gave_up))


def _worst_row_norm(state: State) -> Tensor:
    """torchdiffeq's own norm averages over the batch, which lets easy rows hide a hard one."""
    squares = [part.detach().reshape(len(part), -1).square().mean(1).max() for part in state]
    return torch.stack(squares).max().sqrt()
