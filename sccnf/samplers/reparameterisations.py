"""Coordinate systems in which a posterior may look simple. No single one suits every data set."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from sccnf.compiler.ir import queries
from sccnf.laplace.gaussian import Gaussian
from sccnf.samplers.target import Target


class Chart(Protocol):
    """Shapes are (nodes, draws, sets)."""

    def __getitem__(self, sets: Tensor) -> "Chart": ...

    def to_latents(self, x: Tensor, target: Target) -> Tensor: ...

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        """The coordinates x, and log |du/dx|."""


@dataclass(frozen=True)
class Whitened:
    """The Gaussian at the best mode is standard here."""

    start: Gaussian
    levels: tuple[slice, ...]
    parents: list[Tensor]  # of each level, then of all nodes

    def __getitem__(self, sets: Tensor) -> "Whitened":
        return Whitened(self.start.select(sets, self.start.offset.shape[-1]), self.levels, self.parents)

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return self.start.colour(x, self.levels, self.parents)

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        return self.start.whiten(u, self.parents[-1])


class NonCentred:
    """The prior is about standard here, which straightens the neck of a funnel."""

    def __getitem__(self, sets: Tensor) -> "NonCentred":
        return self

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return target.instance.run(queries.centre, {"innovations": x}, {"data": target.data})["u"]

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        found = target.instance.run(queries.uncentre, {"u": u}, {"data": target.data})
        return found["innovations"], found["log_det"]


class FlowNoise:
    """The guide is standard here, so a guide that is nearly right needs only a small correction."""

    def __getitem__(self, sets: Tensor) -> "FlowNoise":
        return self

    def to_latents(self, x: Tensor, target: Target) -> Tensor:
        return target.from_noise(x)[0]

    def from_latents(self, u: Tensor, target: Target) -> tuple[Tensor, Tensor]:
        return target.to_noise(u)


def moments(x: Tensor, shares: Tensor, is_dense: bool) -> tuple[Tensor, Tensor]:
    """Means and covariances of (sets, dimensions, draws) under each of ``shares``, (sets, weightings, draws).

    A mean is a column, and so are the variances that stand for a covariance that is not dense.
    """
    x = x.nan_to_num(0, 0, 0).clamp(-1e100, 1e100).contiguous()
    mean = (shares @ x.mT)[..., None]
    weighted = (x[:, None] - mean).mul_(shares.sqrt()[:, :, None])
    return mean, weighted @ weighted.mT if is_dense else weighted.square_().sum(-1, keepdim=True)
