"""The Laplace approximation of some nodes given the others, which are *held*.

No fixed Gaussian fits a plate whose spread follows a scale, or an amplitude that makes up for a rate. Given the
scale or the rate, one does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import Array, Operand, lift
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.repeat import repeat
from sccnf.compiler.ir.sparse import Factor
from sccnf.laplace.components import Gaussians
from sccnf.laplace.curvature import information_of

_STEPS, _CLOSE_ENOUGH = 12, 0.1  # the second is a squared distance in sds, and costs that share of the ESS
_PINNED = 1e100  # a precision that holds a node still


def marginal_sds(target: Target, gaussians: Gaussians) -> Tensor:
    """Shaped (nodes, components, sets)."""
    return target.instance.run(_marginal_sds, {"variances": gaussians.variances, "slopes": gaussians.slopes}, {})["sd"]


@dataclass(frozen=True)
class Conditional:
    """Coordinates in which the ``held`` nodes are themselves, and the others standardised by their approximation.

    That depends on the held nodes alone, so the map is a bijection however poor the approximation is.

    Attributes:
        mode, spread: Where each climb starts, and the prior's spread: (nodes, sets).
        state: Values at which the discrete latents are held, or else nothing, to sum them out.
    """

    held: tuple[int, ...]
    mode: Tensor
    spread: Tensor
    state: tuple[float, ...] = ()

    def __getitem__(self, sets: Tensor) -> "Conditional":
        return replace(self, mode=self.mode[:, sets], spread=self.spread[:, sets])

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return self.run(target, x, is_standard=True)["moved"]

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        found = self.run(target, u, is_standard=False)
        return found["moved"], found["log_det"]

    def run(self, target: Target, x: Tensor, is_standard: bool) -> dict[str, Tensor]:
        """The points `moved` to the other coordinates, each node's `sd` given its parents,
        log |d latents / d standard| as `log_det`, and the held nodes' `log_marginal` by Laplace's approximation."""
        fixed = {"mode": self.mode, "spread": self.spread}
        if self.state:
            fixed["state"] = x.new_tensor(self.state)[:, None]
        return target.rough.run(_move, {"x": x}, fixed, self.held, is_standard)

    def is_held(self) -> Tensor:
        """A mask of the nodes."""
        nodes = torch.arange(len(self.mode), device=self.mode.device)
        return torch.isin(nodes, nodes.new_tensor(self.held))


def _marginal_sds(density: Density, given: Arrays) -> Arrays:
    sparsity = information_of(density).sparsity
    return {"sd": fn.sqrt(sparsity.rows(sparsity.covariance(Factor(given["variances"], given["slopes"])))[:, 0])}


def _to_the_mean(density: Density, data: Array, mode: Array, variances: Array, slopes: Array) -> Array:
    """A skewed plate's mean lies where the gradient is 0 on average. One sd to either side estimates that average."""
    sparsity, factor = information_of(density).sparsity, Factor(variances, slopes)
    sd = _marginal_sds(density, {"variances": variances, "slopes": slopes})["sd"].stored()
    above, below = (
        queries.log_joint_and_gradient(density, {"u": x.in_buffer(), "data": data})["gradient"]
        for x in (mode + sd, mode - sd)
    )
    return fn.clip(fn.finite_or(sparsity.solve(factor, 0.5 * (above + below)), 0), -sd, sd)


def _move(density: Density, given: Arrays, held: tuple[int, ...], is_standard: bool) -> Arrays:
    data = given["data"]
    if "state" in given:
        density, data = density.pinned(), fn.concatenate([data, given["state"]])
    information = information_of(density, for_search=True)
    sparsity = information.sparsity
    is_held = np.isin(np.arange(sparsity.size), held).astype(float)

    def step(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        _going, steps_left, u, *_ = state
        data, spread = fixed
        local = information.at(density, u.as_read(), data, spread, sees_residuals=True)
        precision = local.precision.in_buffer()
        sparsity.rows(precision)[:, 0].add(_PINNED * is_held + 1e-6 / fn.square(spread))
        factor = sparsity.factorise(precision)
        direction = fn.where(is_held, 0, sparsity.solve(factor, local.gradient)).stored()
        decrement = (direction * local.gradient).sum().stored()
        # The full step's gain gives the curvature along it, and so the best length.
        gain = impossible_if_undefined(density.joint((u + direction).stored(), data).log_prob()) - local.log_prob
        length = fn.clip(fn.finite_or(0.5 * decrement / (decrement - gain), 0), 0.1, 1.5).stored()
        going = (decrement > _CLOSE_ENOUGH) & (steps_left > 1)
        height = local.log_prob + 0.5 * length * decrement
        return [going, steps_left - 1, u + length * direction, height, factor.variances, factor.slopes]

    start = fn.where(is_held, given["x"], given["mode"])
    state: list[Operand] = [1.0, _STEPS, start, 0.0, np.zeros(sparsity.size), np.zeros(sparsity.parents.shape)]
    _, _, centre, height, variances, slopes = repeat(step, state, [data, given["spread"]])
    centre = (centre + fn.where(is_held, 0, _to_the_mean(density, data, centre, variances, slopes))).stored()
    variances = fn.where(is_held, 1, variances).stored()
    slopes = fn.where(is_held[:, None], 0, slopes).stored()
    log_det = 0.5 * fn.log(variances).sum().stored()
    if is_standard:
        noise = fn.where(is_held, 0, fn.sqrt(variances) * given["x"])
        moved = centre + sparsity.propagate(Factor(variances, slopes), noise)
    else:
        offsets = fn.concatenate([given["x"] - centre, lift(np.zeros(1))])
        moved = (offsets[:-1] - (slopes * offsets[sparsity.parents]).sum()) / fn.sqrt(variances)
    log_marginal = height + log_det + LOG_ROOT_TWO_PI * (sparsity.size - len(held))
    return {
        "moved": fn.where(is_held, given["x"], moved),
        "sd": fn.sqrt(variances),
        "log_det": log_det,
        "log_marginal": log_marginal,
    }
