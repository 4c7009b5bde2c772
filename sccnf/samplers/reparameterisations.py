"""Coordinates in which a posterior may look simple. No single choice suits every data set."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sccnf.backends.instance import Instance
from sccnf.backends.target import Target
from sccnf.compiler.ir import queries
from sccnf.samplers.importance import Flow


class Reparameterisation(Protocol):
    """Shapes are (nodes, draws, sets)."""

    def __getitem__(self, sets: Tensor) -> "Reparameterisation": ...

    def to_latents(self, x: Tensor, target: Target) -> Tensor: ...

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor | float]:
        """The coordinates x, and log |du/dx|."""


class Centred:
    """The unconstrained latents as they are."""

    def __getitem__(self, sets: Tensor) -> "Centred":
        return self

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return x

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, float]:
        return u, 0.0


class NonCentred:
    """The prior is about standard here, which straightens the neck of a funnel (Papaspiliopoulos et al. 2007)."""

    def __getitem__(self, sets: Tensor) -> "NonCentred":
        return self

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return target.run(queries.centre, {"innovations": x}, {})["u"]

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        found = target.run(queries.uncentre, {"u": u}, {})
        return found["innovations"], found["log_det"]


@dataclass(frozen=True)
class FlowNoise:
    """The guide is standard here, so a guide that is nearly right needs only a small correction."""

    flow: Flow

    def __getitem__(self, sets: Tensor) -> "FlowNoise":
        return FlowNoise(self.flow[sets])

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return self.flow.from_noise(x)[0]

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        noise, log_det = self.flow.to_noise(u)
        return noise, log_det


def is_hierarchical(instance: Instance) -> bool:
    """Whether non-centring is possible and changes anything."""
    return not instance.inverse.hidden and any(instance.graph.parents[k] for k in instance.mask.latents.tolist())
