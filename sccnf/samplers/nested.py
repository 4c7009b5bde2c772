"""A proposal for a few global latents over a large plate: a nested Laplace approximation (Rue et al. 2009).

No fixed Gaussian fits a plate whose spread follows a global scale. Given the globals one does, so each draw of them
gets a Laplace approximation of its own, from which the plate's latents are drawn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import Array, Operand
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.repeat import repeat
from sccnf.compiler.ir.sparse import Factor
from sccnf.laplace.components import Gaussians, squared_distances
from sccnf.laplace.curvature import information_of
from sccnf.samplers.noise import noise_log_density, sobol_noise
from sccnf.samplers.weights import effective_size, temper

_STEPS, _CLOSE_ENOUGH = 12, 0.1  # the second is a squared distance in sds, and costs that share of the ESS
_PINNED = 1e100  # a precision that holds a node still
_STRETCH = 0.5  # of the globals' tails, as in ``noise``; a scale's marginal often has an exponential one
_WIDE_SHARE, _WIDENING = 0.25, 2.5  # so many draws go this much further, for the funnels among the globals
_PILOTS, _PILOT_DRAWS, _DRAWS_FOR_A_GLOBAL = 6, 64, 16
_GOOD_EFFICIENCY = 0.55


@dataclass(frozen=True)
class NestedLaplace:
    """The ``globals`` are ``mean + root @ noise``, with shapes (sets, globals, 1) and (sets, globals, globals).

    Attributes:
        mode: Where each climb of the other nodes starts, (nodes, sets).
        spread: That of the prior, (nodes, sets).
    """

    target: Target
    globals: Tensor
    mean: Tensor
    root: Tensor
    mode: Tensor
    spread: Tensor

    @staticmethod
    def fitted(target: Target, mode: Gaussians, spread: Tensor, nodes: Tensor) -> "NestedLaplace":
        """Start from one Gaussian for each data set, and match the moments of the ``nodes``' Laplace marginal."""
        arrays = {"variances": mode.variances, "slopes": mode.slopes}
        sd = target.instance.run(_marginal_sds, arrays, {})["sd"][nodes, 0]
        centre = mode.centre[:, 0]
        own = NestedLaplace(target, nodes, centre[nodes].T[..., None].clone(), sd.T.diag_embed(), centre, spread)
        draws = _PILOT_DRAWS * math.ceil(1 + len(nodes) * _DRAWS_FOR_A_GLOBAL / _PILOT_DRAWS)
        active = target.everyone()
        for turn in range(_PILOTS):
            own.mean[active], own.root[active], efficiency = own[active]._pilot(turn, draws)
            active = active[efficiency < _GOOD_EFFICIENCY]
            if not len(active):
                break
        return own

    def __getitem__(self, sets: Tensor) -> "NestedLaplace":
        by_node = self.mode[:, sets], self.spread[:, sets]
        return NestedLaplace(self.target[sets], self.globals, self.mean[sets], self.root[sets], *by_node)

    def draw(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        count = len(self.globals)
        drawn = sobol_noise(self.target, count + self.target.nodes, start, stop)
        u, log_density = self._with_globals(drawn["noise"][:count], drawn["uniform"])
        found = self._conditional({"u": u, "noise": drawn["noise"][count:]})
        return found["u"], log_density + found["log_density"]

    def log_density(self, u: Tensor) -> Tensor:
        offsets = u[self.globals].permute(2, 0, 1) - self.mean
        noise = torch.linalg.solve_triangular(self.root, offsets, upper=False).permute(1, 2, 0)
        return self._log_density_of_globals(noise) + self._conditional({"u": u})["log_density"]

    def _with_globals(self, normal: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """The mode with its globals drawn from standard Normal noise, and their log density."""
        noise = (_STRETCH * normal).sinh() / _STRETCH
        noise = torch.where(uniform < _WIDE_SHARE, _WIDENING * noise, noise)
        u = self.mode[:, None].repeat(1, noise.shape[1], 1)
        u[self.globals] = (self.mean + self.root @ noise.permute(2, 0, 1)).permute(1, 2, 0)
        return u, self._log_density_of_globals(noise)

    def _log_density_of_globals(self, noise: Tensor) -> Tensor:
        usual = noise_log_density(noise, _STRETCH) + math.log1p(-_WIDE_SHARE)
        wide = noise_log_density(noise / _WIDENING, _STRETCH) + math.log(_WIDE_SHARE) - len(noise) * math.log(_WIDENING)
        return usual.logaddexp(wide) - self.root.diagonal(0, 1, 2).log().sum(1)

    def _conditional(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        fixed = {"mode": self.mode, "spread": self.spread}
        return self.target.rough.run(_given_globals, inputs, fixed, tuple(self.globals.tolist()))

    def _pilot(self, turn: int, draws: int) -> tuple[Tensor, Tensor, Tensor]:
        """A new ``mean`` and ``root``, and the share of the draws that were effective under the old ones."""
        drawn = sobol_noise(self.target.fork("pilot", turn), len(self.globals), 0, draws)
        u, log_density = self._with_globals(drawn["noise"], drawn["uniform"])
        log_weights = (self._conditional({"u": u})["log_marginal"] - log_density).nan_to_num(-1e300, -1e300, -1e300)
        weights = (log_weights * temper(log_weights, draws / 4)).softmax(0).T[:, None]
        values = u[self.globals].permute(2, 0, 1)
        mean = (weights * values).sum(2, keepdim=True)
        root, failed = torch.linalg.cholesky_ex((weights * (values - mean)) @ (values - mean).mT)
        is_usable = ((failed == 0) & root.isfinite().all((1, 2)))[:, None, None]
        efficiency = effective_size(log_weights.softmax(0)) / draws
        return mean.where(is_usable, self.mean), root.where(is_usable, self.root), efficiency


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


def _given_globals(density: Density, given: Arrays, held: tuple[int, ...]) -> Arrays:
    """The Laplace approximation of the other nodes, given the ``held`` ones of `u`.

    Returns a draw `u` from the `noise`, or else `u` as it is; its `log_density` under that Gaussian; and the held
    nodes' `log_marginal`. The climb depends on them alone, so the density is exact however early the climb ends.
    """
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

    start = fn.where(is_held, given["u"], given["mode"])
    state: list[Operand] = [1.0, _STEPS, start, 0.0, np.zeros(sparsity.size), np.zeros(sparsity.parents.shape)]
    _, _, centre, height, variances, slopes = repeat(step, state, [given["data"], given["spread"]])
    centre = (centre + fn.where(is_held, 0, _to_the_mean(density, given["data"], centre, variances, slopes))).stored()
    variances = fn.where(is_held, 1, variances).stored()
    slopes = fn.where(is_held[:, None], 0, slopes).stored()
    log_volume = (0.5 * fn.log(variances).sum() + LOG_ROOT_TWO_PI * (sparsity.size - len(held))).stored()
    if "noise" in given:
        noise = fn.where(is_held, 0, given["noise"]).stored()
        u = centre + sparsity.propagate(Factor(variances, slopes), fn.sqrt(variances) * noise)
        return {"u": u, "log_density": -0.5 * fn.square(noise).sum() - log_volume}
    gaussian = {"centre": centre[:, None], "variances": variances[:, None], "slopes": slopes[..., None]}
    distance = squared_distances(sparsity, given["u"], gaussian)[0]
    return {"log_density": -0.5 * distance - log_volume, "log_marginal": height + log_volume}
