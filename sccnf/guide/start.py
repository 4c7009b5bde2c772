"""The Gaussian that a flow starts from and learns to correct."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sccnf.cnf.masked import with_spare


@dataclass(frozen=True)
class Start:
    """Node i is ``offset[i] + Σ slopes[i] · u[parents[i]] + scale[i] · v[i]`` for standard v.

    Tensors end in the axis of data sets, of length 1 if they all agree. They are float64, so that a
    posterior may be any number of times narrower than its prior while the networks work in float32.
    An anchor also knows each node's marginal ``centre`` and ``spread``.
    """

    offset: Tensor
    slopes: Tensor
    scale: Tensor
    centre: Tensor | None = None
    spread: Tensor | None = None

    def shift(self, u: Tensor, parents: Tensor, nodes: slice = slice(None)) -> Tensor:
        """The mean of some nodes given ``u``, (nodes + 1, draws, sets), whose last node is zero."""
        shift = self.offset[nodes, None]
        if parents.shape[1] > 8:
            return shift + (self.slopes[nodes, : parents.shape[1], None] * u[parents]).sum(1)
        for slot in range(parents.shape[1]):
            shift = torch.addcmul(shift, self.slopes[nodes, slot, None], u.index_select(0, parents[:, slot]))
        return shift

    def whiten(self, u: Tensor, parents: Tensor) -> Tensor:
        return (u - self.shift(with_spare(u), parents)) / self.scale[:, None]

    def colour(self, v: Tensor, levels: Sequence[slice], parents: Sequence[Tensor]) -> Tensor:
        """The inverse of ``whiten``, given the parents of each level."""
        u = with_spare(torch.zeros_like(v))
        for nodes, own_parents in zip(levels, parents, strict=False):
            u[nodes] = self.shift(u, own_parents, nodes) + self.scale[nodes, None] * v[nodes]
        return u[:-1]

    def log_scale(self) -> Tensor:
        return self.scale.log().sum(0)
