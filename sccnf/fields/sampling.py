"""From latents to data."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.cnf.solve import Solver, integrate
from sccnf.errors import SccnfError
from sccnf.fields.flow import Flow
from sccnf.fields.kernel import row_norm
from sccnf.fields.poisson import PoissonFlow

_SOLVERS = {"ipndm": "ipndm", "heun": "heun2", "euler": "euler", "langevin": "euler", "rk45": "dopri5"}
SAMPLERS = tuple(_SOLVERS)
_SIGNAL_TO_NOISE = 0.16  # of a Langevin step, as in Song et al. 2021
_FAR = 40.0  # from this level up the data looks like one point, so the first slope needs no network


@dataclass(frozen=True)
class Sampler:
    """How to sample. Every sampler ends with one step to zero noise, which returns E[y | x].

    Attributes:
        name: One of ``SAMPLERS``; ``langevin`` is Euler with a Langevin corrector before each step.
        steps: Noise levels of a fixed grid. By default ``ipndm`` takes as many as make 17 evaluations,
            ``heun`` 18 (35 evaluations), and the Euler samplers 100.
        published_grid: Give ``ipndm`` the grid of the other samplers. Its own spends fewer of its steps at
            the two extremes of noise, and ends nearer the exact solution.
        tolerance: The error that ``rk45`` allows in a step.
        anchor: The clock of ``rk45``: the method's own ``time`` (log z for PFGM) or its noise ``level`` (z).
        noise: α: before each step of a fixed grid, add Gaussian noise of α times the level.
        temperature: A factor on the radius of the latents.
        clip_prior: Keep PFGM's latents within the radii seen in training, as its authors do.
            The samples then no longer follow the density that ``likelihood`` reports.
    """

    name: str = "ipndm"
    steps: int | None = None
    tolerance: float = 1e-4
    anchor: str = "time"
    noise: float = 0.0
    temperature: float = 1.0
    clip_prior: bool = False
    published_grid: bool = False

    def __post_init__(self) -> None:
        adaptive = self.name == "rk45"
        for wrong, message in [
            (self.name not in SAMPLERS, f"unknown sampler `{self.name}`: use one of {', '.join(SAMPLERS)}"),
            (self.anchor not in ("time", "level"), f"unknown anchor `{self.anchor}`: use time or level"),
            (self.steps is not None and self.steps < 2, "a sampler needs at least 2 steps"),
            (not 0 <= self.noise < math.inf, "the injected noise must be 0 or more"),
            (not 0 < self.temperature < math.inf, "the temperature must be a positive number"),
            (adaptive and self.steps is not None, "rk45 chooses its own steps: set its tolerance instead"),
            (adaptive and self.noise > 0, "noise can be injected only on a fixed grid, not with rk45"),
            (not adaptive and self.anchor != "time", "only rk45 has a choice of anchor"),
        ]:
            if wrong:
                raise SccnfError(message)


def draw_latents(flow: Flow, like: Tensor, sampler: Sampler) -> Tensor:
    """Draws from the flow's prior, shaped as ``like``, after the sampler's clipping and temperature."""
    latents = flow.prior_scale * flow.kernel.noise(like)
    if sampler.clip_prior:
        if not isinstance(flow, PoissonFlow):
            raise SccnfError("only the prior of pfgm can be clipped")
        latents = latents * row_norm(latents).clamp(1, flow.reach.clip_radius) / row_norm(latents)
    return sampler.temperature * latents


def decode(
    flow: Flow,
    latents: Tensor,
    condition: Tensor,
    sampler: Sampler,
    watch: Callable[[float, Tensor], None] | None = None,
) -> tuple[Tensor, int]:
    """Carry latents to data, and count the network's evaluations.

    ``watch(level, u)`` sees the state before each step of a fixed grid.
    """
    context, solver = (condition,), Solver(_SOLVERS[sampler.name], sampler.tolerance)
    if sampler.name == "rk45" and sampler.anchor == "time":
        solution = integrate(flow.velocity, latents, flow.times[::-1], context, solver=solver)
        return flow.denoise(solution.z, context), solution.evaluations + 1
    if sampler.name == "langevin" and not flow.kernel.is_gaussian:
        raise SccnfError("the Langevin corrector needs a score, which pfgm and pfgm++ at finite D do not give")

    top = flow.levels[-1]
    slope = _Slope(flow, analytic_first=sampler.name == "ipndm" and top >= _FAR)
    levels = _levels(flow, sampler, slope.analytic_first)

    def before_step(level: float, u: Tensor) -> Tensor:
        if sampler.noise:
            u = u + sampler.noise * level * torch.randn_like(u)
        if sampler.name == "langevin":  # the score is -slope / level
            size = 2 * (_SIGNAL_TO_NOISE * level) ** 2
            u = u - size / level * slope(u.new_tensor(level), u, context) + math.sqrt(2 * size) * torch.randn_like(u)
        if watch is not None:
            watch(level, u)
        return u

    start = latents * (top / flow.prior_scale)
    u = integrate(slope, start, levels, context, solver=solver, before_step=before_step).z
    u = before_step(levels[-1], u)
    return u - levels[-1] * slope(u.new_tensor(levels[-1]), u, context), slope.evaluations


def _levels(flow: Flow, sampler: Sampler, analytic_first: bool) -> Sequence[float]:
    if sampler.name == "rk45":
        return flow.levels[::-1]
    steps = sampler.steps or {"ipndm": 17 + analytic_first, "heun": 18}.get(sampler.name, 100)
    return flow.grid(steps, multistep=sampler.name == "ipndm" and not sampler.published_grid)


@dataclass
class _Slope:
    """The flow's slope, counted, and with the analytic first step of Dockhorn et al. 2022."""

    flow: Flow
    analytic_first: bool
    evaluations: int = 0

    def __call__(self, level: Tensor, u: Tensor, context: Sequence[Tensor]) -> Tensor:
        if self.analytic_first:
            self.analytic_first = False
            return u / level
        self.evaluations += 1
        return self.flow.slope(level, u, context)
