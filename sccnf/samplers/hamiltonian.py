"""Hamiltonian Monte Carlo (Neal 2011) on a tempered posterior, with each whole trajectory as one call of a back end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir import functions as fn
from sccnf.compiler.ir import queries
from sccnf.compiler.ir.arrays import Array, Operand, lift
from sccnf.compiler.ir.density import Density, impossible_if_undefined
from sccnf.compiler.ir.derivatives import Linearisation
from sccnf.compiler.ir.queries import Arrays
from sccnf.compiler.ir.repeat import repeat
from sccnf.compiler.ir.sparse import Factor, Sparsity
from sccnf.laplace.components import Gaussians
from sccnf.laplace.curvature import sparsity_of
from sccnf.samplers.adaptation import fitted
from sccnf.samplers.mixture import Mixture, log_densities
from sccnf.samplers.reparameterisations import Centred, NonCentred, Reparameterisation, is_hierarchical

_ACCEPTANCE = 0.75
_LENGTH = 1.6  # of a trajectory, in the particles' standard deviations: a quarter of a Gaussian's orbit
_MOST_LEAPS = 32
_CAREFUL_SHARE = 0.2  # of the particles take steps up to 100 times shorter, which suit narrow modes and necks


@dataclass(frozen=True)
class Mover:
    """Moves in one reparameterisation, with the particles' own covariance as the metric.

    Attributes:
        moves_at_the_end: How many it has made at the posterior itself.
    """

    coordinates: Reparameterisation
    metric: Gaussians
    log_step: Tensor
    moves_at_the_end: Tensor

    @staticmethod
    def reparameterisations(target: Target) -> list[Reparameterisation]:
        """Taking turns in both mixes well in a funnel's neck and in its mouth (Yu and Meng 2011)."""
        return [Centred(), NonCentred()] if is_hierarchical(target.instance) else [Centred()]

    @staticmethod
    def start(reference: Mixture, number: int, metric: Gaussians) -> "Mover":
        target = reference.target
        log_step = torch.full_like(target.keys, math.log(0.8) - math.log(target.nodes) / 4)
        return Mover(Mover.reparameterisations(target)[number], metric, log_step, torch.zeros_like(log_step))

    def __getitem__(self, sets: Tensor) -> "Mover":
        return Mover(self.coordinates, self.metric[sets], self.log_step[sets], self.moves_at_the_end[sets])

    @property
    def leaps(self) -> Tensor:
        return (_LENGTH / self.log_step.exp()).ceil().clamp(2, _MOST_LEAPS)

    def move(self, reference: Mixture, u: Tensor, power: Tensor, is_alive: Tensor) -> tuple[Tensor, Tensor, "Mover"]:
        """The new particles, their log ratio of posterior to reference, and the mover as tuned by this move."""
        target, count = reference.target, u.shape[1]
        x = self.coordinates.from_latents(u, target)[0]
        metric = fitted(target, self.metric, x, is_alive[None].double())
        kind, jitter, threshold = target.fork("uniform").uniforms(3, count)
        is_careful = kind < _CAREFUL_SHARE
        step = (self.log_step - jitter * torch.where(is_careful, math.log(100), math.log(1.5))).exp()
        inputs = {"x": x, "momentum": target.normals(target.nodes, count), "step": step}
        fixed: dict[object, Tensor] = {"power": power, "leaps": self.leaps, "log_shares": reference.log_shares}
        fixed |= {"variances": metric.variances[:, 0], "slopes": metric.slopes[:, :, 0]}
        fixed |= {(k, name): x for k, part in enumerate(reference.parts) for name, x in part.arrays().items()}
        forms = tuple(
            isinstance(x, NonCentred) for x in (self.coordinates, *(part.coordinates for part in reference.parts))
        )
        found = target.run(_trajectory, inputs, fixed, sparsity_of(target.instance), forms)

        chance = found["log_chance"].exp().nan_to_num(0).clamp(max=1)
        accepted, counts = threshold < chance, is_alive & ~is_careful
        log_step = self.log_step + 2 * ((chance * counts).sum(0) / counts.sum(0).clamp(min=1) - _ACCEPTANCE)
        log_ratio = torch.where(accepted, found["log_ratio"], found["first_log_ratio"])
        tuned = Mover(self.coordinates, metric, log_step, self.moves_at_the_end + (power == 1))
        return torch.where(accepted, found["u"], u), log_ratio.nan_to_num(-math.inf, -math.inf, -math.inf), tuned


def _trajectory(density: Density, given: Arrays, sparsity: Sparsity, is_non_centred: tuple[bool, ...]) -> Arrays:
    """Leapfrog steps from `x`. The flags are for the coordinates of `x`, and then for each part of the reference."""
    names = [name for name in given if name not in ("x", "momentum")]

    def leap(state: Sequence[Array], fixed: Sequence[Array]) -> list[Operand]:
        _going, done, v, momentum, first_energy, first_log_ratio, *_ = state
        own = dict(zip([*names, "x"], fixed, strict=True))
        metric = Factor(own["variances"], own["slopes"])
        x = (own["x"] + sparsity.propagate(metric, fn.sqrt(metric.variances) * v)).stored()
        u, log_density, log_ratio = _tempered(density, sparsity, own, x, is_non_centred)
        (gradient,) = Linearisation([log_density], [v.as_read()]).gradients({log_density: 1.0})
        kick, is_first = 0.5 * own["step"] * fn.finite_or(gradient, 0), done.equals(0)
        momentum = fn.where(is_first, momentum, momentum + kick).stored()
        energy = log_density - 0.5 * fn.square(momentum).sum()
        firsts = [fn.where(is_first, new, old) for new, old in ((energy, first_energy), (log_ratio, first_log_ratio))]
        momentum = momentum + kick
        return [done < own["leaps"], done + 1, v + own["step"] * momentum, momentum, *firsts, energy, log_ratio, u]

    origin = lift(0).broadcast_to(given["x"].shape)
    state: list[Operand] = [1.0, 0.0, origin, given["momentum"], 0.0, 0.0, 0.0, 0.0, origin]
    *_, first_energy, first_log_ratio, energy, log_ratio, u = repeat(
        leap, state, [given[name] for name in (*names, "x")]
    )
    return {"log_chance": energy - first_energy, "first_log_ratio": first_log_ratio, "log_ratio": log_ratio, "u": u}


def _tempered(
    density: Density, sparsity: Sparsity, given: Arrays, x: Array, is_non_centred: tuple[bool, ...]
) -> tuple[Array, Array, Array]:
    """The latents at ``x``, the tempered log density of ``x``, and the log ratio of posterior to reference."""
    data, u = given["data"], x
    if is_non_centred[0]:
        u = queries.centre(density, {"innovations": x, "data": data})["u"].stored()
    other = queries.uncentre(density, {"u": u, "data": data}) if any(is_non_centred) else {}
    terms = []
    for k, is_own in enumerate(is_non_centred[1:]):
        part = {key[1]: value for key, value in given.items() if isinstance(key, tuple) and key[0] == k}
        own = log_densities(sparsity, other["innovations"] if is_own else u, part) + given["log_shares"][k]
        terms.append(impossible_if_undefined(own - other["log_det"] if is_own else own))
    log_reference = fn.logsumexp(fn.concatenate(terms)).stored()
    log_joint = impossible_if_undefined(density.joint(u, data).log_prob()).stored()
    log_density = given["power"] * log_joint + fn.times(1 - given["power"], log_reference)
    return u, (log_density + other["log_det"] if is_non_centred[0] else log_density).stored(), log_joint - log_reference
