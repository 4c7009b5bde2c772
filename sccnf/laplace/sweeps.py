"""Sweeping each latent over its prior's whole range, while the other latents adapt to it.

A scan holds the others still, so it misses a mode at which two latents both differ, such as a far location with
an amplitude of the other sign. A sweep is a coarse profile that does not stop where the density has fallen.
"""

import math

import torch
from torch import Tensor

from sccnf.backends.target import Target
from sccnf.laplace import scoring
from sccnf.laplace.components import Landmarks
from sccnf.laplace.scans import REACH

_CORRECTIONS = 2  # one settles the latents that enter linearly
_NEAREST = 4.0  # standard deviations from the mode, within which its own profile finds any other
_ROUNDING = 1e-3  # nats by which a peak must stand out


def sweep(
    target: Target, modes: Landmarks, centre: Tensor, spread: Tensor, nodes: Tensor, points: int
) -> tuple[Tensor, Tensor]:
    """The peaks among so many ``points`` on each side of each data set's one mode, along each of the ``nodes``.

    The prior's ``centre`` and ``spread`` are (all nodes, sets). Returns the points, (all nodes, points, sets), and
    a mask of the peaks. Half of the points are evenly spaced, and half geometrically, for features of any scale.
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
    return found["centre"], ((heights > inner + _ROUNDING) & (heights >= outer)).flatten(0, 2)
