"""A guide's draws and density for named arrays, in the latents' own units."""

import math

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.data.named import Bound, Scored
from sccnf.errors import SccnfError
from sccnf.guide.network import GuideNetwork


def sample(network: GuideNetwork, bound: Bound, draws: int) -> dict[str, Tensor]:
    """Arrays shaped (sets, draws, ...)."""
    instance, parts = bound.instance, []
    for data in bound.data.split(_sets_at_once(bound, draws), 1):
        u, _ = network.sample(network.condition(network.prepare(bound.signature, data)), draws)
        parts.append(instance.results(u[: len(instance.mask)], data))
    return {name: torch.cat([part[name].movedim((-1, -2), (0, 1)) for part in parts]) for name in parts[0]}


def log_prob(network: GuideNetwork, bound: Bound) -> Tensor:
    scored = bound.score()
    if network.flow.copies > 1:
        raise SccnfError("a flow with augmenting dimensions has no exact density of the latents alone")
    parts, sets = [], _sets_at_once(bound, 1)
    for u, data in zip(scored.u.split(sets, -1), bound.data.split(sets, -1), strict=True):
        finite = u.nan_to_num(0, 0, 0)
        parts.append(network.log_prob(finite, network.condition(network.prepare(bound.signature, data)))[0])
    return in_own_units(torch.cat(parts), bound, scored)


def in_own_units(log_q: Tensor, bound: Bound, scored: Scored) -> Tensor:
    """From the density of the flow's nodes to that of all the latents' values."""
    instance, log_q = bound.instance, log_q - scored.log_jacobian + scored.log_barren
    if instance.density.enumeration is not None:  # given the rest, the discrete latents have their exact posterior
        log_q = (
            log_q
            + scored.log_prob
            - scored.log_barren
            + scored.log_jacobian
            - instance.log_joint(scored.u, bound.data)[0]
        )
    return log_q.masked_fill(~scored.log_jacobian.isfinite(), -math.inf)


def _sets_at_once(bound: Bound, draws: int) -> int:
    graph = bound.instance.graph
    return sets_at_once((2 * draws + 64) * len(graph.latents) + 64 * len(graph.data), bound.data.device)
