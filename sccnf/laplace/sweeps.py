"""Sweeping each latent over its prior's whole range, while the other latents adapt to it.

A scan holds the others still, so it misses a mode at which two latents both differ, such as a far location with
an amplitude of the other sign. A sweep is a coarse profile that does not stop where the density has fallen.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.laplace import scoring
from sccnf.laplace.components import Landmarks
from sccnf.laplace.scans import REACH

_CORRECTIONS = 2  # one settles the latents that enter linearly
_NEAREST = 4.0  # standard deviations from the mode, within which its own profile finds any other
_WORTH_A_CLIMB = 9.0  # nats below the highest point known; a profile ends a little lower
_ROUNDING = 1e-3  # nats by which a peak must stand out


@dataclass(frozen=True)
class Swept:
    """``u`` is (all nodes, sides, swept ``nodes``, points from the mode outward, sets); the rest lack axis 0."""

    nodes: Tensor
    u: Tensor
    log_prob: Tensor
    is_peak: Tensor

    def peaks(self) -> tuple[Tensor, Tensor]:
        """All points as (all nodes, points, sets), and a mask of the peaks."""
        return self.u.flatten(1, 3), self.is_peak.flatten(0, 2)

    def highest_beyond(self, landmarks: Landmarks) -> tuple[Tensor, Tensor]:
        """The same for the highest point on each side of each node's landmarks, if it is about as high as they are.

        A sweep can step over a narrow valley, and then sees no peak, but only a ridge that no profile has reached.
        """
        sets, signs = self.u.shape[-1], self.u.new_tensor([-1, 1])[:, None, None]
        known = signs * landmarks.centre[self.nodes]
        ends = known.new_full((2, len(self.nodes), sets), -math.inf)
        ends = ends.scatter_reduce(2, landmarks.owner.expand_as(known), known, "amax")
        own = self.u[self.nodes, :, torch.arange(len(self.nodes), device=self.nodes.device)].transpose(0, 1)
        is_beyond = (signs[..., None] * own > ends[:, :, None]) & ~self.is_peak
        height, place = self.log_prob.masked_fill(~is_beyond, -math.inf).max(2, keepdim=True)
        is_high = height > landmarks.highest(landmarks.log_prob, sets) - _WORTH_A_CLIMB
        return self.u.take_along_dim(place[None], 3).flatten(1, 3), is_high.flatten(0, 2)


def sweep(target: Target, modes: Landmarks, centre: Tensor, spread: Tensor, nodes: Tensor, points: int) -> Swept:
    """So many ``points`` on each side of each data set's one mode, along each of the ``nodes``.

    The prior's ``centre`` and ``spread`` are (all nodes, sets). Half of the points are evenly spaced, and half
    geometrically, for features of any scale.
    """
    signs, base = centre.new_tensor([-1, 1])[:, None, None, None], modes.centre[nodes, None]
    scale = spread[nodes, None]
    far = (signs * (centre[nodes, None] - base) + REACH * scale).maximum(scale)  # (sides, nodes, 1, sets)
    near = (_NEAREST * modes.variances[nodes, None].sqrt()).minimum(scale / points)
    places = torch.arange(points // 2, device=target.device)[:, None]
    even, geometric = ((places + jitter) / len(places) for jitter in target.uniforms(2, 1))
    values = base + signs * torch.cat([far * even, near * (far / near) ** geometric], 2).sort(2).values

    held = (torch.arange(target.nodes, device=target.device)[:, None] == nodes)[:, None, :, None, None]
    u = torch.where(held, values, modes.centre[:, None, None, None])
    inputs = {"u": u.flatten(1, 3), "held": held.expand(*u.shape[:-1], 1).flatten(1, 3)}
    fixed = {"spread": spread, "iterations": u.new_tensor([_CORRECTIONS])}
    found = target.rough.run(scoring.adapt_others, inputs, fixed)

    heights = found["log_prob"].view(values.shape).nan_to_num(-math.inf)
    inner = torch.cat([modes.log_prob.expand_as(heights[:, :, :1]), heights[:, :, :-1]], 2)
    outer = torch.nn.functional.pad(heights, (0, 0, -1, 1), value=-math.inf)
    is_peak = (heights > inner + _ROUNDING) & (heights >= outer)
    return Swept(nodes, found["centre"].view(u.shape), heights, is_peak)
