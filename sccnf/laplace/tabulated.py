"""Coordinates for latents that are independent given the others, as the groups of a hierarchy are.

Each one's conditional density is tabulated around its mode, and joined by straight lines in logs. That follows
what a Gaussian cannot, such as the long tail of a rate whose count is 0.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.compiler.ir.density import Density
from sccnf.compiler.ir.distributions.continuous import LOG_ROOT_TWO_PI
from sccnf.compiler.ir.queries import Arrays
from sccnf.laplace.conditional import Conditional
from sccnf.laplace.scans import terms_by_node

_DISTANCES = (0.3, 0.6, 1.0, 1.5, 2.2, 3.2, 5.0, 9.0, 20.0, 60.0, 1000.0)  # from the mode, in its sds
_KNOTS = (*(-x for x in reversed(_DISTANCES)), 0.0, *_DISTANCES)
_DEEPEST = 600.0  # nats below the top, so that no exponential overflows
_SMALLEST_CHANCE = 1e-15


@dataclass(frozen=True)
class _Table:
    """``centre`` and ``sd`` are (nodes, draws, sets). The rest have the segments between knots before those axes.

    Attributes:
        height, rise: The normalised log density at each segment's start, and its change over the segment.
        before, mass: The probability below each segment, and within it.
    """

    centre: Tensor
    sd: Tensor
    height: Tensor
    rise: Tensor
    before: Tensor
    mass: Tensor

    def at(self, segment: Tensor) -> list[Tensor]:
        return [x.gather(0, segment[None])[0] for x in (self.height, self.rise, self.before, self.mass)]


@dataclass(frozen=True)
class Tabulated(Conditional):
    """Each node that is not held becomes the Normal score of its place in its table."""

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        is_free, knots, table = ~self.is_held(), x.new_tensor(_KNOTS), self._table(x, target)
        chance = torch.special.ndtr(x[is_free]).clamp(_SMALLEST_CHANCE, 1 - _SMALLEST_CHANCE)
        segment = (table.before[1:] <= chance).sum(0)
        _, rise, before, mass = table.at(segment)
        share = (((chance - before) / mass).clamp(0, 1) * rise.expm1()).log1p().div(rise).clamp(0, 1)
        u = x.clone()
        u[is_free] = table.centre + table.sd * torch.lerp(knots[segment], knots[segment + 1], share)
        return u

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        is_free, knots, table = ~self.is_held(), u.new_tensor(_KNOTS), self._table(u, target)
        place = (u[is_free] - table.centre) / table.sd
        segment = torch.bucketize(place, knots[1:-1])
        height, rise, before, mass = table.at(segment)
        share = (place - knots[segment]) / (knots[segment + 1] - knots[segment])
        chance = before + mass * (rise * share).expm1() / rise.expm1()
        scores = torch.special.ndtri(chance.clamp(_SMALLEST_CHANCE, 1 - _SMALLEST_CHANCE))
        log_density = (height + rise * share - table.sd.log()).masked_fill(place.abs() > _DISTANCES[-1], -math.inf)
        x = u.clone()
        x[is_free] = scores
        return x, (-0.5 * scores.square() - LOG_ROOT_TWO_PI - log_density).sum(0)

    def _table(self, x: Tensor, target: Target) -> _Table:
        """It depends on the held nodes of ``x`` alone."""
        is_held, knots = self.is_held()[:, None, None], x.new_tensor(_KNOTS)
        found, is_free = self.run(target, x.where(is_held, 0.0), is_standard=True), ~is_held[:, 0, 0]
        centre, sd = found["moved"], found["sd"].masked_fill(is_held, 0)
        heights = [target.rough.run(_heights, {"u": centre + knot * sd}, {})["heights"][is_free] for knot in _KNOTS]
        height = torch.stack(heights)
        height = (height - height.amax(0)).nan_to_num(-_DEEPEST).clamp(min=-_DEEPEST)
        rise = height.diff(dim=0)
        rise = rise.masked_fill(rise.abs() < 1e-8, 1e-8)
        mass = height[:-1].exp() * knots.diff()[:, None, None, None] * rise.expm1() / rise
        total = mass.sum(0)
        mass = mass / total
        return _Table(centre[is_free], sd[is_free], height[:-1] - total.log(), rise, mass.cumsum(0) - mass, mass)


def _heights(density: Density, given: Arrays) -> Arrays:
    return {"heights": terms_by_node(density, given["u"], given["data"])[0]}
