"""A guide's draws and density for named arrays, in the latents' own units."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from sccnf.errors import SccnfError
from sccnf.guide.posterior import Posterior
from sccnf.runtime.named import Bound

_ROWS_AT_ONCE = 16_384


def sample(posterior: Posterior, bound: Bound, draws: int) -> dict[str, Tensor]:
    """Arrays shaped (sets, draws, ...)."""
    instance, parts = bound.instance, []
    rows = _ROWS_AT_ONCE * (64 if bound.data.is_cuda else 1)
    for data in bound.data.split(max(1, rows // min(draws, 64)), 1):
        context = posterior.condition(posterior.prepare(bound.extent, data))
        counts = [len(piece) for piece in torch.arange(draws).split(max(1, rows // 2 // data.shape[1]))]
        pieces = [
            instance.results(posterior.sample(context, n)[0][: len(instance.mask)], data) for n in counts
        ]
        parts.append(_joined(pieces, -2))
    return {name: x.movedim((-1, -2), (0, 1)).contiguous() for name, x in _joined(parts, -1).items()}


def log_prob(posterior: Posterior, bound: Bound) -> Tensor:
    instance, scored = bound.instance, bound.score()
    if posterior.flow.copies > 1:
        raise SccnfError("a flow with augmenting dimensions has no exact density of the latents alone")
    parts = []
    for u, data in zip(scored.u.split(_ROWS_AT_ONCE, -1), bound.data.split(_ROWS_AT_ONCE, -1), strict=True):
        finite = u.nan_to_num(0, 0, 0)
        parts.append(
            posterior.log_prob(finite, posterior.condition(posterior.prepare(bound.extent, data)))[0]
        )
    log_q = torch.cat(parts) - scored.log_jacobian + scored.log_barren
    if instance.summation is not None:  # given the rest, the discrete latents have their exact posterior
        log_q = (
            log_q
            + scored.log_prob
            - scored.log_barren
            + scored.log_jacobian
            - instance.log_joint(scored.u, bound.data)[0]
        )
    return log_q.masked_fill(~scored.log_jacobian.isfinite(), -math.inf)


def _joined(parts: list[Mapping[str, Tensor]] | list[dict[str, Tensor]], axis: int) -> dict[str, Tensor]:
    return {name: torch.cat([part[name] for part in parts], axis) for name in parts[0]}
