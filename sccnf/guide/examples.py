"""What a guide learns from: simulated data sets, and the user's own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.batching import sets_at_once
from sccnf.compiler.frontend.program import ShapeSignature
from sccnf.data.binding import Group
from sccnf.data.designs import Designs
from sccnf.guide.network import GuideNetwork
from sccnf.guide.preparation import Prepared

_ATTEMPTS = 6


@dataclass
class Examples:
    """Data sets of one signature, each with a draw ``u`` from its posterior, shaped (dimensions, 1, sets).

    For a simulation that is the latent value which produced it. A user's data set has none at first, and
    gets ever better ones from ``Contrast.refresh``.
    """

    prepared: Prepared
    u: Tensor | None


@dataclass(frozen=True)
class Contrast:
    """Points at which to compare q with p, shaped (dimensions, points, sets); the posterior draw comes first."""

    prepared: Prepared
    u: Tensor
    log_p: Tensor
    log_proposal: Tensor

    def __getitem__(self, sets: slice) -> "Contrast":
        return Contrast(self.prepared[sets], self.u[..., sets], self.log_p[:, sets], self.log_proposal[:, sets])

    def log_weights(self) -> Tensor:
        return (self.log_p - self.log_proposal).nan_to_num(-1e30, -1e30, -1e30)

    def refresh(self) -> Tensor:
        """One of the points, chosen by weight. If the first was an exact posterior draw, so is this."""
        chosen = (self.log_weights() - torch.empty_like(self.log_p).exponential_().log()).argmax(0)
        return self.u.take_along_dim(chosen[None, None], 1)

    def symmetric_kl(self) -> Tensor:
        """For each data set, an estimate that is unbiased and never negative."""
        log_weights = self.log_weights()
        log_weights = (log_weights - log_weights.amax(0)).clamp(min=-1e3)
        points = len(log_weights)
        return ((log_weights.softmax(0) - 1 / points) * log_weights).sum(0) * points / (points - 1)


@torch.no_grad()
def contrast(network: GuideNetwork, examples: Examples, draws: int) -> Contrast:
    prepared, known = examples.prepared, examples.u
    context = network.condition(prepared)
    if known is None:
        u, log_q = network.sample(context, 1 + draws)
    else:
        u, log_q = network.sample(context, draws)
        u, log_q = torch.cat([known, u], 1), torch.cat([network.log_prob(known, context), log_q])
    is_finite = u.isfinite().all(0) & log_q.isfinite()
    u = torch.where(is_finite, u, context.centre.repeat(network.flow.copies, 1)[:, None])
    log_p = prepared.indices.instance.rough.log_joint(u[: len(prepared.indices)], prepared.data)
    return Contrast(
        prepared,
        u,
        log_p.masked_fill(~is_finite, -torch.inf).nan_to_num(-torch.inf, -torch.inf, -torch.inf),
        log_q.nan_to_num(0, 0, 0),
    )


def finite_simulations(
    designs: Designs, signature: ShapeSignature, group: Group | None, sets: int
) -> tuple[Tensor, Tensor]:
    """Up to ``sets`` simulations as latents and data, or the last attempt's latents and no data if none is finite.

    Leaving the others out changes no posterior: a finite data set's own density is as it was.
    """
    latents, data = [], []
    instance = designs.runtime.at(signature)
    at_once = min(sets, sets_at_once(instance.elements + len(instance.graph.noise), instance.device))
    for _ in range(_ATTEMPTS * math.ceil(sets / at_once)):
        simulation, is_finite = designs.simulate(signature, group, at_once, is_rough=True)
        latents.append(simulation.u[..., is_finite])
        data.append(simulation.data[:, is_finite])
        if sum(part.shape[1] for part in data) >= sets:
            break
    if not any(part.shape[1] for part in data):
        return simulation.u, data[0]
    return torch.cat(latents, -1)[..., :sets], torch.cat(data, -1)[:, :sets]


def simulated_examples(
    network: GuideNetwork, designs: Designs, signature: ShapeSignature, group: Group | None, sets: int
) -> Examples:
    u, data = finite_simulations(designs, signature, group, sets)
    if data.shape[1]:
        return Examples(network.prepare(signature, data), network.augmented(u))
    if group is None or not group.is_observed or not network.runtime.example.has_density:
        raise designs.nothing_finite()
    return own_examples(network, group, sets)


def own_examples(network: GuideNetwork, group: Group, sets: int) -> Examples:
    chosen, repeats = torch.randint(len(group.rows), (sets,), device=group.data.device).unique(return_inverse=True)
    return Examples(network.prepare(group.signature, group.data[:, chosen])[repeats], None)
