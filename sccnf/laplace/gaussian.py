"""The Gaussian that a flow starts from and learns to correct."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.backends.native.flow import WIDEST_RESCALING
from sccnf.cnf.masked import with_spare


@dataclass(frozen=True)
class Gaussian:
    """Node i is ``offset[i] + Σ slopes[i] · u[parents[i]] + scale[i] · v[i]`` for standard v.

    Tensors end in the axis of data sets, of length 1 if they all agree. They are float64, so that a
    posterior may be any number of times narrower than its prior while the networks work in float32.

    Attributes:
        centre, spread: Each node's marginal, which a Laplace approximation knows.
        prior_share: In a hierarchy, the part of each node's precision that its prior gave at the centre.
            The prior's scale moves with the parents, and the node is drawn in towards its prior's mean
            accordingly. That is the exact shape of a funnel, which a network would learn only slowly.
        prior_offsets, prior_slopes: Two more linear functions of the parents, along axis 1: that mean, and
            the log of that scale relative to its value at the centre.
    """

    offset: Tensor
    slopes: Tensor
    scale: Tensor
    centre: Tensor | None = None
    spread: Tensor | None = None
    prior_share: Tensor | None = None
    prior_offsets: Tensor | None = None
    prior_slopes: Tensor | None = None

    @staticmethod
    def combine(starts: Sequence["Gaussian"], function: Callable[[Sequence[Tensor]], Tensor]) -> "Gaussian":
        names = [name for name, tensor in vars(starts[0]).items() if tensor is not None]
        return Gaussian(**{name: function([getattr(start, name) for start in starts]) for name in names})

    def select(self, sets: Tensor | slice, count: int) -> "Gaussian":
        """Some of its ``count`` data sets."""
        return Gaussian.combine([self], lambda parts: parts[0].expand(*parts[0].shape[:-1], count)[..., sets])

    def conditional(self, u: Tensor, parents: Tensor, nodes: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The mean and scale of some nodes given ``u``, (nodes + 1, draws, sets), whose last node is zero."""
        mean, scale = _linear(self.offset[nodes], self.slopes[nodes], u, parents), self.scale[nodes, None]
        if self.prior_share is None or self.prior_offsets is None or self.prior_slopes is None:
            return mean, scale
        offsets, slopes = self.prior_offsets[nodes], self.prior_slopes[nodes]
        prior_mean, log_ratio = (_linear(offsets[:, k], slopes[:, k], u, parents) for k in range(2))
        added = self.prior_share[nodes, None] * (-2 * log_ratio.clamp(-WIDEST_RESCALING, WIDEST_RESCALING)).expm1()
        return torch.lerp(mean, prior_mean, added / (1 + added)), scale * (1 + added).rsqrt()

    def whiten(self, u: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """v, and log |du/dv|."""
        mean, scale = self.conditional(with_spare(u), parents)
        return (u - mean) / scale, scale.log().sum(0).expand(u.shape[1:])

    def colour(self, v: Tensor, levels: Sequence[slice], parents: Sequence[Tensor]) -> Tensor:
        """The inverse of ``whiten``, given the parents of each level."""
        u = with_spare(torch.zeros_like(v))
        for nodes, own_parents in zip(levels, parents, strict=False):
            mean, scale = self.conditional(u, own_parents, nodes)
            u[nodes] = mean + scale * v[nodes]
        return u[:-1]


def _linear(offset: Tensor, slopes: Tensor, u: Tensor, parents: Tensor) -> Tensor:
    total = offset[:, None]
    if parents.shape[1] > 8:
        return total + (slopes[:, : parents.shape[1], None] * u[parents]).sum(1)
    for slot in range(parents.shape[1]):
        total = torch.addcmul(total, slopes[:, slot, None], u.index_select(0, parents[:, slot]))
    return total
